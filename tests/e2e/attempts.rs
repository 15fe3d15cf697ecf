//! `cavvy run --attempts`.

use cavvy_tests::fixture::{Cli, Fleet, Live, Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply, Request};
use rustix::process::Signal;
use serde_json::{Value, json};

/// The project's tests.
const CHECK: &str = "sh test.sh";
/// A call costs a dollar.
const PRICES: &str = "[prices.\"gpt-5.5\"]\ninput = 0.0\noutput = 100000.0\n";

/// The results that a run prints under `--json`.
#[track_caller]
fn results(cli: Cli, code: i32) -> Vec<Value> {
    of_type(cli.json().output().exited(code).json(), "attempt")
}

fn of_type(lines: Vec<Value>, kind: &str) -> Vec<Value> {
    lines.into_iter().filter(|line| line["type"] == kind).collect()
}

fn column(attempts: &[Value], field: &str) -> Value {
    attempts.iter().map(|attempt| attempt[field].clone()).collect()
}

fn session(attempt: &Value) -> &str {
    attempt["session"].as_str().unwrap()
}

fn total_cost(attempts: &[Value]) -> f64 {
    attempts.iter().map(|attempt| attempt["cost"].as_f64().unwrap()).sum::<f64>().round()
}

/// A model that runs one command, and then says that it has finished.
fn once(request: &Request, command: &str) -> Reply {
    if request.tool_results().is_empty() { Reply::shell(command) } else { Reply::text("Finished.") }
}

cases!(of_three_attempts_one_passes_the_check:
    codex(Runtime::Codex, ["openai/gpt-5.5", "openai/gpt-5.4", "openai/gpt-5.2"]),
    claude(Runtime::Claude, ["anthropic/claude-haiku-4-5", "anthropic/claude-sonnet-4-5", "anthropic/claude-opus-4-5"]),
);
fn of_three_attempts_one_passes_the_check(runtime: Runtime, models: [&'static str; 3]) {
    let world = World::with(runtime, User::Unprivileged);
    world.write("add.sh", "echo $(($1 - $2))\n");
    world.write("test.sh", "test \"$(sh add.sh 2 3)\" = 5\n");
    world.commit_all();
    let edits = ["sed -i 's/-/*/' add.sh", "sed -i 's/-/+/' add.sh; seq 2 > NOTES", "true"];
    world.model.respond(move |request| {
        let asked = request.body["model"].as_str().unwrap();
        once(request, edits[models.iter().position(|model| model.ends_with(asked)).unwrap()])
    });
    let run = world.run_model(runtime, models[0], "Fix the addition.");
    let run = run.args(["--model", models[1], "--model", models[2], "--attempts", "3"]);
    let attempts = results(run.args(["--until", CHECK, "--max-iterations", "3"]), 0);

    for (field, expected) in [
        ("number", json!([1, 2, 3])),
        ("model", json!(models)),
        ("stop_reason", json!(["max_iterations", "done", "max_iterations"])),
        ("check_passed", json!([false, true, false])),
        ("files", json!([1, 2, 0])),
        ("lines_added", json!([1, 3, 0])),
        ("lines_removed", json!([1, 1, 0])),
    ] {
        assert_eq!(column(&attempts, field), expected, "{field} of {attempts:#?}");
    }
    let is_positive = |value: &Value| value.as_f64().unwrap() > 0.0;
    assert!(attempts.iter().all(|it| is_positive(&it["cost"]) && is_positive(&it["seconds"])));
    assert_eq!(world.shell("git status --porcelain"), "");
    let winner = session(&attempts[1]);
    assert_mentions(
        &world.cavvy(["diff", winner]).output().exited(0).out(),
        &["+echo $(($1 + $2))"],
    );
    world.cavvy(["exec", "--session", winner, "--", "sh", "test.sh"]).output().exited(0);
    world.cavvy(["commit", winner, "--branch", "fix"]).output().exited(0);
    assert_eq!(world.shell("git fsck --strict 2>&1; git status --porcelain"), "");
    let on_branch = format!("! {CHECK}; git switch -q fix; {CHECK}; git log -1 --format=%s; ls");
    assert_eq!(world.shell(&on_branch), "Fix the addition.\nNOTES\nadd.sh\ntest.sh\n");
}

#[test]
fn the_table_says_what_to_do_next_and_no_attempt_is_taken_for_the_latest_session() {
    let world = World::configured(Runtime::Builtin, User::Unprivileged, PRICES);
    world.model.respond(|request| once(request, "echo made > made"));
    let run =
        || world.run(Runtime::Builtin, "Go.").args(["--attempts", "2", "--idempotency-key", "k"]);
    let shown = run().output().exited(0);
    assert_mentions(
        &shown.out(),
        &["SESSION", "CHECK", "openai/gpt-5.5", "done", "+1 -0", "$2.00"],
    );
    let attempts = results(run(), 0);
    assert_eq!(world.model.requests().len(), 4);
    run().args(["--model", "openai/gpt-5.4"]).refused("IDEMPOTENCY_CONFLICT");
    let [first, second] = [0, 1].map(|at| session(&attempts[at]));
    assert_mentions(
        &shown.err(),
        &[&format!("cavvy apply {first}"), &format!("cavvy rm -f {second}")],
    );
    let states = column(&world.cavvy(["ls", "--json"]).output().json(), "state");
    assert_eq!(states, json!(["closed", "closed"]));

    for words in [&["apply"][..], &["run", "-c", "More."]] {
        world.cavvy(words).refused("INVALID_REQUEST").mentions(&[first, second]);
    }
    world.cavvy(["rm", second]).refused("CONFLICT");
    world.cavvy(["apply", first]).output().exited(0);
    assert_eq!(world.read("made").unwrap(), "made\n");
    assert_eq!(world.cavvy(["run", "-c", "More."]).turn().succeeded().session(), first);
}

#[test]
fn a_refusal_of_one_attempt_starts_none() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let run = |options: &str| world.run(Runtime::Builtin, "Go.").args(options.split(' '));
    run("--attempts 2 --model nowhere/model").refused("UNKNOWN_PROVIDER");
    run("--attempts 17").refused("INVALID_REQUEST").mentions(&["16"]);
    run("--attempts 0").refused("INVALID_REQUEST");
    run("--attempts 1 --model openai/other").refused("INVALID_REQUEST").mentions(&["more models"]);
    run("--model openai/other").refused("INVALID_REQUEST").mentions(&["--attempts"]);
    assert!(world.cavvy(["ls", "--json"]).output().json().is_empty());
    assert!(world.model.requests().is_empty());
}

