//! opencode's own interface: `opencode attach`, with a proxy between it and the server. The proxy
//! holds each request that sets the agent to work until a turn is ready for it.

use std::collections::VecDeque;
use std::process::ExitStatus;

use cavvy_sandbox::Control;
use cavvy_wire::json::{list, string};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http_body_util::{BodyExt, Limited};
use hyper::Method;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{EventTranslator, MAX_REPLY, PORT, Stream, call, config, send};
use crate::future::or_never;
use crate::harness::driver::DriverIo;
use crate::harness::interface::{InterfaceIo, InterfaceProcesses, TypedInput};
use crate::harness::interface_server::{Exchange, Server, is_id};
use crate::harness::{Fault, Order, Report, strings};
use crate::text;

/// The most messages that are added to a turn and not yet answered. Further ones wait for its end.
const MAX_STEERING: usize = 12;
const MAX_TITLE: usize = 80;
const TOAST_MS: u32 = 15_000;
const FILES_STAY: &str = "This takes back only the messages. `cavvy undo` takes back the files.";
const NOT_ATTACHED: &str = "This session has rules on tools, so a mentioned file is not attached. \
    The agent can read it if the rules allow.";

pub(super) fn run(io: InterfaceIo) -> BoxFuture<'static, Result<ExitStatus, Fault>> {
    let InterfaceIo { processes, conversation, prompts, reports } = io;
    let (server, command) = (processes.clone(), processes.command.clone());
    server.drive(command, conversation, (prompts, reports), |io| serve(io, processes)).boxed()
}

type Shown = AbortOnDropHandle<Result<ExitStatus, Fault>>;

struct Driver {
    io: DriverIo,
    processes: InterfaceProcesses,
    port: u16,
    shown: Shown,
    /// The agent that the user last chose, such as `plan`.
    agent: Option<String>,
    knows_servers: bool,
    /// The requests that need a turn of their own, and the one for which that has been asked.
    waiting: VecDeque<Exchange>,
    requested: Option<(u64, Exchange)>,
    turn_end: Option<BoxFuture<'static, String>>,
    work: Option<Work>,
    /// The order's requests to the server, each of which is answered when its work is done.
    calls: FuturesUnordered<BoxFuture<'static, Result<(), String>>>,
    steering: FuturesUnordered<BoxFuture<'static, (Exchange, Result<(), String>)>>,
}

/// The order that is being carried out.
struct Work {
    session: String,
    events: EventTranslator,
    /// How the server's latest run ended. A message that came late starts another.
    outcome: Option<Result<(), String>>,
    is_interrupted: bool,
}

async fn serve(mut io: DriverIo, processes: InterfaceProcesses) -> Result<ExitStatus, Fault> {
    let (listener, port) = processes.listen().await?;
    let mut proxy = Server::start(listener);
    // Both take seconds to start, so they do it at once.
    let shown = show(&processes, port, io.conversation.as_deref());
    super::await_greeting(&mut io).await?;
    let mut stream = Stream::subscribe(&io.sandbox).await?;
    if let Some(id) = &io.conversation {
        call(&io.sandbox, Method::GET, &format!("/session/{id}"), None).await?;
    }
    let mut driver = Driver {
        io,
        processes,
        port,
        shown,
        agent: None,
        knows_servers: false,
        waiting: VecDeque::new(),
        requested: None,
        turn_end: None,
        work: None,
        calls: FuturesUnordered::new(),
        steering: FuturesUnordered::new(),
    };
    loop {
        // A turn's end comes before the next order, and a run's events before its request's answer.
        tokio::select! {
            biased;
            status = &mut driver.shown => return status.unwrap_or(Err(Fault::Closed)),
            words = or_never(driver.turn_end.as_mut()) => driver.turn_ended(&words).await,
            order = driver.io.prompts.recv() => match order {
                Some(order) => driver.carry_out(order).await?,
                None => return Ok(ExitStatus::default()),
            },
            event = stream.next() => driver.observe(&event?).await,
            Some(answer) = driver.calls.next() => driver.call_ended(answer).await,
            Some((held, verdict)) = driver.steering.next() => driver.steer(held, verdict).await,
            Some(request) = proxy.requests.recv() => driver.receive(request).await,
            line = driver.io.stdout.text() => drop(line?),
        }
        driver.end_order().await;
        driver.request_turn();
    }
}

fn show(processes: &InterfaceProcesses, port: u16, session: Option<&str>) -> Shown {
    let mut args = strings(&["attach", &format!("http://127.0.0.1:{port}")]);
    args.extend(session.map(|id| format!("--session={id}")));
    let mut command = processes.command_with(args);
    // The history of prompts and the theme then last as long as the conversation.
    let state = format!("{}/{}/state", processes.setup.home, config::CONVERSATION);
    command.env.retain(|(name, _)| name != "XDG_STATE_HOME");
    command.env.push(("XDG_STATE_HOME".into(), state));
    AbortOnDropHandle::new(tokio::spawn(processes.clone().show(command)))
}

