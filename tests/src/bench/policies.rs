//! What policies add to a tool call, as the model sees it: the time from one request to the next.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Benchmark, Contest, Target, alternate};
use crate::fixture::{Runtime, User, World};
use crate::model::Reply;

const POLICIES: usize = 100;
/// A sample is the median of one turn's calls.
const CALLS: usize = 20;
/// It has several commands to judge, of which only shell builtins run.
const COMMAND: &str =
    "cd . && true || git -C .. status --short | head -n 20; true || cargo test 2>&1 | tail";

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("tool-call/100-policies", |runs| {
        vec![alternate(&mut Calls::new(), runs, Target::PlusMilliseconds(1.0))]
    })
}

struct Calls {
    world: World,
    arrivals: Arc<Mutex<Vec<Instant>>>,
}

impl Calls {
    fn new() -> Self {
        let world = World::with(Runtime::Builtin, User::Unprivileged);
        world.write("../policy.toml", (0..POLICIES).map(policy).collect::<String>());
        let arrivals = Arc::<Mutex<Vec<_>>>::default();
        let seen = arrivals.clone();
        world.model.respond(move |_| {
            let mut seen = seen.lock().unwrap();
            seen.push(Instant::now());
            if seen.len() > CALLS { Reply::text("done") } else { Reply::shell(COMMAND) }
        });
        Self { world, arrivals }
    }

    fn turn(&self, options: &[&str]) -> Duration {
        self.world.run(Runtime::Builtin, "go").args(options).turn().succeeded();
        let arrivals = std::mem::take(&mut *self.arrivals.lock().unwrap());
        let mut gaps: Vec<_> = arrivals.windows(2).map(|pair| pair[1] - pair[0]).collect();
        gaps.sort();
        gaps[CALLS / 2]
    }
}

impl Contest for Calls {
    fn baseline(&mut self) -> Duration {
        self.turn(&[])
    }

    fn cavvy(&mut self) -> Duration {
        self.turn(&["--policy", "../policy.toml"])
    }
}

/// Every one is on the call's phase, and none matches.
fn policy(n: usize) -> String {
    let condition = match n % 4 {
        0 => format!("runs = ['git', 'push{n}']"),
        1 => format!(r"matches = 'secret-{n}-\d+'"),
        2 => format!("when = 'turn.cost > {n}.0 || \"l{n}\" in labels'"),
        _ => format!("when = 'tool.input.command.matches(\"^deploy{n} \")'"),
    };
    format!("[[policy]]\nname = 'p{n}'\non = ['tool_call']\naction = 'ask'\n{condition}\n")
}
