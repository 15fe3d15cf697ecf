//! `Exec`: joins a client's two streams to a command's on a runner.
//!
//! The log has only the start and the end of a command's output, as a daemon's journal has. The
//! caller gets all of it from the runner, one chunk for each stored event.

use std::sync::Arc;

use cavvy_link::order::Work;
use cavvy_link::{SessionRef, TerminalInput};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, Output};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::Hub;
use super::cursor::Cursor;
use super::intake::AcceptedTurn;
use super::record::RunnerRef;
use crate::request::backend::{self, Result, TerminalInputs, TurnStream};
use crate::request::submission::Submission;
use crate::terminal;

enum RemoteTerminal {
    Opening(AbortOnDropHandle<Option<Streaming<Output>>>),
    Open(Box<Streaming<Output>>),
    Gone,
}

pub async fn exec(
    hub: &Arc<Hub>,
    submission: Submission,
    input: TerminalInputs,
) -> Result<TurnStream> {
    let has_terminal = matches!(&submission.work, Some(Work::Command(it)) if it.terminal.is_some());
    let AcceptedTurn { session, turn, begun } = hub.submit(submission).await?;
    let stdin = input.map(|next| match next {
        backend::TerminalInput::Bytes(stdin) => TerminalInput { stdin, ..Default::default() },
        backend::TerminalInput::Resize(size) => {
            TerminalInput { resize: Some(size), ..Default::default() }
        }
        backend::TerminalInput::Redraw => TerminalInput::default(),
    });
    let (shared, stdin) = (hub.clone(), stdin.boxed());
    let opening = tokio::spawn(async move {
        let binding = begun.await.ok()?;
        let channel = shared.wait_for_channel(&RunnerRef::of(&binding)).await.ok()?;
        let session_ref = Some(SessionRef { local: binding.local, session: String::new(), turn });
        let input = stream::iter([TerminalInput { session_ref, ..Default::default() }])
            .chain(stdin)
            .boxed();
        channel.terminal(input).await.ok()
    });
    let events = Cursor::of_turn(hub.clone(), session.clone(), turn).into_stream();
    let remote = RemoteTerminal::Opening(AbortOnDropHandle::new(opening));
    if has_terminal {
        return Ok(TurnStream { session, turn, events: interleave(events, remote) });
    }
    let state = (events, remote);
    let filled = stream::try_unfold(state, |(mut events, mut terminal)| async {
        let Some(mut event) = events.try_next().await? else { return Ok(None) };
        match &mut event.kind {
            Some(Kind::Output(_)) if matches!(terminal, RemoteTerminal::Gone) => {}
            Some(Kind::Output(kept)) if kept.tail => kept.data.clear(),
            Some(Kind::Output(kept)) => {
                if let Some(whole) = terminal.next().await {
                    *kept = whole;
                }
            }
            _ => {}
        }
        Ok(Some((event, (events, terminal))))
    });
    Ok(TurnStream { session, turn, events: filled.boxed() })
}

fn interleave(events: backend::Items<Event>, remote: RemoteTerminal) -> backend::Items<Event> {
    let output = stream::unfold(remote, |mut it| async { Some((it.next().await?, it)) });
    terminal::exec::interleave(events, output.boxed())
}

impl RemoteTerminal {
    async fn next(&mut self) -> Option<Output> {
        if let Self::Opening(task) = self {
            *self = task.await.ok().flatten().map_or(Self::Gone, |open| Self::Open(open.into()));
        }
        let Self::Open(open) = self else { return None };
        let next = open.message().await.ok().flatten();
        if next.is_none() {
            *self = Self::Gone;
        }
        next
    }
}
