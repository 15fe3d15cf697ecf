//! Tools and continuations that run in the caller's process.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::error::RECONNECT_PAUSE;
use crate::v1::event::Kind;
use crate::v1::{self, Event, SessionOptions, ToolRequest};
use crate::{Client, Error};

/// How many tools of one turn run at once. Further calls wait in line.
const RUNNING_LIMIT: usize = 64;
/// The longest reply that the API takes.
const REPLY_LIMIT: usize = 1 << 20;
/// How long the daemon waits for a tool that has no timeout of its own.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// A reply's text, or why there is none.
type Outcome = Result<String, String>;
type Handler = Arc<dyn Fn(String) -> BoxFuture<'static, Outcome> + Send + Sync>;

/// A tool that the agent calls and this process runs, outside the sandbox.
///
/// The daemon has checked the arguments against the schema, and the policies have passed the
/// call. The values are still the model's, so treat them as untrusted.
///
/// ```no_run
/// use cavvy::{HostTool, TurnOptions};
/// use serde_json::json;
///
/// #[derive(serde::Deserialize)]
/// struct Lookup {
///     ticket: u32,
/// }
///
/// # async fn example(client: cavvy::Client, settings: cavvy::v1::SessionOptions)
/// # -> Result<(), cavvy::Error> {
/// let schema = json!({
///     "type": "object",
///     "properties": { "ticket": { "type": "integer" } },
///     "required": ["ticket"],
/// });
/// let lookup = HostTool::new("ticket", "Reads a ticket.", schema, |call: Lookup| async move {
///     tokio::fs::read_to_string(format!("/srv/tickets/{}.md", call.ticket)).await
/// });
/// let turn = client.run("fix ticket 12", TurnOptions::new(settings).tool(lookup)).await?;
/// println!("{}", turn.finish().await?.text);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct HostTool {
    tool: v1::Tool,
    agent: String,
    timeout: Option<Duration>,
    handler: Handler,
}

impl HostTool {
    /// A tool whose arguments match `schema`, a JSON Schema of an object.
    ///
    /// The model gets a string that `run` returns as it is, and any other value as JSON. An error
    /// or a panic reaches it as a failed call.
    pub fn new<Input, Output, Fault, Work>(
        name: impl Into<String>,
        description: impl Into<String>,
        schema: Value,
        run: impl Fn(Input) -> Work + Send + Sync + 'static,
    ) -> Self
    where
        Input: DeserializeOwned,
        Output: Serialize,
        Fault: Display,
        Work: Future<Output = Result<Output, Fault>> + Send + 'static,
    {
        let handler = move |json: String| {
            let work = serde_json::from_str(&json).map(&run);
            async move {
                let work = work.map_err(|error| format!("the arguments are wrong: {error}"))?;
                let output = work.await.map_err(|fault| fault.to_string())?;
                let json = serde_json::to_string(&output)
                    .map_err(|error| format!("the result is not JSON: {error}"))?;
                Ok(serde_json::from_str(&json).unwrap_or(json))
            }
            .boxed()
        };
        let tool = v1::Tool {
            name: name.into(),
            description: description.into(),
            input_schema: schema.to_string(),
            ..Default::default()
        };
        Self { tool, agent: String::new(), timeout: None, handler: Arc::new(handler) }
    }

    /// Lets the same call be made again and again, as when polling, in spite of the repeat guard.
    pub fn repeatable(mut self) -> Self {
        self.tool.repeatable = true;
        self
    }

    /// Sets how long a call may take, after which its future is dropped. The default is 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Gives the tool to a sub-agent of the turn's settings instead: `NAME`, or `PARENT/NAME`.
    pub fn of_agent(self, agent: impl Into<String>) -> Self {
        Self { agent: agent.into(), ..self }
    }
}

impl std::fmt::Debug for HostTool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("HostTool");
        fields.field("tool", &self.tool).field("agent", &self.agent).finish_non_exhaustive()
    }
}

/// The tools and the continuation that a caller gives to a turn.
#[derive(Clone, Default)]
pub(crate) struct Callbacks {
    pub tools: Vec<HostTool>,
    pub continuation: Option<Handler>,
}

