//! The running trackers: it starts them, hands them their recordings, and bounds how many linger.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::feed::Sender;
use crate::waker::Bell;
use crate::{Error, Filter, Scope, Secrets, Shared, lock, scan};

#[derive(Default)]
pub struct Registry {
    state: Mutex<State>,
    /// Each watcher holds a clone.
    pub watchers: Arc<()>,
}

#[derive(Default)]
struct State {
    trackers: HashMap<Key, Desk>,
    closed: bool,
}

/// A tracker without a filter reads no file, and tells only at a recording's end what has changed.
type Key = (PathBuf, Scope, Option<Filter>, Secrets, usize);

struct Desk {
    bell: Arc<Bell>,
    /// Recordings that the tracker has not yet taken up.
    arrivals: Vec<Sender>,
    idle_since: Option<Instant>,
    dismissed: bool,
}

/// A tracker's place in the registry, which it gives up when dropped.
pub struct Post {
    pub shared: Arc<Shared>,
    pub key: Key,
    pub bell: Arc<Bell>,
}

impl Registry {
    /// Hands a recording to its tracker, which is started if need be. A failure goes to the recording.
    pub fn enlist(
        shared: &Arc<Shared>,
        workdir: &Path,
        scope: Scope,
        filter: Option<Filter>,
        sender: Sender,
    ) -> Option<Arc<Bell>> {
        let key = (
            workdir.to_owned(),
            scope,
            filter,
            shared.hidden.secrets.clone(),
            shared.hidden.count(),
        );
        let mut state = lock(&shared.registry.state);
        if let Some(desk) = state.trackers.get_mut(&key) {
            desk.arrivals.push(sender);
            (desk.idle_since, desk.dismissed) = (None, false);
            desk.bell.ring();
            return Some(Arc::clone(&desk.bell));
        }
        let start = || {
            let bell = Arc::new(Bell::new()?);
            let (shared, key, its_bell) = (Arc::clone(shared), key.clone(), Arc::clone(&bell));
            scan::thread()
                .spawn(move || super::run(&Post { shared, key, bell: its_bell }))
                .map(|_| bell)
        };
        match start() {
            Ok(bell) => {
                let desk = Desk {
                    bell: Arc::clone(&bell),
                    arrivals: vec![sender],
                    idle_since: None,
                    dismissed: false,
                };
                state.trackers.insert(key, desk);
                Some(bell)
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
        state.trackers.values().for_each(|desk| desk.bell.ring());
    }
}

impl Post {
    pub fn arrivals(&self) -> Vec<Sender> {
        let mut state = lock(&self.shared.registry.state);
        state
            .trackers
            .get_mut(&self.key)
            .map(|desk| std::mem::take(&mut desk.arrivals))
            .unwrap_or_default()
    }

    /// For a tracker without recordings: until when it is to wait for one. If not at all, it has left its place.
    pub fn linger(&self) -> Option<Instant> {
        let (now, limits) = (Instant::now(), &self.shared.limits);
        let mut state = lock(&self.shared.registry.state);
        let closed = state.closed;
        let desk = state.trackers.get_mut(&self.key)?;
        if !desk.arrivals.is_empty() {
            return Some(now);
        }
        let until = *desk.idle_since.get_or_insert(now) + limits.linger;
        // A watch's tracker would keep its contents in the store.
        if closed || desk.dismissed || until <= now || self.key.2.is_some() {
            state.trackers.remove(&self.key);
            return None;
        }
        let mut idle: Vec<_> = state
            .trackers
            .values_mut()
            .filter(|desk| desk.idle_since.is_some() && !desk.dismissed)
            .collect();
        idle.sort_by_key(|desk| std::cmp::Reverse(desk.idle_since));
        for desk in idle.into_iter().skip(limits.max_lingering) {
            desk.dismissed = true;
            desk.bell.ring();
        }
        Some(until)
    }

    /// Gives up the place if no recording is waiting, and says whether it did.
    pub fn leave_unless_wanted(&self) -> bool {
        let mut state = lock(&self.shared.registry.state);
        let is_wanted = state.trackers.get(&self.key).is_some_and(|desk| !desk.arrivals.is_empty());
        if !is_wanted {
            state.trackers.remove(&self.key);
        }
        !is_wanted
    }

    /// Gives up the place, unless a successor has it, and returns the recordings that were still waiting.
    pub fn leave(&self) -> Vec<Sender> {
        let mut state = lock(&self.shared.registry.state);
        let is_ours =
            state.trackers.get(&self.key).is_some_and(|desk| Arc::ptr_eq(&desk.bell, &self.bell));
        is_ours
            .then(|| state.trackers.remove(&self.key))
            .flatten()
            .map(|desk| desk.arrivals)
            .unwrap_or_default()
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.leave();
        let was_last = lock(&self.shared.registry.state).trackers.is_empty();
        if was_last {
            self.shared.store.rest();
        }
    }
}
