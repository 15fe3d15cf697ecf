//! Follows one process of Claude Code's interface, and decides where its turns begin and end.
//!
//! A turn begins at whatever comes first: the hook of a prompt or a compaction, a `!` line, or a
//! model call. That request is held until the turn is ready. The `Stop` hook ends the turn, and is
//! held in its turn, so that its answer can send the agent back to work.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use cavvy_wire::json::{list, string};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::MissedTickBehavior;

use super::files::Files;
use super::launch::{HOOK_PATH, SHELL_PATH};
use super::traffic::{self, NewBlocks, ReplyReader, Reported};
use crate::future::or_never;
use crate::gateway;
use crate::harness::claude::background::NEWS;
use crate::harness::driver::enqueue;
use crate::harness::interface::{InterfaceIo, TypedInput};
use crate::harness::interface_server::{Exchange, Server, is_id};
use crate::harness::{Order, Report};
use crate::text;

/// How often its status is read in a turn, and how often in a row that has to say idle. The status
/// may be written just before a hook's request arrives.
const STATUS_POLL: Duration = Duration::from_millis(100);
const IDLE_POLLS: u8 = 3;
const QUEUED_REPORTS: usize = 16;
/// The most prompts that are judged at once. Further ones wait for the turn's end.
const MAX_STEERING: usize = 12;
/// The most that a hook adds to the context. Claude Code puts a longer addition into a file.
const MAX_CONTEXT: usize = 8 << 10;
const ONE_MODEL: &str = "this session has one model; choose another with `cavvy claude --model`";

/// The order that a process is started with.
pub(super) struct Opening {
    pub prompt: String,
    pub kind: WorkKind,
    pub note: String,
    /// Whether the prompt was typed in plan mode, which a new process does not resume.
    pub is_plan: bool,
}

/// Why a process has to be hung up.
pub(super) enum Leave {
    /// This order needs a new one.
    Restart(Order),
    End,
}

/// What an order is for, which decides what ends it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkKind {
    Prompt,
    Compaction,
    /// A `/btw`, which is one model call and has no hooks.
    SideQuestion,
}

enum Phase {
    Idle,
    Requested {
        id: u64,
        held: Exchange,
        kind: WorkKind,
    },
    Working(Work),
    /// The order's end is reported, and the turn may go on. It has the `Stop` hook, if one came.
    Ended(Option<Exchange>),
}

/// The order that is being carried out.
struct Work {
    kind: WorkKind,
    /// Whether the process has begun the work that it was started with.
    has_begun: bool,
    prompt_id: String,
    /// Whether a prompt was accepted that the model has not had yet.
    has_queued: bool,
    /// How the latest prompt ended, while a queued one or a sub-agent keeps the order going.
    outcome: Option<Result<(), String>>,
    /// The time of its latest request, in milliseconds of the Unix epoch.
    active_at: u64,
    idle_polls: u8,
}

impl Work {
    fn new(kind: WorkKind, has_begun: bool, active_at: u64) -> Self {
        let (prompt_id, has_queued, outcome, idle_polls) = Default::default();
        Self { kind, has_begun, prompt_id, has_queued, outcome, active_at, idle_polls }
    }
}

/// The state of one process's turns.
pub(super) struct Turns<'a> {
    io: &'a mut InterfaceIo,
    files: &'a Files,
    phase: Phase,
    /// Present from the request for a turn to that turn's end.
    turn_end: Option<BoxFuture<'static, String>>,
    /// When the latest turn was requested.
    requested_at: u64,
    /// The requests that came while a turn was being begun or ended.
    waiting: VecDeque<Exchange>,
    steering: FuturesUnordered<BoxFuture<'static, (Exchange, Result<(), String>)>>,
    /// What the model is told with the next prompt.
    note: String,
    replies: (mpsc::Sender<Report>, mpsc::Receiver<Report>),
    /// The end of the model call of a compaction or a side question.
    reply_end: Option<oneshot::Receiver<()>>,
}

