//! The tools that the model is offered: the agent's own, the host's and those of MCP servers.

mod bash;
pub mod cut;
mod edit;
mod file;
mod mcp;
mod own;
mod read;
mod search;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_limits;

use std::path::PathBuf;
use std::time::Duration;

use cavvy_wire::ToolSpec;
use futures_util::future::join_all;
use serde_json::Value;

use self::mcp::Client;
pub use self::own::TOOLS;
use crate::protocol::Settings;

/// How long the MCP servers get to start and to list their tools. It is less than the daemon's
/// usual limit on a runtime's silence, so that the turn goes on without them.
const START_LIMIT: Duration = Duration::from_secs(30);
/// The longest name that every provider takes.
const MAX_NAME: usize = 64;

/// The result of a tool call.
#[derive(Debug, PartialEq, Eq)]
pub struct ToolOutput {
    pub output: String,
    pub is_error: bool,
    /// The tool itself failed, which a command that exits with an error has not.
    pub failed: bool,
}

impl ToolOutput {
    pub fn success(output: String) -> Self {
        Self { output, is_error: false, failed: false }
    }

    pub fn failure(output: String) -> Self {
        Self { output, is_error: true, failed: true }
    }
}

/// The tools of a conversation, and the servers that run them.
pub struct ToolSet {
    workdir: PathBuf,
    /// With the host's last.
    offered: Vec<ToolSpec>,
    /// Who runs each tool that is offered.
    runners: Vec<Runner>,
    servers: Vec<Client>,
    /// The name of each server that did not start, and why.
    pub failures: Vec<(String, String)>,
    host: Option<Client>,
}

#[derive(PartialEq)]
enum Runner {
    Own,
    /// A place in `servers`, and the tool's name there.
    Server(usize, String),
    Host,
}

impl ToolSet {
    pub async fn start(settings: &Settings) -> Result<Self, String> {
        let mut tool_set = Self {
            workdir: settings.workdir.clone(),
            offered: Vec::new(),
            runners: Vec::new(),
            servers: Vec::new(),
            failures: Vec::new(),
            host: settings.host_tools.then(|| Client::of_gateway(&settings.gateway, "/mcp".into())),
        };
        let is_enabled = |tool: &ToolSpec| !settings.disable_tools.contains(&tool.name);
        for tool in own::describe().into_iter().filter(is_enabled) {
            tool_set.offer(tool, Runner::Own)?;
        }
        // All start at once, so that one which hangs takes no time from the others.
        let starts = settings.mcp_servers.values().map(|server| async {
            let mut client = Client::spawn(server, &settings.workdir)?;
            let listed = tokio::time::timeout(START_LIMIT, client.tools()).await;
            let tools = listed.map_err(|_| format!("it listed no tools in {START_LIMIT:?}"))??;
            Ok::<_, String>((client, tools))
        });
        for (name, started) in settings.mcp_servers.keys().zip(join_all(starts).await) {
            match started {
                Ok((client, tools)) => tool_set.add_server(name, client, tools)?,
                Err(reason) => tool_set.failures.push((name.clone(), reason)),
            }
        }
        for name in &settings.gateway_servers {
            let mut client = Client::of_gateway(&settings.gateway, format!("/mcp/{name}"));
            let tools = client.tools().await?;
            tool_set.add_server(name, client, tools)?;
        }
        Ok(tool_set)
    }

    fn add_server(
        &mut self,
        server: &str,
        client: Client,
        tools: Vec<ToolSpec>,
    ) -> Result<(), String> {
        for tool in tools {
            let runner = Runner::Server(self.servers.len(), tool.name.clone());
            let name = self.free_name(server, &tool.name);
            self.offer(ToolSpec { name, ..tool }, runner)?;
        }
        self.servers.push(client);
        Ok(())
    }

    /// The host's tools can differ from one turn to the next.
    pub async fn list_host_tools(&mut self) -> Result<(), String> {
        let Some(host) = &mut self.host else { return Ok(()) };
        let tools =
            host.tools().await.map_err(|why| format!("cannot list the host's tools: {why}"))?;
        self.runners.retain(|runner| *runner != Runner::Host);
        self.offered.truncate(self.runners.len());
        tools.into_iter().try_for_each(|tool| self.offer(tool, Runner::Host))
    }

    pub fn offered(&self) -> &[ToolSpec] {
        &self.offered
    }

    /// `input` is the arguments, or what is wrong with them.
    pub async fn run(&mut self, name: &str, input: Result<Value, String>) -> ToolOutput {
        let runner = self.place(name).map(|place| &self.runners[place]);
        let mut outcome = match (runner, input, &mut self.host) {
            (Some(_), Err(problem), _) => ToolOutput::failure(problem),
            (Some(Runner::Own), Ok(input), _) => own::run(name, input, &self.workdir).await,
            (Some(Runner::Server(place, name)), Ok(input), _) => {
                self.servers[*place].call(name, input).await
            }
            (Some(Runner::Host), Ok(input), Some(host)) => host.call(name, input).await,
            (None | Some(Runner::Host), ..) => {
                let names: Vec<_> = self.offered.iter().map(|tool| tool.name.as_str()).collect();
                ToolOutput::failure(format!(
                    "There is no tool named {name:?}. The tools are: {}.",
                    names.join(", ")
                ))
            }
        };
        // Some providers refuse an empty result.
        outcome.output = match outcome.output.as_str() {
            "" => "[no output]".into(),
            output => cut::to(output, cut::MAX_RESULT),
        };
        outcome
    }

    fn place(&self, name: &str) -> Option<usize> {
        self.offered.iter().position(|tool| tool.name == name)
    }

    fn offer(&mut self, tool: ToolSpec, runner: Runner) -> Result<(), String> {
        if self.place(&tool.name).is_some() {
            return Err(format!(
                "two tools are named {:?}; rename the host's, or disable the other",
                tool.name
            ));
        }
        self.offered.push(tool);
        self.runners.push(runner);
        Ok(())
    }

    /// `mcp__SERVER__TOOL`, changed as far as providers need it to be.
    fn free_name(&self, server: &str, tool: &str) -> String {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let wanted: String = format!("mcp__{server}__{tool}").chars().map(plain).collect();
        let with =
            |end: String| format!("{}{end}", &wanted[..wanted.len().min(MAX_NAME - end.len())]);
        let ends = [String::new()].into_iter().chain((2u64..).map(|number| format!("_{number}")));
        ends.map(with)
            .find(|name| self.place(name).is_none())
            .expect("the numbers outlast the tools")
    }
}
