//! Whatever happens between two turns, the model gets all that was said before.

use cavvy_tests::fixture::process_table::{self, Descendant};
use cavvy_tests::fixture::{Cli, Runtime, Turn, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply, Request, Wire};
use rustix::process::Signal;
use serde_json::json;

use super::{journal, show, transfer, wait_for_state};

const CODE_WORD: &str = "The code word is marmalade.";
const THOUGHT: &str = "I should look before I answer.";
const SEALED: &str = "c2VhbGVkIHRob3VnaHQ=";
const QUERY: &str = "marmalade recipes";

/// A conversation, and what each request in it has to hold.
#[derive(Clone)]
pub struct Story {
    said: Vec<String>,
    searched: bool,
}

impl Story {
    /// Runs a first turn with reasoning, a tool's result and, if asked, a provider's own item.
    #[track_caller]
    pub fn begin(world: &World, searched: bool, run: impl FnOnce(&str) -> Cli) -> (Self, Turn) {
        let search = Item::Native(json!({
            "type": "web_search_call", "id": "ws_1", "status": "completed",
            "action": {"type": "search", "query": QUERY},
        }));
        let mut items = vec![Item::reasoning(THOUGHT, SEALED)];
        items.extend(searched.then_some(search));
        items.push(Item::shell("echo result-$((6 * 7))"));
        world.model.script([Reply::of(items), Reply::text("I have noted it.")]);
        let turn = run(CODE_WORD).turn().succeeded();

        let mut story = Self { said: vec![CODE_WORD.to_owned()], searched };
        story.check(&world.model.last_request());
        story.said.push("I have noted it.".to_owned());
        (story, turn)
    }

    /// Runs another turn, whose name is in its prompt and in its answer.
    #[track_caller]
    pub fn go_on(&mut self, world: &World, name: &str, resume: impl FnOnce(&str) -> Cli) -> Turn {
        let (prompt, answer) = (format!("A question {name}."), format!("An answer {name}."));
        world.model.script([Reply::text(&answer)]);
        let turn = resume(&prompt).turn().succeeded();
        assert_eq!(turn.joined("text", "delta"), answer);
        self.said.push(prompt);
        self.check(&world.model.last_request());
        self.said.push(answer);
        turn
    }

    #[track_caller]
    pub fn check(&self, request: &Request) {
        let now = self.said.last().expect("a story has a first prompt");
        // Chat Completions has no place for a signature.
        let sealed = (request.wire() != Some(Wire::Chat)).then_some(SEALED);
        for text in self.said.iter().map(String::as_str).chain([THOUGHT]).chain(sealed) {
            assert!(request.mentions(text), "{text:?} is not in the history at {now:?}");
        }
        assert_mentions(&request.tool_results().concat(), &["result-42"]);
        let mut items = request.body["input"].as_array().into_iter().flatten();
        let search = items.find(|item| item["type"] == "web_search_call");
        let query = search.and_then(|item| item["action"]["query"].as_str());
        assert_eq!(query, self.searched.then_some(QUERY), "at {now:?}");
    }
}

#[track_caller]
fn process(world: &World, runtime: Runtime) -> Descendant {
    process_table::descendant(world.daemon().pid(), runtime.name()).expect("the runtime is warm")
}

on_every_runtime!(the_history_is_whole_warm_cold_restarted_forked_and_imported);
fn the_history_is_whole_warm_cold_restarted_forked_and_imported(runtime: Runtime) {
    let mut world = World::with(runtime, User::Unprivileged);
    let searched = runtime == Runtime::Codex;
    let search = searched.then_some(["--provider-tool", "web_search"]).into_iter().flatten();
    let (mut story, first) = Story::begin(&world, searched, |prompt| {
        world.run(runtime, prompt).args(["--keep"]).args(search)
    });
    let session = first.session();
    let kept = |world: &World, prompt: &str| world.resume(session, prompt).args(["--keep"]);

    let warm = process(&world, runtime);
    story.go_on(&world, "while warm", |prompt| kept(&world, prompt));
    assert_eq!(show(&world, session)["state"], "warm");
    assert_eq!(process(&world, runtime).pid(), warm.pid());
    eventually("the runtime is paused", || process_table::is_paused(warm.pid()));

    warm.kill();
    let unnoticed = story.go_on(&world, "after its death", |prompt| kept(&world, prompt));
    assert_eq!(unnoticed.notices("new_conversation"), [""; 0]);
    assert_ne!(process(&world, runtime).pid(), warm.pid());

    // Both copies are taken from a runtime that was paused right after its answer.
    let other = World::with(runtime, User::Unprivileged);
    other.model.take_over(THOUGHT, SEALED);
    let imported = transfer(&world, session, &other, &other.workdir());
    let copied = journal(&other, &imported).into_iter().map(|event| (event.time, event.kind));
    assert!(copied.eq(journal(&world, session).into_iter().map(|event| (event.time, event.kind))));
    let mut moved = story.clone();
    let turn = moved.go_on(&other, "after an import", |prompt| other.resume(&imported, prompt));
    assert_eq!(turn.done()["turn"], 4);
    moved.go_on(&other, "after a close", |prompt| other.resume(&imported, prompt));
    let folder = world.create_folder("../fork");
    let fork = |prompt: &str| world.resume(session, prompt).option("-C", folder);
    story.clone().go_on(&world, "in a fork", fork);

    world.stop(Signal::KILL);
    world.configure("[limits]\nidle = \"200ms\"\n");
    world.start();
    story.go_on(&world, "after a restart", |prompt| kept(&world, prompt));
    wait_for_state(&world, session, "idle");
    world.assert_no_process_left();
    // An open session remembers its key.
    story.go_on(&world, "after an idle stop", |prompt| {
        let keys = cavvy_proto::USUAL_PROVIDERS.iter();
        keys.fold(world.resume(session, prompt), |cli, usual| {
            cli.without_env(usual.key_variable).without_env(usual.url_variable)
        })
    });
    assert!(!world.model.last_request().mentions("in a fork"));
}

// The sandbox is killed as soon as the runtime reports, so the answer has to be stored by then.
cases!(the_last_answer_survives_a_stop_right_after_it:
    codex(Runtime::Codex, 6),
    opencode(Runtime::Opencode, 1),
    claude(Runtime::Claude, 12),
);
fn the_last_answer_survives_a_stop_right_after_it(runtime: Runtime, turns: u32) {
    let world = World::with(runtime, User::Unprivileged);
    let (mut story, first) = Story::begin(&world, false, |prompt| world.run(runtime, prompt));
    for turn in 0..turns {
        story.go_on(&world, &format!("in turn {turn}"), |prompt| {
            world.resume(first.session(), prompt)
        });
    }
}
