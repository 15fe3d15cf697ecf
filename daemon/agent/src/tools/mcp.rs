//! A client for the tools of an MCP server: the gateway's over HTTP, or a program's over pipes.

use std::path::Path;
use std::process::Stdio;

use cavvy_wire::ToolSpec;
use cavvy_wire::json::{list, string};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};

use super::{ToolOutput, cut};
use crate::gateway;
use crate::protocol::Server;

const PROTOCOL: &str = "2025-06-18";
const MAX_LINE: u64 = 32 << 20;
/// The most pages of one server's list of tools.
const MAX_PAGES: usize = 100;
const MAX_ERROR: usize = 2000;

/// A connection to one MCP server.
pub struct Client {
    transport: Transport,
    requests: u64,
    initialized: bool,
}

enum Transport {
    /// The gateway's URL, and the server's path there.
    Gateway(String, String),
    Pipes(ChildStdin, BufReader<ChildStdout>),
}

impl Client {
    fn new(transport: Transport) -> Self {
        Self { transport, requests: 0, initialized: false }
    }

    pub fn of_gateway(url: &str, path: String) -> Self {
        Self::new(Transport::Gateway(url.into(), path))
    }

    /// The server lives as long as the sandbox.
    pub fn spawn(server: &Server, workdir: &Path) -> Result<Self, String> {
        let mut command = Command::new(&server.command);
        command.args(&server.args).envs(&server.env).current_dir(workdir);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let child = child.map_err(|error| format!("cannot run {}: {error}", server.command))?;
        let (stdin, stdout) = child.stdin.zip(child.stdout).expect("both are piped");
        Ok(Self::new(Transport::Pipes(stdin, BufReader::new(stdout))))
    }

    pub async fn tools(&mut self) -> Result<Vec<ToolSpec>, String> {
        if !self.initialized {
            let client = json!({"name": "cavvy", "version": crate::VERSION});
            let hello =
                json!({"protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": client});
            let server = self.request("initialize", hello).await?;
            self.transport
                .send(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))
                .await?;
            self.initialized = true;
            let offers = &server["capabilities"];
            if offers["tools"].is_null()
                && offers.as_object().is_some_and(|others| !others.is_empty())
            {
                return Ok(Vec::new());
            }
        }
        let (mut tools, mut params) = (Vec::new(), json!({}));
        for _ in 0..MAX_PAGES {
            let page = self.request("tools/list", params).await?;
            tools.extend(list(&page["tools"]).filter_map(tool));
            match page["nextCursor"].as_str().filter(|cursor| !cursor.is_empty()) {
                Some(cursor) => params = json!({"cursor": cursor}),
                None => return Ok(tools),
            }
        }
        Err(format!("its list of tools has more than {MAX_PAGES} pages"))
    }

    /// Waits for as long as the tool takes.
    pub async fn call(&mut self, name: &str, arguments: Value) -> ToolOutput {
        match self.request("tools/call", json!({"name": name, "arguments": arguments})).await {
            Ok(result) if result["isError"] == true => ToolOutput::failure(text(&result)),
            Ok(result) => ToolOutput::success(text(&result)),
            Err(error) => ToolOutput::failure(format!("The tool failed: {error}")),
        }
    }

    async fn request(&mut self, method: &str, params: Value) -> Result<Value, String> {
        self.requests += 1;
        let id = self.requests;
        let request = json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params});
        let mut reply = match self.transport.send(&request).await? {
            Some(reply) => reply,
            None => self.transport.receive(id).await?,
        };
        match &reply["error"] {
            Value::Null => {
                reply.get_mut("result").map(Value::take).ok_or("its reply has no result".into())
            }
            error => {
                Err(error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned))
            }
        }
    }
}

impl Transport {
    /// Returns the reply, if it comes with the sending.
    async fn send(&mut self, message: &Value) -> Result<Option<Value>, String> {
        match self {
            Self::Gateway(url, path) => {
                let response =
                    gateway::post(url, path, &[("mcp-protocol-version", PROTOCOL)], message)
                        .await?;
                let (status, body) = (response.status, response.text().await?);
                if !status.is_success() {
                    return Err(format!(
                        "the gateway answered {status}: {}",
                        cut::to(&body, MAX_ERROR)
                    ));
                }
                Ok(serde_json::from_str(&body).ok())
            }
            Self::Pipes(stdin, _) => {
                stdin.write_all(format!("{message}\n").as_bytes()).await.map_err(|_| GONE)?;
                Ok(None)
            }
        }
    }

    async fn receive(&mut self, id: u64) -> Result<Value, String> {
        loop {
            let Self::Pipes(_, stdout) = self else { return Err("its reply is not JSON".into()) };
            let mut line = Vec::new();
            match stdout.take(MAX_LINE + 1).read_until(b'\n', &mut line).await {
                Ok(0) | Err(_) => return Err(GONE.into()),
                Ok(length) if length as u64 > MAX_LINE && !line.ends_with(b"\n") => {
                    return Err(format!("its reply is larger than {} MiB", MAX_LINE >> 20));
                }
                Ok(_) => {}
            }
            // Servers print logs here too, against the rules.
            let message: Value = serde_json::from_slice(&line).unwrap_or_default();
            let (field, answer) = match message["method"].as_str() {
                None if message["id"] == id => return Ok(message),
                Some("ping") => ("result", json!({})),
                Some(_) => {
                    ("error", json!({"code": -32601, "message": "this client has no such method"}))
                }
                None => continue,
            };
            if !message["id"].is_null() {
                self.send(&json!({"jsonrpc": "2.0", "id": message["id"], field: answer})).await?;
            }
        }
    }
}

const GONE: &str = "the server has exited";

fn tool(listed: &Value) -> Option<ToolSpec> {
    // Providers insist on both of these.
    let mut schema = listed["inputSchema"].as_object().cloned().unwrap_or_default();
    schema.entry("type").or_insert(json!("object"));
    schema.entry("properties").or_insert(json!({}));
    Some(ToolSpec {
        name: listed["name"].as_str()?.into(),
        description: string(&listed["description"]),
        input_schema: schema.into(),
    })
}

fn text(result: &Value) -> String {
    let part = |part: &Value| {
        let text = [&part["text"], &part["resource"]["text"], &part["uri"]]
            .into_iter()
            .find_map(Value::as_str);
        let kind = part["type"].as_str().unwrap_or("unknown");
        text.map_or_else(|| format!("[{kind} content, which cannot be shown]"), str::to_owned)
    };
    let parts: Vec<_> = list(&result["content"]).map(part).collect();
    match &result["structuredContent"] {
        structured if parts.is_empty() && !structured.is_null() => structured.to_string(),
        _ => parts.join("\n"),
    }
}
