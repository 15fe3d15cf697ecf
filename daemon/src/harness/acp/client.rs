//! The client's side of the protocol: JSON-RPC, with one message on each line.
//!
//! An agent is offered no files and no terminal, and its requests for permission are granted, since
//! the gateway has judged each call before the agent saw it.

use std::sync::Arc;

use cavvy_wire::json::{list, string};
use serde_json::{Value, json};

use super::descriptor::HarnessConfig;
use super::launch::listed_servers;
use crate::harness::driver::DriverIo;
use crate::harness::{Fault, Order, Report};
use crate::request::Prompt;
use crate::text;

const VERSION: u64 = 1;
const CLOSE: &str = "session/close";
const NO_SUCH_METHOD: i64 = -32601;
const LOGIN_REQUIRED: i64 = -32000;
const MAX_CAUSE: usize = 2000;
const NO_COMPACTION: &str = "the conversation does not fit the model's context window, and this \
    agent cannot be told to summarise it; start a new session, or choose a model with a larger window";

/// The answer to a request: its result, or its error as words.
type Outcome = Result<Value, String>;

struct Client {
    io: DriverIo,
    requests: u64,
    session: String,
}

/// Whether the agent's updates are reported during a request.
#[derive(Clone, Copy, PartialEq)]
enum Updates {
    Report,
    Drop,
}

pub(super) async fn drive(config: Arc<HarnessConfig>, io: DriverIo) -> Result<(), Fault> {
    let mut client = Client { io, requests: 0, session: String::new() };
    let abilities = client.initialize().await?;
    client.open(&config, &abilities).await?;
    while let Some(order) = client.next_order().await? {
        let outcome = match (order, &config.compact) {
            (Order::Prompt(prompt), _) => client.prompt(&prompt, &abilities).await?,
            (Order::Compact, Some(command)) => client.compact(command).await?,
            (Order::Compact, None) => Err(NO_COMPACTION.into()),
            (Order::Typed { .. }, _) => break,
        };
        client.io.report([Report::Finished(outcome)]).await;
    }
    client.close(&abilities).await
}

impl Client {
    /// Returns the agent's capabilities.
    async fn initialize(&mut self) -> Result<Value, Fault> {
        let about = json!({"name": "cavvy", "version": env!("CARGO_PKG_VERSION")});
        let params =
            json!({"protocolVersion": VERSION, "clientCapabilities": {}, "clientInfo": about});
        let answer = self.request("initialize", params, Updates::Drop).await?;
        let mut answer = answer.map_err(|why| Fault::Other(format!("did not start: {why}")))?;
        match &answer["protocolVersion"] {
            version if *version == VERSION => Ok(answer["agentCapabilities"].take()),
            version => Err(Fault::Other(format!(
                "speaks version {} of the Agent Client Protocol, and cavvy {VERSION}",
                text::sample(&version.to_string())
            ))),
        }
    }

    async fn open(&mut self, config: &HarnessConfig, abilities: &Value) -> Result<(), Fault> {
        let servers = listed_servers(config, &self.io.setup);
        if abilities["mcpCapabilities"]["http"] != true
            && servers.iter().any(|it| it["url"].is_string())
        {
            let why = "takes no MCP server over HTTP, which this session's tools need; give it \
                       ${MCP_SERVERS} in its settings, or use another harness";
            return Err(Fault::Other(why.into()));
        }
        let mut params = json!({"cwd": self.io.setup.cwd, "mcpServers": servers});
        let Some(id) = self.io.conversation.clone() else {
            let answer = self.request("session/new", params, Updates::Drop).await?;
            let failed = |why| Fault::Other(format!("did not begin a conversation: {why}"));
            self.session = string(&answer.map_err(failed)?["sessionId"]);
            self.io.report([Report::Conversation(self.session.clone())]).await;
            return Ok(());
        };
        let method = match abilities["sessionCapabilities"]["resume"] {
            Value::Object(_) => "session/resume",
            _ if abilities["loadSession"] == true => "session/load",
            _ => return Err(Fault::Other("cannot resume a conversation; use `cavvy chat`".into())),
        };
        params["sessionId"] = json!(id);
        self.session = id;
        // Each agent has another code for a conversation that it lacks.
        let Err(why) = self.request(method, params, Updates::Drop).await? else { return Ok(()) };
        let message = format!(
            "the agent did not load its conversation, so check its descriptor's `conversation`: {why}"
        );
        self.io.report([Report::Notice("conversation_not_loaded", message)]).await;
        Err(Fault::MissingConversation)
    }

