//! What a release stored and printed, pinned as files, so that later versions can be tried on it.
//!
//! [`pin`] makes the files with a release's binaries, and [`Release`] reads them.

mod machine;
mod pin;
mod site;
mod tour;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use machine::{HOME, Machine};
pub use pin::{CODE_WORD, pin};
pub use site::Site;
pub use tour::{Step, tour};

use crate::fixture::{User, cache};

/// The file of [`Step`]s, one on each line.
const OUTPUT: &str = "output.jsonl";
/// Where a home has its [`Record`].
const RECORD: &str = "pinned/record.json";

/// The folder of one release's files.
pub struct Release(PathBuf);

/// What the release's user saw, for the tests to compare with.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// By the name of the workdir, which is in the home.
    pub sessions: BTreeMap<String, Session>,
    /// The secrets, by name.
    pub tokens: BTreeMap<String, String>,
    /// From `token ls`.
    pub listed_tokens: Vec<Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    /// The [listing](Machine::listing) of the files before the last turn.
    pub before: String,
    /// The same after it, or after the apply that is still to come.
    pub after: String,
    /// From `show`, `log` and `diff`. They are empty if the last turn has not ended.
    pub shown: Vec<Value>,
    pub log: Vec<Value>,
    pub diff: Vec<Value>,
}

impl Release {
    pub fn all() -> Vec<Self> {
        let folders = std::fs::read_dir(folder()).expect("the checkout has the pinned releases");
        let all: Vec<_> = folders.map(|entry| Self(entry.expect("it is listed").path())).collect();
        assert!(!all.is_empty(), "no release is pinned");
        all
    }

    /// A machine as the release left it, with this build's binaries and no daemon running.
    pub fn machine(&self, name: &str, user: User) -> Machine {
        let archive = self.archive(name);
        eprintln!("Unpacking {}", archive.display());
        let machine = Machine::new(user, cache::binaries());
        machine.unpack(&archive);
        machine
    }

    /// The hub, its runner and its client. Only the hub is running.
    pub fn site(&self) -> Site {
        let [hub, runner, client] =
            ["hub", "runner", "client"].map(|name| self.machine(name, User::Unprivileged));
        let token = client.record().tokens["client"].clone();
        Site::start(hub, runner, client, "").with_token(token)
    }

    /// What the release printed on the [`tour`].
    pub fn output(&self) -> Vec<Step> {
        let text = std::fs::read_to_string(self.0.join(OUTPUT)).expect("a release has its output");
        text.lines().map(|line| serde_json::from_str(line).expect("a line is a step")).collect()
    }

    fn archive(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.tar.xz"))
    }
}

/// The folder of this build's `cavvy` and `cavvyd`.
pub fn current_binaries() -> &'static Path {
    cache::binaries()
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("pinned")
}
