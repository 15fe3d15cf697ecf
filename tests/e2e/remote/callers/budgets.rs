//! Budgets that no request loosens, and `cavvy usage`. What was spent is checked against the calls
//! that the model really served.

use std::ops::RangeInclusive;

use cavvy::v1::UsageGroup;
use cavvy_tests::fixture::{Live, Relay, Turn, User};
use cavvy_tests::model::{Item, Usage};
use serde_json::json;

use super::*;
use crate::remote::metrics::scrape;

/// A whole call costs a dollar, and a token of output ten cents.
const PRICES: &str = "[prices.'gpt-5.5']\ninput = 0.0\noutput = 100000.0\n";

fn config(host: &str) -> String {
    format!("[host]\nworkdirs = ['~/project']\n{host}\n{PRICES}")
}

fn daemon(host: &str) -> Site {
    Site::Daemon(Server::start(&config(host)).into())
}

/// `host` is the hub's.
fn hub(host: &str) -> Site {
    let mut fleet = Fleet::start(&format!("[metrics]\nlisten = '127.0.0.1:0'\n[host]\n{host}"));
    fleet.add("a", Runtime::Builtin, PRICES);
    Site::Hub(fleet.into())
}

impl Site {
    fn run(&self, token: &str, options: &str) -> Cli {
        let cli = self.cavvy(token, "run --harness builtin Go.").args(options.split_whitespace());
        cli.option("-C", self.workdir())
    }

    fn served(&self) -> usize {
        self.world().model.requests().len()
    }

    /// The key, the cost and the turns of each row.
    fn usage(&self, token: &str, options: &str) -> Value {
        let rows = self.json(token, format!("usage {options}").trim_end());
        rows.iter().map(|row| json!([row["key"], row["cost"], row["turns"]])).collect()
    }

    /// Has the model call a tool for ever, each time once the gate `go` is open.
    fn work_for_ever(&self) {
        let mut count = 0;
        self.world().model.respond(move |_| {
            count += 1;
            Reply::of([Item::gate("go"), Item::shell(format!("echo {count}"))])
        });
    }
}

#[track_caller]
fn assert_spent(turn: Turn, parts: &[&str]) -> Turn {
    let turn = turn.ended("budget", 1);
    assert_mentions(turn.done()["text"].as_str().unwrap(), parts);
    turn
}

/// Lets turns that are all in their first call go on, until the budget of `ci` stops them.
#[track_caller]
fn assert_all_stop(site: &Site, token: &str, turns: Vec<Live>, calls: RangeInclusive<usize>) {
    eventually("every turn has called", || site.served() == turns.len());
    site.world().model.release("go");
    let count = turns.len();
    for turn in turns {
        assert_spent(turn.finish(), &["daily budget of token:ci", "starts again at 2"]);
    }
    let served = site.served();
    assert!(calls.contains(&served), "{served}");
    assert_eq!(site.usage(token, "--by user"), json!([["token:ci", served as f64, count]]));
    site.run(token, "").refused("BUDGET_SPENT").mentions(&["token:ci", "T00:00:00Z"]);
}

#[test]
fn twenty_parallel_turns_stop_at_their_tokens_budget() {
    let site = daemon("");
    let [token, other] = ["ci --daily-budget 30", "other"].map(|it| site.token(it));
    site.work_for_ever();
    let turns = (0..20).map(|_| site.run(&token, "--permissions read-only").live()).collect();
    assert_all_stop(&site, &token, turns, 30..=49);
    assert_eq!(site.usage(&other, ""), json!([]));
    let notes = |usage: Cli| usage.output().exited(0).err();
    assert!(!notes(site.cavvy(&other, "usage")).contains("token:ci"));
    let spent = format!("token:ci: ${}.00 of $30.00", site.served());
    assert_mentions(&notes(site.owner().cavvy(["usage", "--since", "2999-01-01"])), &[&spent]);
    site.run(&other, "--max-iterations 1").turn().ended("max_iterations", 1);
}