    /// Lets the agent finish storing its conversation, which some do after they have answered.
    async fn close(mut self, abilities: &Value) -> Result<(), Fault> {
        if abilities["sessionCapabilities"]["close"].is_object() {
            let params = json!({"sessionId": self.session});
            return self.request(CLOSE, params, Updates::Drop).await.map(drop);
        }
        drop(self.io.stdin);
        while self.io.stdout.text().await.is_ok() {}
        Ok(())
    }

    async fn next_order(&mut self) -> Result<Option<Order>, Fault> {
        loop {
            tokio::select! {
                biased;
                message = self.io.stdout.json() => self.serve(&message?, Updates::Drop).await?,
                order = self.io.prompts.recv() => return Ok(order),
            }
        }
    }

    async fn prompt(
        &mut self,
        prompt: &Prompt,
        abilities: &Value,
    ) -> Result<Result<(), String>, Fault> {
        if !prompt.images.is_empty() && abilities["promptCapabilities"]["image"] != true {
            return Ok(Err("it takes no pictures; send the prompt without them".into()));
        }
        // Agents take these for commands of their own, which no policy would judge. They trim
        // white space first, but not a zero-width space.
        let trimmed = prompt
            .text
            .trim_start_matches(|c: char| c <= ' ' || c.is_whitespace() || c == '\u{feff}');
        let guard = if trimmed.starts_with(['/', '!', '$']) { "\u{200b}" } else { "" };
        let text = json!({"type": "text", "text": format!("{guard}{}", prompt.text)});
        let images = (prompt.images.iter())
            .map(|it| json!({"type": "image", "mimeType": it.media_type, "data": it.data}));
        self.io.report([Report::NewMessage]).await;
        self.send_prompt([text].into_iter().chain(images).collect(), Updates::Report).await
    }

    async fn compact(&mut self, command: &str) -> Result<Result<(), String>, Fault> {
        let prompt = json!([{"type": "text", "text": command}]);
        let outcome = self.send_prompt(prompt, Updates::Drop).await?;
        if outcome.as_ref().is_err_and(|why| why.to_lowercase().contains("nothing to compact")) {
            return Ok(Ok(()));
        }
        self.io.report(outcome.is_ok().then_some(Report::Compacted)).await;
        Ok(outcome)
    }

    async fn send_prompt(
        &mut self,
        prompt: Value,
        updates: Updates,
    ) -> Result<Result<(), String>, Fault> {
        let params = json!({"sessionId": self.session, "prompt": prompt});
        let answer = self.request("session/prompt", params, updates).await?;
        Ok(answer.and_then(|answer| match answer["stopReason"].as_str() {
            // The gateway knows whether a reply was cut.
            Some("end_turn" | "max_tokens") => Ok(()),
            _ => Err(format!("it stopped with {}", text::sample(&string(&answer["stopReason"])))),
        }))
    }

