//! Approvals as the editor's permission requests.

use cavvy_tests::fixture::{World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::{Value, json};

use super::{Editor, cards, code, diff, shown, text, world};

fn kinds(question: &Value) -> Vec<&Value> {
    question["params"]["options"].as_array().unwrap().iter().map(|it| &it["kind"]).collect()
}

fn with_policy(world: &World, policy: &str) -> (Editor, String) {
    let file = world.write("../policy.toml", format!("[[policy]]\nname = 'p'\n{policy}"));
    Editor::with_session(world, &["--policy", file.to_str().unwrap()])
}

#[test]
fn an_edit_is_asked_about_with_its_diff_and_always_is_remembered() {
    let world = world();
    let file = world.write("a.txt", "one\ntwo\n");
    let write = |content| Reply::of([Item::write("a.txt", content)]);
    world.model.script([write("one\n2\n"), Reply::text("ok"), write("3\n"), Reply::text("ok")]);
    let (mut editor, session) = Editor::with_session(&world, &["--permissions", "ask"]);
    let prompt = editor.prompt(&session, "go");
    let question = editor.question();
    let (call, change) =
        (&question["params"]["toolCall"], diff(&file, Some("one\ntwo\n"), "one\n2\n"));
    assert_eq!([&call["title"], &call["kind"]], ["write a.txt", "edit"]);
    assert_eq!((&call["content"][1], &call["locations"][0]["path"]), (&change, &json!(file)));
    assert_eq!(kinds(&question), ["allow_once", "allow_always", "reject_once"]);
    assert_eq!(world.read("a.txt").unwrap(), "one\ntwo\n");

    editor.choose(&question, "allow_always");
    editor.ended(prompt, "end_turn");
    let [card] = cards(&editor.updates()).try_into().unwrap();
    assert_eq!((&card["status"], &card["content"]), (&json!("completed"), &json!([change])));
    editor.turn(&session, "again", "end_turn");
    assert_eq!(world.read("a.txt").unwrap(), "3\n");
    editor.finish(0);
}

#[test]
fn an_edit_whose_file_has_changed_is_asked_about_again_in_the_same_card() {
    let world = world();
    world.model.script([Reply::of([Item::write("a.txt", "new\n")]), Reply::text("ok")]);
    let (mut editor, session) = Editor::with_session(&world, &["--permissions", "ask"]);
    let prompt = editor.prompt(&session, "go");
    let [first, second] = ["create a.txt", "write a.txt"].map(|title| {
        let question = editor.question();
        assert_eq!(question["params"]["toolCall"]["title"], title);
        world.write("a.txt", "mine\n");
        editor.choose(&question, "allow_once");
        question["params"]["toolCall"]["toolCallId"].clone()
    });
    assert_eq!(first, second);
    editor.ended(prompt, "end_turn");
    let [card] = cards(&editor.updates()).try_into().unwrap();
    assert_eq!(card["status"], "completed");
    editor.finish(0);
}

#[test]
fn only_a_choice_that_was_offered_allows() {
    let world = world();
    // cavvy cannot tell what this would run, so it offers no "always".
    let command = "touch ran; rm -f absent$x # \u{202e}```";
    let (mut editor, session) = Editor::with_session(&world, &["--permissions", "ask"]);
    let outcome =
        |kind, option| json!({"result": {"outcome": {"outcome": kind, "optionId": option}}});
    for (mut answer, allows) in [
        (outcome("selected", "reject_once"), false),
        (outcome("selected", "allow_always"), false),
        (outcome("cancelled", "allow_once"), false),
        (json!({"error": {"code": -32603, "message": "no dialog"}}), false),
        (outcome("selected", "allow_once"), true),
    ] {
        world.model.script([Reply::shell(command)]);
        world.model.script(allows.then(|| Reply::text("ok")));
        let prompt = editor.prompt(&session, "go");
        let question = editor.question();
        assert_eq!(kinds(&question), ["allow_once", "reject_once"]);
        let preview = &question["params"]["toolCall"]["content"][1]["content"]["text"];
        assert_eq!(preview, "````\ntouch ran; rm -f absent$x # \\u{202e}```\n````");
        answer["id"] = question["id"].clone();
        editor.send(answer);
        editor.ended(prompt, "end_turn");
        let updates = editor.updates();
        let statuses = Vec::from_iter(cards(&updates).iter().map(|card| card["status"].clone()));
        // The file that the command makes has a card too.
        assert_eq!(statuses, if allows { &["completed"; 2][..] } else { &["failed"] });
        assert_eq!(updates.iter().any(|it| it["status"] == "in_progress"), allows);
        let said = text(&updates, "agent_message");
        assert_eq!(said.matches("Denied by policy").count(), usize::from(!allows), "{said}");
        assert_eq!(world.read("ran").is_some(), allows);
    }
    editor.finish(0);
}

#[test]
fn a_request_is_withdrawn_when_its_approval_ends_in_another_way() {
    let world = world();
    let policy = "on = ['tool_call:bash']\naction = 'ask'\n[[policy]]\nname = 'brief'\n\
                  on = ['tool_call:write']\naction = 'ask'\ntimeout = '1s'";
    let (mut editor, session) = with_policy(&world, policy);
    let mut check = |reply, stop_reason, meanwhile: &dyn Fn(&mut Editor, &Value)| {
        world.model.script([reply]);
        let prompt = editor.prompt(&session, "go");
        let question = editor.question();
        meanwhile(&mut editor, &question);
        let withdrawal = editor.next(|message| message["method"] == "$/cancel_request");
        assert_eq!(withdrawal["params"]["requestId"], question["id"]);
        editor.choose(&question, "allow_once");
        editor.ended(prompt, stop_reason);
        cards(&editor.updates()).remove(0)
    };
    let approved = check(Reply::shell("echo elsewhere"), "end_turn", &|_, _| {
        world.model.script([Reply::text("ok")]);
        let waiting = world.cavvy(["approvals"]).json().output().json();
        world.cavvy(["approve", waiting[0]["id"].as_str().unwrap()]).output().exited(0);
    });
    assert_eq!(approved["content"], json!([code("elsewhere")]));
    let expired = check(Reply::of([Item::write("late", "")]), "end_turn", &|_, _| {});
    assert_mentions(&expired.to_string(), &["failed", "no answer came in time"]);
    let cancelled = check(Reply::shell("touch late"), "cancelled", &|it, _| it.cancel(&session));
    assert_eq!(cancelled["status"], "failed");
    assert_eq!(shown(&world, &session)["last_stop_reason"], "cancelled");
    assert_eq!(world.read("late"), None);
    editor.finish(0);
}

#[test]
fn a_prompt_that_no_model_sees_is_a_refusal() {
    let world = world();
    let (mut editor, session) = with_policy(&world, "on = ['input']\naction = 'ask'");
    world.model.script([Reply::text("ok")]);
    for (text, option, stop_reason) in
        [("private", "reject_once", "refusal"), ("public", "allow_once", "end_turn")]
    {
        let prompt = editor.prompt(&session, text);
        let question = editor.question();
        assert_eq!(question["params"]["toolCall"]["title"], format!("input: {text}"));
        editor.choose(&question, option);
        editor.ended(prompt, stop_reason);
    }
    assert!(!world.model.last_request().mentions("private"));
    editor.finish(0);
}
