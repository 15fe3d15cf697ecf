//! Load with faults on one daemon, and a search for what it lost or left behind.
//!
//! The seed fixes what each client does, though not how the clients interleave. Every turn has the
//! endings that its fault allows, so a turn that fails for another reason is a finding too.

mod agents;
mod audit;
mod census;
mod client;
mod commands;
mod extremes;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::sync::Barrier;

use self::audit::Ledger;
use self::census::Census;
use self::client::Client;
use crate::fixture::{Runtime, User, World, process_table};
use crate::model::Model;

/// After this many findings the clients stop.
const MAX_FINDINGS: usize = 30;
/// The limit on the daemon's peak memory: this much, and the second for each session.
const PEAK_MEMORY: [u64; 2] = [192 << 20, 1 << 20];

/// The size of a soak.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    /// The turns of the sessions below. A few come on top, such as those of the idlers and the floods.
    pub turns: u32,
    /// The command sessions that are open at once, and the codex sessions.
    pub commands: u32,
    pub agents: u32,
    /// How long the idle sandboxes are left alone.
    pub idle: Duration,
    /// How many bytes the largest flood has.
    pub flood: u64,
}

/// A part of the load. After each, all sessions are audited and removed, and a census is taken.
struct Round {
    name: &'static str,
    /// Its share of the turns, in tenths.
    tenths: u32,
    /// Whether so few runtimes may stay warm that they push each other out.
    crowded: bool,
    /// Whether the idlers and the floods take part.
    extremes: bool,
}

/// The first lets the daemon fill its caches and pools. The second is the heaviest.
const ROUNDS: [Round; 3] = [
    Round { name: "warm-up", tenths: 2, crowded: false, extremes: false },
    Round { name: "extremes", tenths: 5, crowded: false, extremes: true },
    Round { name: "crowded", tenths: 3, crowded: true, extremes: false },
];

/// What went wrong, from all threads.
#[derive(Default)]
struct Findings(Mutex<Vec<String>>);

impl Findings {
    fn note<T>(&self, outcome: Result<T>) -> Option<T> {
        let outcome = outcome.inspect_err(|error| eprintln!("{error:#}"));
        outcome.map_err(|error| self.0.lock().unwrap().push(format!("{error:#}"))).ok()
    }

    fn are_enough(&self) -> bool {
        self.0.lock().unwrap().len() >= MAX_FINDINGS
    }
}

/// Runs the soak, and prints a line for each round. The error lists the findings.
pub fn run(plan: Plan) -> Result<()> {
    println!("{plan:?}");
    let mut world = World::new(User::Unprivileged);
    world.install(Runtime::Codex);
    world.configure(&config(&plan, false));
    let mut daemon = world.command(world.binary("cavvyd"));
    daemon.env("TMPDIR", world.create_folder(census::temporary_folder(&world)));
    world.start_as(daemon);

    let (findings, mut dice) = (Findings::default(), fastrand::Rng::with_seed(plan.seed));
    let (mut baseline, mut heaviest) = (None, None);
    for round in &ROUNDS {
        let began = Instant::now();
        world.configure(&config(&plan, round.crowded));
        world.daemon().signal(Signal::HUP);
        agents::script(&world.model);
        let ledger = load(&world, &plan, round, &mut dice, &findings);
        let busy = Census::take(&world);
        findings.note(ledger.settle(&world).context("the audit"));
        // This closes the connections that the daemon keeps to the provider.
        world.model = Model::start();
        let census = Census::settled(&world, baseline.as_ref());
        println!("{}: {:.0?}, {ledger}\n  {census}", round.name, began.elapsed());
        let baseline = baseline.get_or_insert_with(|| census.clone());
        findings.note(census.check(baseline).with_context(|| format!("after {}", round.name)));
        if round.extremes && busy.check(baseline).is_ok() {
            findings.note::<()>(Err(anyhow::anyhow!("the census does not see open sessions")));
        }
        if let Some(heaviest) = &heaviest {
            findings.note(census.check_memory(heaviest).context("the daemon's memory"));
        }
        heaviest = heaviest.or(round.extremes.then_some(census));
    }
    findings.note(stop(&mut world, &plan));
    let findings = findings.0.into_inner().unwrap();
    ensure!(findings.is_empty(), "with the seed {}:\n- {}", plan.seed, findings.join("\n- "));
    Ok(())
}

fn config(plan: &Plan, crowded: bool) -> String {
    let sessions = plan.commands + plan.agents;
    let running = sessions + extremes::SESSIONS;
    let warm = if crowded { sessions.div_ceil(20) } else { running };
    let idle = plan.idle.as_secs() + 3600;
    let limits = format!("max_warm = {warm}\nidle = '{idle}s'\nretries = 1");
    format!("[host]\nmax_running = {running}\n[limits]\n{limits}\n")
}

/// Runs every client of a round to its end, each on a thread of its own.
fn load(
    world: &World,
    plan: &Plan,
    round: &Round,
    dice: &mut fastrand::Rng,
    findings: &Findings,
) -> Ledger {
    let sessions = plan.commands + plan.agents;
    let turns = plan.turns * round.tenths / 10;
    let ledger = Ledger::default();
    let all = &Arc::new(Barrier::new(plan.commands as usize));
    std::thread::scope(|scope| {
        let mut client = |name: String| Client::new(world, &ledger, name, dice.fork());
        for index in 0..sessions {
            let is_agent = index >= plan.commands;
            let mut client = client(format!("session-{index}"));
            let share = turns / sessions + u32::from(index < turns % sessions);
            scope.spawn(move || {
                if !is_agent && round.extremes {
                    findings.note(
                        client.attempt(Duration::ZERO, |it| commands::gather(it, all.clone())),
                    );
                }
                for _ in (0..share).take_while(|_| !findings.are_enough()) {
                    let turn = if is_agent { agents::turn } else { commands::turn };
                    findings.note(client.attempt(Duration::ZERO, turn));
                }
            });
        }
        for (name, extreme) in extremes::ALL.into_iter().filter(|_| round.extremes) {
            let mut client = client(name.into());
            scope.spawn(move || {
                findings.note(client.attempt(plan.idle, |client| extreme(client, *plan)))
            });
        }
    });
    ledger
}

fn stop(world: &mut World, plan: &Plan) -> Result<()> {
    let peak = process_table::peak_memory(world.daemon().pid());
    println!("the daemon's peak memory: {} MiB", peak >> 20);
    let output = world.stop(Signal::TERM);
    let log = output.err();
    let is_alarm = |line: &&str| ["panicked", "ERROR"].iter().any(|word| line.contains(word));
    let alarms: Vec<_> = log.lines().filter(is_alarm).take(MAX_FINDINGS).collect();
    ensure!(alarms.is_empty(), "the daemon logged:\n{}", alarms.join("\n"));
    ensure!(output.code == 0, "the daemon exited with {}\n{}", output.code, output.report());
    let limit = PEAK_MEMORY[0] + PEAK_MEMORY[1] * u64::from(plan.commands + plan.agents);
    ensure!(peak <= limit, "the daemon grew to {} MiB, past {} MiB", peak >> 20, limit >> 20);
    Ok(())
}
