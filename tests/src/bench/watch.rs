//! From a save to the start of a watch's command, beside watchexec with the same debounce.

use std::path::PathBuf;
use std::time::Duration;

use super::{Benchmark, Contest, Target, alternate, timed};
use crate::fixture::{Cli, Process, User, World, conda_programs};

const WATCHEXEC: &str = "2.5.1";
/// The default of both.
const DEBOUNCE: &str = "50ms";

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("watch/save-to-command", |runs| {
        let world = World::started(User::current());
        let folders = ["theirs", "ours"].map(|name| world.create_folder(name));
        let watchexec = conda_programs("watchexec", "watchexec", WATCHEXEC).join("watchexec");
        let watches = [
            Cli::new(world.command(watchexec)).args(["--quiet", "--shell=none", "-w", "theirs"]),
            world.cavvy(["watch", "ours"]),
        ];
        let watches = watches.map(|watch| {
            let mut watch = watch.args(["--debounce", DEBOUNCE, "--", "echo", "ran"]).spawn();
            // Both run the command once at their start.
            watch.line().expect("the command runs");
            watch
        });
        vec![alternate(&mut Saves { folders, watches, count: 0 }, runs, Target::Times(1.0))]
    })
}

/// watchexec and cavvy, each on a folder of its own.
struct Saves {
    folders: [PathBuf; 2],
    watches: [Process; 2],
    count: usize,
}

impl Saves {
    fn save(&mut self, side: usize) -> Duration {
        self.count += 1;
        let (file, text) = (self.folders[side].join("main.rs"), format!("// {}\n", self.count));
        let (time, line) = timed(|| {
            std::fs::write(file, text).expect("the folder can be written");
            self.watches[side].line()
        });
        assert_eq!(line.as_deref().map(str::trim), Some("ran"));
        time
    }
}

impl Contest for Saves {
    fn baseline(&mut self) -> Duration {
        self.save(0)
    }

    fn cavvy(&mut self) -> Duration {
        self.save(1)
    }
}