impl<'a> Turns<'a> {
    pub(super) fn new(io: &'a mut InterfaceIo, files: &'a Files, opening: Option<Opening>) -> Self {
        let (phase, note) = opening.map_or((Phase::Idle, String::new()), |opening| {
            (Phase::Working(Work::new(opening.kind, false, 0)), opening.note)
        });
        Self {
            io,
            files,
            phase,
            turn_end: None,
            requested_at: 0,
            waiting: VecDeque::new(),
            steering: FuturesUnordered::new(),
            note,
            replies: mpsc::channel(QUEUED_REPORTS),
            reply_end: None,
        }
    }

    /// Runs until the process has to go. The requests that it gives back must stay unanswered.
    pub(super) async fn follow(mut self, server: &mut Server) -> (Leave, Option<Exchange>) {
        let mut polls = tokio::time::interval(STATUS_POLL);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let leave = loop {
            let is_working = matches!(self.phase, Phase::Working(Work { has_begun: true, .. }));
            // A turn's end comes before the next order, and a reply before the hook that follows it.
            tokio::select! {
                biased;
                words = or_never(self.turn_end.as_mut()) => self.turn_ended(&words),
                order = self.io.prompts.recv() => {
                    let Some(order) = order else { break Leave::End };
                    if let Some(order) = self.carry_out(order).await {
                        break Leave::Restart(order);
                    }
                }
                Some(report) = self.replies.1.recv() => self.report(report).await,
                end = or_never(self.reply_end.as_mut()) => self.reply_ended(end.is_ok()).await,
                Some((held, verdict)) = self.steering.next() => self.steer(held, verdict),
                _ = polls.tick(), if is_working => self.poll().await,
                Some(request) = server.requests.recv() => self.receive(request).await,
            }
            while matches!(self.phase, Phase::Idle)
                && let Some(request) = self.waiting.pop_front()
            {
                self.receive(request).await;
            }
        };
        match self.phase {
            Phase::Requested { held, .. } => (leave, Some(held)),
            Phase::Idle | Phase::Working(_) | Phase::Ended(_) => (leave, None),
        }
    }

    async fn report(&mut self, report: Report) {
        if let Phase::Working(_) = self.phase {
            enqueue(&self.io.reports, report).await;
        }
    }

    /// Gives the order back if this process cannot carry it out.
    async fn carry_out(&mut self, order: Order) -> Option<Order> {
        match (order, std::mem::replace(&mut self.phase, Phase::Idle)) {
            (Order::Typed { typed, note }, Phase::Requested { id, held, kind })
                if id == typed.id =>
            {
                self.phase = Phase::Working(Work::new(kind, true, self.requested_at));
                self.note = format!("{}\n{note}", self.note).trim().into();
                self.io.conversation = Some(typed.conversation.clone());
                self.report(Report::Conversation(typed.conversation.clone())).await;
                if held.is_abandoned() {
                    self.end_order(Report::Interrupted, None).await;
                    return None;
                }
                if let TypedInput::Shell(line) = &typed.input {
                    self.report(traffic::shell_call(line)).await;
                }
                self.admit(held).await;
                for request in std::mem::take(&mut self.waiting) {
                    self.receive(request).await;
                }
            }
            (Order::Prompt(prompt), Phase::Ended(Some(stop)))
                if prompt.images.is_empty()
                    && prompt.text.len() <= MAX_CONTEXT
                    && !stop.is_abandoned() =>
            {
                self.phase = Phase::Working(Work::new(WorkKind::Prompt, true, now()));
                stop.answer(&context("Stop", &prompt.text));
            }
            (order, phase) => {
                self.phase = phase;
                return Some(order);
            }
        }
        None
    }

    fn turn_ended(&mut self, words: &str) {
        self.turn_end = None;
        match std::mem::replace(&mut self.phase, Phase::Idle) {
            Phase::Requested { held, .. } => {
                // Claude Code would not tell of that command's end again.
                let prompt = string(&held.json()["prompt"]);
                if is_news(&prompt) {
                    let note = format!("{}\n{prompt}", self.note);
                    self.note = text::without_middle(&note, MAX_CONTEXT).into();
                }
                refuse(held, words);
            }
            Phase::Ended(Some(stop)) => stop.answer(&json!({})),
            Phase::Idle | Phase::Working(_) | Phase::Ended(None) => {}
        }
    }

