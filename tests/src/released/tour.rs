//! Runs the commands under `--json`, with inputs that give most fields a value.
//!
//! A release's output is compared with this build's step by step, so steps are only ever added.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pin::{CHANGES, FILES, text};
use super::{Machine, Site};
use crate::fixture::{Cli, User};
use crate::model::{Item, Reply};

const RUN: &str = "run --harness builtin --model openai/gpt-5.5";
const POLICY: &str = "[[policy]]\nname = 'careful'\non = ['tool_call:bash']\naction = 'ask'\n\
    reason = 'It runs a command.'\nset_labels = { asked = 'yes' }";
const SETTINGS: &str = r#"name = "fixer"
instructions = "Be brief."
timeout = "1h"
until = "true"
hide = ["*.key"]
env = ["COLOUR=green"]
max_iterations = 9
max_cost = 5.5
max_session_cost = 9.5
output_schema = { type = "object" }
tool = [{ name = "lint", description = "Lints.", command = "true" }]
agent = [{ name = "reviewer", description = "Reviews." }]
"#;

/// What one command printed.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub lines: Vec<Value>,
}

#[derive(Default)]
struct Tour(Vec<Step>);

/// Takes the tour on new machines, with the `cavvy` and `cavvyd` in `binaries`.
pub fn tour(binaries: &Path) -> Vec<Step> {
    let (mut tour, mut machine) = (Tour::default(), Machine::new(User::Unprivileged, binaries));
    machine.start();
    tour.sessions(&machine);
    tour.files(&machine);
    tour.approvals(&machine);
    tour.goal(&machine);
    tour.daemon(&machine);
    tour.fleet(&Site::new(binaries, "").0);
    tour.0
}