/// The session and the action of a POST to `/session/ID/ACTION`.
fn target(request: &Exchange) -> Option<(&str, &str)> {
    request.posted_to().strip_prefix("/session/")?.split_once('/').filter(|(id, _)| is_id(id))
}

fn input(action: &str, body: &Value) -> TypedInput {
    match action {
        "shell" => TypedInput::Shell(string(&body["command"])),
        "summarize" => TypedInput::Compact,
        "command" => {
            let line = format!("/{} {}", string(&body["command"]), string(&body["arguments"]));
            TypedInput::Prompt(line.trim_end().into())
        }
        _ => TypedInput::Prompt(prompt_text(body)),
    }
}

fn prompt_text(body: &Value) -> String {
    list(&body["parts"]).filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
}

impl Driver {
    async fn receive(&mut self, request: Exchange) {
        let (session, action) = target(&request).unwrap_or_default();
        let work = self.work.as_mut().filter(|work| work.session == session);
        let has_room = self.calls.len() + self.steering.len() <= MAX_STEERING;
        match (action, work) {
            ("message", Some(Work { is_interrupted: false, .. })) if has_room => {
                let verdict = self.processes.request_steering(prompt_text(&request.json()));
                return self.steering.push(verdict.map(|verdict| (request, verdict)).boxed());
            }
            ("message" | "command" | "shell" | "summarize", _) => {
                self.waiting.retain(|held| !held.is_abandoned());
                return self.waiting.push_back(request);
            }
            ("abort", Some(work)) => work.is_interrupted = true,
            ("revert", _) => toast(&self.io.sandbox, "info", FILES_STAY).await,
            _ => {}
        }
        request.forward(&self.io.sandbox, PORT);
    }

    fn request_turn(&mut self) {
        if self.work.is_none()
            && self.turn_end.is_none()
            && let Some(held) = self.waiting.pop_front()
            && let Some((session, action)) = target(&held)
        {
            let body = held.json();
            let (input, native) = (input(action, &body), json!({"action": action, "body": body}));
            let (id, end) = self.processes.request_turn(input, session.into(), native);
            (self.requested, self.turn_end) = (Some((id, held)), Some(end));
        }
    }

    /// The interface makes nothing of the answers to its requests, so a refusal is a toast.
    async fn turn_ended(&mut self, words: &str) {
        self.turn_end = None;
        if let Some((_, held)) = self.requested.take() {
            held.answer(&json!({}));
            toast(&self.io.sandbox, "error", words).await;
        }
    }

    async fn steer(&mut self, held: Exchange, verdict: Result<(), String>) {
        let session = target(&held).unwrap_or_default().0.to_owned();
        if self.work.as_ref().is_none_or(|work| work.session != session || work.is_interrupted) {
            return self.waiting.push_back(held);
        }
        match verdict {
            Ok(()) => self.post(&session, "message", held.json()).await,
            Err(why) => toast(&self.io.sandbox, "error", &why).await,
        }
        held.answer(&json!({}));
    }

    async fn carry_out(&mut self, order: Order) -> Result<(), Fault> {
        let (sandbox, setup) = (self.io.sandbox.clone(), self.io.setup.clone());
        let model = json!({"providerID": config::provider_name(&setup), "modelID": setup.model});
        let mut message = json!({"model": model});
        if let Order::Typed { typed, .. } = &order {
            let chosen = typed.native["body"]["agent"].as_str().map(String::from);
            self.agent = chosen.or(self.agent.take());
        }
        if let Some(agent) = &self.agent {
            message["agent"] = json!(agent);
        }
        let (session, action, body) = match order {
            Order::Prompt(prompt) => {
                message["parts"] = super::parts(&prompt);
                (self.show_conversation().await?, "message".into(), message)
            }
            Order::Compact => (self.show_conversation().await?, "summarize".into(), model),
            Order::Typed { typed, note } => {
                if let Some((_, held)) = self.requested.take_if(|(id, _)| *id == typed.id) {
                    held.answer(&json!({}));
                }
                if !note.is_empty() {
                    message["noReply"] = json!(true);
                    message["parts"] = json!([{"type": "text", "text": note, "synthetic": true}]);
                    let path = format!("/session/{}/message", typed.conversation);
                    super::drop_unfinished_compaction(&sandbox, &path).await?;
                    call(&sandbox, Method::POST, &path, Some(message)).await?;
                }
                let native = &typed.native;
                (typed.conversation.clone(), string(&native["action"]), native["body"].clone())
            }
        };
        self.io.conversation = Some(session.clone());
        self.io.report([Report::Conversation(session.clone())]).await;
        if !std::mem::replace(&mut self.knows_servers, true) {
            super::report_failed_servers(&self.io).await?;
        }
        super::drop_unfinished_compaction(&sandbox, &format!("/session/{session}/message")).await?;
        if let TypedInput::Prompt(text) = input(&action, &body) {
            name_session(&sandbox, &session, &text).await;
        }
        self.calls.clear();
        self.post(&session, &action, body).await;
        let mut events = super::translator(&setup, session.clone());
        events.begin_turn();
        self.work = Some(Work { session, events, outcome: None, is_interrupted: false });
        Ok(())
    }

