//! Counts, from outside, what a daemon holds.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use anyhow::{Result, ensure};

use crate::fixture::{World, process_table};

/// How long the daemon and the kernel may take to give things back.
const SETTLING: Duration = Duration::from_secs(20);
/// A count is believed once it has not changed for this long.
const STEADY: Duration = Duration::from_millis(250);
/// The trackers that may outlive their sessions. Each workdir here is one folder, with one watch.
const LINGERING: usize = 16;
/// The allocator keeps some of what was freed between blocks that are still in use.
const MEMORY_SLACK: u64 = 12 << 20;
/// The folders of the state in which nothing outlives its session.
const PASSING: [&str; 5] =
    ["cavvy-scratch", "conversations", "earlier-conversations", "caches", "stages"];

#[derive(Debug, Clone, PartialEq)]
pub struct Census {
    /// All but the spare helper.
    processes: Vec<String>,
    /// How many lead to each kind of thing.
    descriptors: BTreeMap<String, usize>,
    mounts: Vec<String>,
    watches: usize,
    files: Vec<PathBuf>,
    /// Resident bytes that belong to no file.
    memory: u64,
}

/// The daemon's `TMPDIR`.
pub fn temporary_folder(world: &World) -> PathBuf {
    world.root().join("tmp")
}

impl Census {
    pub fn take(world: &World) -> Self {
        let daemon = world.daemon().pid();
        let mut processes = process_table::descendants(daemon);
        let spare = process_table::spare(daemon).map(|spare| spare.command_line());
        if let Some(at) = processes.iter().position(|line| Some(line) == spare.as_ref()) {
            processes.remove(at);
        }
        let escaped = process_table::working_in(&world.workdir()).into_iter();
        let escaped = escaped.filter(|process| process.forebear_below(daemon).is_none());
        processes.extend(escaped.map(|process| process.command_line()));

        let (mut descriptors, mut watches) = (BTreeMap::new(), 0);
        for entry in entries(format!("/proc/{daemon}/fd")) {
            let Ok(target) = fs::read_link(&entry) else { continue };
            *descriptors.entry(kind(&target, world)).or_default() += 1;
            let name = entry.file_name().unwrap_or_default().display();
            let facts = process_table::read(daemon, &format!("fdinfo/{name}")).unwrap_or_default();
            watches += facts.lines().filter(|line| line.starts_with("inotify ")).count();
        }

        let root = world.root().display().to_string();
        let table = process_table::read(daemon, "mountinfo").expect("the daemon is running");
        let mounts = table.lines().filter(|line| line.contains(&root)).map(String::from).collect();
        let folders = PASSING.map(|name| world.state().join(name));
        let files =
            folders.into_iter().chain([temporary_folder(world)]).flat_map(entries).collect();
        let memory = process_table::own_memory(daemon);
        Self { processes, descriptors, mounts, watches, files, memory }
    }

    /// Waits until the counts are steady and show no leak, or the time is up.
    pub fn settled(world: &World, baseline: Option<&Self>) -> Self {
        let (began, mut last) = (Instant::now(), Self::take(world));
        loop {
            std::thread::sleep(STEADY);
            let now = Self::take(world);
            let is_steady = now.descriptors == last.descriptors;
            if (is_steady && now.check(baseline.unwrap_or(&now)).is_ok())
                || began.elapsed() > SETTLING
            {
                return now;
            }
            last = now;
        }
    }

    /// The error names all that a daemon with no session should not hold.
    pub fn check(&self, baseline: &Self) -> Result<()> {
        let Self { processes, descriptors, mounts, watches, files, memory: _ } = self;
        let (before, lingering) = (&baseline.descriptors, *watches <= LINGERING);
        // A lingering tracker may have no watcher, and then has one descriptor less.
        let no_more = total(descriptors) + baseline.watches <= total(before) + *watches;
        let leaks = [
            (processes.is_empty(), format!("processes {processes:?}")),
            (mounts.is_empty(), format!("mounts {mounts:?}")),
            (files.is_empty(), format!("files {files:?}")),
            (lingering, format!("{watches} watches")),
            (no_more, format!("{descriptors:?}, up from {before:?}")),
        ];
        let leaks: Vec<_> = leaks.into_iter().filter(|leak| !leak.0).map(|leak| leak.1).collect();
        ensure!(leaks.is_empty(), "the daemon holds {}", leaks.join("; "));
        Ok(())
    }

    /// The allocator keeps much of a peak, so `earlier` has to follow the heaviest load.
    pub fn check_memory(&self, earlier: &Self) -> Result<()> {
        let (before, now) = (earlier.memory, self.memory);
        ensure!(now <= before + MEMORY_SLACK, "it grew from {before} to {now} bytes");
        Ok(())
    }
}

impl fmt::Display for Census {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "left: {} processes, {} descriptors, {} mounts, {} watches, {} files, {:.1} MiB",
            self.processes.len(),
            total(&self.descriptors),
            self.mounts.len(),
            self.watches,
            self.files.len(),
            self.memory as f64 / f64::from(1 << 20),
        )
    }
}

fn total(descriptors: &BTreeMap<String, usize>) -> usize {
    descriptors.values().sum()
}

/// What a descriptor leads to, without the part that tells one from another.
fn kind(target: &Path, world: &World) -> String {
    match target.strip_prefix(world.state()) {
        Ok(inside) => inside.iter().take(2).collect::<PathBuf>().display().to_string(),
        Err(_) => target.display().to_string().replace(|c: char| c.is_ascii_digit(), ""),
    }
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