    async fn end_order(&mut self, end: Report, stop: Option<Exchange>) {
        self.report(end).await;
        self.reply_end = None;
        if self.turn_end.is_some() {
            self.phase = Phase::Ended(stop);
        } else {
            // Nothing will tell of this turn's end.
            self.phase = Phase::Idle;
            stop.into_iter().for_each(|stop| stop.answer(&json!({})));
        }
    }

    async fn receive(&mut self, request: Exchange) {
        let hook = if request.posted_to() == HOOK_PATH { request.json() } else { Value::Null };
        match hook["hook_event_name"].as_str() {
            Some("PreModelSwitch") => return refuse(request, ONE_MODEL),
            Some("PreToolUse") => return request.answer(&edit_permission(&hook)),
            Some("PermissionRequest") => {
                let has_ask_rules = !self.io.processes.setup.sources.ask_rules.is_empty();
                return request.answer(&permission(&hook, has_ask_rules));
            }
            _ => {}
        }
        if let Phase::Working(work) = &self.phase
            && hook["hook_event_name"] == "UserPromptSubmit"
            && work.has_begun
            && work.kind == WorkKind::Prompt
            && work.outcome.is_none()
            && !work.has_queued
            && !work.prompt_id.is_empty()
            && hook["prompt_id"] != *work.prompt_id
        {
            // A prompt that is typed during another has that one's id, so this follows an Esc.
            self.end_order(Report::Interrupted, None).await;
        }
        match self.phase {
            Phase::Idle => self.request_turn(request, &hook),
            Phase::Working(_) => self.during_work(request, &hook).await,
            Phase::Requested { .. } | Phase::Ended(_) => self.hold(request),
        }
    }

    fn hold(&mut self, request: Exchange) {
        self.waiting.retain(|held| !held.is_abandoned());
        self.waiting.push_back(request);
    }

    /// Asks for a turn if the request needs one.
    fn request_turn(&mut self, held: Exchange, hook: &Value) {
        let prompt = |text: String, kind| (TypedInput::Prompt(text.clone()), text, kind);
        let (input, again, kind) = match (held.posted_to(), hook["hook_event_name"].as_str()) {
            (_, Some("UserPromptSubmit")) if is_news(&string(&hook["prompt"])) => {
                let news = string(&hook["prompt"]);
                (TypedInput::FollowUp(news.clone()), news, WorkKind::Prompt)
            }
            (_, Some("UserPromptSubmit")) => {
                let (input, text, kind) = prompt(string(&hook["prompt"]), WorkKind::Prompt);
                (input, text + &traffic::mentions(hook), kind)
            }
            (_, Some("PreCompact")) if hook["trigger"] == "manual" => {
                let line = format!("/compact {}", string(&hook["custom_instructions"]));
                (TypedInput::Compact, line, WorkKind::Compaction)
            }
            (HOOK_PATH, _) => return held.answer(&json!({})),
            (SHELL_PATH, _) => {
                let line = traffic::shell_line(&String::from_utf8_lossy(&held.body));
                (TypedInput::Shell(line), String::new(), WorkKind::Prompt)
            }
            _ => match (class(&held), NewBlocks::of(&held.body)) {
                ("main", blocks) if blocks.has_only_reminders() => {
                    (TypedInput::FollowUp(blocks.prompt()), blocks.prompt(), WorkKind::Prompt)
                }
                ("main", blocks) => prompt(blocks.prompt(), WorkKind::Prompt),
                (_, blocks) if blocks.is_side_question() => {
                    prompt(format!("/btw {}", blocks.prompt()), WorkKind::SideQuestion)
                }
                // The gateway says that no turn is running.
                _ => return held.forward(&self.io.processes.sandbox, gateway::PORT),
            },
        };
        let Some(conversation) = conversation(&held, hook) else {
            return refuse(held, "the request names no conversation");
        };
        let native = json!({"prompt": again, "is_plan": hook["permission_mode"] == "plan"});
        let (id, end) = self.io.processes.request_turn(input, conversation, native);
        (self.phase, self.turn_end) = (Phase::Requested { id, held, kind }, Some(end));
        self.requested_at = now();
    }

