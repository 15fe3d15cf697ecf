//! Starts the agent's process in a sandbox that has been built.

use std::sync::Arc;

use cavvy_sandbox::{Command, Control};

use crate::harness::{
    AgentProcess, GeneratedFile, InterfaceLink, InterfaceProcesses, RuntimeConfig,
};
use crate::plan::AgentLaunch;
use crate::request::{Reason, Refusal};

/// All that the agent's process starts from.
pub struct AgentStart<'a> {
    pub launch: &'a AgentLaunch,
    /// The launch's setup, with its paths as this sandbox has them.
    pub setup: Arc<RuntimeConfig>,
    pub command: Command,
    pub generated_file: Option<GeneratedFile>,
    pub conversation: Option<String>,
    pub interface: Option<InterfaceLink>,
}

impl AgentStart<'_> {
    pub async fn run(self, sandbox: Control) -> Result<AgentProcess, Refusal> {
        let Self { launch, setup, command, generated_file, conversation, interface } = self;
        let (harness, name) = (&launch.harness, &launch.harness.name);
        if let Some(generated_file) = generated_file {
            generated_file.run(&sandbox, &command, &launch.setup).await.map_err(|cause| {
                let message = format!("cannot set {name} up so that its tool calls can be judged: {cause}; run `cavvy install {name}` for the tested version");
                Refusal::new(Reason::CapabilityUnsupported, message)
            })?;
        }
        if let Some((link, driver)) = interface.zip(harness.interface) {
            let processes = InterfaceProcesses { link, sandbox, setup, command };
            return Ok(AgentProcess::with_interface(harness, driver, processes, conversation));
        }
        let process = sandbox.spawn_private(command).await.map_err(|error| {
            let path = launch.program.on_host.display();
            let message = format!(
                "{name} at {path} does not start in the sandbox: {error}; set `command` under \
                 [harnesses.{name}] to its native program, or to one from `cavvy install {name}`"
            );
            Refusal::new(Reason::RuntimeNotFound, message)
        })?;
        Ok(AgentProcess::supervise(harness, process, sandbox, setup, conversation))
    }
}
