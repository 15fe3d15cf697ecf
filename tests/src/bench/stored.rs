//! A daemon's start and `cavvy ls` with many stored sessions, beside the same with few.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use rusqlite::Connection;
use rustix::process::Signal;

use super::{ANSWER, Benchmark, PROMPT, Row, Target, rounds, time_of};
use crate::DEADLINE;
use crate::fixture::{Cli, Runtime, User, World};
use crate::model::Reply;

const SESSIONS: [usize; 2] = [100, 100_000];
const POLL: Duration = Duration::from_micros(200);

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("stored-100k", |runs| {
        let worlds = SESSIONS.map(world_with);
        let sides = rounds::<2, _>(runs + 1, |side| start_and_list(&worlds[side]));
        let row = |part, step: usize| {
            let [few, many] =
                sides.each_ref().map(|side| Vec::from_iter(side.iter().map(|times| times[step])));
            Row::of(part, &few[1..], &many[1..], Target::Times(2.0))
        };
        vec![row("/start", 0), row("/ls", 1)]
    })
}

/// The time from a daemon's start to the end of a first `cavvy ls`, and that of a second.
fn start_and_list(world: &World) -> [Duration; 2] {
    let list = || {
        let (time, output) = time_of(world.cavvy(["ls"]));
        assert_eq!(output.out().matches(PROMPT).count(), 20, "{}", output.report());
        time
    };
    let began = Instant::now();
    let daemon = Cli::new(world.command(world.binary("cavvyd"))).spawn();
    while world.user.connect(&world.socket()).is_err() {
        assert!(!daemon.has_exited() && began.elapsed() < DEADLINE, "{}", daemon.report());
        std::thread::sleep(POLL);
    }
    let times = [began.elapsed() + list(), list()];
    daemon.signal(Signal::TERM);
    daemon.finish().exited(0);
    times
}

/// One real session that has changed a file, and copies of all its rows and folders.
fn world_with(sessions: usize) -> World {
    let mut world = World::with(Runtime::Builtin, User::current());
    world.model.script([Reply::shell("echo hello > hello.txt"), Reply::text(ANSWER)]);
    let id = world.run(Runtime::Builtin, PROMPT).turn().succeeded().session().to_owned();
    // Its size is recorded after its `done`.
    std::thread::sleep(super::SETTLE);
    world.stop(Signal::TERM).exited(0);
    copy_rows(&world.state().join("journal.sqlite"), sessions - 1).expect("the journal is usable");
    let folders = world.shell(&format!("find '{}' -name {id}", world.state().display()));
    assert!(!folders.is_empty(), "the session has its conversation and its changes");
    for folder in folders.lines().map(Path::new) {
        let files = fs::read_dir(folder).expect("it is a folder").flatten();
        let files: Vec<_> = files.map(|file| (file.file_name(), fs::read(file.path()))).collect();
        for copy in (1..sessions).map(|copy| folder.with_file_name(format!("{copy:016x}"))) {
            fs::create_dir(&copy).expect("the world is writable");
            for (name, bytes) in &files {
                fs::write(copy.join(name), bytes.as_ref().expect("it is a file"))
                    .expect("the world is writable");
            }
        }
    }
    time_of(Cli::new(world.command("sync")).option("--file-system", world.root()));
    world
}

fn copy_rows(journal: &Path, copies: usize) -> rusqlite::Result<()> {
    let journal = Connection::open(journal)?;
    for (table, key) in [("sessions", "id"), ("turns", "session"), ("events", "session")] {
        let sql = format!("SELECT group_concat(name) FROM pragma_table_info('{table}')");
        let columns: String = journal.query_row(&sql, [], |row| row.get(0))?;
        let value = |column| if column == key { "printf('%016x', n)" } else { column };
        let values = Vec::from_iter(columns.split(',').map(value)).join(",");
        journal.execute_batch(&format!(
            "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies LIMIT {copies})
             INSERT INTO {table} ({columns}) SELECT {values} FROM copies CROSS JOIN {table}"
        ))?;
    }
    Ok(())
}
