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
        );
    };
}

mod autostart;
mod bad_input;
mod changes;
mod containment;
mod exec;
mod faults;
mod files;
mod gateway;
mod grpc;
mod layers;
mod lifetime;
mod probes;
mod read_only;
mod runtimes;
mod sessions;
mod terminal;
mod tools;
mod turns;
