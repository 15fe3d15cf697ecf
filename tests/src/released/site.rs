//! A hub, a runner and a client, each on a [`Machine`] of its own.

use std::path::Path;

use serde_json::Value;

use super::{HOME, Machine};
use crate::fixture::{Cli, FLEET_MODEL, User, eventually};

pub struct Site {
    pub client: Machine,
    pub runner: Machine,
    pub hub: Machine,
    url: String,
    pub(super) token: String,
}

impl Site {
    /// A new hub, which the runner `first` has joined. Also returns the token that it joined with.
    pub(super) fn new(binaries: &Path, config: &str) -> (Self, String) {
        let [hub, runner, client] = [(); 3].map(|()| Machine::new(User::Unprivileged, binaries));
        let site = Self::start(hub, runner, client, config);
        site.client.world.write("../ca.pem", site.operator("token ca"));
        let token = site.operator("token create client");
        let mut site = site.with_token(token);
        let join = site.operator("token join");
        site.start_runner("first", &["--join", &join, "--name", "first"]);
        (site, join)
    }

    /// Starts the hub on a free port. `config` goes on from its `[hub]` table.
    pub(super) fn start(mut hub: Machine, runner: Machine, client: Machine, config: &str) -> Self {
        hub.start_with(&["hub", "--listen", "127.0.0.1:0"], &format!("[hub]\n{config}"));
        Self { url: hub.url(), client, runner, hub, token: String::new() }
    }

    pub(super) fn with_token(self, token: String) -> Self {
        Self { token, ..self }
    }

    /// Starts the runner, which dials only this hub, and waits until it is online under this name.
    #[track_caller]
    pub fn start_runner(&mut self, name: &str, arguments: &[&str]) {
        let config = format!(
            "runner.hubs = ['{}']\nrunner.labels = {{ team = 'tools' }}\n\
             [defaults]\nharness = 'builtin'\nmodel = '{FLEET_MODEL}'",
            self.url
        );
        self.runner.start_with(arguments, &config);
        eventually("the runner is online", || {
            std::thread::sleep(std::time::Duration::from_millis(50));
            self.json("runners").iter().any(|it| it["name"] == name && it["state"] == "online")
        });
    }

    /// What a command at the hub's socket prints.
    #[track_caller]
    pub fn operator(&self, words: &str) -> String {
        self.hub.cavvy("project", words).output().exited(0).out().trim_end().to_owned()
    }

    /// The client's CLI, in its workdir, with the hub as its server.
    pub fn cavvy(&self, words: &str) -> Cli {
        let cli = self.client.cavvy("project", words).env("CAVVY_SERVER", &self.url);
        cli.env("CAVVY_TOKEN", &self.token).env("CAVVY_CA_CERT", format!("{HOME}/ca.pem"))
    }

    /// What a command of the client's that has to succeed prints under `--json`.
    #[track_caller]
    pub fn json(&self, words: &str) -> Vec<Value> {
        self.cavvy(words).json().output().exited(0).json()
    }
}
