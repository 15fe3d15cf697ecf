//! The benchmarks of file tracking, on a tiny tree.

use std::process::Command;

use cavvy_tests::DEADLINE;
use cavvy_tests::fixture::{Cli, LiteLlm, Runtime, assert_mentions};

#[test]
fn every_row_is_measured() {
    // Fetching these may take longer than a process's deadline.
    let _fetched = (Runtime::Codex.program(), LiteLlm::program());
    let bench = Cli::new(Command::new(env!("CARGO_BIN_EXE_cavvy-dev")));
    // It is many steps, of which the first import of LiteLLM is the longest.
    let bench = bench.args(["bench", "--runs", "1", "files-40"]).spawn().deadline(DEADLINE * 5);
    // The exit code says whether the targets were met, which is not for a test to judge.
    let output = bench.finish();
    let table = output.out();
    let names = table.lines().filter_map(|line| line.strip_prefix("files-40/")?.split(' ').next());
    let expected = "git/first-turn git/memory hiding later-turn apply commit event-p99 \
                    burst/time burst/lost no-git/first-turn no-git/memory litellm/first-turn \
                    litellm/later-turn litellm/later-direct";
    assert_eq!(Vec::from_iter(names).join(" "), expected, "{}", output.report());
    assert_mentions(&table, &["0 files: met"]);
}
