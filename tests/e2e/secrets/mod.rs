//! Secrets are hidden by default, and stay out of diffs, exports and uploads even if they are shown.

mod canaries;
mod elsewhere;
mod workdir;

use std::path::Path;

use cavvy_tests::fixture::{Cli, User, World};
use cavvy_tests::model::quote;

/// Every secret holds this. The brackets keep a search from finding itself.
const CANARY: &str = "c4n4ry0f7Xq";
const PATTERN: &str = "'[c]4n4ry0f7Xq'";

/// Runs a script as the user. `put PATH LINE…` writes a file, and `key PATH` a private key. `$C` is the canary.
#[track_caller]
fn arrange(world: &World, script: &str) -> String {
    world.shell(&format!(
        r#"C={CANARY}
        put() {{ mkdir -p "$(dirname "$1")"; file=$1; shift; printf '%s\n' "$@" > "$file"; }}
        key() {{ put "$1" '-----BEGIN PRIVATE KEY-----' $C '-----END PRIVATE KEY-----'; }}
        {script}"#
    ))
}

/// A repository that ignores its `.env`.
fn project(user: User) -> World {
    let world = World::started(user);
    arrange(&world, "put .gitignore .env data/; put src/main.py 'print(1)'");
    world.commit_all();
    arrange(&world, "put .env PORT=3000 API_KEY=$C");
    world
}

#[track_caller]
fn out(command: Cli) -> String {
    command.output().exited(0).out()
}

/// The files beneath a path that hold the canary.
fn holders(world: &World, path: &Path) -> String {
    let path = quote(path.to_str().unwrap());
    world.shell(&format!("grep -rls --exclude-dir=runtimes {PATTERN} {path} || true"))
}

/// A script that lists the files beneath the workdir in which it can read the canary.
fn search() -> String {
    format!("grep -Rls {PATTERN} . | sort")
}
