//! Approvals, messages and policy checks from a script.

use cavvy_tests::fixture::{Runtime, assert_mentions};
use cavvy_tests::model::Reply;
use serde_json::json;

use super::{ask_on, policy, world};

#[test]
fn another_process_lists_answers_and_steers() {
    let world = world();
    let shells = ["touch one", "touch two"].map(Reply::shell);
    world.model.script(shells.into_iter().chain([Reply::text("Made.")]));
    let run =
        || world.run(Runtime::Builtin, "Begin.").option("--policy", ask_on(&world, "tool_call"));
    let mut live = run().args(["--on-ask", "wait"]).live();
    let ask = live.next("approval");
    let (id, session) = (ask["id"].as_str().unwrap(), ask["session"].as_str().unwrap());

    let listed = world.cavvy(["approvals", &session[..6]]).output().exited(0).out();
    assert_mentions(&listed, &["approval required", "touch one", &format!("cavvy approve {id}")]);
    world.cavvy(["say", session, "-"]).input("Be quick.").output().exited(0);
    let answered = world.cavvy(["approve", id, "--always"]).json().output().exited(0).json();
    let expected =
        json!({"type": "answered", "session": session, "id": id, "verdict": "approved_always"});
    assert_eq!(answered, [expected]);
    world.cavvy(["deny", id]).refused("NOT_PENDING");
    let turn = live.finish().succeeded();
    assert_eq!(turn.joined("approval_resolved", "verdict"), "approved_alwaysauto_approved");
    assert_eq!(turn.files(), ["created one", "created two"]);
    assert!(world.model.last_request().mentions("The owner says: Be quick."));
    world.cavvy(["say", session, "Late."]).refused("NO_RUNNING_TURN");
    let log = world.cavvy(["log", session]).output().exited(0).err();
    assert_mentions(&log, &["✓ approved always", "✓ auto-approved", "» ", "Be quick."]);

    world.model.script([Reply::shell("touch three"), Reply::shell("touch four")]);
    let mut live = run().args(["--on-ask", "wait"]).live();
    world.cavvy(["deny", live.next("approval")["id"].as_str().unwrap()]).output().exited(0);
    assert!(live.finish().ended("denied", 1).files().is_empty());
    // With no terminal, nobody is waited for.
    assert_mentions(&run().output().exited(1).err(), &["✗ refused", "--on-ask wait"]);
    assert_eq!(world.read("four"), None);
    assert_eq!(world.cavvy(["approvals"]).output().exited(0).out(), "");
}

#[test]
fn policy_check_exits_by_the_verdict() {
    let world = world();
    let text = "[[policy]]\nname = 'push'\non = ['tool_call:bash']\nruns = ['git', 'push']\n\
        action = 'ask'\nreason = 'It publishes.'\nset_labels = { pushed = '1' }\n\
        [[policy]]\nname = 'dear'\non = ['input']\nwhen = 'turn.cost > 1.0'\n\
        if_labels = { poor = '1' }\naction = 'deny'";
    let file = policy(&world, text);
    let check = |sample: &[&str], code, shown: &[&str]| {
        let output = world.cavvy(["policy", "check", &file]).args(sample).output();
        assert_mentions(&output.exited(code).out(), shown);
    };
    check(&[], 0, &["2 valid policies: push, dear"]);
    check(&["--on", "tool_call:bash", "--text", "git status"], 0, &["allow"]);
    let push = ["--on", "tool_call:bash", "--text", "make && git push"];
    check(&push, 3, &["ask", "It publishes.", "pushed=1"]);
    check(&["--phase", "input", "--cost", "2"], 0, &["allow"]);
    check(&["--phase", "input", "--cost", "2", "--label", "poor=1"], 1, &["deny", "dear"]);
    let wrong = policy(&world, &text.replace("'ask'", "'aks'"));
    world.cavvy(["policy", "check", &wrong]).refused("INVALID_POLICY").mentions(&["policy.toml:5"]);
}
