//! Seeded turns in a messy folder: with ignored and large files, hard links to the outside, a
//! second writer, and kills during undo and apply. An independent scan judges each.
//!
//! `CAVVY_TEST_SEEDS` sets how many seeds each case tries.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cavvy_tests::fixture::{Turn, User, World};
use rustix::process::Signal;

use super::{limited, seeds};

const ROUNDS: u32 = 3;
/// They keep an undo or an apply busy for long enough to be killed.
const PADDING: &str = "for n in $(seq 60); do echo $0 $n > pad$n; done";

/// Each path's mode, and the digest of its contents.
type Scan = BTreeMap<String, (u32, String)>;

struct Mess {
    world: World,
    seed: u64,
    first: Scan,
    cache: Scan,
}

impl Mess {
    fn new(user: User, seed: u64) -> Self {
        println!("seed {seed}");
        let world = limited(user, "max_file_mb = 1");
        world.write(".cache/mess.py", include_str!("mess.py"));
        world
            .shell(&format!("mkdir data ../cache; echo data/ > .gitignore; sh -c '{PADDING}' old"));
        world.shell(&step("set-up", seed, 0, 25));
        let (first, cache) = (scan(&world, "."), scan(&world, "../cache"));
        Self { world, seed, first, cache }
    }

    /// Runs the agent in rounds. `between` runs outside after each, once its files are seen closed.
    fn turn(&self, options: &[&str], mut between: impl FnMut(u32)) -> Turn {
        let round =
            |round| format!("{}; echo > round{round}; read go", step("act", self.seed, round, 12));
        let script = format!("{PADDING}\n{}", Vec::from_iter((0..ROUNDS).map(round)).join("\n"));
        let mut live = self.world.exec(&script).args(options).live();
        for round in 0..ROUNDS {
            while live.next("file_change")["path"] != format!("round{round}") {}
            between(round);
            live.process.send("\n");
        }
        let turn = live.finish().succeeded();
        assert_eq!(turn.done()["unrestorable"], serde_json::json!([]));
        assert_same(&scan(&self.world, "../cache"), &self.cache, "what lies outside");
        turn
    }

    /// Kills the daemon during a command, and has a second one finish it.
    fn killed(&mut self, command: &str, session: &str) {
        let mut live = self.world.cavvy([command, session]).live();
        live.next("started");
        std::thread::sleep(Duration::from_millis(self.seed * 37 % 120));
        self.world.stop(Signal::KILL);
        self.world.start();
        if live.finish().done()["stop_reason"] != "done" {
            self.world.cavvy([command, session]).turn().succeeded();
        }
    }

    fn undo(&self, session: &str, expected: &Scan, what: &str) {
        self.world.cavvy(["undo", session]).turn().succeeded();
        assert_same(&scan(&self.world, "."), expected, what);
    }
}

fn step(verb: &str, seed: u64, round: u32, count: u32) -> String {
    format!("python3 -ISB .cache/mess.py {verb} {verb}-{seed}-{round} {count}")
}

fn scan(world: &World, folder: &str) -> Scan {
    serde_json::from_str(&world.shell(&format!("python3 -ISB .cache/mess.py scan {folder} 0")))
        .unwrap()
}

#[track_caller]
fn assert_same(found: &Scan, expected: &Scan, what: &str) {
    let paths = found.keys().chain(expected.keys());
    let wrong: BTreeSet<_> = paths.filter(|path| found.get(*path) != expected.get(*path)).collect();
    let show =
        |path: &&String| format!("{path}: {:?}, not {:?}", found.get(*path), expected.get(*path));
    assert!(wrong.is_empty(), "{what}: {:#?}", Vec::from_iter(wrong.iter().take(8).map(show)));
}

/// The first tree, with what the person has written beside the agent.
fn with_mine(first: &Scan, now: &Scan) -> Scan {
    let mine = now.iter().filter(|(path, _)| path.contains("mine-"));
    first.iter().chain(mine).map(|(path, found)| (path.clone(), found.clone())).collect()
}