    /// Brings the session's conversation onto the screen, for an order that was not typed there.
    async fn show_conversation(&mut self) -> Result<String, Fault> {
        let sandbox = &self.io.sandbox;
        if let Some(id) = &self.io.conversation {
            let body = Some(json!({"sessionID": id}));
            let _ = call(sandbox, Method::POST, "/tui/select-session", body).await;
            return Ok(id.clone());
        }
        let id = string(&call(sandbox, Method::POST, "/session", Some(json!({}))).await?["id"]);
        // An interface that is still starting would miss the request above.
        self.shown.abort();
        let _ = (&mut self.shown).await;
        self.shown = show(&self.processes, self.port, Some(&id));
        Ok(id)
    }

    async fn post(&mut self, session: &str, action: &str, mut body: Value) {
        // The server itself reads a mentioned file, with no tool call for a rule to judge.
        let is_mention = |part: &Value| {
            part["type"] == "file"
                && !part["url"].as_str().is_some_and(|it| it.starts_with("data:"))
        };
        if !self.io.setup.attaches_files()
            && let Some(parts) = body.get_mut("parts").and_then(Value::as_array_mut)
            && parts.iter().any(is_mention)
        {
            parts.retain(|part| !is_mention(part));
            toast(&self.io.sandbox, "info", NOT_ATTACHED).await;
        }
        let (sandbox, path) = (self.io.sandbox.clone(), format!("/session/{session}/{action}"));
        self.calls.push(Box::pin(async move {
            let answer = send(&sandbox, Method::POST, &path, Some(body)).await;
            let (head, body) = answer.map_err(|_| "its server did not answer")?.into_parts();
            // The body of a success repeats the events.
            match Limited::new(body, MAX_REPLY).collect().await {
                _ if head.status.is_success() => Ok(()),
                Ok(body) => Err(text::sample(&String::from_utf8_lossy(&body.to_bytes()))),
                Err(_) => Err(head.status.to_string()),
            }
        }));
    }

    async fn call_ended(&mut self, answer: Result<(), String>) {
        if let (Err(error), Some(work)) = (answer, &mut self.work) {
            toast(&self.io.sandbox, "error", &error).await;
            work.outcome.get_or_insert(Err(error));
        }
    }

    async fn observe(&mut self, event: &Value) {
        let Some(work) = &mut self.work else { return };
        for report in work.events.translate(event) {
            if let Report::Finished(outcome) = report {
                work.outcome = Some(outcome);
                work.events.expect_more();
            } else {
                self.io.report([report]).await;
            }
        }
    }

    /// Ends the order if the server has nothing left to do for it.
    async fn end_order(&mut self) {
        let is_over = |work: &mut Work| work.outcome.is_some() && !work.events.is_busy();
        if self.calls.is_empty()
            && self.steering.is_empty()
            && let Some(Work { outcome: Some(outcome), is_interrupted, .. }) =
                self.work.take_if(is_over)
        {
            let end = if is_interrupted { Report::Interrupted } else { Report::Finished(outcome) };
            self.io.report([end]).await;
        }
    }
}

/// Titles a session with its first prompt, since no model is asked for a title.
async fn name_session(sandbox: &Control, session: &str, prompt: &str) {
    let path = format!("/session/{session}");
    let known = call(sandbox, Method::GET, &path, None).await.unwrap_or_default();
    if string(&known["title"]).starts_with("New session - ")
        && let Some(line) = prompt.trim().lines().next()
    {
        let title = json!({"title": text::head(line, MAX_TITLE)});
        let _ = call(sandbox, Method::PATCH, &path, Some(title)).await;
    }
}

async fn toast(sandbox: &Control, variant: &str, message: &str) {
    let body =
        json!({"title": "cavvy", "message": message, "variant": variant, "duration": TOAST_MS});
    let _ = call(sandbox, Method::POST, "/tui/show-toast", Some(body)).await;
}