#[test]
fn twenty_parallel_turns_on_two_hubs_stop_at_their_tokens_budget() {
    let mut fleet = Fleet::with(2, 1, "");
    let doors = [0, 1].map(|number| Relay::to(vec![fleet.hub_address(number)]));
    for (name, door) in ["a", "b"].into_iter().zip(&doors) {
        let runner = fleet.candidate(Runtime::Builtin, PRICES);
        let config = runner.world.read(runner.world.config()).unwrap();
        runner.world.configure(&config.replace(&runner.cable.url(), &door.url()));
        fleet.join(name, runner);
    }
    let workdirs = [0, 1].map(|number| fleet.runners[number].world.workdir());
    let site = Site::Hub(fleet.into());
    let token = site.token("ci --daily-budget 30");
    eventually("both hubs know it", || site.cavvy(&token, "ls").output().code == 0);
    site.work_for_ever();
    let start = |number: usize| {
        let run = site.cavvy(&token, "run --harness builtin --permissions read-only Go.");
        let run =
            run.option("--runner", ["a", "b"][number % 2]).option("-C", &workdirs[number % 2]);
        run.env("CAVVY_SERVER", doors[number / 10].url()).live()
    };
    assert_all_stop(&site, &token, (0..20).map(start).collect(), 30..=49);
}

#[test]
fn neither_a_cancel_nor_a_kill_nor_rm_gives_anything_back() {
    // A call's input costs a dollar by the provider's count, and more by the daemon's guess.
    let prices = "[prices.'gpt-5.5']\ninput = 10000.0\noutput = 100000.0";
    let mut site = Site::Daemon(Server::start(prices).into());
    let token = site.token("ci --daily-budget 1000");
    let spent = |site: &Site| site.usage(&token, "")[0][1].as_f64().unwrap();
    site.world().model.script([Reply::of([Item::text("word".repeat(100)), Item::Stall])]);
    let mut live = site.run(&token, "").live();
    let session = live.session();
    live.next("text");
    let guess = spent(&site);
    site.json(&token, &format!("cancel {session}"));
    live.finish().ended("cancelled", 1);
    let cancelled = spent(&site);
    assert!(guess > 0.0 && (0.1..10.001).contains(&(cancelled - guess)), "{guess} {cancelled}");

    site.world().model.script([Reply::shell("true"), Reply::of([Item::gate("held")])]);
    let live = site.run(&token, "").live();
    site.world().model.wait_at("held");
    let Site::Daemon(mut server) = site else { unreachable!() };
    server.world.stop(Signal::KILL);
    drop(live);
    site = Site::Daemon(Server::start_in(server.world, prices).into());
    for session in site.json(&token, "ls") {
        site.json(&token, &format!("rm {}", session["session"].as_str().unwrap()));
    }
    // The call that was under way counts with its guess, which is at least the first one's.
    let all = spent(&site);
    assert!(all >= cancelled + 2.0 + guess - 1e-6, "{all}");
    let token = site.token(&format!("ci --renew --daily-budget {all}"));
    site.run(&token, "").refused("BUDGET_SPENT");
    assert_eq!(site.usage(&token, "--by session").as_array().unwrap().len(), 2);
}

