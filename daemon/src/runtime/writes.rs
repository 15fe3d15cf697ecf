//! Has a sandbox's changes to its workdir wait for the recorders of the turn that is running.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use cavvy_files::{UndoRecorder, WriteIntent, WriteVerdict};
use cavvy_sandbox::WriteRequests;

use crate::lock::lock;

/// While it has no recorders, every change waits. Once it is dropped, every change fails.
#[derive(Default)]
pub struct WriteGate(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
enum State {
    #[default]
    Closed,
    /// The turn's own recorder, and then those of the turns that it is a sub-agent of.
    Open(Arc<[UndoRecorder]>),
    Dropped,
}

impl WriteGate {
    /// Its thread ends with the sandbox.
    pub fn serve(writes: Option<WriteRequests>) -> io::Result<Self> {
        let enforcer = Self::default();
        if let Some(writes) = writes {
            let shared = enforcer.0.clone();
            std::thread::Builder::new().name("writes".into()).spawn(move || {
                while let Some(intent) = writes.next()
                    && shared.pass(&intent, &writes)
                {}
            })?;
        }
        Ok(enforcer)
    }

    pub fn open(&self, recorders: Vec<UndoRecorder>) {
        self.set(if recorders.is_empty() { State::Closed } else { State::Open(recorders.into()) });
    }

    /// Call it before the recorders' recordings end.
    pub fn close(&self) {
        self.set(State::Closed);
    }

    fn set(&self, state: State) {
        *lock(&self.0.state) = state;
        self.0.changed.notify_all();
    }
}

impl Drop for WriteGate {
    fn drop(&mut self) {
        self.set(State::Dropped);
    }
}

impl Shared {
    /// Says whether the gate is still there.
    fn pass(&self, intent: &WriteIntent, writes: &WriteRequests) -> bool {
        loop {
            let is_closed = |state: &mut State| matches!(state, State::Closed);
            let state = self.changed.wait_while(lock(&self.state), is_closed);
            let recorders = match &*state.unwrap_or_else(PoisonError::into_inner) {
                State::Open(recorders) => recorders.clone(),
                State::Closed | State::Dropped => return false,
            };
            let permits: Vec<_> =
                recorders.iter().map(|recorder| recorder.prepare(intent)).collect();
            let Some(verdict) = permits.iter().map(|permit| permit.verdict).max() else {
                return false;
            };
            // A turn that ended just now leaves the change to the next.
            let is_late = matches!(verdict, WriteVerdict::Refuse(_))
                && !matches!(&*lock(&self.state), State::Open(now) if Arc::ptr_eq(now, &recorders));
            let succeeded = !is_late && writes.answer(verdict);
            permits.into_iter().for_each(|permit| permit.finish(succeeded));
            if !is_late {
                return true;
            }
        }
    }
}
