//! A text-only turn in an empty workdir, through cavvy and on the runtime driven directly.

use std::time::Duration;

use cavvy_proto::v1::{ResumeRequest, RunRequest, StopReason};
use tempfile::TempDir;

use super::{Benchmark, Contest, Target, alternate, timed};
use crate::direct::{self, Driver, Setting};
use crate::fixture::{Client, Runtime, User, World, events};
use crate::model::Reply;

const PROMPT: &str = "Say hello.";
const ANSWER: &str = "Hello from the scripted model.";

pub(super) fn benchmarks() -> Vec<Benchmark> {
    let first = Runtime::ALL.map(|runtime| Benchmark {
        name: format!("first-turn/{}", runtime.name()),
        measure: Box::new(move |runs| {
            vec![alternate(&mut FirstTurn::new(runtime), runs, Target::Times(1.15))]
        }),
    });
    let later = Runtime::ALL.map(|runtime| Benchmark {
        name: format!("later-turn/{}", runtime.name()),
        measure: Box::new(move |runs| {
            vec![alternate(&mut LaterTurn::new(runtime), runs, Target::PlusMilliseconds(10.0))]
        }),
    });
    first.into_iter().chain(later).collect()
}

/// The whole `cavvy run` process against a running daemon, beside the runtime from its start in
/// a new home to the end of the turn.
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
}

impl Contest for FirstTurn {
    fn baseline(&mut self) -> Duration {
        timed(|| self.direct()).0
    }

    fn cavvy(&mut self) -> Duration {
        let run = self.world.run(self.runtime, PROMPT);
        let (time, output) = timed(|| run.spawn().finish());
        assert_eq!(output.exited(0).out().trim(), ANSWER);
        time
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
