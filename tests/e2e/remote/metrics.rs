use std::collections::BTreeMap;

use cavvy_tests::fixture::{Cli, KEY, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::json;

use super::{MODEL, Server, logged};

pub fn scrape(world: &World) -> BTreeMap<String, f64> {
    let curl =
        Cli::new(world.command("curl")).args(["-fsS", &logged(world, "serving metrics at ")]);
    let text = curl.output().exited(0).out();
    assert!(text.ends_with("# EOF\n") && !text.contains(MODEL), "{text}");
    let samples = text.lines().filter_map(|line| line.strip_prefix("cavvy_")?.rsplit_once(' '));
    samples.map(|(name, value)| (name.replace('"', ""), value.parse().unwrap())).collect()
}

/// How many of the daemon's sockets are TCP listeners.
fn listeners(world: &World) -> usize {
    let process = format!("/proc/{}", world.daemon().pid());
    let table = std::fs::read_to_string(format!("{process}/net/tcp")).unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let listening: Vec<_> =
        rows.filter(|row| row[3] == "0A").map(|row| format!("socket:[{}]", row[9])).collect();
    let open = std::fs::read_dir(format!("{process}/fd")).unwrap();
    let open = open.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    open.filter(|target| listening.contains(&target.display().to_string())).count()
}

#[test]
fn metrics_and_the_log_follow_turns_and_hold_no_secret() {
    assert_eq!(listeners(&World::started(User::Unprivileged)), 0);
    let mut server = Server::start(
        "[metrics]\nlisten = '127.0.0.1:0'\n[host]\nworkdirs = ['~/project']\nmax_running = 1\n\
         [prices.'gpt-5.5']\ninput = 2\noutput = 10",
    );
    let (world, token) = (&server.world, server.token("ci"));
    assert_eq!(listeners(world), 2);
    let wrong = "cavvy_wrong-guess";
    server.cavvy(wrong, "ls").refused("UNAUTHENTICATED");

    world.model.script([Reply::text("private-answer"), Reply::error(401, format!("bad {KEY}"))]);
    let run = || server.cavvy(&token, "run --env A=private-value private-prompt");
    let mut first = server.asking(run()).args(["--keep"]).live();
    let approval = first.next("approval");
    let mut second = server.in_workdir(run()).live();
    assert_eq!(second.next("notice")["code"], "queued");
    let gauges = |now: BTreeMap<String, f64>| {
        ["turns_running", "turns_queued", "approvals_pending", "sessions_open"]
            .map(|name| now[name])
    };
    assert_eq!(gauges(scrape(world)), [1.0; 4]);
    world.cavvy(["approve", approval["id"].as_str().unwrap()]).output().exited(0);
    let (first, second) = (first.finish().succeeded(), second.next("done"));
    world.cavvy(["close", first.session()]).output().exited(0);
    eventually("nothing is left", || gauges(scrape(world)) == [0.0; 4]);

    let (now, done) = (scrape(world), first.done());
    for (name, expected) in [
        ("turns_total{harness=builtin,stop_reason=done}", Some(1.0)),
        ("turns_total{harness=builtin,stop_reason=runtime_error}", Some(1.0)),
        ("turn_duration_seconds_count{harness=builtin}", Some(2.0)),
        ("turn_first_output_seconds_count{harness=builtin}", Some(1.0)),
        ("queue_wait_seconds_count", Some(2.0)),
        ("tokens_total{harness=builtin,kind=input}", done["usage"]["input_tokens"].as_f64()),
        ("tokens_total{harness=builtin,kind=output}", done["usage"]["output_tokens"].as_f64()),
        ("remote_rejections_total{reason=credential}", Some(1.0)),
        ("rescans_total", Some(0.0)),
    ] {
        assert_eq!(now.get(name), Some(&expected.unwrap()), "{name} in {now:#?}");
    }
    let cost = now["cost_dollars_total{harness=builtin}"];
    first.assert_cost("cost", cost);
    assert!(cost > 0.0 && now["queue_wait_seconds_sum"] > 0.0);

    // A sub-agent's call is in its parent's usage too, and is counted once.
    let delegate = Item::call("delegate", json!({"agent": "aide", "task": "private-task"}));
    world.model.script([Reply::of([delegate]), Reply::text("Mine."), Reply::text("Ours.")]);
    let agent = world.write("../agent.toml", "[[agent]]\nname = 'aide'\ndescription = 'Helps.'");
    let parent = server.in_workdir(run()).option("--agent", agent).turn().succeeded();
    let calls = "model_calls_total{harness=builtin}";
    assert_eq!((parent.notices("sub_agent").len(), scrape(world)[calls] - now[calls]), (1, 3.0));

    let log = server.world.stop(Signal::TERM).err();
    for (turn, stop_reason) in [(first.done(), "done"), (&second, "runtime_error")] {
        let session = turn["session"].as_str().unwrap();
        let lines: Vec<_> = log.lines().filter(|line| line.contains(session)).collect();
        let [start, end] = lines[..] else { panic!("{log}") };
        assert_mentions(start, &["turn started", "turn=1", "builtin"]);
        assert_mentions(end, &["turn ended", "turn=1", &format!("stop_reason=\"{stop_reason}\"")]);
    }
    assert_mentions(&log, &["token:ci", "rejected a remote client"]);
    for secret in [KEY, &token["cavvy_".len()..], wrong, "private-"] {
        assert!(!log.contains(secret), "{secret} is in:\n{log}");
    }
}
