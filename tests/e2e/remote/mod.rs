//! Clients other than the daemon's owner, and what its operator sees.

mod bounds;
mod callers;
mod ceiling;
pub mod certificates;
mod group;
mod http;
mod logins;
mod metrics;
mod tokens;

use std::path::PathBuf;

use cavvy::{Client, Connector, Credentials};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, KEY, User, World, eventually};

const MODEL: &str = "local/gpt-5.5";
/// A turn with this policy waits for an answer before it calls the model.
const ASK: &str = "[[policy]]\nname = 'first'\non = ['input']\naction = 'ask'";

/// A world whose daemon listens on loopback, and has a provider of its own.
struct Server {
    world: World,
    url: String,
    ca: PathBuf,
}

impl Server {
    /// `config` goes on from the `[remote]` table. Unless it has `[host]`, that lists the workdir.
    fn start(config: &str) -> Self {
        Self::start_in(World::new(User::Unprivileged), config)
    }

    fn start_in(mut world: World, config: &str) -> Self {
        let key = world.write("../key", KEY);
        let host = format!("[host]\nworkdirs = [{:?}]", world.workdir());
        let host = if config.contains("[host]") { "" } else { &host };
        world.configure(&format!(
            "[defaults]\nharness = 'builtin'\nmodel = '{MODEL}'\n\
             [providers.local]\nbase_url = '{}'\napi_key_file = '{}'\n\
             [remote]\nlisten = '127.0.0.1:0'\n{config}\n{host}",
            world.model.url(),
            key.display()
        ));
        world.start();
        let (url, ca) = (logged(&world, "serving remote clients at "), world.home().join("ca.pem"));
        if !ca.exists() {
            world.write(&ca, world.cavvy(["token", "ca"]).output().exited(0).out());
        }
        Self { world, url, ca }
    }

    fn address(&self) -> &str {
        self.url.trim_start_matches("https://")
    }

    /// Makes a token from the arguments of `cavvy token create`.
    fn token(&self, words: &str) -> String {
        let create = self.world.cavvy(["token", "create"]).args(words.split(' '));
        create.output().exited(0).out().trim_end().to_owned()
    }

    /// The CLI of someone who knows the server and has this token, if it is not empty.
    fn cavvy(&self, token: &str, words: &str) -> Cli {
        let cli = self.world.cavvy(words.split(' ')).env("CAVVY_SERVER", &self.url);
        cli.env("CAVVY_CA_CERT", &self.ca).env("CAVVY_TOKEN", token)
    }

    fn in_workdir(&self, cli: Cli) -> Cli {
        cli.option("-C", self.world.workdir())
    }

    /// A turn that waits for an approval.
    fn asking(&self, cli: Cli) -> Cli {
        let policy = self.world.write("../ask.toml", ASK);
        self.in_workdir(cli).option("--policy", policy).option("--on-ask", "wait")
    }

    fn client(&self, token: &str) -> Client {
        let credentials = Credentials::default().token(token).ca_cert(&self.ca);
        block_on(Connector::new().server(&self.url).credentials(credentials).connect()).unwrap()
    }
}

/// The word that follows these in the daemon's log.
fn logged(world: &World, words: &str) -> String {
    let find = || {
        let log = world.daemon().report();
        let (line, _) = log.split_once(words)?.1.split_once('\n')?;
        Some(line.split(' ').next()?.to_owned())
    };
    eventually(words, || find().is_some());
    find().unwrap()
}
