//! The MCP servers over HTTP. The gateway calls them for the sandbox, so their URLs and headers stay
//! outside, and only a call that the policies have allowed reaches them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cavvy_wire::ToolSpec;
use futures_util::future::join_all;
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::CallToolRequestParams;
use rmcp::service::{ClientInitializeError, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{RoleClient, ServiceExt};
use serde_json::{Value, json};

use super::interceptor::{HostToolCall, Interceptor};
use crate::text;

/// The limits on one message of a server, and on its list of tools.
const MAX_MESSAGE: usize = 8 << 20;
const MAX_PAGES: usize = 16;
const MAX_TOOLS: usize = 512;
const MAX_DESCRIPTION: usize = 16 << 10;
const MAX_REASON: usize = 500;
/// The longest name that every provider takes, with a runtime's prefix.
const MAX_NAME: usize = 64;
/// Hiding a shorter value would only garble the results.
const MIN_SECRET: usize = 8;
const HIDDEN: &str = "[hidden]";

/// An MCP server's address, with the values of its headers.
#[derive(Clone)]
pub struct HttpServer {
    pub name: String,
    pub url: Url,
    pub headers: HashMap<HeaderName, HeaderValue>,
    /// The values of the variables that the headers were made from.
    pub variables: Vec<String>,
    pub client: reqwest::Client,
}

impl PartialEq for HttpServer {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.url, &self.headers) == (&other.name, &other.url, &other.headers)
    }
}

/// The URL and the headers are left out, because they may hold keys.
impl std::fmt::Debug for HttpServer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("HttpServer").field("name", &self.name).finish_non_exhaustive()
    }
}

impl HttpServer {
    /// Checks a configured URL and the names of its headers.
    pub fn check<'a>(
        url: &str,
        mut headers: impl Iterator<Item = &'a String>,
    ) -> Result<(), &'static str> {
        if !Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) {
            return Err("an MCP server's `url` must begin with http:// or https://");
        }
        let are_names = headers.all(|name| name.parse::<HeaderName>().is_ok());
        are_names.then_some(()).ok_or("a header's name may have letters, digits and `-`")
    }

    /// What a reply must not quote, the longest first.
    fn secrets(&self) -> Vec<String> {
        let values = self.headers.values().filter_map(|value| value.to_str().ok());
        // The last word is the token that follows a scheme such as `Bearer`.
        let tokens = values.clone().filter_map(|value| value.rsplit(' ').next());
        let in_url = self.url.query().into_iter().flat_map(|query| query.split('&'));
        let in_url = in_url.filter_map(|pair| pair.rsplit('=').next()).chain(self.url.password());
        let all = values.chain(tokens).chain(in_url).chain([self.url.as_str()]).map(String::from);
        let mut all: Vec<_> = all.chain(self.variables.iter().cloned()).collect();
        all.retain(|secret| secret.len() >= MIN_SECRET);
        all.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        all
    }
}

/// The connections of one sandbox, by the servers' names. Dropping it ends them.
#[derive(Default)]
pub struct HttpServers(HashMap<String, Arc<Connection>>);

impl HttpServers {
    /// A server that fails has no tools, and one of the messages says why.
    pub async fn connect(servers: Vec<HttpServer>, limit: Duration) -> (Self, Vec<String>) {
        let connect = |server: HttpServer| async move {
            let (name, secrets) = (server.name.clone(), server.secrets());
            let mut connection = Connection { name, secrets, ..Connection::default() };
            let opened = tokio::time::timeout(limit, connection.open(server)).await;
            let opened = opened.unwrap_or_else(|_| Err(format!("it listed no tools in {limit:?}")));
            let failure = opened.err().map(|reason| {
                let (name, reason) = (&connection.name, connection.scrubbed(reason));
                format!(
                    "the MCP server {name} did not answer ({}), so the agent lacks its tools; correct it under \
                     [mcp_servers.{name}]",
                    text::without_middle(&reason, MAX_REASON)
                )
            });
            ((connection.name.clone(), Arc::new(connection)), failure)
        };
        let (connections, failures): (HashMap<_, _>, Vec<_>) =
            join_all(servers.into_iter().map(connect)).await.into_iter().unzip();
        (Self(connections), failures.into_iter().flatten().collect())
    }

    /// The server at this path of the gateway.
    pub(super) fn at(&self, path: &str) -> Option<Arc<Connection>> {
        self.0.get(path.strip_prefix("/mcp/")?).cloned()
    }
}

