//! A short turn in an empty workdir, through cavvy, through litellm and on the runtime driven
//! directly.

use std::time::Duration;

use cavvy_proto::v1::{ResumeRequest, RunRequest, StopReason};
use tempfile::TempDir;

use super::{ANSWER, Benchmark, Contest, PROMPT, Row, Target, alternate, peers, rounds, timed};
use crate::direct::acp::Acp;
use crate::direct::{self, Driver, Setting};
use crate::fixture::{AcpAgent, Cli, Client, Runtime, User, World, events};
use crate::model::Reply;

pub(super) fn benchmarks() -> Vec<Benchmark> {
    let first = Runtime::ALL.map(|runtime| {
        let name = format!("first-turn/{}", runtime.name());
        Benchmark::new(name, move |runs| FirstTurn::new(runtime).rows(runs))
    });
    let later = Runtime::ALL.map(|runtime| {
        Benchmark::new(format!("later-turn/{}", runtime.name()), move |runs| {
            vec![alternate(&mut LaterTurn::new(runtime), runs, Target::PlusMilliseconds(10.0))]
        })
    });
    let builtin = Benchmark::new("shell-turn/builtin", |runs| {
        vec![alternate(&mut ShellTurn::new(), runs, Target::Times(0.25))]
    });
    let described = AcpAgent::SHIPPED.map(|agent| {
        Benchmark::new(format!("first-turn/{}", agent.name()), move |runs| {
            vec![alternate(&mut AcpTurn::new(agent), runs, Target::Times(1.15))]
        })
    });
    first.into_iter().chain(described).chain(later).chain([builtin]).collect()
}

/// A whole `cavvy run`, beside the agent from its start in a new home to the end of the turn.
struct AcpTurn(AcpAgent, World);

impl AcpTurn {
    fn new(agent: AcpAgent) -> Self {
        let mut world = World::new(User::current());
        world.install_agent(agent);
        world.start();
        world.model.respond(|_| Reply::text(ANSWER));
        Self(agent, world)
    }

    /// A model whose provider speaks the agent's own format.
    fn model(&self) -> (&'static str, &'static str) {
        if self.0 == AcpAgent::Gemini { ("gemini", "gemini-3-pro") } else { ("openai", "gpt-4.1") }
    }
}

impl Contest for AcpTurn {
    fn baseline(&mut self) -> Duration {
        let Self(agent, world) = &*self;
        let home = TempDir::new_in(world.root()).expect("the world is writable");
        let (program, workdir) = (&agent.prefix().join("node_modules/.bin"), &world.workdir());
        let setting = Setting { program, home: home.path(), workdir, model: &world.model };
        let first_turn = || {
            let mut driver = Acp::start(*agent, self.model().1, &setting);
            assert_eq!(driver.turn(PROMPT), ANSWER);
            driver
        };
        timed(first_turn).0
    }

    fn cavvy(&mut self) -> Duration {
        let (provider, name) = self.model();
        let run = self.1.cavvy(["run", "--harness", self.0.name(), PROMPT]);
        timed_answer(run.option("--model", format!("{provider}/{name}")))
    }
}

/// A whole `cavvy run` with one shell call on the built-in harness, beside the same on codex.
struct ShellTurn(World);

impl ShellTurn {
    fn new() -> Self {
        let world = World::with(Runtime::Codex, User::current());
        world.model.respond(|request| match &request.tool_results()[..] {
            [] => Reply::shell("echo result-$((6 * 7))"),
            [result] if result.contains("result-42") => Reply::text(ANSWER),
            _ => Reply::text("The command did not run."),
        });
        Self(world)
    }
}

impl Contest for ShellTurn {
    fn baseline(&mut self) -> Duration {
        timed_run(&self.0, Runtime::Codex)
    }

    fn cavvy(&mut self) -> Duration {
        timed_run(&self.0, Runtime::Builtin)
    }
}

fn timed_run(world: &World, runtime: Runtime) -> Duration {
    timed_answer(world.run(runtime, PROMPT))
}

fn timed_answer(run: Cli) -> Duration {
    let (time, output) = timed(|| run.spawn().finish());
    assert_eq!(output.exited(0).out().trim(), ANSWER);
    time
}

/// The whole `cavvy run` process against a running daemon, beside the runtime from its start in
/// a new home to the end of the turn, and beside a new session of litellm's.
struct FirstTurn {
    runtime: Runtime,
    world: World,
}

/// `Resume` on a warm session from the request to `done`, beside a runtime that is running.
struct LaterTurn {
    direct: Direct,
    client: Client,
    request: ResumeRequest,
    /// It is last, so that it is dropped after the runtime that lives in it.
    _world: World,
}

struct Direct {
    driver: Box<dyn Driver>,
    _home: TempDir,
}

impl FirstTurn {
    fn new(runtime: Runtime) -> Self {
        let world = World::with(runtime, User::current());
        world.model.respond(|_| Reply::text(ANSWER));
        Self { runtime, world }
    }

    /// Starts the runtime directly and runs its first turn.
    fn direct(&self) -> Direct {
        let home = TempDir::new_in(self.world.root()).expect("the world is writable");
        let setting = Setting {
            program: &self.runtime.program(),
            home: home.path(),
            workdir: &self.world.workdir(),
            model: &self.world.model,
        };
        let mut driver = direct::start(self.runtime, &setting);
        assert_eq!(driver.turn(PROMPT), ANSWER);
        Direct { driver, _home: home }
    }

    fn rows(&self, runs: usize) -> Vec<Row> {
        let mut litellm = peers::Harness::start(&self.world, self.runtime);
        let [direct, litellm, cavvy] = rounds(runs + 1, |side| match side {
            0 => timed(|| self.direct()).0,
            1 => litellm.session::<1>(&self.world.workdir())[0],
            _ => timed_run(&self.world, self.runtime),
        });
        vec![
            Row::of("/direct", &direct[1..], &cavvy[1..], Target::Times(1.15)),
            Row::of("/litellm", &litellm[1..], &cavvy[1..], Target::Times(1.0)),
        ]
    }
}

impl LaterTurn {
    fn new(runtime: Runtime) -> Self {
        let first = FirstTurn::new(runtime);
        let (direct, world) = (first.direct(), first.world);
        let mut client = world.grpc();
        let run = RunRequest { keep: true, ..world.run_request(runtime, PROMPT) };
        let session = &events(client.run(run)).0[0].session;
        let request = ResumeRequest { keep: true, ..world.resume_request(session, PROMPT) };
        Self { direct, client, request, _world: world }
    }
}

impl Contest for LaterTurn {
    fn baseline(&mut self) -> Duration {
        let (time, answer) = timed(|| self.direct.driver.turn(PROMPT));
        assert_eq!(answer, ANSWER);
        time
    }

    fn cavvy(&mut self) -> Duration {
        let (time, (_, done)) = timed(|| events(self.client.resume(self.request.clone())));
        assert_eq!((done.stop_reason(), done.text.as_str()), (StopReason::Done, ANSWER));
        time
    }
}
