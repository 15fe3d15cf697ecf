//! Keeps a runtime's own interface for a session: makes turns of what the user types, starts it
//! again after its sandbox was stopped, and closes the session when it exits.

use std::process::ExitStatus;
use std::sync::Arc;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, SessionState};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::Sessions;
use super::cursor::Cursor;
use super::handle::{Opener, SessionHandle};
use super::registry::run_to_completion;
use super::request::{Request, RequestKind, Sender};
use crate::execute::{Status, Work};
use crate::harness::{Fault, InterfaceEvent, InterfaceLink, Typed, TypedInput};
use crate::lock::lock;
use crate::request::backend::{Backend, TerminalInputs};
use crate::request::submission::{Source, Submission};
use crate::request::{CallerId, OptionChanges, Options, Refusal};
use crate::terminal::Terminal;

/// What a driver has said and the session has not taken yet. More is refused.
const QUEUED_EVENTS: usize = 16;
/// How many turns the runtime may begin by itself after one that the user has typed.
const MAX_FOLLOW_UPS: u8 = 3;
const NOT_TYPED: &str = "cavvy begins a turn only after you have pressed Enter";
const CLOSED: &str = "the session was closed";

impl Sessions {
    /// Opens a session with its interface, or finds the one that is open, and attaches the caller.
    pub(super) async fn open_interface(
        &self,
        submission: Submission,
        settings: v1::TerminalSettings,
        input: TerminalInputs,
    ) -> Result<(v1::Session, BoxStream<'static, v1::interface_response::Kind>), Refusal> {
        let (mut request, _) =
            Request::new(Submission { keep: true, ..submission }, Sender::Client)?;
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let link = InterfaceLink { terminal: Terminal::new(settings.clone()), events: sender };
        let first =
            std::mem::replace(&mut request.kind, RequestKind::Interface(Some(link.clone())));
        first.check()?;
        let opener =
            Opener { caller: request.caller.clone(), on_ask: request.changes.options.on_ask };
        let sessions = self.clone();
        run_to_completion(async move {
            let handle = sessions.handle(&sessions.submit(request).await?.session).await?;
            let open = handle.status.borrow().interface().cloned();
            let open = open.ok_or_else(|| Refusal::invalid(CLOSED))?;
            let caller = opener.caller.clone();
            // A turn runs with its opener's rights and key, so only that one's presses may begin it.
            let output = {
                let mut last = lock(&handle.opener);
                if last.caller.account.id != caller.account.id {
                    open.terminal.evict();
                }
                *last = opener;
                open.terminal.attach(settings, input).boxed()
            };
            let interface =
                Interface { sessions: sessions.clone(), handle, terminal: open.terminal.clone() };
            if open == link {
                if interface.handle.status.borrow().finished < interface.handle.record().turns {
                    interface
                        .terminal
                        .show("cavvy: the interface opens when the running turn has ended");
                }
                tokio::spawn(interface.clone().serve(events));
            }
            if matches!(first, RequestKind::Work(_)) {
                sessions.submit(Request { caller, ..interface.request(first) }).await?;
            }
            let mut session = sessions.get_session(interface.handle.id.to_string()).await?;
            if open == link {
                session.notices.clone_from(&interface.handle.status.borrow().interface_notices);
            }
            Ok((session, output))
        })
        .await
    }
}

/// One session's open interface.
#[derive(Clone)]
struct Interface {
    sessions: Sessions,
    handle: Arc<SessionHandle>,
    terminal: Terminal,
}

/// The turns that the runtime may still begin by itself, and whose typed turn allows them.
#[derive(Default)]
struct FollowUps {
    left: u8,
    caller: CallerId,
}

impl Interface {
    async fn serve(self, events: mpsc::Receiver<InterfaceEvent>) {
        let end = self.until_end(events).await;
        *lock(&self.handle.opener) = Opener::default();
        let Status { finished, turns, .. } = *self.handle.status.borrow();
        if self.handle.release().await.is_ok() && end.is_ok() {
            // The client's summary should have the turn that the exit has interrupted.
            self.handle.until(|status| status.finished >= turns.min(finished + 1)).await;
        }
        self.terminal.close(end);
    }