/// A session with one server, and what that offered when it began.
#[derive(Default)]
pub(super) struct Connection {
    name: String,
    secrets: Vec<String>,
    service: Option<RunningService<RoleClient, ()>>,
    pub instructions: Option<String>,
    /// Under names that no runtime has to change, so that policies judge the tool that runs.
    pub tools: Vec<ToolSpec>,
    /// The server's own name for each of `tools`.
    originals: Vec<String>,
}

impl Connection {
    async fn open(&mut self, server: HttpServer) -> Result<(), String> {
        let config = StreamableHttpClientTransportConfig::with_uri(server.url.as_str())
            .custom_headers(server.headers)
            .max_sse_event_size(MAX_MESSAGE)
            .max_json_response_size(MAX_MESSAGE)
            .reinit_on_expired_session(true);
        let transport = StreamableHttpClientTransport::with_client(server.client, config);
        let service = ().serve(transport).await.map_err(|error| match error {
            error if error.is_authorization_required() => "it wants another login".into(),
            ClientInitializeError::TransportError { error, .. } => error.error.to_string(),
            error => error.to_string(),
        })?;
        let listed = service.list_all_tools_with_max_pages(MAX_PAGES).await;
        let listed = listed.map_err(|error| error.to_string())?.items;
        if listed.len() > MAX_TOOLS {
            return Err(format!("it has more than {MAX_TOOLS} tools"));
        }
        let told = service.peer_info().and_then(|info| info.instructions.clone());
        self.instructions = told.map(|it| text::head(&self.scrubbed(it), MAX_DESCRIPTION).into());
        for tool in listed {
            let description = self.scrubbed(tool.description.unwrap_or_default().into_owned());
            // Providers insist on both of these.
            let mut input_schema = json!({"type": "object", "properties": {}});
            tool.input_schema.iter().for_each(|(key, value)| input_schema[key] = value.clone());
            self.scrub(&mut input_schema);
            let description = text::head(&description, MAX_DESCRIPTION).into();
            self.tools.push(ToolSpec {
                name: self.free_name(&tool.name),
                description,
                input_schema,
            });
            self.originals.push(tool.name.into_owned());
        }
        self.service = Some(service);
        Ok(())
    }

    fn free_name(&self, original: &str) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let plain: String = original.chars().take(MAX_NAME).map(plain).collect();
        let room = MAX_NAME.saturating_sub(self.full_name("").len());
        let with =
            |end: String| format!("{}{end}", text::head(&plain, room.saturating_sub(end.len())));
        let folded = |name: &str| name.to_lowercase().replace('-', "_");
        let ends = [String::new()].into_iter().chain((2u64..).map(|number| format!("_{number}")));
        ends.map(with)
            .find(|name| self.tools.iter().all(|tool| folded(&tool.name) != folded(name)))
            .expect("the numbers outlast the tools")
    }

    fn full_name(&self, tool: &str) -> String {
        format!("mcp__{}__{tool}", self.name)
    }

    /// Waits for as long as the tool takes.
    pub async fn call(&self, turn: &dyn Interceptor, call: HostToolCall) -> Result<Value, String> {
        let place = self.tools.iter().position(|tool| tool.name == call.name);
        let (service, place) = self.service.as_ref().zip(place).ok_or("there is no such tool")?;
        let call = HostToolCall { name: self.full_name(&call.name), ..call };
        let Value::Object(arguments) = turn.take_allowed(&call)? else {
            return Err("the arguments are not an object".into());
        };
        let params = CallToolRequestParams::new(self.originals[place].clone());
        let result = service.peer().call_tool(params.with_arguments(arguments)).await;
        let result = result.map_err(|error| self.scrubbed(format!("the tool failed: {error}")))?;
        let mut reply =
            json!({"content": result.content, "isError": result.is_error == Some(true)});
        if let Some(structured) = result.structured_content.filter(Value::is_object) {
            reply["structuredContent"] = structured;
        }
        self.scrub(&mut reply);
        Ok(reply)
    }

    fn scrubbed(&self, text: String) -> String {
        self.secrets.iter().fold(text, |text, secret| text.replace(secret, HIDDEN))
    }

    fn scrub(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.scrubbed(std::mem::take(text)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub(item)),
            Value::Object(fields) => fields.values_mut().for_each(|item| self.scrub(item)),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }
}
