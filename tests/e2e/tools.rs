//! The programs that come with the tests.

use std::process::Command;

use cavvy_tests::DEADLINE;
use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use cavvy_tests::model::Wire;
use serde_json::{Value, json};

fn cavvy_dev() -> Cli {
    // The fetch may take longer than a process's deadline, so it is done first.
    Runtime::Codex.program();
    Cli::new(Command::new(env!("CARGO_BIN_EXE_cavvy-dev")))
}

#[test]
fn the_demo_edits_files_is_stopped_by_read_only_and_says_that_it_is_scripted() {
    let output = cavvy_dev().args(["demo"]).output().exited(0);
    let shown = output.out() + &output.err();
    assert_mentions(&shown, &["SCRIPTED", "+echo \"Hello, $1!\"", "Read-only file system"]);
}

#[test]
fn the_benchmarks_run_and_take_a_filter() {
    // It is many steps, of which the first import of LiteLLM is the longest.
    let bench = cavvy_dev().args(["bench", "--runs", "1", "codex"]).spawn().deadline(DEADLINE * 5);
    // The exit code says whether the targets were met, which is not for a test to judge.
    let output = bench.finish();
    assert_mentions(&output.report(), &["first-turn/codex", "later-turn/codex"]);
    assert!(!output.out().contains("claude"), "{}", output.report());
}

#[test]
fn the_scripted_model_serves_a_file_and_records_its_calls() {
    let world = World::new(User::current());
    world.write("script.json", json!([{"items": [{"text": "From the file."}]}]).to_string());
    let server = Cli::new(world.command(env!("CARGO_BIN_EXE_scripted-model")));
    let mut server = server.args(["script.json", "--record", "record.jsonl"]).spawn();
    let request = Wire::Chat.request("m", "Hello.");
    let call = format!("curl -sS -d '{request}' {}/chat/completions", server.line().unwrap());

    assert_mentions(&world.shell(&call), &["From the file."]);
    let recorded: Value = serde_json::from_str(&world.read("record.jsonl").unwrap()).unwrap();
    assert_eq!(recorded["path"], "/v1/chat/completions");
    assert_eq!(recorded["body"], request);
    assert_mentions(&world.shell(&call), &["no reply left"]);
}
