//! The time until the web console has drawn a long session, beside a session of one short turn.

use std::time::Duration;

use super::{ANSWER, Benchmark, LONG_DEADLINE, PROMPT, Row, Target, rounds};
use crate::fixture::{Cli, Runtime, User, World, playwright};
use crate::model::{Item, Reply};

const TIMING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/console/timing.py");
/// The long session has this many steps, each of which says some words and writes some files.
const STEPS: usize = 20;
const WORDS: usize = 475;
const FILES: usize = 25;

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("console-10k", |runs| {
        let world = World::with(Runtime::Builtin, User::current());
        let sessions = [session(&world, 1, 1, 1), session(&world, STEPS, WORDS, FILES)];
        let login = world.cavvy(["web", "--no-open"]).json().output().exited(0).json();
        let link = login[0]["url"].as_str().expect("it prints a link");
        let timing = Cli::new(world.command(playwright())).args(["-B", TIMING, link]);
        let mut browser = timing.spawn().deadline(LONG_DEADLINE);
        let mut row = |part, page: &str, selector: &str| {
            let [short, long] = rounds::<2, _>(runs + 1, |side| {
                browser.send(format!("sessions/{}{page} {selector}\n", sessions[side]));
                let line = browser.line().unwrap_or_else(|| panic!("{}", browser.report()));
                Duration::from_micros(line.trim().parse().expect("it prints a number"))
            });
            Row::of(part, &short[1..], &long[1..], Target::AtMost(1000.0, "ms"))
        };
        let rows = vec![row("/transcript", "", ".turn-end"), row("/diff", "/changes", ".diff")];
        browser.finish().exited(0);
        rows
    })
}

/// Runs a turn in which every word and every file is an event.
fn session(world: &World, steps: usize, words: usize, files: usize) -> String {
    let step = |step| {
        let write = format!(
            "for n in $(seq {files}); do seq -f 'let n = %g;' 40 > {steps}-{step}-$n.rs; done"
        );
        let said = (0..words).map(|word| Item::text(format!("**w{word}** ")));
        Reply::of(said.chain([Item::shell(write)]))
    };
    world.model.script((0..steps).map(step).chain([Reply::text(ANSWER)]));
    let turn = world.run(Runtime::Builtin, PROMPT).turn().succeeded();
    assert_eq!(turn.files().len(), steps * files);
    assert!(turn.done()["seq"].as_u64() > Some((steps * (words + files)) as u64));
    turn.session().to_owned()
}