as_both_users!(undo_takes_back_exactly_the_agents_part);
fn undo_takes_back_exactly_the_agents_part(user: User) {
    for seed in seeds(user as u64) {
        let mut mess = Mess::new(user, seed);
        let mut writers = Vec::new();
        let turn = mess.turn(&[], |round| {
            let mut command = mess.world.command("sh");
            writers.push(command.args(["-c", &step("beside", seed, round, 6)]).spawn().unwrap());
            // The others run beside the next round.
            if round == ROUNDS - 1 {
                writers.iter_mut().for_each(|writer| assert!(writer.wait().unwrap().success()));
            }
        });
        let after = scan(&mess.world, ".");
        let mine: Vec<_> = after.keys().filter(|path| path.starts_with("mine-")).collect();
        assert_eq!(turn.done()["outside"], serde_json::json!(mine));
        let undone = with_mine(&mess.first, &after);
        mess.killed("undo", turn.session());
        assert_same(&scan(&mess.world, "."), &undone, "after the undo");
        mess.undo(turn.session(), &after, "after the redo");
        mess.undo(turn.session(), &undone, "after the second undo");
        assert_same(&scan(&mess.world, "../cache"), &mess.cache, "what lies outside");
    }
}

as_both_users!(an_apply_gives_the_stage_and_is_undone_as_one);
fn an_apply_gives_the_stage_and_is_undone_as_one(user: User) {
    for seed in seeds(user as u64) {
        let mut mess = Mess::new(user, seed);
        let turn = mess.turn(&["--staged"], |_| {});
        let look =
            super::again(&mess.world, turn.session(), "python3 -ISB .cache/mess.py scan . 0");
        let staged = serde_json::from_str(&look.joined("output", "data")).unwrap();
        mess.world.shell(&step("beside", seed, 0, 6));
        let before = scan(&mess.world, ".");
        assert_same(&before, &with_mine(&mess.first, &before), "before the apply");
        mess.killed("apply", turn.session());
        let applied = with_mine(&staged, &before);
        assert_same(&scan(&mess.world, "."), &applied, "after the apply");
        mess.undo(turn.session(), &before, "after the undo");
        mess.undo(turn.session(), &applied, "after the redo");
        assert_same(&scan(&mess.world, "../cache"), &mess.cache, "what lies outside");
    }
}

as_both_users!(nothing_is_beyond_recovery_when_a_person_writes_among_the_agents_files);
fn nothing_is_beyond_recovery_when_a_person_writes_among_the_agents_files(user: User) {
    for seed in seeds(user as u64) {
        let mess = Mess::new(user, seed);
        let mut wanted: BTreeSet<_> =
            mess.first.values().map(|(_, digest)| digest.clone()).collect();
        let turn = mess.turn(&[], |round| {
            wanted.extend(
                mess.world.shell(&step("among", seed, round, 10)).lines().map(String::from),
            );
        });
        let mut seen = |what| {
            let now = scan(&mess.world, ".");
            wanted.retain(|digest| now.values().all(|found| found.1 != *digest));
            println!("{what}: {} contents not seen yet", wanted.len());
            now
        };
        let after = seen("after the turn");
        let undo = mess.world.cavvy(["undo", turn.session(), "--force"]).turn();
        seen("after the undo");
        let redo = undo.done()["turn"].to_string();
        mess.world.cavvy(["undo", turn.session(), "--turn", &redo]).turn().succeeded();
        assert_same(&scan(&mess.world, "."), &after, "after the redo");
        // A folder that holds the person's files is not removed, so the person moves it aside.
        for (number, left) in undo.done()["unrestorable"].as_array().unwrap().iter().enumerate() {
            mess.world.shell(&format!("[ ! -d {left} ] || mv {left} aside{number}"));
        }
        let undo = mess.world.cavvy(["undo", turn.session(), "--turn", "1", "--force"]).turn();
        seen("after the second undo");
        assert_eq!(wanted, BTreeSet::new(), "{}", undo.done()["text"]);
    }
}
