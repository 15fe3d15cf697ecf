//! The main path: a turn, its events and its figures, and the turn after it.

use cavvy_tests::direct::{self, Setting};
use cavvy_tests::fixture::{KEY, Runtime, Turn, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply, Request, Usage};
use rustix::process::Signal;
use serde_json::{Value, json};

const PROMPT: &str = "Create hello.txt.";
const INSTRUCTIONS: &str = "In this repository, indent with eleven spaces.";
const THOUGHT: &str = "The user wants one small file, so one call will do.";
const INTENTION: &str = "I will create the file and then read it.";
const ANSWER: &str = "Created hello.txt, with café and 日本語 intact.";
/// Its output is not in its own text, so finding the output proves that it ran.
const COMMAND: &str = "echo result-$((6 * 7)); cat hello.txt";

/// Dollars for a million tokens, which no real price table has.
const PRICES: &str = "input = 3.0\ncached_input = 0.5\ncache_write = 7.0\noutput = 11.0\n";

fn script(usage: Usage) -> [Reply; 3] {
    let (thought, write) =
        (Item::reasoning(THOUGHT, "c2VhbGVk"), Item::write("hello.txt", "hello\n"));
    let replies = [
        Reply::of([thought, Item::text(INTENTION), Item::gate("text seen"), write]),
        Reply::shell(COMMAND),
        Reply::of([Item::gate("change seen"), Item::text(ANSWER)]),
    ];
    replies.map(|reply| reply.usage(usage))
}

on_every_runtime_as_both_users!(an_agent_creates_a_file_and_resumes_after_a_restart);
fn an_agent_creates_a_file_and_resumes_after_a_restart(runtime: Runtime, user: User) {
    let config = format!("[prices.\"{}\"]\n{PRICES}", runtime.model_name());
    let mut world = World::configured(runtime, user, &config);
    world.write(runtime.instructions_file(), INSTRUCTIONS);
    world.commit_all();
    let cache_write = if runtime == Runtime::Claude { 100 } else { 0 };
    let usage = Usage { input: 1000, cached: 400, cache_write, output: 50, reasoning: 20 };
    let fresh = 600 - cache_write;
    let call_cost = (fresh * 3 + 400 / 2 + cache_write * 7 + 50 * 11) as f64 / 1e6;
    world.model.script(script(usage));

    // The model's stream is held until each event has come, so these are live.
    let mut live = world.run(runtime, PROMPT).live();
    live.next("text");
    world.model.release("text seen");
    // A runtime that saves through a temporary file may be seen before it has renamed that.
    let (mut change, mut kind) = (live.next("file_change"), "created");
    while change["path"] != "hello.txt" {
        (change, kind) = (live.next("file_change"), "renamed");
    }
    assert!(change["kind"] == "created" || change["kind"] == kind, "{change}");
    world.model.release("change seen");
    let first = live.finish().succeeded();

    assert_eq!(world.read("hello.txt").as_deref(), Some("hello\n"));
    assert_eq!(first.files(), ["created hello.txt"]);
    let file = &first.done()["files"][0];
    assert_eq!(file["size"], 6);
    assert_mentions(file["diff"].as_str().unwrap(), &["+++ b/hello.txt\n", "\n+hello\n"]);
    check_events(&first, &world, runtime);
    assert_eq!(counts(&first), [3000, 1200, 150, 3]);
    first.assert_cost("cost", 3.0 * call_cost);
    first.assert_cost("session_cost", 3.0 * call_cost);
    assert_eq!(world.model.requests().len(), 3);
    world.model.requests().iter().for_each(|request| check_request(request, runtime));
    world.assert_no_process_left();

    world.stop(Signal::TERM).exited(0);
    world.start();
    world.model.script([Reply::text("It says hello.").usage(usage)]);
    let second = world.resume(first.session(), "What is in it?").turn().succeeded();
    assert_eq!((second.session(), &second.done()["turn"]), (first.session(), &json!(2)));
    assert_eq!(second.events[0]["seq"], first.events.len() + 1);
    assert_eq!(second.joined("text", "delta"), "It says hello.");
    assert_eq!(counts(&second), [1000, 400, 50, 1]);
    assert_eq!(second.files(), [""; 0]);
    second.assert_cost("cost", call_cost);
    second.assert_cost("session_cost", 4.0 * call_cost);
    let request = world.model.last_request();
    check_request(&request, runtime);
    check_history(&request);
    assert!(request.mentions(ANSWER) && request.mentions("What is in it?"));
}

fn counts(turn: &Turn) -> [&Value; 4] {
    ["input_tokens", "cached_input_tokens", "output_tokens", "calls"]
        .map(|n| &turn.done()["usage"][n])
}