#[test]
fn a_cost_limit_binds_attempts_together_even_if_they_are_queued() {
    let config = format!("host.max_running = 1\n{PRICES}");
    let world = World::configured(Runtime::Builtin, User::Unprivileged, &config);
    world.model.respond(|request| once(request, "true"));
    let run = world.run(Runtime::Builtin, "Go.").args(["--attempts", "3", "--max-cost", "3"]);
    let attempts = results(run, 0);
    assert_eq!(column(&attempts, "stop_reason"), json!(["done", "budget", "budget"]));
    assert_eq!((total_cost(&attempts), world.model.requests().len()), (3.0, 3));
    assert_mentions(attempts[2]["text"].as_str().unwrap(), &["together"]);
    // A later turn has the limit to itself.
    world.resume(session(&attempts[2]), "Go on.").turn().succeeded();
}

#[test]
fn ctrl_c_ends_all_attempts_and_each_asks_for_itself() {
    let world = World::configured(Runtime::Builtin, User::Unprivileged, "host.max_running = 2");
    world.model.script([Reply::shell("touch asked")]);
    world.model.respond(|_| Reply::of([Item::gate("held")]));
    let run = world.run(Runtime::Builtin, "Go.").args(["--attempts", "3"]);
    let mut live = run.args(["--permissions", "ask", "--on-ask", "wait"]).live();
    assert_mentions(live.next("approval")["agent"].as_str().unwrap(), &["attempt"]);
    world.model.wait_at("held");
    let Live { process } = live;
    process.signal(Signal::INT);
    let attempts = of_type(process.finish().exited(130).json(), "attempt");
    assert_eq!(column(&attempts, "stop_reason"), json!(vec!["cancelled"; 3]));

    world.model.respond(|request| once(request, "touch asked"));
    let run = ["run", "--harness", "builtin", "--attempts", "2", "--permissions", "ask", "Go."];
    let mut terminal = world.cavvy_on_terminal(run).env("NO_COLOR", "1").spawn();
    terminal.expect("allow?");
    terminal.send("\x03");
    assert_mentions(&terminal.finish().exited(130).out(), &["attempt", "cancelled", "cavvy rm -f"]);
}

#[test]
fn a_hub_gives_each_attempt_a_copy_and_keeps_those_with_a_limit_on_one_runner() {
    let mut fleet = Fleet::start("");
    let prices = format!("max_running = 1\n{PRICES}");
    ["a", "b"].into_iter().for_each(|name| fleet.add(name, Runtime::Builtin, &prices));
    fleet.world.write("log", "first\n");
    fleet.world.model.respond(|request| once(request, "echo more >> log"));
    let run = || fleet.run("Go.").args(["--harness", "builtin"]);
    let limited =
        ["--upload", "--attempts", "4", "--max-cost", "4", "--until", "test $(wc -l < log) = 2"];
    let attempts = results(run().args(limited), 0);
    assert_eq!(column(&attempts, "check_passed"), json!([true, true, null, null]));
    assert_eq!(total_cost(&attempts).to_string(), "4");
    fleet.cavvy(["apply", session(&attempts[1])]).output().exited(0);
    assert_eq!(fleet.world.read("log").unwrap(), "first\nmore\n");

    let staged = results(
        fleet.at(1, run()).args(["--attempts", "2", "--until", "false", "--max-iterations", "2"]),
        1,
    );
    assert_eq!(column(&staged, "files"), json!([1, 1]));
    assert_eq!(fleet.runners[1].world.read("log"), None);
}
