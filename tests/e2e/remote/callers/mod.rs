//! A session belongs to its caller, on a daemon and through a hub.

mod activity;
mod audit;
mod budgets;
mod every_call;
mod keys;
mod raw;

use std::path::PathBuf;

use cavvy::{Client, Connector, Credentials};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, Fleet, Runtime, World, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::Value;

use super::{ASK, Server};

/// A daemon with a listener, or a hub with one runner.
enum Site {
    Daemon(Box<Server>),
    Hub(Box<Fleet>),
}

impl Site {
    fn daemon() -> Self {
        Self::Daemon(Server::start("").into())
    }

    fn hub() -> Self {
        let mut fleet = Fleet::start("");
        fleet.add("a", Runtime::Builtin, "");
        Self::Hub(fleet.into())
    }

    /// The machine whose user runs the daemon or the hub.
    fn owner(&self) -> &World {
        match self {
            Self::Daemon(server) => &server.world,
            Self::Hub(fleet) => &fleet.hubs[0],
        }
    }

    /// The callers' machine, which also has the model.
    fn world(&self) -> &World {
        match self {
            Self::Daemon(server) => &server.world,
            Self::Hub(fleet) => &fleet.world,
        }
    }

    fn workdir(&self) -> String {
        let world = match self {
            Self::Daemon(server) => &server.world,
            Self::Hub(fleet) => &fleet.runners[0].world,
        };
        world.workdir().display().to_string()
    }

    fn address(&self) -> (String, PathBuf) {
        match self {
            Self::Daemon(server) => (server.url.clone(), server.ca.clone()),
            Self::Hub(fleet) => (fleet.access().0, fleet.access().2),
        }
    }

    /// Makes a token from the arguments of `cavvy token create`.
    fn token(&self, words: &str) -> String {
        let create = self.owner().cavvy(["token", "create"]).args(words.split(' '));
        create.output().exited(0).out().trim_end().to_owned()
    }

    fn cavvy(&self, token: &str, words: &str) -> Cli {
        let (url, ca) = self.address();
        let cli = self.world().cavvy(words.split(' ')).env("CAVVY_SERVER", url);
        cli.env("CAVVY_CA_CERT", ca).env("CAVVY_TOKEN", token)
    }

    fn json(&self, token: &str, words: &str) -> Vec<Value> {
        self.cavvy(token, words).json().output().exited(0).json()
    }

    /// `cavvy exec` of a script, in a new session in the workdir.
    fn exec(&self, token: &str, script: &str) -> Cli {
        let cli = self.cavvy(token, "exec").option("-C", self.workdir());
        cli.operands(["--", "sh", "-c", script])
    }

    /// A turn that waits for an approval before it calls the model.
    fn asking(&self, token: &str) -> Cli {
        let cli = self.cavvy(token, "run --harness builtin --on-ask wait Go.");
        cli.option("-C", self.workdir()).option("--policy", self.world().write("../ask.toml", ASK))
    }

    fn client(&self, token: &str) -> Client {
        let (url, ca) = self.address();
        let credentials = Credentials::default().token(token).ca_cert(ca);
        block_on(Connector::new().server(url).credentials(credentials).connect()).unwrap()
    }
}

cases!(a_second_token_reads_approves_and_removes_nothing: daemon(Site::daemon()), hub(Site::hub()));
fn a_second_token_reads_approves_and_removes_nothing(site: Site) {
    let [first, second, viewer] = ["first", "second", "board --view"].map(|it| site.token(it));
    site.world().model.script([Reply::text("Done.")]);
    let mut live = site.asking(&first).live();
    let (session, approval) = (live.session(), live.next("approval"));
    let (prefix, approve) =
        (&session[..4], format!("approve {}", approval["id"].as_str().unwrap()));
    for words in ["ls", "approvals"] {
        let counts = [&second, &first, &viewer].map(|token| site.json(token, words).len());
        assert_eq!(counts, [0, 1, 1], "{words}");
    }
    for verb in ["show", "log", "cancel", "rm --force"] {
        site.cavvy(&second, &format!("{verb} {prefix}")).refused("SESSION_NOT_FOUND");
    }
    site.cavvy(&second, &approve).refused("NOT_PENDING");

    site.json(&first, &approve);
    assert_eq!(live.finish().succeeded().all("approval_resolved")[0]["by"], "token:first");
    assert_eq!(site.json(&viewer, &format!("show {prefix}"))[0]["creator"], "token:first");
    site.json(&first, &format!("rm {prefix}"));
}