cases!(the_hosts_budgets_bind_whatever_is_asked: on_a_daemon(daemon), on_a_hub(hub));
fn the_hosts_budgets_bind_whatever_is_asked(start: fn(&str) -> Site) {
    let site = start("max_cost = 3\nmax_daily_cost = 14");
    let (token, admin) = (site.token("ci"), site.token("boss --admin"));
    let model = &site.world().model;
    site.run(&token, "--model local/homemade").refused("UNKNOWN_PRICE").mentions(&["[prices."]);

    // Retries count, and so does what a cut reply has written.
    model.respond(|_| Reply::of([Item::text("word".repeat(10)), Item::Cut]));
    assert_spent(site.run(&token, "--max-cost 100").turn(), &["`max_cost`", "next turn"]);
    assert_eq!(site.served(), 3);

    // Sub-agents that work at once share their parent's.
    let delegate = || Item::call("delegate", json!({"agent": "helper", "task": "Help."}));
    model.script([Reply::of([delegate(), delegate(), delegate()])]);
    site.work_for_ever();
    model.release("go");
    let agents =
        site.world().write("../agent.toml", "[[agent]]\nname = 'helper'\ndescription = 'Helps.'");
    let parent =
        assert_spent(site.run(&token, "").option("--agent", agents).turn(), &["`max_cost`"]);
    assert_eq!(site.served(), 6);

    let reset = assert_spent(site.run(&admin, "--reset max-cost").turn(), &["`max_cost`"]);
    assert_eq!(site.served(), 9);
    site.json(&token, &format!("rm {}", parent.session()));
    site.json(&admin, &format!("export {} ../file", reset.session()));
    site.json(&admin, &format!("import ../file -C {}", site.workdir()));
    assert_eq!(site.usage(&token, "--by user"), json!([["token:ci", 6.0, 2]]));
    assert_eq!(
        site.usage(&admin, "--by user"),
        json!([["token:ci", 6.0, 2], ["token:boss", 3.0, 1]])
    );
    assert_eq!(site.usage(&admin, "--by model --since 1h"), json!([["local/gpt-5.5", 9.0, 3]]));
    assert!(site.usage(&token, "--by session").to_string().contains(parent.session()));
    assert_eq!(site.usage(&admin, "--since 2999-01-01"), json!([]));
    if let Site::Hub(fleet) = &site {
        eventually("the hub has counted", || {
            scrape(&fleet.hubs[0])["hub_cost_dollars_total"] == 9.0
        });
    }

    // Attempts share it too. Each may finish a call.
    site.run(&token, "--attempts 2").output();
    assert!(matches!(site.served(), 12 | 13));

    model.script([Reply::shell("touch made")]);
    let last = assert_spent(site.run(&token, "").turn(), &["`max_daily_cost`", "T00:00:00Z"]);
    let session = last.session();
    for words in [format!("resume {session} More."), format!("compact {session}")] {
        site.cavvy(&admin, &words).refused("BUDGET_SPENT").mentions(&["`max_daily_cost`"]);
    }
    site.json(&token, &format!("undo {session}"));
    site.cavvy(&token, "exec")
        .option("--session", session)
        .operands(["--", "true"])
        .turn()
        .succeeded();
    site.exec(&token, "test ! -e made").turn().succeeded();
    assert_eq!(site.served(), 14);
    let shown = site.cavvy(&admin, "usage").output().exited(0);
    assert_mentions(&(shown.out() + &shown.err()), &["DAY", "host: $14.00 of $14.00"]);
    site.cavvy(&admin, "usage --since soon").output().exited(2);
}

cases!(a_tokens_budget_is_kept_and_changed_and_outlasts_the_token: on_a_daemon(daemon), on_a_hub(hub));
fn a_tokens_budget_is_kept_and_changed_and_outlasts_the_token(start: fn(&str) -> Site) {
    let site = start("");
    let budget = || {
        site.owner().cavvy(["token", "ls", "--json"]).output().json().pop().unwrap()["daily_budget"]
            .clone()
    };
    site.token("ci --daily-budget 5");
    site.owner().cavvy(["token", "budget", "ci", "--none"]).output().exited(0);
    assert_eq!(budget(), json!(null));
    site.token("ci --renew --daily-budget 100");
    let token = site.token("ci --renew");
    assert_eq!(budget(), json!(100.0));
    assert_mentions(&site.owner().cavvy(["token", "ls"]).output().out(), &["$100.00"]);

    // An estimate cannot be trusted, so such a call is the turn's last.
    let zeros = Usage { input: 0, output: 0, ..Usage::default() };
    site.world().model.script([Reply::shell("true").usage(zeros)]);
    assert_spent(site.run(&token, "").turn(), &["did not say"]);
    let usage = block_on(site.client(&token).usage(UsageGroup::Day, None)).unwrap();
    assert_eq!(
        (&*usage.budgets[0].holder, usage.budgets[0].spent),
        ("token:ci", usage.rows[0].cost)
    );

    let admin = site.token("boss --admin");
    for (number, change) in [(1, "budget ci1 2"), (2, "revoke ci2")] {
        let token = site.token(&format!("ci{number} --daily-budget {}", [100, 2][number - 1]));
        let (before, gate) = (site.served(), format!("held{number}"));
        site.world()
            .model
            .script([Reply::of([Item::gate(&gate), Item::shell("true")]), Reply::shell("false")]);
        let session = site.run(&token, "").live().session();
        site.world().model.wait_at(&gate);
        site.json(&admin, &format!("token {change}"));
        site.world().model.release(&gate);
        eventually("it has ended", || {
            site.json(&admin, &format!("show {session}"))[0]["last_stop_reason"] == "budget"
        });
        assert_eq!(site.served() - before, 2);
        assert_eq!(site.cavvy(&token, "ls").output().code == 0, change.starts_with("budget"));
    }
}

