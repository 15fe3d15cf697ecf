//! The cost of tracking a large tree.
//!
//! The tree has 100,000 files, unless the filter names another size, as `files-1m` and
//! `files-200` do.

mod apply;
mod events;
mod litellm;
mod tree;
mod turns;

use super::{Benchmark, Row};

const USUAL_SIZE: &str = "100k";

/// Takes a tree's number of files and the number of runs.
type Measure = fn(usize, usize) -> Vec<Row>;

pub(super) fn benchmarks(filter: &str) -> Vec<Benchmark> {
    let (label, files) = size(filter);
    // The slowest come last, so that a run can be cut short.
    let measures: [(&str, Measure); 9] = [
        ("git", turns::first_in_git),
        ("hiding", turns::hiding),
        ("later-turn", turns::later),
        ("apply", apply::merging),
        ("commit", apply::committing),
        ("event-p99", events::latency),
        ("burst", events::burst),
        ("no-git", turns::first_outside_git),
        ("litellm", litellm::turns),
    ];
    let benchmarks = measures.map(|(name, measure)| {
        Benchmark::new(format!("files-{label}/{name}"), move |runs| measure(files, runs))
    });
    benchmarks.into()
}

/// The size that a filter asks for, as it was written and as a number of files.
fn size(filter: &str) -> (&str, usize) {
    let parse = |label: &str| {
        let digits = label.replace('m', "000000").replace('k', "000");
        digits.parse().ok().filter(|files| *files > 0)
    };
    let asked = filter.strip_prefix("files-").and_then(|rest| rest.split('/').next());
    let mut labels = asked.into_iter().chain([USUAL_SIZE]);
    labels.find_map(|label| Some((label, parse(label)?))).expect("the usual size is a number")
}

/// How many runs a slow benchmark gets, if all together may go through `budget` files.
fn few(runs: usize, files: usize, budget: usize) -> usize {
    (budget / files).clamp(1, runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filter_that_names_a_size_changes_it() {
        let sizes = ["files-1m", "files-200/git", "files-", "files-0", "1m", ""].map(size);
        let usual = ("100k", 100_000);
        assert_eq!(sizes, [("1m", 1_000_000), ("200", 200), usual, usual, usual, usual]);
    }
}
