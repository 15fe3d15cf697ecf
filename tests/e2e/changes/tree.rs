//! A full scan that owes nothing to the tracker, and what a list of changes makes of one.

use std::collections::{BTreeMap, BTreeSet};

use cavvy_tests::fixture::{Cli, Turn, World};
use serde_json::Value;

/// Runs `tree.py`, with its steps as further arguments.
pub const PYTHON: [&str; 4] = ["python3", "-ISB", "-c", include_str!("tree.py")];

const TYPE_BITS: u64 = 0o170_000;
const FOLDER: u64 = 0o040_000;

/// Each path's mode and its contents or target. A character stands for one byte.
#[derive(Debug, Clone, PartialEq)]
pub struct Tree(BTreeMap<String, (u64, String)>);

impl Tree {
    /// Scans the workdir from outside any sandbox.
    #[track_caller]
    pub fn of(world: &World) -> Self {
        Self::after(world, &[])
    }

    /// As [`Tree::of`], after some steps of `tree.py`.
    #[track_caller]
    pub fn after(world: &World, steps: &[&str]) -> Self {
        let python = Cli::new(world.command(PYTHON[0])).args(&PYTHON[1..]).args(steps);
        Self::parse(&python.args(["scan"]).output().exited(0).out())
    }

    /// The scan that a turn has printed.
    #[track_caller]
    pub fn seen_by(turn: &Turn) -> Self {
        Self::parse(&turn.joined("output", "data"))
    }

    #[track_caller]
    fn parse(json: &str) -> Self {
        Self(serde_json::from_str(json).unwrap())
    }

    /// Asserts that two trees are equal, and shows only where they are not.
    #[track_caller]
    pub fn assert_is(&self, expected: &Self, what: &str) {
        let paths = self.differences(expected);
        let show =
            |path| format!("{path:?}: {:?}, not {:?}", self.0.get(path), expected.0.get(path));
        let shown: Vec<_> = paths.iter().copied().take(10).map(show).collect();
        assert!(paths.is_empty(), "{what}: {} paths differ\n{}", paths.len(), shown.join("\n"));
    }

    pub fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let paths = self.0.keys().chain(other.0.keys()).map(String::as_str);
        paths.filter(|path| self.0.get(*path) != other.0.get(*path)).collect()
    }

    /// Asserts that both a turn's net list and its live events lead from this tree to `after`.
    #[track_caller]
    pub fn assert_turn(&self, turn: &Turn, after: &Self) {
        self.assert_net(turn.done()["files"].as_array().unwrap(), after);
        self.replay(turn.all("file_change")).assert_is(&after.files(), "the live events");
    }

    /// Asserts that a list leads to `after`, and names each path that differs once and no other.
    #[track_caller]
    pub fn assert_net(&self, changes: &[Value], after: &Self) {
        self.replay(changes).assert_is(&after.files(), "the net list");
        let paths: Vec<_> = changes.iter().filter_map(|change| name(change, "path")).collect();
        assert!(paths.is_sorted(), "{paths:?}");
        let sources = changes.iter().filter_map(|change| name(change, "from"));
        let mut named: Vec<_> = sources.chain(paths).collect();
        named.sort();
        assert_eq!(named, Vec::from_iter(self.files().differences(&after.files())));
    }

    fn files(&self) -> Self {
        let mut files = self.0.clone();
        files.retain(|_, (mode, _)| *mode & TYPE_BITS != FOLDER);
        Self(files)
    }

    #[track_caller]
    fn replay<'a>(&self, changes: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut files = self.files().0;
        for change in changes {
            let (path, kind) = (name(change, "path").unwrap(), &change["kind"]);
            let old = files.remove(&name(change, "from").unwrap_or(path.clone()));
            assert_eq!(old.is_none(), kind == "created", "{change}");
            let diff = change["diff"].as_str().unwrap_or_else(|| panic!("no diff: {change}"));
            let contents = patch(&old.unwrap_or_default().1, &characters(diff.bytes()));
            if kind == "deleted" {
                assert_eq!(contents, "", "{change}");
            } else {
                assert_eq!(change["size"], contents.chars().count(), "{change}");
                let replaced = files.insert(path, (change["mode"].as_u64().unwrap(), contents));
                assert_eq!(replaced, None, "{change}");
            }
        }
        Self(files)
    }
}

fn characters(bytes: impl IntoIterator<Item = u8>) -> String {
    bytes.into_iter().map(char::from).collect()
}

fn name(change: &Value, field: &str) -> Option<String> {
    let exact = serde_json::from_value::<Vec<u8>>(change[format!("{field}_bytes")].clone());
    exact.ok().or_else(|| Some(change[field].as_str()?.into())).map(characters)
}

/// Applies a diff whose every line has to fit. A change of type is two diffs in one.
#[track_caller]
fn patch(old: &str, diff: &str) -> String {
    if let Some(second) = diff.find("\ndiff --git ") {
        return patch(&patch(old, &diff[..=second]), &diff[second + 1..]);
    }
    let old: Vec<_> = old.split_inclusive('\n').collect();
    let (mut new, mut next) = (String::new(), 0);
    let mut lines =
        diff.split_inclusive('\n').skip_while(|line| !line.starts_with("@@")).peekable();
    while let Some(line) = lines.next() {
        if let Some(header) = line.strip_prefix("@@ -") {
            let first: usize = header.split([',', ' ']).next().unwrap().parse().unwrap();
            let start = first.saturating_sub(1);
            new.extend(old[next..start].iter().copied());
            next = start;
            continue;
        }
        let is_unended = lines.next_if(|line| line.starts_with('\\')).is_some();
        let (sign, text) = line[..line.len() - usize::from(is_unended)].split_at(1);
        if sign != "+" {
            assert_eq!(old.get(next), Some(&text), "{diff:?} does not fit {old:?}");
            next += 1;
        }
        if sign != "-" {
            new += text;
        }
    }
    new + &old[next..].concat()
}
