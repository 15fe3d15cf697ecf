//! Agents that have a descriptor in place of code, and speak the Agent Client Protocol.

/// On the agents whose descriptors are shipped.
macro_rules! on_every_shipped_agent {
    ($test:ident) => {
        cases!($test: gemini(AcpAgent::Gemini), qwen(AcpAgent::Qwen), pi(AcpAgent::Pi));
    };
}

mod conformance;
mod descriptors;
mod faults;
mod features;
mod habits;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use cavvy_tests::fixture::{AcpAgent, Cli, Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Request};
use serde_json::Value;

const MODEL: &str = "openai/gpt-5.5";
const SUMMARY: &str = "<state_snapshot>A summary.</state_snapshot>";

fn call(name: &str, input: Value) -> Reply {
    Reply::of([Item::call(name, input)])
}

/// A world with one harness, whose requests for titles and summaries take no reply of the script.
struct Stage {
    world: World,
    harness: &'static str,
    model: &'static str,
    script: Arc<Mutex<VecDeque<Reply>>>,
}

impl Stage {
    fn of_runtime(runtime: Runtime) -> Self {
        Self::new(World::with(runtime, User::Unprivileged), runtime.name(), runtime.model())
    }

    fn of(agent: AcpAgent) -> Self {
        let mut world = World::new(User::Unprivileged);
        world.install_agent(agent);
        world.configure(agent.config());
        world.start();
        Self::new(world, agent.name(), MODEL)
    }

    fn new(world: World, harness: &'static str, model: &'static str) -> Self {
        let script = Arc::new(Mutex::new(VecDeque::new()));
        let replies = script.clone();
        world.model.respond(move |request| match request.tools().is_empty() {
            true => Reply::text(SUMMARY),
            false => replies.lock().unwrap().pop_front().unwrap_or_else(Reply::exhausted),
        });
        Self { world, harness, model, script }
    }

    /// Replaces the replies that are left.
    fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        *self.script.lock().unwrap() = replies.into_iter().collect();
    }

    fn run(&self, prompt: &str) -> Cli {
        self.world
            .cavvy(["run", "--harness", self.harness, "--model", self.model])
            .operands([prompt])
    }

    /// The latest request of the conversation.
    fn last_request(&self) -> Request {
        self.world.model.requests().into_iter().rfind(|it| !it.tools().is_empty()).unwrap()
    }
}
