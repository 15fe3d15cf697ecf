//! Has a sandbox's changes to its workdir wait for the keepers of the turn that is running.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use cavvy_files::{Intent, Keeper, Verdict};
use cavvy_sandbox::Writes;

use crate::lock::lock;

/// While it has no keepers, every change waits. Once it is dropped, every change fails.
#[derive(Default)]
pub struct WriteGate(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The turn's own, and then those of the turns that it is a sub-agent of.
    keepers: Arc<[Keeper]>,
    is_dropped: bool,
}

impl WriteGate {
    /// Its thread ends with the sandbox.
    pub fn serve(writes: Option<Writes>) -> io::Result<Self> {
        let gate = Self::default();
        if let Some(writes) = writes {
            let shared = gate.0.clone();
            std::thread::Builder::new().name("writes".into()).spawn(move || {
                while let Some(intent) = writes.next()
                    && shared.pass(&intent, &writes)
                {}
            })?;
        }
        Ok(gate)
    }

    pub fn open(&self, keepers: Vec<Keeper>) {
        lock(&self.0.state).keepers = keepers.into();
        self.0.changed.notify_all();
    }

    /// Call it before the keepers' recordings end.
    pub fn close(&self) {
        self.open(Vec::new());
    }
}

impl Drop for WriteGate {
    fn drop(&mut self) {
        lock(&self.0.state).is_dropped = true;
        self.close();
    }
}

impl Shared {
    /// Says whether the gate is still there.
    fn pass(&self, intent: &Intent, writes: &Writes) -> bool {
        loop {
            let is_shut = |state: &mut State| state.keepers.is_empty() && !state.is_dropped;
            let state = self.changed.wait_while(lock(&self.state), is_shut);
            let keepers = state.unwrap_or_else(PoisonError::into_inner).keepers.clone();
            let permits: Vec<_> = keepers.iter().map(|keeper| keeper.prepare(intent)).collect();
            let Some(verdict) = permits.iter().map(|permit| permit.verdict).max() else {
                return false;
            };
            // A turn that ended just now leaves the change to the next.
            let is_late = matches!(verdict, Verdict::Refuse(_))
                && !Arc::ptr_eq(&keepers, &lock(&self.state).keepers);
            let succeeded = !is_late && writes.answer(verdict);
            permits.into_iter().for_each(|permit| permit.finish(succeeded));
            if !is_late {
                return true;
            }
        }
    }
}