impl Callbacks {
    /// The settings, with the tools and the continuation declared in them.
    pub fn declared_in(&self, mut settings: SessionOptions) -> Result<SessionOptions, Error> {
        for HostTool { tool, agent, timeout, .. } in &self.tools {
            let invalid = |why| Error::Invalid(format!("the tool {:?} {why}", tool.name));
            let mut owner = &mut settings;
            for name in agent.split_terminator('/') {
                let child = owner.agents.iter_mut().find(|child| child.name == name);
                let absent = || invalid(format!("is for {agent:?}, which is not in `agents`"));
                owner = child.ok_or_else(absent)?.options.get_or_insert_default();
            }
            let timeout = timeout.map(TryInto::try_into).transpose();
            let timeout = timeout.map_err(|_| invalid("has too long a timeout".into()))?;
            owner.tools.push(v1::Tool { timeout, ..tool.clone() });
        }
        if self.continuation.is_some() {
            settings.continuation = Some(true);
        }
        Ok(settings)
    }
}

/// Runs a turn's callbacks as its events ask for them, and sends the replies. Dropping it ends the
/// work that is under way.
pub(crate) struct CallbackRunner {
    client: Client,
    callbacks: Callbacks,
    /// When a request with an idempotency key was sent. Older events are an earlier caller's.
    sent: Option<SystemTime>,
    permits: Arc<Semaphore>,
    work: JoinSet<()>,
}

impl CallbackRunner {
    pub fn new(client: Client, callbacks: Callbacks, sent: Option<SystemTime>) -> Self {
        let permits = Arc::new(Semaphore::new(RUNNING_LIMIT));
        Self { client, callbacks, sent, permits, work: JoinSet::new() }
    }

    /// Starts whatever an event asks for. The stream gives each event once, also across a broken
    /// connection, so nothing is started twice.
    pub fn handle(&mut self, event: &Event) {
        while self.work.try_join_next().is_some() {}
        let time = event.time.and_then(|time| SystemTime::try_from(time).ok());
        let is_old = self.sent.zip(time).is_some_and(|(sent, time)| time < sent);
        match &event.kind {
            Some(Kind::ToolRequest(request)) => self.tool(request, is_old),
            Some(Kind::ContinuationRequest(request)) => {
                let no_text = || -> Handler { Arc::new(|_| async { Ok(String::new()) }.boxed()) };
                let handler = self.callbacks.continuation.clone().unwrap_or_else(no_text);
                let (client, request) = (self.client.clone(), request.clone());
                let (session, seq) = (event.session.clone(), event.seq);
                self.work.spawn(async move {
                    // No event follows this request until it is answered, so a later one means that
                    // an earlier caller has answered it.
                    if is_old && client.session(&session).await.is_ok_and(|now| now.last_seq > seq)
                    {
                        return;
                    }
                    deliver(&client, &request.id, call(handler, request.text).await).await;
                });
            }
            Some(Kind::Done(_)) => self.work.abort_all(),
            _ => {}
        }
    }

    fn tool(&mut self, request: &ToolRequest, is_old: bool) {
        let ToolRequest { id, name, input_json, agent } = request.clone();
        let mut tools = self.callbacks.tools.iter();
        let found = tools.find(|known| known.tool.name == name && known.agent == agent).cloned();
        let (client, permits) = (self.client.clone(), self.permits.clone());
        self.work.spawn(async move {
            let outcome = match found {
                None => Err(format!("this client does not run the tool {name}")),
                Some(_) if is_old => {
                    Err("the client was restarted during this call, which may have run".into())
                }
                Some(tool) => {
                    let run = async {
                        let _permit = permits.acquire().await;
                        call(tool.handler, input_json).await
                    };
                    let limit = tool.timeout.unwrap_or(DEFAULT_TIMEOUT);
                    let late = |_| Err(format!("the tool {name} took longer than {limit:?}"));
                    timeout(limit, run).await.unwrap_or_else(late)
                }
            };
            deliver(&client, &id, outcome).await;
        });
    }
}

async fn call(handler: Handler, input: String) -> Outcome {
    let outcome = AssertUnwindSafe(async { handler(input).await }).catch_unwind().await;
    let outcome = outcome.unwrap_or_else(|_| Err("the client's code panicked".into()));
    match &outcome {
        Ok(text) | Err(text) if text.len() > REPLY_LIMIT => {
            Err(format!("the reply has {} bytes, which is over the limit of 1 MiB", text.len()))
        }
        _ => outcome,
    }
}

