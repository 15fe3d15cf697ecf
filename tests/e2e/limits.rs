//! Limits on what a caller or a sandbox sends, each tried at its value and one past it.

use std::time::Duration;

use cavvy_proto::v1::{self, Reason, RunRequest, SessionOptions, StopReason, SubAgent, Tool};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions, events, eventually};
use cavvy_tests::model::{Item, Reply};
use prost::Message;
use serde_json::json;
use tonic::Status;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::probes::python;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A limit, words of its refusal, and how to make a request of a given size.
type Limit<T> = (usize, &'static str, fn(&mut T, usize));

const OF_REQUESTS: &[Limit<RunRequest>] = &[
    (MIB, "1 MiB", |request, size| request.prompt = "x".repeat(size)),
    (256, "256 bytes", |request, size| request.idempotency_key = "x".repeat(size)),
];

const OF_THE_AGENT: &[Limit<SessionOptions>] = &[
    (256, "256 bytes", |it, size| it.name = "x".repeat(size)),
    (256, "256 bytes", |it, size| it.model = format!("{:x<size$}", "openai/")),
    (256 * KIB, "256 KiB", |it, size| it.instructions = Some("x".repeat(size))),
    (256 * KIB, "256 KiB", |it, size| it.output_schema = Some(padded("{}", size))),
    (32, "32 names", |it, count| it.disable_tools = vec!["grep".into(); count]),
    (64 * KIB, "64 KiB", |it, size| it.until = Some(padded("true", size))),
    (32, "32 policy files", |it, count| it.policies = each(count, policy)),
    (128, "128 tools", |it, count| it.tools = each(count, |n| tool(format!("t{n}")))),
    (48, "48", |it, size| it.tools = vec![tool("t".repeat(size))]),
    (16 * KIB, "16 KiB", |it, size| {
        it.tools = vec![Tool { description: "x".repeat(size), ..tool("t".into()) }]
    }),
    (256 * KIB, "256 KiB", |it, size| {
        let title = "x".repeat(size - 44);
        let input_schema = format!(r#"{{"type":"object","properties":{{}},"title":"{title}"}}"#);
        it.tools = vec![Tool { input_schema, ..tool("t".into()) }]
    }),
    (48, "48", |it, size| {
        it.agents = vec![SubAgent { name: "a".repeat(size), ..agent(0, Vec::new()) }]
    }),
    (7 * 86_400, "7 days", |it, seconds| {
        let timeout = Duration::from_secs(seconds as u64).try_into().ok();
        it.tools = vec![Tool { timeout, ..tool("t".into()) }]
    }),
    (32, "32 sub-agents", |it, count| it.agents = each(count, |n| agent(n, Vec::new()))),
    (3, "3 levels", |it, depth| {
        it.agents = (0..depth).fold(Vec::new(), |below, n| vec![agent(n, below)])
    }),
];

const OF_THE_SANDBOX: &[Limit<SessionOptions>] = &[
    (256, "256 variables", |it, count| it.env = each(count, |n| format!("V{n}=x"))),
    (100 * KIB, "100 KiB", |it, size| it.env = vec![format!("V={}", "x".repeat(size - 1))]),
    (512 * KIB, "512 KiB", |it, size| {
        it.env = each(8, |n| format!("V{n}={}", "x".repeat((size + n) / 8 - 2)))
    }),
    (64, "64 mounts", |it, count| {
        let root = it.workdir.strip_suffix("home/project").unwrap();
        it.mounts = each(count, |n| format!("{root}shown/{n}"))
    }),
    (256, "256 patterns", |it, count| it.hide = each(count, |n| format!("secret-{n}"))),
    (KIB, "1024 bytes", |it, size| it.hide = vec![format!("{:a<size$}", "*")]),
    (256, "256 hosts", |it, count| it.allow_hosts = each(count, |n| format!("{n}a.example.com"))),
];

fn each<T>(count: usize, make: impl Fn(usize) -> T) -> Vec<T> {
    (0..count).map(make).collect()
}

fn padded(text: &str, size: usize) -> String {
    text.to_owned() + &" ".repeat(size - text.len())
}

fn policy(number: usize) -> v1::PolicyFile {
    let text = format!("[[policy]]\nname = 'p{number}'\non = ['input']\naction = 'allow'");
    v1::PolicyFile { name: format!("{number}.toml"), text }
}

fn tool(name: String) -> Tool {
    Tool { name, description: "A tool.".into(), command: vec!["true".into()], ..Tool::default() }
}

fn agent(number: usize, agents: Vec<SubAgent>) -> SubAgent {
    let options = Some(SessionOptions { agents, ..SessionOptions::default() });
    SubAgent { name: format!("a{number}"), description: "An agent.".into(), options }
}

fn world() -> World {
    let world = World::started(User::Unprivileged);
    world.model.respond(|_| Reply::text("{}"));
    world
}

/// At the limit a whole turn has to work.
fn check<T>(world: &World, limits: &[Limit<T>], part: fn(&mut RunRequest) -> &mut T) {
    let mut api = world.grpc();
    for (limit, words, make) in limits {
        let request = |size| {
            let mut request = world.run_request(Runtime::Builtin, "Hello.");
            // OpenAI's Chat Completions takes only 128 tools, the agent's own included.
            options(&mut request).model = Runtime::Claude.model().into();
            make(part(&mut request), size);
            request
        };
        println!("{limit}: {words}");
        let (_, done) = events(api.run(request(*limit)));
        assert_eq!(done.stop_reason(), StopReason::Done, "{}", done.text);
        assert_mentions(block_on(api.run(request(limit + 1))).unwrap_err().message(), &[words]);
    }
}

fn options(request: &mut RunRequest) -> &mut SessionOptions {
    request.options.as_mut().unwrap()
}

fn reason(status: Status) -> Option<Reason> {
    cavvy_proto::status::reason(&status).map(|(reason, _)| reason)
}

#[test]
fn of_a_request_and_its_agent() {
    let world = world();
    check(&world, OF_REQUESTS, |request| request);
    check(&world, OF_THE_AGENT, options);
}

#[test]
fn of_a_sub_agents_description() {
    let world = world();
    for size in [16 * KIB, 16 * KIB + 1] {
        let mut request = world.run_request(Runtime::Builtin, "Hello.");
        let description = "~".repeat(size);
        options(&mut request).agents = vec![SubAgent { description, ..agent(0, Vec::new()) }];
        events(world.grpc().run(request));
        let offer = world.model.requests().pop().unwrap().body["tools"].to_string();
        assert_eq!(offer.matches('~').count(), 16 * KIB);
    }
}

#[test]
fn of_the_users_global_ignore_file() {
    for (size, is_applied) in [(MIB, true), (MIB + 1, false)] {
        let world = world();
        world.write(world.home().join(".config/git/ignore"), padded("*.log\n#", size));
        world.shell("git init -q");
        world.exec("git check-ignore -q a.log").output().exited(i32::from(!is_applied));
    }
}

#[test]
fn of_a_hubs_times() {
    for key in ["lost_after", "certificate_lifetime"] {
        // A hub that has no address stops at the check after this one.
        for (time, words) in [("1s", "needs an address"), ("999ms", "1s or more")] {
            let world = World::new(User::Unprivileged);
            world.configure(&format!("hub.{key} = {time:?}"));
            let hub = Cli::new(world.command(world.binary("cavvyd"))).args(["hub"]).output();
            assert_mentions(&hub.err(), &[words]);
        }
    }
}

#[test]
fn of_a_providers_tools() {
    let world = World::configured(Runtime::Codex, User::Unprivileged, "");
    world.model.respond(|_| Reply::text("Hello."));
    let run = |count| {
        let flags = ["--provider-tool", "web_search"].repeat(count);
        world.run(Runtime::Codex, "Hello.").args(flags).output()
    };
    run(32).exited(0);
    assert_mentions(&run(33).exited(2).err(), &["32 names"]);
}

#[test]
fn of_the_table_of_sessions_and_the_turns_that_chat_replays() {
    let world = world();
    let session = world.run(Runtime::Builtin, "Prompt 1.").turn().succeeded().session().to_owned();
    for turn in 2..=4 {
        world.cavvy(["resume", &session, &format!("Prompt {turn}.")]).output().exited(0);
        let chat = world.cavvy(["chat", &session]).output().exited(0);
        let shown = chat.out() + &chat.err();
        let is_shown = |turn| shown.contains(&format!("Prompt {turn}."));
        assert_eq!([1, 2].map(is_shown), [turn <= 3, true], "{shown}");
    }
    for count in 2..=21 {
        world.exec("true").output().exited(0);
        let table = world.cavvy(["ls", "--exec"]).output().exited(0);
        assert_eq!(table.out().lines().count(), 1 + count.min(20));
        assert_eq!(table.err().contains("older sessions"), count > 20);
    }
}

#[test]
fn of_a_sandbox() {
    let world = world();
    each(65, |n| world.create_folder(world.root().join(format!("shown/{n}"))));
    check(&world, OF_THE_SANDBOX, options);
}

#[test]
fn of_messages() {
    let world = world();
    let (api, session) = (world.grpc(), world.exec("true").turn().session().to_owned());
    for past in [0, 1] {
        let text = "x".repeat(64 * KIB + past);
        let say = block_on(api.clone().say(v1::SayRequest { session: session.clone(), text }));
        let reply = |size| v1::ReplyRequest { text: "x".repeat(size), ..Default::default() };
        let replied = block_on(api.clone().reply(reply(MIB + past)));
        // Neither has anywhere to go, which is looked at later.
        for (status, limit) in [(say.unwrap_err(), "64 KiB"), (replied.unwrap_err(), "1 MiB")] {
            assert_eq!(status.message().contains(limit), past == 1, "{status}");
        }
        let whole = reply(4 * MIB - 5 + past);
        assert_eq!(whole.encoded_len(), 4 * MIB + past);
        let status = block_on(api.clone().reply(whole)).unwrap_err();
        assert_eq!(status.message().contains("too large"), past == 1, "{status}");
    }
}

#[test]
fn of_watches() {
    let world = world();
    let (api, path) = (world.grpc(), world.options().workdir);
    let watch = || {
        block_on(api.clone().watch(v1::WatchRequest { path: path.clone(), ..Default::default() }))
    };
    let mut watches = each(256, |_| watch().unwrap());
    assert_eq!(reason(watch().unwrap_err()), Some(Reason::QueueFull));
    watches.pop();
    eventually("its place is free", || watch().is_ok());
}

#[test]
fn of_hidden_files() {
    let world = world();
    world.shell("seq -f %g.key 4096 | xargs touch; echo secret > 4096.key");
    let exec = || world.exec("cat 4096.key; echo ran").option("--hide", "*.key").output();
    assert_eq!(exec().exited(0).out(), "ran\n");
    world.write("4097.key", "");
    assert_mentions(&exec().exited(125).err(), &["4096"]);
}

#[test]
fn of_an_instruction_file() {
    let world = world();
    for (size, is_read) in [(256 * KIB, true), (256 * KIB + 1, false)] {
        world.write("AGENTS.md", padded("Wear a hat.", size));
        let turn = world.run(Runtime::Builtin, "Hello.").turn().succeeded();
        assert_eq!(world.model.last_request().mentions("Wear a hat."), is_read);
        assert_eq!(turn.joined("notice", "message").contains("AGENTS.md"), !is_read);
    }
}

#[test]
fn of_a_sessions_title() {
    let world = world();
    for size in [120, 121] {
        let turn = world.run(Runtime::Builtin, &"x".repeat(size)).turn().succeeded();
        let shown = world.cavvy(["show", turn.session()]).json().output().exited(0).json();
        assert_eq!(shown[0]["title"], "x".repeat(120));
    }
}

/// Just enough of `opencode serve` to give a session of the size in the file `size`.
const OPENCODE: &str = r#"
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)
    def do_GET(self):
        self.answer(200, b"data: {}\n\n")
        self.rfile.read()
    def do_POST(self):
        if self.path == "/session":
            self.answer(200, b'{"id": "S"}'.rjust(int(open("size").read())))
        else:
            self.answer(500, b"no more is played")
server = ThreadingHTTPServer(("127.0.0.1", 47802), Handler)
print("listening on", flush=True)
server.serve_forever()
"#;

#[test]
fn of_an_answer_of_opencodes_server() {
    let mut world = World::new(User::Unprivileged);
    let program = world.write_script(world.root().join("fake/opencode"), &python(OPENCODE));
    world.configure(&format!("harnesses.opencode.command = {program:?}"));
    world.start();
    for (size, cause) in [(MIB, "/session/S/prompt_async"), (MIB + 1, "more than 1 MiB")] {
        world.write("size", size.to_string());
        world.run(Runtime::Opencode, "Hello.").turn().failed_with(&[cause]);
    }
}

#[test]
fn of_requests_to_the_gateway() {
    let world = world();
    let post = |path: &str, size: usize| {
        format!(
            "(printf {{}}; head -c {} /dev/zero | tr -c x ' ') | curl -so /dev/null \
             -w '%{{http_code}} ' --data-binary @- http://127.0.0.1:47801/{path};",
            size - 2
        )
    };
    let posts = [("mcp", 2 * MIB), ("v1/responses", 32 * MIB)]
        .map(|(path, limit)| post(path, limit) + &post(path, limit + 1));
    world.model.script([Reply::shell(posts.concat())]);
    let turn = world.run(Runtime::Builtin, "Knock.").turn().succeeded();
    // The third is read, and then refused for naming no model.
    assert_eq!(turn.tool_output(), "202 400 403 413 ");
}

#[test]
fn of_the_calls_in_a_held_reply() {
    let world = world();
    let policy =
        world.write("p.toml", "[[policy]]\nname = 'p'\non = ['tool_call']\naction = 'deny'");
    let run = |count| {
        let calls = each(count, |n| Item::call("read", json!({"path": n.to_string()})));
        world.model.script([Reply::of(calls)]);
        world.run(Runtime::Builtin, "Read.").option("--policy", &policy).turn()
    };
    assert_eq!(run(256).succeeded().all("tool_call").len(), 256);
    run(257).failed_with(&["256 tool calls"]);
}

#[test]
fn of_calls_on_one_connection() {
    let world = world();
    let health = HealthClient::new(world.channel());
    let watch = || {
        let mut health = health.clone();
        Box::pin(async move { health.watch(HealthCheckRequest::default()).await.unwrap() })
    };
    let mut open = each(1024, |_| block_on(watch()));
    let mut late = watch();
    let moment = Duration::from_millis(200);
    assert!(block_on(async { tokio::time::timeout(moment, &mut late).await }).is_err());
    open.pop();
    block_on(late);
}

#[test]
fn of_a_checks_output() {
    let world = world();
    for past in [0, 1] {
        let output = format!("<{}>", "x".repeat(8 * KIB - 2 + past));
        world.write("output", &output);
        let until = "[ ! -e output ] || { cat output; rm output; false; }";
        world.run(Runtime::Builtin, "Work.").option("--until", until).turn().succeeded();
        assert!(world.model.last_request().mentions(&format!("output:\n\n{}", &output[past..])));
    }
}

#[test]
fn of_a_sandboxs_open_files_and_inodes() {
    let script = "ulimit -Sn; : 1023</dev/null && echo last
                  (: 1024</dev/null) 2>/dev/null || echo beyond
                  ulimit -Sn 1025; : 1024</dev/null && echo raised
                  stat -fc %c /tmp /var/tmp /dev/shm ~ | uniq";
    let world = world();
    world.write("script", script);
    let output = world.exec("bash script").output().exited(0).out();
    assert_eq!(output, "1024\nlast\nbeyond\nraised\n1048576\n");
}
