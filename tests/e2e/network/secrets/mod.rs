//! `--secret`, against the API of `servers.py`, which notes all that it is sent.

mod clones;
mod replies;
mod requests;
mod sessions;
mod tools;

use cavvy_tests::fixture::{Cli, Turn, User, World};

use super::{Servers, attempts, printed};

/// It has characters that a URL escapes.
const VALUE: &str = "t0k3n-9f2Xq/7+Zr=v4lue";
/// The part of it that every spelling but Base64 has.
const CORE: &str = "t0k3n-9f2Xq";
const PLACEHOLDER: &str = "cavvy-secret-TOKEN-placeholder";
/// `get ARGUMENTS…` is curl with the token.
const GET: &str = r#"get() { curl -sS -H "Authorization: Bearer $TOKEN" "$@"; }"#;

fn scene() -> (World, Servers) {
    let world = World::started(User::Unprivileged);
    let servers = servers(&world);
    (world, servers)
}

fn servers(world: &World) -> Servers {
    let servers = Servers::start(world);
    world.write(servers.folder.join("token"), VALUE);
    servers
}

impl Servers {
    /// The host and port of one of the APIs.
    fn at(&self, name: &str) -> String {
        let host = if name.starts_with("local") { "localhost" } else { "127.0.0.2" };
        format!("{host}:{}", self.apis[name])
    }

    /// All that it has been sent.
    fn heard(&self, name: &str) -> String {
        let log = self.folder.join(format!("{}.log", self.apis[name]));
        std::fs::read_to_string(log).unwrap_or_default()
    }

    /// A caller who has the token, and trusts the servers.
    fn caller(&self, cli: Cli) -> Cli {
        cli.env("TOKEN", VALUE).env("SSL_CERT_FILE", self.folder.join("cert.pem"))
    }

    fn with_secret(&self, cli: Cli, name: &str) -> Cli {
        self.caller(cli).option("--secret", format!("TOKEN@{}", self.at(name)))
    }

    /// A script with `get`, in which `$API` is the URL of the API that has the secret.
    fn exec(&self, world: &World, name: &str, script: &str) -> Cli {
        let scheme = if name.contains("plain") { "http" } else { "https" };
        self.with_secret(
            world.exec(&format!("API={scheme}://{}; {GET}\n{script}", self.at(name))),
            name,
        )
    }
}

#[track_caller]
fn without_value(turn: Turn) -> Turn {
    assert!(!turn.output.report().contains(CORE), "{}", turn.output.report());
    turn
}

/// The files in a world, apart from the servers' own, that hold the value.
fn holders(world: &World) -> String {
    world.shell(&format!("grep -rls --exclude-dir=runtimes {CORE} ~ || true"))
}