fn check_events(turn: &Turn, world: &World, runtime: Runtime) {
    let started = ["harness", "model", "workdir", "permissions", "isolation"];
    let layers = ["namespaces", "root", "landlock", "seccomp", "init"];
    assert_eq!(
        json!(started.map(|field| &turn.events[0][field])),
        json!([runtime.name(), runtime.model(), world.workdir(), "full", layers])
    );
    assert_eq!([turn.joined("user", "text"), turn.joined("user", "source")], [PROMPT, "prompt"]);
    assert_eq!(turn.joined("reasoning", "delta").trim(), THOUGHT);
    let text = turn.joined("text", "delta");
    assert_eq!(text.strip_prefix(INTENTION).map(str::trim_start), Some(ANSWER), "{text}");
    assert_eq!(turn.done()["text"], ANSWER);

    let (calls, results) = (turn.all("tool_call"), turn.all("tool_result"));
    assert_eq!((calls.len(), results.len()), (2, 2), "{calls:?} {results:?}");
    assert!(calls[0]["name"] == "write" || calls[0]["name"] == "edit", "{}", calls[0]);
    assert_eq!(
        (&calls[1]["name"], &calls[1]["input"]["command"]),
        (&json!("bash"), &json!(COMMAND))
    );
    for (call, result) in calls.iter().zip(&results) {
        assert_eq!((&result["id"], &result["is_error"]), (&call["id"], &json!(false)));
        assert!(call["seq"].as_u64() < result["seq"].as_u64());
    }
    assert_mentions(&turn.tool_output(), &["result-42\nhello"]);
}

fn check_request(request: &Request, runtime: Runtime) {
    assert_eq!(request.path, format!("/v1{}", runtime.wire().path()));
    assert_eq!(request.key(), Some(KEY));
    assert_eq!(request.body["model"], runtime.model_name());
    assert!(request.mentions(INSTRUCTIONS), "the repository's instructions are missing");
}

fn check_history(request: &Request) {
    for text in [PROMPT, INTENTION, THOUGHT] {
        assert!(request.mentions(text), "{text:?} is not in the history");
    }
    assert_mentions(&request.tool_results().concat(), &["result-42\nhello"]);
}

// This is the baseline of the benchmarks, and tells a fault of the scripted model from cavvy's.
on_every_installed_runtime!(the_same_script_runs_without_cavvy);
fn the_same_script_runs_without_cavvy(runtime: Runtime) {
    let world = World::new(User::current());
    world.model.script(script(Usage::default()));
    world.model.release("text seen");
    world.model.release("change seen");
    let (program, home, workdir) = (&runtime.program(), &world.home(), &world.workdir());
    let mut driver =
        direct::start(runtime, &Setting { program, home, workdir, model: &world.model });
    assert_eq!(driver.turn(PROMPT), ANSWER);
    check_history(&world.model.last_request());
}

#[test]
fn defaults_the_workdir_option_and_a_prompt_on_standard_input_are_used() {
    let config = "[defaults]\nharness = \"codex\"\nmodel = \"openai/gpt-5.5\"\n";
    let world = World::configured(Runtime::Codex, User::Unprivileged, config);
    let elsewhere = world.create_folder(world.home().join("a folder with 'quotes\" and é"));
    world.model.script([Reply::shell("pwd > here; exit 3"), Reply::text("ok")]);
    let prompt = "--two\nlines, $(and) \"more\"";
    let run = world.cavvy(["run", "-C"]).args([&elsewhere]).operands(["-"]);
    let turn = run.input(prompt).turn().succeeded();

    assert!(world.model.last_request().mentions(prompt));
    assert_eq!(world.read(elsewhere.join("here")), Some(format!("{}\n", elsewhere.display())));
    assert_eq!(turn.all("tool_result")[0]["is_error"], true);
    let listed = world.cavvy(["ls"]).json().output().exited(0).json();
    let fields = listed.iter().map(|line| [&line["type"], &line["session"], &line["state"]]);
    assert_eq!(json!(fields.collect::<Vec<_>>()), json!([["session", turn.session(), "closed"]]));
}

on_every_runtime!(a_runtime_refuses_no_command_of_its_own_accord);
fn a_runtime_refuses_no_command_of_its_own_accord(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.shell("mkdir build; echo a > build/a; echo b > b");
    let commands = ["rm -rf build", "rm -f b; echo c > c"];
    world.model.script(commands.map(Reply::shell).into_iter().chain([Reply::text("Clean.")]));
    let turn = world.run(runtime, "Clean up.").turn().succeeded();
    assert_eq!(turn.files(), ["deleted b", "deleted build/a", "created c"]);
    let calls: Vec<_> =
        turn.all("tool_call").iter().map(|call| &call["input"]["command"]).collect();
    assert_eq!(calls, commands);
    assert!(!turn.tool_output().contains("still running"));
}
