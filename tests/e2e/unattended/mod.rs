//! Host tools, continuation, steering, goals, guards and sub-agents on the real runtimes.

mod agents;
mod continuation;
mod goals;
mod runaway;
mod tools;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Done, Event, ReplyRequest};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Runtime, World};
use cavvy_tests::model::{Item, Reply};
use serde_json::Value;
use tonic::{Response, Status, Streaming};

/// A call to a host tool, as a model would make it on this runtime.
fn host_call(runtime: Runtime, name: &str, input: Value) -> Item {
    match runtime {
        Runtime::Codex => {
            Item::Call { name: name.replace('-', "_"), namespace: Some("mcp__host".into()), input }
        }
        Runtime::Opencode => Item::call(&format!("host_{name}"), input),
        Runtime::Claude => Item::call(&format!("mcp__host__{name}"), input),
        Runtime::Builtin => Item::call(name, input),
    }
}

pub fn host_reply(runtime: Runtime, name: &str, input: Value) -> Reply {
    Reply::of([host_call(runtime, name, input)])
}

/// Reads a turn as a caller does that replies to its requests, if `reply` gives it something.
#[track_caller]
fn serve(
    world: &World,
    call: impl Future<Output = Result<Response<Streaming<Event>>, Status>>,
    mut reply: impl FnMut(&Kind) -> Option<Result<String, String>>,
) -> (Vec<Event>, Done) {
    let (mut stream, mut client) = (block_on(call).unwrap().into_inner(), world.grpc());
    let mut events = Vec::new();
    loop {
        let event = block_on(stream.message()).unwrap().expect("a turn has a `done`");
        events.push(event.clone());
        let id = match event.kind.clone().unwrap() {
            Kind::ToolRequest(request) => request.id,
            Kind::ContinuationRequest(request) => request.id,
            Kind::Done(done) => return (events, done),
            _ => continue,
        };
        if let Some(outcome) = reply(&event.kind.unwrap()) {
            let is_error = outcome.is_err();
            let (Ok(text) | Err(text)) = outcome;
            block_on(client.reply(ReplyRequest { id, text, is_error })).unwrap();
        }
    }
}
