//! The audit trail, on a daemon and through a hub.

use cavvy_tests::fixture::{User, World, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::Site;

fn audit(world: &World, words: &str) -> Vec<Value> {
    world.cavvy(["audit"]).args(words.split_whitespace()).json().output().exited(0).json()
}

/// Each record as `ACTOR ACTION`, and a refusal with its reason.
fn summary(records: &[Value]) -> Vec<String> {
    let line = |it: &Value| {
        let words = [&it["actor"], &it["action"], &it["details"]["reason"]].map(Value::as_str);
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    records.iter().map(line).collect()
}

cases!(it_says_who_did_what_and_outlives_the_session: daemon(Site::daemon()), hub(Site::hub()));
fn it_says_who_did_what_and_outlives_the_session(mut site: Site) {
    let [first, second, boss] = ["first", "second", "boss --admin"].map(|it| site.token(it));
    let staged = site.exec(&first, "echo private >file").args(["--staged", "--env", "A=private"]);
    let session = staged.turn().succeeded().session().to_owned();
    let prefix = &session[..6];
    site.cavvy(&second, &format!("cancel {prefix}")).refused("SESSION_NOT_FOUND");
    for words in ["cancel ID", "apply ID", "export ID ../exported", "rm ID"] {
        site.json(&first, &words.replace("ID", prefix));
    }
    site.world().model.script([Reply::text("Done.")]);
    let mut live = site.asking(&first).live();
    let (asking, approval) = (live.session(), live.next("approval"));
    site.json(&boss, &format!("approve {}", approval["id"].as_str().unwrap()));
    live.finish().succeeded();

    site.cavvy(&second, "audit").refused("NOT_OWNER");
    site.cavvy(&second, "cancel private").refused("SESSION_NOT_FOUND");
    let forbidden = site.cavvy(&second, "exec -C").args(["/var/x\x1b[2J\n"]);
    forbidden.operands(["--", "true"]).refused("HOST_FORBIDS");
    let mut api = site.client("cavvy_private").api();
    for _ in 0..20 {
        cavvy_tests::block_on(api.list_sessions(cavvy::v1::ListSessionsRequest::default()))
            .unwrap_err();
    }
    match &mut site {
        Site::Daemon(server) => {
            server.world.stop(Signal::TERM).exited(0);
            server.world.start();
        }
        Site::Hub(fleet) => {
            fleet.hubs[0].stop(Signal::TERM).exited(0);
            fleet.start_hub(0);
        }
    }

    let audit = |words: &str| audit(site.owner(), words);
    let own = audit(&format!("--session {session} --actor token:first"));
    let actions = ["exec", "cancel", "apply", "export", "remove"];
    assert_eq!(summary(&own), actions.map(|action| format!("token:first {action}")));
    assert!(own.iter().all(|record| record["session"] == session), "{own:#?}");
    let answered = audit(&format!("--session {asking}"));
    assert_eq!(summary(&answered), ["token:first run", "token:boss answer"]);
    assert_eq!(answered[1]["details"]["verdict"], "approved");
    let reasons = ["SESSION_NOT_FOUND", "NOT_OWNER", "SESSION_NOT_FOUND", "HOST_FORBIDS"];
    let refused = audit("--actor second --since 1h");
    assert_eq!(summary(&refused), reasons.map(|it| format!("token:second refused {it}")));
    assert_eq!(refused[0]["session"], prefix);
    let details: Vec<_> = audit("--actor unknown").iter().map(|it| it["details"].clone()).collect();
    assert_eq!((details.len(), &details[1]["count"]), (2, &json!("19")), "{details:#?}");
    assert_eq!(details[0]["reason"], "UNAUTHENTICATED");
    assert_eq!(audit("--since 2999-01-01"), [Value::Null; 0]);
    let shown = site.owner().cavvy(["audit", "--since", "2001-01-01T00:00:00+01:00"]);
    let shown = shown.output().exited(0).out();
    assert!(shown.contains("token_create") && shown.contains("[2J"), "{shown}");
    for hidden in ["private", "Go.", &first, "\x1b"] {
        assert!(!shown.contains(hidden), "{shown}");
    }
}

#[test]
fn records_wait_while_they_cannot_be_written_and_expire_by_their_own_age() {
    let mut world = World::started(User::Unprivileged);
    let obstacle = world.write(world.state().join("audit"), "");
    let sessions = [(); 2].map(|()| world.exec("true").turn().succeeded().session().to_owned());
    world.cavvy(["rm", &sessions[0]]).output().exited(0);
    eventually("the log says so", || world.daemon().report().contains("audit records wait"));
    std::fs::remove_file(obstacle).unwrap();
    world.cavvy(["shutdown"]).output().exited(0);
    world.wait_for_exit();

    world.configure("[retention]\nmax_age = '1ms'");
    world.start();
    eventually("retention removes the other", || audit(&world, "").len() == 5);
    let all = audit(&world, "");
    let expected = ["owner exec", "owner exec", "owner remove", "owner shutdown", "cavvyd remove"];
    assert_eq!(
        (summary(&all), &all[4]["session"]),
        (expected.map(String::from).into(), &json!(sessions[1]))
    );

    world.stop(Signal::TERM).exited(0);
    world.configure("[retention]\naudit_max_age = '1ms'");
    world.start();
    assert_eq!(audit(&world, ""), [Value::Null; 0]);
    eventually("its files go", || world.state().join("audit").read_dir().unwrap().count() == 0);
}
