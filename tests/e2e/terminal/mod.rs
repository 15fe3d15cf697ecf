//! The client: what people see and answer on a terminal, chat, the commands that answer and
//! steer, agent files and the library.

mod agent_files;
mod chat;
mod commands;
mod dialogs;
mod interface_commands;
mod library;
mod output;
mod piped;
mod pty;
mod questions;
mod screen;

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::Request;

const BUILTIN: [&str; 4] = ["--harness", "builtin", "--model", "openai/gpt-5.5"];

fn world() -> World {
    World::with(Runtime::Builtin, User::Unprivileged)
}

/// Writes a policy file outside the workdir, and returns its path.
fn policy(world: &World, text: &str) -> String {
    world.write(world.home().join("policy.toml"), text).display().to_string()
}

/// A policy that asks about everything in one phase.
fn ask_on(world: &World, phase: &str) -> String {
    let rest = "name = 'careful'\naction = 'ask'\nreason = 'Somebody should look.'";
    policy(world, &format!("[[policy]]\non = ['{phase}']\n{rest}"))
}

/// The text of the last message in a request to the model.
fn last_message(request: &Request) -> String {
    let list = request.body["messages"].as_array().or(request.body["input"].as_array());
    list.and_then(|list| list.last()).expect("a request has messages").to_string()
}