impl Tour {
    fn sessions(&mut self, machine: &Machine) {
        let cavvy = |words: &str| machine.cavvy("project", words);
        machine.world.write("../agent.toml", SETTINGS);
        let work = [Item::reasoning("I should write.", "c2VhbGVk"), Item::shell("echo 1 > file")];
        let answer = || Reply::text(r#"{"answer": 42}"#);
        machine.world.model.script([Reply::of(work), answer(), answer()]);
        let id = self.session("run", cavvy(&format!("{RUN} --agent ../agent.toml Work.")));
        self.step("resume", cavvy(&format!("resume {id} Again.")), 0);
        self.step("ls", cavvy("ls"), 0);
        for verb in ["show", "log", "attach", "close", "detach"] {
            self.step(verb, cavvy(&format!("{verb} {id}")), 0);
        }
        self.step("chat", cavvy(&format!("chat {id}")).input("/cost\n"), 0);
        self.step("export", cavvy(&format!("export {id} ../session.cavvy")), 0);
        self.step("import", cavvy("import ../session.cavvy"), 0);
        self.step("rm", cavvy(&format!("rm {id}")), 0);
        self.step("error", cavvy(&format!("show {id}")), 2);

        let model = machine.world.model.address();
        let curl = machine.exec("project", &format!("curl -s -o /dev/null http://{model}/"));
        self.step("network", curl.option("--allow-host", model.to_string()), 0);
    }

    fn files(&mut self, machine: &Machine) {
        let cavvy = |words: &str| machine.cavvy("files", words);
        machine.shell("files", &format!("{FILES}; seq 99 > \"$(printf 'a\\377')\""));
        let more = r#"mv "$(printf 'a\377')" "$(printf 'b\377')"; printf '\0' > binary"#;
        let id = self.session("exec", machine.exec("files", &format!("{CHANGES}; {more}")));
        self.step("diff", cavvy(&format!("diff {id}")), 0);
        machine.shell("files", "echo mine >> src/edited");
        self.step("undo --dry-run", cavvy(&format!("undo {id} --dry-run")), 1);
        self.step("undo", cavvy(&format!("undo {id} --force")), 0);

        let id = self.session("exec --staged", machine.exec("files", CHANGES).args(["--staged"]));
        self.step("apply --dry-run", cavvy(&format!("apply {id} --dry-run")), 0);
        self.step("apply", cavvy(&format!("apply {id}")), 0);
        machine.exec("files", "rm same").option("--session", &id).turn().succeeded();
        self.step("discard", cavvy(&format!("discard {id}")), 0);

        let mut watch = cavvy("watch .").live();
        let ready = watch.next("notice");
        machine.shell("files", "rm same");
        self.add("watch", vec![ready, watch.next("file_change")]);
    }

    fn approvals(&mut self, machine: &Machine) {
        let cavvy = |words: &str| machine.cavvy("project", words);
        machine.world.write("../policy.toml", POLICY);
        let check = "policy check ../policy.toml --on tool_call:bash --text ls";
        self.step("policy check", cavvy(check), 3);

        machine.world.model.script([Reply::shell("true"), Reply::text("Done.")]);
        let mut live = cavvy(&format!("{RUN} --policy ../policy.toml --on-ask wait Ask.")).live();
        let (id, approval) = (live.session(), text(&live.next("approval")["id"]));
        self.step("approvals", cavvy("approvals"), 0);
        self.step("say", cavvy(&format!("say {id} Hurry.")), 0);
        self.step("resume --detach", cavvy(&format!("resume {id} --detach Later.")), 0);
        self.step("cancel", cavvy(&format!("cancel {id} --turn 2")), 0);
        self.step("approve", cavvy(&format!("approve {approval}")), 0);
        self.add("run --policy", live.finish().succeeded().events);
        self.step("show with policies", cavvy(&format!("show {id}")), 0);
    }

    fn goal(&mut self, machine: &Machine) {
        let call = |name, input| Reply::of([Item::call(name, input)]);
        machine.world.model.script([
            call("save_task_list", json!({"tasks": [{"title": "Look."}]})),
            call("update_task", json!({"index": 0, "done": true, "note": "easy"})),
            call(
                "finish",
                json!({"status": "done", "summary": "I looked.", "report": {"files": 1}}),
            ),
        ]);
        let id = self.session("run --goal", machine.cavvy("project", &format!("{RUN} --goal Go.")));
        self.step("show with a goal", machine.cavvy("project", &format!("show {id}")), 0);
    }

    fn daemon(&mut self, machine: &Machine) {
        // The other checks have the same fields, and describe the host.
        let mut checks = machine.cavvy("project", "doctor").json().output().json();
        checks.retain(|check| check["name"] == "daemon" || check["name"] == "runtime.codex");
        self.add("doctor", checks);
        let tokens = ["token create a --expires 1d", "token ls", "token revoke a", "token ca"];
        for words in tokens.into_iter().chain(["harnesses", "shutdown"]) {
            self.step(words, machine.cavvy("project", words), 0);
        }
    }

    fn fleet(&mut self, site: &Site) {
        site.client.shell("project", FILES);
        self.step("upload", site.cavvy("upload"), 0);
        let exec = site.cavvy("exec --upload").operands(["--", "sh", "-ec", CHANGES]);
        let id = self.session("exec --upload", exec);
        for verb in ["show", "diff", "apply"] {
            self.step(&format!("{verb} of an upload"), site.cavvy(&format!("{verb} {id}")), 0);
        }
        for words in ["token join", "runners", "runners drain first", "runners revoke first"] {
            self.step(words, site.hub.cavvy("project", words), 0);
        }
    }

    /// A step that is the first turn of a session, whose id it returns.
    #[track_caller]
    fn session(&mut self, name: &str, cli: Cli) -> String {
        let turn = cli.turn().succeeded();
        let id = turn.session().to_owned();
        self.add(name, turn.events);
        id
    }

    #[track_caller]
    fn step(&mut self, name: &str, cli: Cli, code: i32) {
        self.add(name, cli.json().output().exited(code).json());
    }

    #[track_caller]
    fn add(&mut self, name: &str, lines: Vec<Value>) {
        assert!(!lines.is_empty(), "`{name}` printed nothing");
        self.0.push(Step { name: name.to_owned(), lines });
    }
}
