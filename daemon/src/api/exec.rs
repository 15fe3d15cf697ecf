//! `Exec`: joins a client's two streams to a command's.

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::exec_request::Kind as Sent;
use cavvy_proto::v1::{Event, ExecRequest, Output};
use futures_util::StreamExt;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Status, Streaming};

use super::access::Principal;
use super::convert::{self, Asked, given};
use super::service::{Events, events, exec_start, turn_response};
use crate::execute::Work;
use crate::harness::command::{self, CallerStreams};
use crate::session::Sessions;
use crate::session::request::{RequestKind, Source};

pub(super) async fn exec(
    sessions: &Sessions,
    who: Principal,
    mut requests: Streaming<ExecRequest>,
) -> Result<Response<Events>, Status> {
    let start = exec_start(&mut requests).await?;
    let (CallerStreams { stdin, output }, streams) = command::connection();
    let asked = Asked {
        call: "Exec",
        source: given(start.session).map_or(Source::New, Source::Session),
        options: start.options,
        caller: convert::caller(&who, start.caller),
        kind: RequestKind::Work(Work::Command(start.command, streams)),
        keep: start.keep,
        idempotency_key: start.idempotency_key,
    };
    let submitted = sessions.submit(asked.try_into()?).await?;

    let input = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok(Some(ExecRequest { kind: Some(Sent::Stdin(bytes)) })) =
            requests.message().await
        {
            // Input that the command no longer reads is dropped.
            let _ = stdin.send(bytes.into()).await;
        }
    }));
    // Each chunk is queued before its event is journaled, so it is there when the event is.
    let mut output = (!submitted.repeated).then_some(output);
    let mut fill = move |mut event: Event| {
        let _lives_with_the_stream = &input;
        if let (Some(Kind::Output(kept)), Some(output)) = (&mut event.kind, &mut output) {
            if kept.tail {
                kept.data.clear();
            } else if let Ok((stream, bytes)) = output.try_recv() {
                *kept = Output { stream: stream.into(), data: bytes.into(), ..Output::default() };
            }
        }
        event
    };
    let stream = events(submitted.cursor).map(move |event| event.map(&mut fill));
    Ok(turn_response(&submitted.session, submitted.turn, stream.boxed()))
}