    async fn during_work(&mut self, request: Exchange, hook: &Value) {
        let Phase::Working(work) = &mut self.phase else { return };
        let event = hook["hook_event_name"].as_str().unwrap_or_default();
        if !work.has_begun {
            let is_side_question = NewBlocks::of(&request.body).is_side_question();
            if is_side_question || matches!(event, "UserPromptSubmit" | "PreCompact") {
                (work.has_begun, work.active_at) = (true, now());
                work.kind = if is_side_question { WorkKind::SideQuestion } else { work.kind };
                if let Some(id) = conversation(&request, hook) {
                    self.io.conversation = Some(id.clone());
                    self.report(Report::Conversation(id)).await;
                }
            }
            return self.admit(request).await;
        }
        match event {
            "UserPromptSubmit" if is_news(&string(&hook["prompt"])) => {
                (work.active_at, work.idle_polls) = (now(), 0);
                request.answer(&json!({}));
            }
            "UserPromptSubmit"
                if work.kind != WorkKind::Prompt || self.steering.len() >= MAX_STEERING =>
            {
                self.hold(request);
            }
            "UserPromptSubmit" => {
                let verdict = self.io.processes.request_steering(string(&hook["prompt"]));
                self.steering.push(verdict.map(|verdict| (request, verdict)).boxed());
            }
            "Stop" | "StopFailure" if hook["agent_id"].is_null() => {
                let error =
                    (event == "StopFailure").then(|| string(&hook["last_assistant_message"]));
                let outcome = error.map_or(Ok(()), Err);
                let has_agents = list(&hook["background_tasks"]).any(|it| it["type"] == "subagent");
                if work.has_queued || has_agents || !self.steering.is_empty() {
                    work.outcome = Some(outcome);
                    request.answer(&json!({}));
                } else if outcome.is_ok() {
                    self.end_order(Report::Finished(outcome), Some(request)).await;
                } else {
                    request.answer(&json!({}));
                    self.end_order(Report::Finished(outcome), None).await;
                }
            }
            "PostCompact" if hook["agent_id"].is_null() => {
                let is_all = work.kind == WorkKind::Compaction;
                self.report(Report::Compacted).await;
                request.answer(&json!({}));
                if is_all {
                    self.end_order(Report::Finished(Ok(())), None).await;
                }
            }
            _ => {
                if class(&request) == "main" {
                    (work.active_at, work.idle_polls) = (now(), 0);
                }
                self.admit(request).await;
            }
        }
    }

    /// Lets a request of the running order go ahead.
    async fn admit(&mut self, request: Exchange) {
        let Phase::Working(work) = &mut self.phase else { return };
        let class = match request.posted_to() {
            SHELL_PATH => return request.answer_with(StatusCode::OK, String::new()),
            HOOK_PATH => {
                let hook = request.json();
                if hook["hook_event_name"] != "UserPromptSubmit" {
                    return request.answer(&json!({}));
                }
                work.prompt_id = string(&hook["prompt_id"]);
                let note = std::mem::take(&mut self.note);
                return request.answer(&context("UserPromptSubmit", &note));
            }
            _ => class(&request),
        };
        let reported = match class {
            "main" => {
                work.prompt_id = request.header("x-claude-code-prompt-id").into();
                (work.has_queued, work.outcome) = (false, None);
                Reported::All
            }
            "subagent" => Reported::ToolCalls,
            _ if work.kind == WorkKind::SideQuestion => Reported::All,
            _ => Reported::Nothing,
        };
        let (complete, end) = oneshot::channel();
        if work.kind != WorkKind::Prompt {
            self.reply_end = Some(end);
        }
        for result in NewBlocks::of(&request.body).results() {
            self.report(result).await;
        }
        let reader = ReplyReader::new(reported, self.replies.0.clone(), complete);
        let sandbox = &self.io.processes.sandbox;
        request.forward_through(sandbox, gateway::PORT, |body| reader.watch(body));
    }

    fn steer(&mut self, held: Exchange, verdict: Result<(), String>) {
        match (&mut self.phase, verdict) {
            (Phase::Working(work), Ok(())) => {
                (work.has_queued, work.idle_polls) = (true, 0);
                held.answer(&json!({}));
            }
            (Phase::Working(_), Err(why)) => refuse(held, &why),
            (Phase::Idle | Phase::Requested { .. } | Phase::Ended(_), _) => self.hold(held),
        }
    }

