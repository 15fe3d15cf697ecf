//! Blocks each write of a sandbox to its workdir until the running turn has saved the file's
//! earlier contents for undo.

use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use cavvy_files::{UndoRecorder, WriteIntent, WriteVerdict};
use cavvy_sandbox::WriteRequests;

use crate::lock::lock;

/// Decides when a sandbox's writes may proceed. While it is closed, every write waits. Once it is
/// dropped, every write fails.
#[derive(Default)]
pub struct WriteBarrier(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
enum State {
    #[default]
    Closed,
    /// The turn's own recorder, and then those of its parent turns.
    Open(Arc<[UndoRecorder]>),
    Dropped,
}

impl WriteBarrier {
    /// Its thread ends with the sandbox.
    pub fn serve(writes: Option<WriteRequests>) -> io::Result<Self> {
        let barrier = Self::default();
        if let Some(writes) = writes {
            let shared = barrier.0.clone();
            std::thread::Builder::new().name("writes".into()).spawn(move || {
                while let Some(intent) = writes.next()
                    && shared.handle(&intent, &writes)
                {}
            })?;
        }
        Ok(barrier)
    }

    pub fn open(&self, recorders: Vec<UndoRecorder>) {
        self.set(if recorders.is_empty() { State::Closed } else { State::Open(recorders.into()) });
    }

    /// Makes further writes wait. Call it before the recordings end that it was opened for.
    pub fn close(&self) {
        self.set(State::Closed);
    }

    fn set(&self, state: State) {
        *lock(&self.0.state) = state;
        self.0.changed.notify_all();
    }
}

impl Drop for WriteBarrier {
    fn drop(&mut self) {
        self.set(State::Dropped);
    }
}

impl Shared {
    /// Handles one write. Returns false once the barrier has been dropped.
    fn handle(&self, intent: &WriteIntent, writes: &WriteRequests) -> bool {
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
            // If the turn ended meanwhile, the write is not refused but waits for the next turn.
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