cases!(a_renewed_token_keeps_its_sessions_and_a_namesake_gets_none: daemon(Site::daemon()), hub(Site::hub()));
fn a_renewed_token_keeps_its_sessions_and_a_namesake_gets_none(site: Site) {
    let run = |token: &str| {
        let turn = site.exec(token, "true").option("--idempotency-key", "same").turn();
        turn.succeeded().session().to_owned()
    };
    let old = site.token("ci");
    let session = run(&old);
    let renewed = site.token("ci --renew");
    site.cavvy(&old, "ls").refused("UNAUTHENTICATED");
    assert_eq!(run(&renewed), session);
    site.owner().cavvy(["token", "create", "other", "--renew"]).refused("TOKEN_NOT_FOUND");
    site.token("board --view");
    site.cavvy(&site.token("board --renew"), &format!("rm {session}")).refused("VIEW_ONLY");

    site.owner().cavvy(["token", "revoke", "ci"]).output().exited(0);
    let namesake = site.token("ci");
    site.cavvy(&namesake, &format!("show {session}")).refused("SESSION_NOT_FOUND");
    assert_ne!(run(&namesake), session);
    site.json(&site.token("boss --admin"), &format!("rm {session}"));
}

cases!(a_fork_and_an_import_belong_to_whoever_makes_them: daemon(Site::daemon()), hub(Site::hub()));
fn a_fork_and_an_import_belong_to_whoever_makes_them(site: Site) {
    let [first, second, admin] = ["first", "second", "boss --admin"].map(|it| site.token(it));
    let turn = site.exec(&first, "mkdir below").turn().succeeded();
    let (session, workdir) = (turn.session(), site.workdir());
    let again = |token: &str| {
        site.cavvy(token, "exec").option("--session", session).operands(["--", "true"])
    };
    let fork = |token: &str| again(token).option("-C", format!("{workdir}/below"));
    fork(&second).refused("SESSION_NOT_FOUND");
    fork(&admin).turn().succeeded();
    again(&admin).turn().succeeded();
    site.json(&first, &format!("export {session} ../file"));
    site.json(&second, &format!("import ../file -C {workdir}"));
    let creators = |token: &str| {
        let listed = site.json(token, "ls");
        listed.iter().map(|it| it["creator"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(creators(&admin), "token:second token:first token:boss");
    assert_eq!([creators(&first), creators(&second)], ["token:first", "token:second"]);
}

#[test]
fn an_admin_applies_another_callers_upload() {
    let site = Site::hub();
    let [first, admin] = ["first", "boss --admin"].map(|it| site.token(it));
    let upload =
        site.cavvy(&first, "exec --upload").operands(["--", "sh", "-c", "echo new > made"]);
    site.json(&admin, &format!("apply {}", upload.turn().succeeded().session()));
    assert_eq!(site.world().read("made").unwrap(), "new\n");
}

#[test]
fn only_its_creator_hears_that_a_session_was_evicted() {
    let server = Server::start("");
    let [first, second] = ["first", "second"].map(|it| server.token(it));
    let exec = |server: &Server, token: &str| {
        server.in_workdir(server.cavvy(token, "exec")).operands(["--", "true"]).turn().succeeded()
    };
    let session = exec(&server, &first).session().to_owned();
    let (mut world, show) = (server.world, format!("show {session}"));
    world.stop(Signal::TERM).exited(0);
    let server = Server::start_in(world, "[retention]\nmax_age = '1ms'");
    let reply = |token: &str, words: &str| server.cavvy(token, words).json().output().out();
    eventually("it is gone", || reply(&first, &show).contains("was removed"));
    assert_mentions(&reply(&second, &show), &["no session has the id"]);
    assert!(reply(&first, "storage").contains(&session));
    assert!(!reply(&second, "storage").contains(&session));
    assert_eq!(exec(&server, &second).notices("evicted"), [""; 0]);
    assert_mentions(&exec(&server, &first).notices("evicted").concat(), &[&session]);
}

#[test]
fn a_prune_leaves_other_callers_caches() {
    let site = Site::daemon();
    let [first, second] = ["first", "second"].map(|it| site.token(it));
    let turn = site.exec(&first, "true").turn().succeeded();
    let cached = site.world().state().join("caches").join(turn.session()).join("package");
    site.world().write(&cached, "bytes");
    site.json(&second, "storage prune");
    assert!(cached.exists());
    eventually("its creator frees it", || {
        site.json(&first, "storage prune");
        !cached.exists()
    });
}

cases!(the_latest_session_of_a_folder_is_the_callers_own: daemon(Site::daemon()), hub(Site::hub()));
fn the_latest_session_of_a_folder_is_the_callers_own(site: Site) {
    let (admin, other) = (site.token("admin --admin"), site.token("other"));
    let here = |token, words| site.cavvy(token, words).option("-C", site.workdir());
    site.world().model.respond(|_| Reply::text("Done."));
    here(&other, "run Theirs.").turn().succeeded();
    here(&admin, "show").refused("SESSION_NOT_FOUND");
    let own = here(&admin, "run Mine.").turn().succeeded();
    here(&other, "run -c More.").turn().succeeded();
    assert_eq!(here(&admin, "run -c More.").turn().succeeded().session(), own.session());
    assert_eq!(here(&admin, "ls").json().output().exited(0).json().len(), 2);
}