    async fn reply_ended(&mut self, is_complete: bool) {
        self.reply_end = None;
        match &self.phase {
            Phase::Working(_) if !is_complete => self.end_order(Report::Interrupted, None).await,
            Phase::Working(Work { kind: WorkKind::SideQuestion, .. }) => {
                self.end_order(Report::Finished(Ok(())), None).await;
            }
            _ => {}
        }
    }

    /// Ends the order if Claude Code has gone idle with no hook to say so.
    async fn poll(&mut self) {
        let (Phase::Working(work), Some(id)) = (&mut self.phase, &self.io.conversation) else {
            return;
        };
        let may_end = work.kind != WorkKind::SideQuestion && self.steering.is_empty();
        let is_idle = may_end && self.files.is_idle_since(id, work.active_at).await;
        work.idle_polls = if is_idle { work.idle_polls + 1 } else { 0 };
        if work.idle_polls == IDLE_POLLS {
            // A compaction that has failed, or has found nothing to do, has no hook either.
            let is_compaction = work.kind == WorkKind::Compaction;
            let outcome = work.outcome.take().or(is_compaction.then_some(Ok(())));
            self.end_order(outcome.map_or(Report::Interrupted, Report::Finished), None).await;
        }
    }
}

/// What a model call is for, such as `main`, `subagent` or `compaction`.
fn class(request: &Exchange) -> &str {
    let is_call = request.posted_to() == "/v1/messages";
    if is_call { request.header("x-claude-code-request-class") } else { "" }
}

/// Whether a prompt is Claude Code's own, about background work that has ended.
fn is_news(prompt: &str) -> bool {
    prompt.trim_start().starts_with(NEWS)
}

fn conversation(request: &Exchange, hook: &Value) -> Option<String> {
    let id = hook["session_id"].as_str().unwrap_or(request.header("x-claude-code-session-id"));
    is_id(id).then(|| id.into())
}

fn refuse(request: Exchange, why: &str) {
    let why = format!("cavvy: {why}");
    match request.posted_to() {
        HOOK_PATH => {
            let mut answer = json!({"decision": "block", "reason": why});
            // During a turn it shows only the last line, which would be the prompt.
            if request.json()["hook_event_name"] == "UserPromptSubmit" {
                answer["hookSpecificOutput"] =
                    json!({"hookEventName": "UserPromptSubmit", "suppressOriginalPrompt": true});
            }
            request.answer(&answer);
        }
        SHELL_PATH => request.answer_with(StatusCode::OK, why),
        _ => {
            // It does not try again after this status.
            let error = json!({"type": "error", "error": {"type": "api_error", "message": why}});
            request.answer_with(StatusCode::PAYMENT_REQUIRED, error.to_string());
        }
    }
}

/// A hook's answer that adds a text to the conversation.
fn context(event: &str, text: &str) -> Value {
    if text.is_empty() {
        return json!({});
    }
    json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}})
}

/// The policies have judged the call already, in whatever mode the user has put Claude Code. What
/// is left to it are questions, planning and the user's ask rules. The hook does not say whether
/// such a rule is the cause.
fn permission(hook: &Value, has_ask_rules: bool) -> Value {
    let is_dialog = matches!(hook["tool_name"].as_str(), Some("AskUserQuestion" | "ExitPlanMode"));
    if is_dialog || has_ask_rules || hook["permission_mode"] == "plan" {
        return json!({});
    }
    let decision = json!({"behavior": "allow"});
    json!({"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}})
}

/// Having been started without its prompts, it would let the agent edit files in plan mode too.
fn edit_permission(hook: &Value) -> Value {
    let is_plan = string(&hook["tool_input"]["file_path"]).contains("/.claude/plans/");
    if hook["permission_mode"] != "plan" || is_plan {
        return json!({});
    }
    json!({"hookSpecificOutput": {
        "hookEventName": "PreToolUse",
        "permissionDecision": "ask",
        "permissionDecisionReason": "plan mode is on",
    }})
}

fn now() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_millis().try_into().unwrap_or(u64::MAX)
}
