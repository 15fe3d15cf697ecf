//! Uses a release's binaries as a user would, and archives what they leave behind.

use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use super::machine::{SEALED, THOUGHT};
use super::{Machine, OUTPUT, Record, Release, Session, Site, folder, tour};
use crate::fixture::{Cli, Live, Runtime, Turn, User};
use crate::model::{Item, Model, Reply};

/// It is in the first prompt of every conversation.
pub const CODE_WORD: &str = "greengage";

/// The files that every workdir begins with. `build` is ignored.
pub(super) const FILES: &str = "mkdir src old redone build; echo build/ > .gitignore
    printf 'one\\ntwo\\n' > src/edited; seq 50 > from; ln -s gone relinked; ln -s from unlinked
    for name in gone same tool old/inner redone/first build/earlier; do echo $name > $name; done";
const LARGE_FILE: &str = "yes 'A line of a large file.' | head -c 5000000 > large";
/// Afterwards one file differs from its commit and one is not tracked.
const COMMIT: &str = "git init -q --template=; git add -A; git rm -q --cached old/inner
    git -c user.name=Test -c user.email=test@example.com commit -qm First; echo dirty >> gone";
/// One change of each kind.
pub(super) const CHANGES: &str = "umask 022; echo three >> src/edited; rm gone unlinked; \
    mv from to; ln -sfn same relinked; ln -s to link; chmod 755 tool; rm -r old redone; \
    mkdir new redone; echo made > new/made; echo second > redone/second; \
    if [ -e large ]; then sed -i 1s/A/The/ large; fi; echo result-$((6 * 7))";

/// Writes the files of a release, whose `cavvy` and `cavvyd` are in `binaries`.
pub fn pin(name: &str, binaries: &Path) {
    let release = Release(folder().join(name));
    assert!(!release.0.exists(), "{} exists, and a release is pinned once", release.0.display());
    std::fs::create_dir_all(&release.0).expect("the checkout is writable");
    daemon(&release, binaries);
    fleet(&release, binaries);
    let line = |step| serde_json::to_string(&step).expect("it is plain data") + "\n";
    let output: String = tour(binaries).into_iter().map(line).collect();
    std::fs::write(release.0.join(OUTPUT), output).expect("the checkout is writable");
}

/// A machine with a plain daemon, and what has been seen on it so far.
struct Pinning {
    machine: Machine,
    record: Record,
}

fn daemon(release: &Release, binaries: &Path) {
    let mut machine = Machine::new(User::Unprivileged, binaries);
    Runtime::ALL.into_iter().for_each(|runtime| machine.world.install(runtime));
    machine.start();
    let mut pinning = Pinning { machine, record: Record::default() };
    pinning.conversations();
    pinning.commands();
    pinning.tokens();
    let running = pinning.unfinished_turns();
    pinning.machine.world.stop(Signal::KILL);
    drop(running);
    pinning.machine.pack(&pinning.record, &release.archive("daemon"));
}

impl Pinning {
    /// A session of each harness, with its export and its handle.
    fn conversations(&mut self) {
        for runtime in Runtime::ALL.into_iter().chain([Runtime::Builtin]) {
            let name = runtime.name();
            let (before, after) = prepare(&self.machine, name, &[]);
            let cli = self
                .machine
                .cavvy(name, &format!("run --harness {name} --model {}", runtime.model()));
            let turn = converse(&self.machine.world.model, cli);
            let id = turn.session();
            let handle = self.machine.cavvy(name, &format!("detach {id}")).output().exited(0);
            self.machine.world.write(format!("../pinned/{name}.handle"), handle.stdout);
            self.machine.json(&format!("export {id} ../pinned/{name}.cavvy"));
            self.note(name, id, before, after);
        }
    }

    fn commands(&mut self) {
        let scripts: [(_, &[_]); 2] = [("git", &[LARGE_FILE, COMMIT]), ("plain", &[LARGE_FILE])];
        for (name, scripts) in scripts {
            let (before, after) = prepare(&self.machine, name, scripts);
            let turn = self.machine.exec(name, CHANGES).turn().succeeded();
            self.note(name, turn.session(), before, after);
        }

        let (before, after) = prepare(&self.machine, "undone", &[]);
        let turn = self.machine.exec("undone", CHANGES).turn().succeeded();
        self.machine.json(&format!("undo {}", turn.session()));
        self.note("undone", turn.session(), after, before);

        let (before, after) = prepare(&self.machine, "applied", &[]);
        let turn = self.machine.exec("applied", CHANGES).args(["--staged"]).turn().succeeded();
        self.machine.json(&format!("apply {}", turn.session()));
        self.note("applied", turn.session(), before, after);

        let (before, after) = prepare(&self.machine, "staged", &[LARGE_FILE, COMMIT]);
        let script = format!("{CHANGES}; echo output > build/output");
        let turn = self.machine.exec("staged", &script).args(["--staged"]).turn().succeeded();
        self.note("staged", turn.session(), before, after);
    }

