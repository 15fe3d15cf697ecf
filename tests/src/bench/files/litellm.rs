//! A session's first and second codex turn in the tree, through cavvy and through litellm's
//! harness. The turns change nothing.

use std::time::Duration;

use super::tree::{Git, Tree};
use super::{few, run};
use crate::bench::{Contest, Row, Target, sample};
use crate::fixture::{Cli, KEY, LiteLlm, Runtime, Turn, User, World};
use crate::model::Reply;

const RUNTIME: Runtime = Runtime::Codex;
const PROMPT: &str = "Say hello.";
const ANSWER: &str = "Hello from the scripted model.";

/// Prints the seconds and the answer of each turn. The import is not timed, and codex's side
/// requests are off, as they are under cavvy.
const PROGRAM: &str = r#"
import json, sys, time
import litellm
from litellm.harness import CodexOptions

tree, model, url, key, prompt = sys.argv[1:]
config = {"analytics.enabled": False, "features.plugins": False, "features.apps": False}
settings = dict(model=model, api_base=url, api_key=key, options=CodexOptions(config=config))
agent, harness, sandbox = litellm.agent_session, litellm.Harness.CODEX, litellm.sandbox.local
turns, began = [], time.monotonic()
with agent(harness, sandbox=sandbox(tree), **settings) as session:
    for _ in range(2):
        answer = session.run(prompt).text
        turns.append([time.monotonic() - began, answer])
        began = time.monotonic()
print(json.dumps(turns))
"#;

pub(super) fn turns(files: usize, runs: usize) -> Vec<Row> {
    let mut contest = Sessions { tree: Tree::open(files, Git::Clean), later: Default::default() };
    let [baseline, cavvy] = sample(&mut contest, few(runs, files, 200_000));
    vec![
        Row::of("/first-turn", &baseline, &cavvy, Target::None),
        Row::of("/later-turn", &contest.later[0], &contest.later[1], Target::None),
    ]
}

/// Each sample is a first turn.
struct Sessions {
    tree: Tree,
    /// The second turns of each side.
    later: [Vec<Duration>; 2],
}

impl Contest for Sessions {
    fn baseline(&mut self) -> Duration {
        let world = World::new(User::current());
        world.model.respond(|_| Reply::text(ANSWER));
        let codex = RUNTIME.program();
        let folder = codex.parent().expect("a program is in a folder");
        let python = Cli::new(world.command(LiteLlm::program().with_file_name("python")))
            .env("PATH", format!("{}:{}", folder.display(), world.path()))
            .env("TMPDIR", world.create_folder(world.root().join("tmp")))
            .env("LITELLM_LOCAL_MODEL_COST_MAP", "True")
            .args(["-c", PROGRAM])
            .args([&self.tree.path])
            .args([RUNTIME.model(), &world.model.url(), KEY, PROMPT]);
        let turns: [(f64, String); 2] =
            serde_json::from_slice(&run(python).1.stdout).expect("it prints two turns");
        let [first, later] = turns.map(|(seconds, answer)| {
            assert_eq!(answer, ANSWER);
            Duration::from_secs_f64(seconds)
        });
        self.later[0].push(later);
        first
    }

    fn cavvy(&mut self) -> Duration {
        let world = World::with(RUNTIME, User::current());
        world.model.respond(|_| Reply::text(ANSWER));
        let turn = |cli: Cli| {
            let (time, output) = run(cli.args(["--keep"]).json());
            let turn = Turn::new(output);
            assert_eq!(turn.done()["text"], ANSWER);
            (time, turn)
        };
        let (time, first) = turn(world.run(RUNTIME, PROMPT).option("-C", &self.tree.path));
        self.later[1].push(turn(world.resume(first.session(), PROMPT)).0);
        time
    }
}
