//! The running trackers: it starts them, hands them their recordings, and bounds how many linger.

use std::collections::hash_map::{Entry, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::feed::FeedSender;
use crate::waker::Waker;
use crate::{Error, Scope, Secrets, Shared, WatchFilter, lock, scan};

/// The running trackers, by what each of them tracks.
#[derive(Default)]
pub struct TrackerRegistry {
    state: Mutex<State>,
    /// Each watcher holds a clone.
    pub watchers: Arc<()>,
}

#[derive(Default)]
struct State {
    trackers: HashMap<Key, TrackerSlot>,
    closed: bool,
}

/// What a tracker tracks. The last field is the number of hidden paths.
///
/// A tracker without a filter reads no file, and tells only at a recording's end what has changed.
type Key = (PathBuf, Scope, Option<WatchFilter>, Secrets, usize);

struct TrackerSlot {
    waker: Arc<Waker>,
    /// Recordings that the tracker has not yet taken up.
    arrivals: Vec<FeedSender>,
    idle_since: Option<Instant>,
    dismissed: bool,
}

/// A tracker's own handle on its slot in the registry. Dropping it frees the slot.
pub struct Registration {
    pub shared: Arc<Shared>,
    pub key: Key,
    pub waker: Arc<Waker>,
}

impl TrackerRegistry {
    /// Hands a recording to its tracker, which is started if need be. A failure goes to the recording.
    pub fn subscribe(
        shared: &Arc<Shared>,
        workdir: &Path,
        scope: Scope,
        filter: Option<WatchFilter>,
        sender: FeedSender,
    ) -> Option<Arc<Waker>> {
        let Shared { hidden, registry, .. } = &**shared;
        let key = (workdir.to_owned(), scope, filter, hidden.secrets.clone(), hidden.count());
        let mut state = lock(&registry.state);
        if let Some(slot) = state.trackers.get_mut(&key) {
            slot.arrivals.push(sender);
            (slot.idle_since, slot.dismissed) = (None, false);
            slot.waker.wake();
            return Some(Arc::clone(&slot.waker));
        }
        let start = || {
            let waker = Arc::new(Waker::new()?);
            let (shared, key, its_waker) = (Arc::clone(shared), key.clone(), Arc::clone(&waker));
            scan::thread()
                .spawn(move || super::run(&Registration { shared, key, waker: its_waker }))
                .map(|_| waker)
        };
        match start() {
            Ok(waker) => {
                let slot = TrackerSlot {
                    waker: Arc::clone(&waker),
                    arrivals: vec![sender],
                    idle_since: None,
                    dismissed: false,
                };
                state.trackers.insert(key, slot);
                Some(waker)
            }
            Err(cause) => {
                sender.end(Err(Error::io("start to track", workdir)(cause)));
                None
            }
        }
    }

    /// Has every tracker end as soon as it is idle.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        state.trackers.values().for_each(|slot| slot.waker.wake());
    }
}

impl Registration {
    pub fn arrivals(&self) -> Vec<FeedSender> {
        let mut state = lock(&self.shared.registry.state);
        let slot = state.trackers.get_mut(&self.key);
        slot.map(|slot| std::mem::take(&mut slot.arrivals)).unwrap_or_default()
    }

    /// Until when a tracker without recordings is to wait for one. `None` means that its slot is freed, and it must end.
    pub fn linger(&self) -> Option<Instant> {
        let (now, limits) = (Instant::now(), &self.shared.limits);
        let mut state = lock(&self.shared.registry.state);
        let closed = state.closed;
        let slot = state.trackers.get_mut(&self.key)?;
        if !slot.arrivals.is_empty() {
            return Some(now);
        }
        let until = *slot.idle_since.get_or_insert(now) + limits.linger;
        // A watch's tracker would keep its contents in the store.
        if closed || slot.dismissed || until <= now || self.key.2.is_some() {
            state.trackers.remove(&self.key);
            return None;
        }
        let mut idle: Vec<_> = state
            .trackers
            .values_mut()
            .filter(|slot| slot.idle_since.is_some() && !slot.dismissed)
            .collect();
        idle.sort_by_key(|slot| std::cmp::Reverse(slot.idle_since));
        for slot in idle.into_iter().skip(limits.max_lingering) {
            slot.dismissed = true;
            slot.waker.wake();
        }
        Some(until)
    }

    /// Frees the slot if no recording is waiting, and says whether it did.
    pub fn leave_unless_wanted(&self) -> bool {
        let mut state = lock(&self.shared.registry.state);
        let is_wanted = state.trackers.get(&self.key).is_some_and(|slot| !slot.arrivals.is_empty());
        if !is_wanted {
            state.trackers.remove(&self.key);
        }
        !is_wanted
    }

    /// Frees the slot, unless a successor has it, and returns the recordings that were still waiting.
    pub fn leave(&self) -> Vec<FeedSender> {
        let mut state = lock(&self.shared.registry.state);
        match state.trackers.entry(self.key.clone()) {
            Entry::Occupied(slot) if Arc::ptr_eq(&slot.get().waker, &self.waker) => {
                slot.remove().arrivals
            }
            Entry::Occupied(_) | Entry::Vacant(_) => Vec::new(),
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.leave();
        let was_last = lock(&self.shared.registry.state).trackers.is_empty();
        if was_last {
            self.shared.store.rest();
        }
    }
}
