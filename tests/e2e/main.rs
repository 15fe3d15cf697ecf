//! End-to-end tests of the real daemon, CLI and runtimes. They are one binary, because linking
//! is slow. `make test` builds and fetches what they need.

/// Makes a test of a function for each of its named lists of arguments.
macro_rules! cases {
    ($test:ident: $($case:ident($($argument:expr),*)),+ $(,)?) => {
        mod $test {
            use super::*;
            $(#[test] fn $case() { $test($($argument),*) })+
        }
    };
}

macro_rules! as_both_users {
    ($test:ident) => {
        cases!($test: as_root(User::Root), unprivileged(User::Unprivileged));
    };
}

macro_rules! on_every_runtime {
    ($test:ident) => {
        cases!($test:
            codex(Runtime::Codex),
            opencode(Runtime::Opencode),
            claude(Runtime::Claude),
            builtin(Runtime::Builtin),
        );
    };
}

/// On the runtimes that are programs of their own.
macro_rules! on_every_installed_runtime {
    ($test:ident) => {
        cases!($test: codex(Runtime::Codex), opencode(Runtime::Opencode), claude(Runtime::Claude));
    };
}

macro_rules! on_every_runtime_as_both_users {
    ($test:ident) => {
        cases!($test:
            codex_as_root(Runtime::Codex, User::Root),
            codex_unprivileged(Runtime::Codex, User::Unprivileged),
            opencode_as_root(Runtime::Opencode, User::Root),
            opencode_unprivileged(Runtime::Opencode, User::Unprivileged),
            claude_as_root(Runtime::Claude, User::Root),
            claude_unprivileged(Runtime::Claude, User::Unprivileged),
            builtin_as_root(Runtime::Builtin, User::Root),
            builtin_unprivileged(Runtime::Builtin, User::Unprivileged),
        );
    };
}

mod activity;
mod attempts;
mod autostart;
mod bad_input;
mod builtin;
mod ceiling;
mod changes;
mod containment;
mod context;
mod debuggers;
mod described;
mod docs;
mod doctor;
mod drain;
mod editors;
mod exec;
mod faults;
mod files;
mod fleet;
mod gateway;
mod gemini;
mod git;
mod grpc;
mod habits;
mod interfaces;
mod landlock;
mod layers;
mod layout;
mod lifetime;
mod limits;
mod network;
mod policies;
mod probes;
mod providers;
mod read_only;
mod released;
mod remote;
mod resources;
mod restrictions;
mod retries;
mod runtimes;
mod saved_files;
mod sdks;
mod secrets;
mod service;
mod sessions;
mod slow;
mod soak;
mod spare;
mod system;
mod terminal;
mod toolchains;
mod tools;
mod translation;
mod turns;
mod unattended;
mod withheld;

/// The top of the source tree.
fn repository() -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}