#[test]
fn a_reload_binds_a_running_turn_and_calls_at_once_pass_a_budget_by_one() {
    let world = World::configured(Runtime::Builtin, User::Unprivileged, PRICES);
    let request = r#"{"model":"gpt-5.5","input":"Hello."}"#;
    let calls = format!(
        "for i in 1 2 3 4 5 6; do curl -s -d '{request}' 127.0.0.1:47801/v1/responses & done; wait"
    );
    world.model.script([Reply::of([Item::gate("held"), Item::shell(calls)])]);
    world.model.respond(|_| Reply::of([Item::Pause(50), Item::text("Hello.")]));
    let live = world.run(Runtime::Builtin, "Go.").live();
    world.model.wait_at("held");
    world.configure(&format!("[host]\nmax_daily_cost = 2.5\n{PRICES}"));
    assert_mentions(&world.cavvy(["usage"]).output().err(), &["of $2.50"]);
    world.model.release("held");
    assert_spent(live.finish(), &["daily budget of the daemon"]);
    assert_eq!(world.model.requests().len(), 3);
}

#[test]
fn a_runner_waits_for_a_hub_that_restarts_and_keeps_its_own_budget_too() {
    let mut fleet = Fleet::with(1, 1, "[host]\nmax_daily_cost = 100");
    fleet.add("a", Runtime::Builtin, &format!("max_daily_cost = 3\n{PRICES}"));
    let mut site = Site::Hub(fleet.into());
    let token = site.token("ci");
    site.work_for_ever();
    let mut live = site.run(&token, "").live();
    let session = live.session();
    site.world().model.wait_at("go");
    let Site::Hub(fleet) = &site else { unreachable!() };
    let runner = &fleet.runners[0];
    runner.cable.cut();
    site.world().model.release("go");
    let log = || runner.world.cavvy(["log", &session, "--json"]).output().out();
    eventually("the turn waits", || log().contains("budget_wait"));
    assert_eq!(site.served(), 1);
    let Site::Hub(fleet) = &mut site else { unreachable!() };
    fleet.hubs[0].stop(Signal::KILL);
    fleet.start_hub(0);
    fleet.runners[0].cable.mend();
    assert_spent(live.finish(), &["daily budget of the daemon"]);
    assert_eq!(site.usage(&token, "--by session"), json!([[session, 3.0, 1]]));
    site.run(&token, "").refused("BUDGET_SPENT").mentions(&["runner a"]);
}

#[test]
fn a_call_that_gets_no_answer_counts_and_one_that_cannot_connect_does_not() {
    let config = "[limits]\nprovider_silence = '200ms'\nretries = 0\n\
                  [prices.'gpt-5.5']\ninput = 10000.0\noutput = 0.0";
    let world = World::configured(Runtime::Builtin, User::Unprivileged, config);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", silent.local_addr().unwrap());
    let spent_after_a_turn = || {
        let run = world.run_model(Runtime::Builtin, "openai/gpt-5.5", "Go.");
        run.env("OPENAI_BASE_URL", &url).turn().ended("runtime_error", 1);
        world.cavvy(["usage", "--json"]).output().json()[0]["cost"].as_f64().unwrap()
    };
    let unanswered = spent_after_a_turn();
    drop(silent);
    assert!(unanswered > 0.0);
    assert_eq!(spent_after_a_turn(), unanswered);
}

#[test]
fn a_hub_keeps_its_last_budgets_after_a_wrong_edit() {
    let site = hub("max_cost = 100");
    let (token, Site::Hub(fleet)) = (site.token("ci"), &site) else { unreachable!() };
    fleet.hubs[0].configure("[host]\nmax_cost = 2");
    site.work_for_ever();
    let live = site.run(&token, "").live();
    site.world().model.wait_at("go");
    fleet.hubs[0].configure("[host]\nmax_cots = 3");
    site.world().model.release("go");
    assert_spent(live.finish(), &["of $2"]);
    assert_eq!(site.served(), 2);
}