    /// Dropping `events` is what marks the interface as closed.
    async fn until_end(
        &self,
        mut events: mpsc::Receiver<InterfaceEvent>,
    ) -> Result<ExitStatus, String> {
        let (mut tasks, mut follow_ups) = (JoinSet::new(), FollowUps::default());
        // The sandbox can send events at will, so none may put this off.
        let mut abandoned = std::pin::pin!(self.until_abandoned());
        loop {
            tokio::select! {
                biased;
                () = self.handle.until(|status| status.state == SessionState::Closed) => return Err(CLOSED.into()),
                () = &mut abandoned => return Err(CLOSED.into()),
                Some(_) = tasks.join_next() => {}
                Some(event) = events.recv() => match event {
                    InterfaceEvent::Ended(end) => return end.map_err(|fault| self.describe(fault)),
                    InterfaceEvent::Typed(typed, reply) => match self.submit(typed, &mut follow_ups).await {
                        Ok(cursor) => drop(tasks.spawn(tell_ending(cursor, reply))),
                        Err(why) => drop(reply.send(why)),
                    },
                    InterfaceEvent::Steering(text, reply) => {
                        let interface = self.clone();
                        tasks.spawn(async move { drop(reply.send(interface.steer(text).await)) });
                    }
                },
                () = self.until_needed() => {
                    let restart = self.request(RequestKind::Interface(None));
                    self.sessions.submit(restart).await.map_err(|refusal| refusal.message)?;
                }
            }
        }
    }

    /// Resolves when the interface has no sandbox, and someone is there to see it.
    async fn until_needed(&self) {
        loop {
            self.handle.until(|status| status.needs_interface).await;
            self.terminal.attached().await;
            if self.handle.status.borrow().needs_interface {
                return;
            }
        }
    }

    /// Resolves when no one has been attached for `close_after`, and no turn runs.
    async fn until_abandoned(&self) {
        loop {
            self.terminal.detached().await;
            let limit = self.sessions.config().limits.close_after.0;
            if tokio::time::timeout(limit, self.terminal.attached()).await.is_err() {
                let status = self.handle.status.borrow();
                if status.finished == status.turns {
                    return;
                }
            }
        }
    }

    async fn submit(
        &self,
        typed: Arc<Typed>,
        follow_ups: &mut FollowUps,
    ) -> Result<Cursor, String> {
        let is_follow_up = matches!(typed.input, TypedInput::FollowUp(_));
        let request = self.request(RequestKind::Work(Work::Typed(typed)));
        let caller = request.caller.account.id.clone();
        // Otherwise the agent could begin turn after turn, each with fresh limits.
        if is_follow_up {
            let left = follow_ups.left.checked_sub(1).filter(|_| follow_ups.caller == caller);
            follow_ups.left = left.ok_or(NOT_TYPED)?;
        } else if self.terminal.take_submit_key() {
            *follow_ups = FollowUps { left: MAX_FOLLOW_UPS, caller };
        } else {
            return Err(NOT_TYPED.into());
        }
        Ok(self.sessions.submit(request).await.map_err(|refusal| refusal.message)?.cursor)
    }

    async fn steer(&self, text: String) -> Result<(), String> {
        if !self.terminal.take_submit_key() {
            return Err(NOT_TYPED.into());
        }
        let enforcer = self.handle.status.borrow().enforcer.upgrade();
        enforcer.ok_or("the turn has ended")?.note_steering(text).await
    }

    fn request(&self, kind: RequestKind) -> Request {
        let Opener { caller, on_ask } = lock(&self.handle.opener).clone();
        let options = Options { on_ask, ..Options::default() };
        Request {
            source: Source::Exactly(self.handle.id.to_string()),
            workdir: None,
            changes: OptionChanges { options, ..OptionChanges::default() },
            caller,
            // An open interface keeps its session open, unless that has been released.
            keep: matches!(kind, RequestKind::Interface(_)),
            kind,
            receipt: None,
            abandoned: CancellationToken::new(),
            sender: Sender::Client,
        }
    }

    fn describe(&self, fault: Fault) -> String {
        let runtime = self.handle.record().options.harness.unwrap_or_default();
        match fault {
            Fault::MissingConversation => {
                format!("{runtime} no longer has this conversation; start a new session")
            }
            Fault::Closed => format!("{runtime} closed its output"),
            Fault::Other(what) => format!("{runtime} {what}"),
        }
    }
}

/// Tells a driver how its turn has ended, in case that was before the driver got the order.
async fn tell_ending(mut cursor: Cursor, mut reply: oneshot::Sender<String>) {
    loop {
        let event = tokio::select! {
            event = cursor.next() => event,
            () = reply.closed() => return,
        };
        let Ok(Some(event)) = event else { return };
        if let Some(Kind::Done(done)) = event.kind {
            return drop(reply.send(done.text));
        }
    }
}
