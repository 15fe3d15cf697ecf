//! The runtimes' own interfaces, on a pseudo-terminal.

mod drivers;
mod turns;

use std::time::Duration;

use cavvy_tests::fixture::{Runtime, Tty, World, eventually};
use cavvy_tests::model::Reply;
use serde_json::Value;

/// An open interface and its session.
struct Open<'a> {
    world: &'a World,
    runtime: Runtime,
    tty: Tty,
    session: String,
}

impl<'a> Open<'a> {
    /// Opens it with a first prompt, and waits for that turn.
    fn new(world: &'a World, runtime: Runtime, options: &[&str]) -> Self {
        world.model.script([Reply::text("First-reply.")]);
        let start = [runtime.name(), "Begin.", "--model", runtime.model()];
        let tty = Tty::of(world.cavvy_on_terminal(start).args(options));
        tty.wait("First-reply.");
        let listed = world.cavvy(["ls"]).json().output().exited(0).json();
        let open =
            Self { world, runtime, tty, session: listed[0]["session"].as_str().unwrap().into() };
        open.turn(1, "done");
        open
    }

    /// Types a line. Enter follows its echo, since it would be taken for a part of a paste.
    fn enter(&mut self, line: &str) {
        let mut text = line;
        if let Some(command) = line.strip_prefix('!') {
            self.tty.send("!");
            self.tty.until("shell mode", |all| all.to_lowercase().contains("shell"));
            text = command;
        }
        self.tty.send(text);
        self.tty.wait(text.trim());
        // For codex only another key, here End, ends a paste.
        let is_codex = self.runtime == Runtime::Codex;
        self.tty.send(if is_codex { "\x1b[F\r" } else { "\r" });
    }

    /// The runtimes ignore Enter for a moment after they have opened a dialog or a conversation.
    fn press_enter_until(&mut self, what: &str, holds: impl Fn(&str) -> bool) {
        eventually(what, || {
            std::thread::sleep(Duration::from_millis(300));
            let is_so = holds(&self.tty.text());
            if !is_so {
                self.tty.send("\r");
            }
            is_so
        });
    }

    /// Reads why a turn has failed, and goes back to the interface.
    fn dismiss(&mut self, cause: &str) {
        self.tty.until(cause, |all| all.contains(cause) && all.contains("Enter goes back"));
        self.tty.send("\r");
        self.tty.wait("Begin.");
    }

    /// Waits for a turn to end in this way, and gives its events.
    #[track_caller]
    fn turn(&self, number: u32, stop_reason: &str) -> Vec<Value> {
        let events = || {
            let mut events = self.world.cavvy(["log", &self.session]).json().output().json();
            events.retain(|event| event["turn"] == number);
            events
        };
        self.tty
            .until(&format!("turn {number}"), |_| events().iter().any(|it| it["type"] == "done"));
        let events = events();
        let done = events.last().unwrap();
        assert_eq!(done["stop_reason"], stop_reason, "{events:#?}\n{}", self.tty.text());
        events
    }
}

/// A field of the events of one type, joined.
fn joined(events: &[Value], kind: &str, field: &str) -> String {
    events.iter().filter(|it| it["type"] == kind).filter_map(|it| it[field].as_str()).collect()
}
