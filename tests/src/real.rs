//! Runs turns against a real server, llama.cpp's, with a model of 135M parameters.
//!
//! Such a model may repeat its call or say anything after it, so the checks are on files and
//! events, and on the absence of errors.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::fixture::{Cli, Process, Runtime, Turn, User, World, eventually};
use crate::http::post;

/// Each runtime, and the one format that the provider is configured with. The built-in agent
/// speaks that itself, and the calls of the others are translated.
const PAIRS: [(Runtime, &str); 6] = [
    (Runtime::Builtin, "chat"),
    (Runtime::Builtin, "responses"),
    (Runtime::Builtin, "messages"),
    (Runtime::Codex, "chat"),
    (Runtime::Codex, "messages"),
    (Runtime::Claude, "chat"),
];
type Check = fn(&World, Runtime);
const CHECKS: [(&str, Check); 3] = [("call", call), ("policy", policy), ("overflow", overflow)];
const SERVER_OPTIONS: &str = "--host 127.0.0.1 --offline --threads 1 --parallel 1 --ctx-size 1024 \
                              --predict 48 --temp 0 --jinja";
const POLICY: &str = "[[policy]]\nname = 'no-touch'\non = ['tool_call']\nruns = ['touch']\n\
                      action = 'deny'\nreason = 'not here'\n";
const TURN_DEADLINE: Duration = Duration::from_secs(300);

/// The files that make up the server.
#[derive(clap::Args)]
pub struct Server {
    /// llama-server
    program: PathBuf,
    /// The model, as GGUF
    model: PathBuf,
    /// Its chat template
    template: PathBuf,
}

/// Runs the checks whose name holds `filter`, and prints how each went.
pub fn run(server: &Server, filter: &str) -> Result<()> {
    let (process, address) = server.start()?;
    let (mut run, mut failed) = (0, 0);
    for (runtime, wire) in PAIRS {
        for (name, check) in CHECKS {
            let name = format!("{}/{wire}/{name}", runtime.name());
            if !name.contains(filter) {
                continue;
            }
            let config =
                format!("[providers.llama]\nbase_url = 'http://{address}/v1'\nwire = '{wire}'\n");
            let began = Instant::now();
            let check = || check(&World::configured(runtime, User::Unprivileged, &config), runtime);
            let passed = catch_unwind(AssertUnwindSafe(check)).is_ok();
            let verdict = if passed { "ok" } else { "FAILED" };
            println!("{name:<28}{verdict:<8}{:.1?}", began.elapsed());
            (run, failed) = (run + 1, failed + usize::from(!passed));
            ensure!(!process.has_exited(), "the server has exited\n{}", process.report());
        }
    }
    ensure!(run > 0, "no check has {filter:?} in its name");
    ensure!(failed == 0, "{failed} of {run} checks failed");
    Ok(())
}

impl Server {
    fn start(&self) -> Result<(Process, SocketAddr)> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let process = Cli::new(User::current().command(self.program.canonicalize()?))
            .args(SERVER_OPTIONS.split_whitespace())
            .option("--port", address.port().to_string())
            .option("--model", self.model.canonicalize()?)
            .option("--chat-template-file", self.template.canonicalize()?)
            .env("OMP_NUM_THREADS", "1")
            .spawn();
        eventually("the server has loaded the model", || {
            assert!(!process.has_exited(), "the server did not start\n{}", process.report());
            post(address, "/tokenize", &json!({"content": ""})).is_ok_and(|it| it.status() == 200)
        });
        Ok((process, address))
    }
}

/// Asks for a command, and requires that the turn ends without an error.
#[track_caller]
fn turn(world: &World, runtime: Runtime, command: &str, options: &[&str]) -> Turn {
    let run = world.run_model(runtime, "llama/smollm2", &format!("Run: {command}"));
    let run = run.option("--max-iterations", "3").args(options).json();
    let turn = Turn::new(run.spawn().deadline(TURN_DEADLINE).finish());
    let reason = &turn.done()["stop_reason"];
    // A call that the model garbles needs an approval under a policy, and nobody gives it.
    assert!(
        ["done", "max_iterations", "denied"].iter().any(|it| reason == it),
        "{}",
        turn.output.report()
    );
    turn
}

/// The call runs, the server accepts its result, and the tokens of both requests are counted.
fn call(world: &World, runtime: Runtime) {
    let turn = turn(world, runtime, "touch blue", &[]);
    let (usage, report) = (&turn.done()["usage"], turn.output.report());
    assert_eq!(turn.files(), ["created blue"], "{report}");
    let count = |name: &str| usage[name].as_u64().unwrap_or(0);
    assert!(count("calls") >= 2 && count("input_tokens") > 100, "{report}");
    assert!(count("output_tokens") > 10, "{report}");
}

/// The same call is denied, and the server accepts the history that says so.
fn policy(world: &World, runtime: Runtime) {
    world.write("../policy.toml", POLICY);
    let turn = turn(world, runtime, "touch blue", &["--policy", "../policy.toml"]);
    let report = turn.output.report();
    assert_eq!(world.read("blue"), None, "{report}");
    assert!(turn.tool_output().contains("not here"), "{report}");
    assert!(turn.done()["usage"]["calls"].as_u64() >= Some(2), "{report}");
}

/// A result that is larger than the window leads to a compaction.
fn overflow(world: &World, runtime: Runtime) {
    let turn = turn(world, runtime, "seq 100 400", &[]);
    let report = turn.output.report();
    assert!(turn.tool_output().contains("399\n400"), "{report}");
    assert!(!turn.notices("compaction").is_empty(), "{report}");
}
