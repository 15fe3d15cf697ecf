//! litellm's harness in one Python process, whose import and first session are not timed.

use std::path::Path;
use std::time::Duration;

use serde_json::json;

use crate::bench::{ANSWER, LONG_DEADLINE, PROMPT};
use crate::direct;
use crate::fixture::{Cli, KEY, LiteLlm, Process, Runtime, World};

const PROGRAM: &str = include_str!("litellm.py");

pub struct Harness(Process);

impl Harness {
    /// The world's model has to answer with [`ANSWER`].
    pub fn start(world: &World, runtime: Runtime) -> Self {
        let home = world.create_folder(world.root().join("litellm"));
        let program = runtime.program();
        let folder = program.parent().expect("a program is in a folder");
        let mut path = format!("{}:{}", folder.display(), world.path());
        let mut python = world.command(LiteLlm::program().with_file_name("python"));
        let mut url = world.model.url();
        match runtime {
            Runtime::Opencode => {
                let config = home.join(".cache/litellm-harness/opencode/config/opencode");
                direct::opencode::quicken(&mut python, &config);
                path += &format!(":{}", direct::ripgrep_folder().display());
            }
            Runtime::Claude => {
                direct::claude::quicken(&mut python);
                url = world.model.origin();
            }
            Runtime::Codex | Runtime::Builtin => {}
        }
        let python = Cli::new(python)
            .env("HOME", &home)
            .env("PATH", path)
            .env("TMPDIR", world.create_folder(home.join("tmp")))
            .env("LITELLM_LOCAL_MODEL_COST_MAP", "True")
            .env("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
            .args(["-c", PROGRAM, runtime.name(), runtime.model(), &url, KEY, PROMPT]);
        let mut harness = Self(python.spawn().deadline(LONG_DEADLINE));
        harness.session::<1>(&world.workdir());
        harness
    }

    /// The times of a new session's turns. The first includes the session's start.
    pub fn session<const TURNS: usize>(&mut self, workdir: &Path) -> [Duration; TURNS] {
        self.0.send(format!("{}\n", json!([workdir, TURNS])));
        let line = self.0.line().unwrap_or_default();
        let turns: Vec<(f64, String)> = serde_json::from_str(&line)
            .unwrap_or_else(|error| panic!("litellm failed: {error}\n{}", self.0.report()));
        std::array::from_fn(|turn| {
            assert_eq!(turns[turn].1, ANSWER);
            Duration::from_secs_f64(turns[turn].0)
        })
    }
}