    /// Serves the agent until it answers. A prompt is cancelled if the runtime is being stopped, so
    /// that the agent stores what it has.
    async fn request(
        &mut self,
        method: &str,
        params: Value,
        updates: Updates,
    ) -> Result<Outcome, Fault> {
        self.requests += 1;
        self.send(json!({"id": self.requests, "method": method, "params": params})).await?;
        let mut is_cancelled = method == CLOSE;
        loop {
            let mut message = tokio::select! {
                message = self.io.stdout.json() => message?,
                () = self.io.reports.closed(), if !is_cancelled => {
                    if method != "session/prompt" {
                        return Err(Fault::Other("was stopped".into()));
                    }
                    is_cancelled = true;
                    let params = json!({"sessionId": self.session});
                    self.send(json!({"method": "session/cancel", "params": params})).await?;
                    continue;
                }
            };
            // An error without an id is about a request that the agent could not read.
            let is_ours = message["id"] == self.requests
                || (message["id"].is_null() && message["error"].is_object());
            if !is_ours || message["method"].is_string() {
                self.serve(&message, updates).await?;
            } else if message["error"].is_null() {
                return Ok(Ok(message["result"].take()));
            } else if message["error"]["code"] == LOGIN_REQUIRED && method != "session/prompt" {
                return Err(Fault::Other(format!(
                    "asks for a login: {}",
                    login(&message["error"])
                )));
            } else {
                return Ok(Err(cause(&message["error"])));
            }
        }
    }

    /// Handles a message that answers no request of ours.
    async fn serve(&mut self, message: &Value, updates: Updates) -> Result<(), Fault> {
        let (id, params) = (&message["id"], &message["params"]);
        match message["method"].as_str() {
            None if id.is_null() => Err(Fault::Other(format!(
                "printed something that is not the Agent Client Protocol: {}",
                text::sample(&message.to_string())
            ))),
            Some("session/update") if updates == Updates::Report => {
                self.io.report(translate(&self.session, params)).await;
                Ok(())
            }
            Some("session/request_permission") => {
                let of_kind = |kind: &str| list(&params["options"]).find(|it| it["kind"] == kind);
                let outcome = match of_kind("allow_once").or(of_kind("allow_always")) {
                    Some(option) => json!({"outcome": "selected", "optionId": option["optionId"]}),
                    None => json!({"outcome": "cancelled"}),
                };
                self.send(json!({"id": id, "result": {"outcome": outcome}})).await
            }
            Some(_) if !id.is_null() => {
                let error = json!({"code": NO_SUCH_METHOD, "message": "Method not found"});
                self.send(json!({"id": id, "error": error})).await
            }
            _ => Ok(()),
        }
    }

    async fn send(&mut self, mut message: Value) -> Result<(), Fault> {
        message["jsonrpc"] = json!("2.0");
        self.io.send(&message).await
    }
}

/// What a `session/update` says that the gateway does not know better.
pub(in crate::harness) fn translate(session: &str, params: &Value) -> Option<Report> {
    let update = Some(&params["update"]).filter(|_| params["sessionId"] == session)?;
    let text = || update["content"]["text"].as_str().filter(|it| !it.is_empty()).map(String::from);
    let (id, status) = (string(&update["toolCallId"]), &update["status"]);
    match update["sessionUpdate"].as_str()? {
        "agent_message_chunk" => text().map(Report::Text),
        // Gemini CLI puts a thought's subject in bold, even if it has none.
        "agent_thought_chunk" => {
            text().map(|it| Report::Reasoning(it.trim_start_matches("****\n").into()))
        }
        "tool_call" | "tool_call_update" if status == "completed" || status == "failed" => {
            let parts = list(&update["content"]).filter_map(|it| it["content"]["text"].as_str());
            Some(Report::ToolEnded { id, output: parts.collect(), failed: status == "failed" })
        }
        "tool_call" => Some(Report::ToolBegan(id)),
        _ => None,
    }
}

fn cause(error: &Value) -> String {
    if error["code"] == LOGIN_REQUIRED {
        return format!("it asks for a login: {}", login(error));
    }
    words(error)
}

fn login(error: &Value) -> String {
    format!(
        "{}. cavvy adds the key outside the sandbox, so have its descriptor choose a login by API \
         key, with any text as the key",
        words(error).trim_end_matches('.')
    )
}

fn words(error: &Value) -> String {
    let data = &error["data"];
    let details = data.as_str().or(data["details"].as_str()).map(String::from);
    let details = details.or((!data.is_null()).then(|| data.to_string()));
    let details = details.map(|details| format!(": {details}")).unwrap_or_default();
    text::without_middle(&format!("{}{details}", string(&error["message"])), MAX_CAUSE).into()
}
