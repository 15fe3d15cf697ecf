//! The daemon under a service manager, whose part a few lines here play. `make test-vm` has the
//! real systemd.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use cavvy_tests::DEADLINE;
use cavvy_tests::fixture::{Cli, Process, Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;

/// Listens at the first argument, and runs the second whenever a client waits, as a socket unit
/// does. It ends with its input.
const ACTIVATOR: &str = "
import ctypes, os, select, socket, sys
listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
os.set_inheritable(listener.fileno(), True)
assert listener.fileno() == 3
print('listening', flush=True)
while listener in select.select([listener, sys.stdin], [], [])[0]:
    if not os.fork():
        ctypes.CDLL(None).prctl(1, 9)
        os.execve(sys.argv[2], sys.argv[2:], dict(os.environ, LISTEN_FDS='1', LISTEN_PID=str(os.getpid())))
    print('exit', os.wait()[1], flush=True)
";

const LOCK_THE_JOURNAL: &str = "
import sqlite3, sys
journal = sqlite3.connect(sys.argv[1], timeout=60)
journal.execute('BEGIN IMMEDIATE')
print('locked', flush=True)
sys.stdin.read()
";

const POLICY: &str = "
[[policy]]
name = 'no_touch'
on = ['tool_call:bash']
runs = ['touch']
action = 'deny'
";

/// The receiving end of `NOTIFY_SOCKET`.
struct Manager(UnixDatagram);

impl Manager {
    /// With a command for a daemon, or for its parent, that reports here.
    fn of(world: &World, mut command: Command) -> (Self, Command) {
        let path = world.root().join("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
        command.env("NOTIFY_SOCKET", path);
        (Self(socket), command)
    }

    fn next(&self) -> String {
        let mut message = [0; 4096];
        let length = self.0.recv(&mut message).expect("the daemon reports");
        String::from_utf8_lossy(&message[..length]).into()
    }

    fn until(&self, part: &str) -> String {
        std::iter::repeat_with(|| self.next()).find(|message| message.contains(part)).unwrap()
    }

    /// Gives the status that the daemon has after a reload.
    fn reload(&self, world: &World) -> String {
        world.daemon().signal(Signal::HUP);
        assert_mentions(&self.next(), &["RELOADING=1\n", "MONOTONIC_USEC="]);
        self.until("READY=1\n")
    }
}

fn python(world: &World, program: &str) -> Command {
    let mut command = world.command("python3");
    command.args(["-c", program]);
    command
}

#[test]
fn a_passed_socket_outlives_each_daemon_and_no_client_starts_another() {
    let world = World::new(User::Unprivileged);
    world.create_folder(world.state());
    let (manager, mut activator) = Manager::of(&world, python(&world, ACTIVATOR));
    activator.arg(world.socket()).arg(world.binary("cavvyd"));
    let mut activator = Process::spawn(activator);
    assert_eq!(activator.line().as_deref(), Some("listening"));
    let identity = || world.socket().metadata().map(|file| (file.ino(), file.mode())).unwrap();
    let first = identity();

    let turn = world.exec("test ! -e /proc/self/fd/3 && env").autostart().turn().succeeded();
    assert!(!turn.output.out().contains("NOTIFY_SOCKET"));
    assert_mentions(&manager.next(), &["READY=1\n", world.socket().to_str().unwrap()]);
    assert_mentions(&world.cavvy(["shutdown"]).output().exited(0).out(), &["starts it again"]);
    // Without a watchdog, nothing came in between.
    assert_mentions(&manager.next(), &["STOPPING=1\n", "EXTEND_TIMEOUT_USEC="]);
    assert_eq!(activator.line().as_deref(), Some("exit 0"));

    let beside = Cli::new(world.command(world.binary("cavvyd")));
    let beside = beside.option("--state-dir", world.home().join("other")).output().exited(2);
    assert_mentions(&beside.err(), &["is listening at"]);
    world.cavvy(["show", turn.session()]).autostart().output().exited(0);
    world.cavvy(["shutdown"]).output().exited(0);
    assert_eq!(identity(), first);
    assert!(!world.state().join("daemon.log").exists(), "a client has started a daemon");
    activator.finish().exited(0);

    // Where the user's unit is enabled but does not listen, a client says so.
    world.write(world.home().join(".config/systemd/user/sockets.target.wants/cavvyd.socket"), "");
    let runtime = world.create_folder(world.home().join("run/systemd")).with_file_name("");
    let refused = world.cavvy(["ls"]).autostart().env("XDG_RUNTIME_DIR", runtime).output();
    assert_mentions(&refused.err(), &["systemctl --user restart cavvyd"]);

    let mut wrong = world.command("sh");
    wrong.args(["-c", "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" 3</dev/null"]);
    let wrong = Cli::new(wrong).args([world.binary("cavvyd")]).output().exited(2);
    assert_mentions(&wrong.err(), &["ListenStream="]);
}

#[test]
fn the_watchdog_is_fed_only_while_the_journal_takes_writes() {
    let mut world = World::new(User::Unprivileged);
    let (manager, mut daemon) = Manager::of(&world, world.command(world.binary("cavvyd")));
    daemon.env("WATCHDOG_USEC", "800000");
    world.start_as(daemon);
    manager.until("WATCHDOG=1\n");

    let mut locker = python(&world, LOCK_THE_JOURNAL);
    locker.arg(world.state().join("journal.sqlite"));
    let mut locker = Process::spawn(locker);
    assert_eq!(locker.line().as_deref(), Some("locked"));
    // Only a write that has failed on the lock says this, and the next one waits for it again.
    manager.until("locked");
    assert_mentions(&manager.next(), &["does not answer"]);
    locker.finish().exited(0);
    assert_mentions(&manager.until("WATCHDOG=1\n"), &["STATUS=Listening"]);
}

#[test]
fn credentials_are_keys_that_no_sandbox_sees() {
    let mut world = World::new(User::Unprivileged);
    let url = world.model.url();
    world.write("credentials/gateway", "sk-dummy-named\n");
    world.write("credentials/keys_OPENAI_API_KEY", "sk-dummy-usual\n");
    world.write("credentials/OPENAI_BASE_URL", &url);
    world.write("beside", "plain-text\n");
    let provider = |name: &str| {
        format!("[providers.{name}]\nbase_url = '{url}'\napi_key_credential = '{name}'\n")
    };
    world.configure(&(provider("gateway") + &provider("absent")));
    let mut daemon = world.command(world.binary("cavvyd"));
    daemon.env("CREDENTIALS_DIRECTORY", world.workdir().join("credentials"));
    world.start_as(daemon);

    let run = |model: &str| {
        let run = world.run_model(Runtime::Builtin, model, "Look.");
        run.without_env("OPENAI_API_KEY").without_env("OPENAI_BASE_URL")
    };
    for (model, key) in [("gateway/m", "sk-dummy-named"), ("openai/m", "sk-dummy-usual")] {
        world.model.script([Reply::shell("cat beside credentials/*; env"), Reply::text("Seen.")]);
        let seen = run(model).turn().succeeded().tool_output();
        assert!(seen.contains("plain-text") && !seen.contains("sk-dummy"), "{seen}");
        assert_eq!(world.model.last_request().key(), Some(key));
    }
    run("absent/m").refused("MISSING_KEY").mentions(&["LoadCredential=absent"]);
    // A caller's URL never gets the daemon's key.
    run("openai/m").env("OPENAI_BASE_URL", &url).refused("MISSING_KEY");
}

#[test]
fn a_reload_binds_the_next_turn_and_a_bad_file_lifts_nothing() {
    let mut world = World::new(User::Unprivileged);
    let (url, workdir) = (world.model.url(), world.workdir());
    let config = |key: &str, price: u32, rest: &str| {
        let key = workdir.join(key);
        format!(
            "[providers.p]\nbase_url = '{url}'\napi_key_file = {key:?}\n\
             [prices.m]\ninput = {price}\noutput = 0\n{rest}"
        )
    };
    world.write("first.key", "sk-dummy-first");
    world.write("second.key", "sk-dummy-second");
    let policy = world.write(world.home().join("host.toml"), POLICY);
    world.configure(&config("first.key", 1, "[host]\nmax_running = 1"));
    let (manager, daemon) = Manager::of(&world, world.command(world.binary("cavvyd")));
    world.start_as(daemon);
    manager.until("READY=1\n");

    let look = || Item::Shell("cat *.key; echo looked".into());
    let forbidden = || Reply::shell("touch forbidden");
    world.model.script([Reply::of([Item::Gate("held".into()), look()])]);
    let running =
        world.run_model(Runtime::Builtin, "p/m", "Go.").args(["--keep", "--show", "*"]).live();
    world.model.wait_at("held");
    let rest = format!(
        "[defaults]\nharness = 'builtin'\n[profiles.new]\nmodel = 'p/m'\n[files]\nmax_files = 999\n\
         [host]\nmax_running = 2\nallow_hosts = []\npolicies = [{policy:?}]\n"
    );
    world.configure(&config("second.key", 2, &rest));
    assert_mentions(&manager.reload(&world), &["need a restart: files"]);
    // There is room for a second turn now.
    assert!(world.exec("true").turn().succeeded().notices("queued").is_empty());

    world.model.script([forbidden(), Reply::text("Old rules.")]);
    world.model.release("held");
    let old = running.finish().succeeded();
    assert_eq!(old.files(), ["created forbidden"]);
    assert_mentions(&old.tool_output(), &["sk-dummy-second"]);
    assert_eq!(world.model.last_request().key(), Some("sk-dummy-first"));
    old.assert_cost("cost", 300e-6);
    fs::remove_file(workdir.join("forbidden")).unwrap();

    let check_new_rules = |turn: Cli| {
        world.model.script([Reply::of([look()]), forbidden(), Reply::text("New rules.")]);
        let new = turn.turn().succeeded();
        let seen = new.tool_output();
        assert!(seen.contains("looked") && !seen.contains("sk-dummy"), "{seen}");
        assert_eq!((new.files(), world.read("forbidden")), (vec![], None));
        assert_eq!(world.model.last_request().key(), Some("sk-dummy-second"));
        new.assert_cost("cost", 600e-6);
        world.exec("true").option("--allow-host", "example.com").refused("HOST_FORBIDS");
    };
    check_new_rules(world.resume(old.session(), "Again."));

    // The tracker does not report the new key's file either.
    let mut waiting = world.exec("echo began; until [ -e over ]; do sleep 0.02; done").live();
    waiting.next("output");
    world.shell("echo >>second.key; touch over");
    let waited = waiting.finish().succeeded();
    assert_eq!((waited.files(), &waited.done()["outside"]), (vec![], &serde_json::json!(["over"])));

    world.write(&policy, "[[policy]]\nnonsense");
    assert_mentions(&manager.reload(&world), &["old configuration stays", "host.toml:2"]);
    world.configure("[host]\nmax_runing = 1");
    assert_mentions(&manager.reload(&world), &["old configuration stays", "config.toml:2"]);
    let check = Cli::new(world.command(world.binary("cavvyd"))).args(["--check"]).output();
    assert_mentions(&check.exited(2).err(), &["did you mean `max_running`"]);
    fs::remove_file(world.config()).unwrap();
    assert_mentions(&manager.reload(&world), &["old configuration stays", "config.toml"]);
    world.exec("true").refused("INVALID_REQUEST").mentions(&["config.toml"]);
    world.write(&policy, POLICY);
    world.configure(&config("second.key", 2, &rest));
    check_new_rules(world.cavvy(["run", "--profile", "new", "Anew."]));

    let log = world.stop(Signal::TERM).exited(0).err();
    assert_mentions(&log, &["need a restart: files", "did you mean `max_running`"]);
}