    fn tokens(&mut self) {
        let machine = &self.machine;
        for words in ["full", "view --view", "expired --expires 1ms", "revoked"] {
            let made = machine.json(&format!("token create {words}")).remove(0);
            self.record.tokens.insert(text(&made["name"]), text(&made["token"]));
        }
        machine.json("token revoke revoked");
        machine.world.write("../ca.pem", text(&machine.json("token ca")[0]["pem"]));
        self.record.listed_tokens = machine.json("token ls");
    }

    /// Two turns that have made their changes, and go on until the daemon is killed.
    fn unfinished_turns(&mut self) -> [Live; 2] {
        let machine = &self.machine;
        let mut note = |name: &str, live: &mut Live, last: &str, (before, after)| {
            let id = live.session();
            live.next(last);
            let (shown, log, diff) = Default::default();
            let session = Session { id, before, after, shown, log, diff };
            self.record.sessions.insert(name.to_owned(), session);
        };

        let listings = prepare(machine, "interrupted", &[COMMIT]);
        let stall = Reply::of([Item::text("Nearly there."), Item::Stall]);
        machine.world.model.script([Reply::shell(CHANGES), stall]);
        let run = machine.cavvy("interrupted", "run --harness builtin --model openai/gpt-5.5");
        let mut direct = run.operands([prompt()]).live();
        note("interrupted", &mut direct, "text", listings);

        let listings = prepare(machine, "interrupted-staged", &[]);
        let exec = machine.exec("interrupted-staged", &format!("{CHANGES}; sleep 600"));
        let mut staged = exec.args(["--staged"]).live();
        note("interrupted-staged", &mut staged, "output", listings);
        [direct, staged]
    }

    fn note(&mut self, name: &str, id: &str, before: String, after: String) {
        let session = observe(id, before, after, |words| self.machine.json(words));
        self.record.sessions.insert(name.to_owned(), session);
    }
}

/// An uploaded session whose changes have not been applied.
fn fleet(release: &Release, binaries: &Path) {
    // The runner's certificate has then expired for every test, and not only after a week.
    let (mut site, join) = Site::new(binaries, "certificate_lifetime = '20s'");
    let (before, after) = prepare(&site.client, "project", &[]);
    let turn = converse(&site.runner.world.model, site.cavvy("run --upload"));
    let session = observe(turn.session(), before, after, |words| site.json(words));
    let record = Record {
        sessions: [("project".to_owned(), session)].into(),
        tokens: [("client".to_owned(), site.token.clone()), ("join".to_owned(), join)].into(),
        listed_tokens: site.hub.json("token ls"),
    };
    site.runner.world.stop(Signal::TERM).exited(0);
    site.hub.world.stop(Signal::TERM).exited(0);
    // The private NATS server outlives its hub for a moment, and holds this lock until it ends.
    site.hub.shell(".local/state/cavvy/nats", "flock lock true");
    for (name, machine) in [("hub", &site.hub), ("runner", &site.runner), ("client", &site.client)]
    {
        machine.pack(&record, &release.archive(name));
    }
}

/// Fills a workdir. Returns its listing, and the one that [`CHANGES`] give without cavvy.
fn prepare(machine: &Machine, name: &str, scripts: &[&str]) -> (String, String) {
    machine.shell(name, &[&[FILES], scripts].concat().join("\n"));
    machine.shell("trial", &format!("cp -a ../{name}/. .; {CHANGES}"));
    let listings = (machine.listing(name), machine.listing("trial"));
    machine.shell(".", "rm -rf trial");
    listings
}

/// Runs a first turn, in which the agent makes the [`CHANGES`].
fn converse(model: &Model, run: Cli) -> Turn {
    let work = [Item::reasoning(THOUGHT, SEALED), Item::shell(CHANGES)];
    model.script([Reply::of(work), Reply::text("I have noted it.")]);
    run.operands([prompt()]).turn().succeeded()
}

fn observe(id: &str, before: String, after: String, json: impl Fn(&str) -> Vec<Value>) -> Session {
    json(&format!("close {id}"));
    let [shown, log, diff] = ["show", "log", "diff"].map(|verb| json(&format!("{verb} {id}")));
    Session { id: id.to_owned(), before, after, shown, log, diff }
}

fn prompt() -> String {
    format!("The code word is {CODE_WORD}.")
}

pub(super) fn text(value: &Value) -> String {
    value.as_str().expect("the field is text").to_owned()
}