/// Sends a reply, again if the connection breaks. A refusal means that the request no longer
/// waits, and a daemon that stays away fails the turn's stream too.
async fn deliver(client: &Client, id: &str, outcome: Outcome) {
    let (began, mut retry_limit) = (Instant::now(), Duration::ZERO);
    while let Err(error) = client.reply(id, outcome.clone()).await
        && error.is_transient()
    {
        retry_limit = retry_limit.max(error.retry_limit());
        if began.elapsed() >= retry_limit {
            return;
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use serde_json::json;

    use super::*;
    use crate::fixture::{FakeDaemon, OUTAGES, Outage};

    fn echo() -> HostTool {
        HostTool::new("echo", "", json!({}), |input: Value| async move {
            assert!(input["panic"].is_null());
            input.get("value").cloned().ok_or("no value")
        })
    }

    #[tokio::test]
    async fn whatever_a_closure_does_becomes_a_reply() {
        let run = |input: Value| call(echo().handler, input.to_string());
        assert_eq!(run(json!({"value": "a \"b\""})).await, Ok("a \"b\"".into()));
        assert_eq!(run(json!({"value": {"a": 1}})).await, Ok("{\"a\":1}".into()));
        assert_eq!(run(json!({})).await, Err("no value".into()));
        assert_eq!(run(json!({"panic": 1})).await, Err("the client's code panicked".into()));
        assert!(run(json!({"value": "x".repeat(REPLY_LIMIT)})).await.is_ok());
        assert!(run(json!({"value": "x".repeat(REPLY_LIMIT + 1)})).await.is_err());
    }

    #[test]
    fn a_tool_is_declared_for_the_agent_that_it_names() {
        let with = |name: &str, options| SessionOptions {
            agents: vec![v1::SubAgent { name: name.into(), options, ..Default::default() }],
            ..Default::default()
        };
        let declared = |agent: &str| {
            let host = Callbacks { tools: vec![echo().of_agent(agent)], ..Callbacks::default() };
            host.declared_in(with("a", Some(with("b", None))))
        };
        let owner = SessionOptions { tools: vec![echo().tool], ..Default::default() };
        assert_eq!(declared("a/b").unwrap(), with("a", Some(with("b", Some(owner)))));
        assert_eq!(declared("").unwrap().tools, [echo().tool]);
        assert!(matches!(declared("b"), Err(Error::Invalid(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_is_sent_again_for_10_seconds_or_60_after_unreachable() {
        for (faults, is_outlasted) in OUTAGES {
            let (outage, taken) = (Outage::of(faults), Arc::new(Mutex::new(Vec::new())));
            let take = taken.clone();
            let fake = FakeDaemon::start(move |request: v1::ReplyRequest| {
                outage.check()?;
                take.lock().unwrap().push(request.text);
                Ok(vec![Ok(())])
            });
            let fake = fake.await;
            deliver(&fake.client, "id", Ok("text".into())).await;
            let expected = Vec::from_iter(is_outlasted.then_some("text"));
            assert_eq!(*taken.lock().unwrap(), expected, "{faults:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_turn_runs_64_tools_at_once() {
        let fake = FakeDaemon::start(|_: v1::ReplyRequest| Ok(vec![Ok(())])).await;
        let (begun, ends) = (Arc::new(Mutex::new(0)), Arc::new(Semaphore::new(0)));
        let shared = (begun.clone(), ends.clone());
        let tool = HostTool::new("wait", "", json!({}), move |_: Value| {
            let (begun, ends) = shared.clone();
            *begun.lock().unwrap() += 1;
            async move { ends.acquire().await.map(|permit| permit.forget()) }
        });
        let host = Callbacks { tools: vec![tool], ..Callbacks::default() };
        let mut runner = CallbackRunner::new(fake.client.clone(), host, None);
        let call =
            ToolRequest { name: "wait".into(), input_json: "{}".into(), ..Default::default() };
        let event = Event { kind: Some(Kind::ToolRequest(call)), ..Default::default() };
        (0..65).for_each(|_| runner.handle(&event));
        for expected in [64, 65] {
            sleep(Duration::from_secs(1)).await;
            assert_eq!(*begun.lock().unwrap(), expected);
            ends.add_permits(1);
        }
    }
}
