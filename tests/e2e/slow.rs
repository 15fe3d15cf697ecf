//! Limits that wait for real processes, which no paused clock moves, or that take long to reach.

use std::fs::File;
use std::os::unix::net::UnixListener;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cavvy_tests::fixture::process_table::{Sleeper, spare};
use cavvy_tests::fixture::{Cli, Process, Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;

use crate::probes::python;

/// Runs a trial twice at once: with a delay just below so many seconds, and with one just above.
fn around<T: Send>(seconds: u64, trial: impl Fn(Duration) -> T + Sync) -> [T; 2] {
    let limit = Duration::from_secs(seconds);
    let margin = (limit / 4).min(Duration::from_secs(2));
    std::thread::scope(|scope| {
        let trials = [limit - margin, limit + margin].map(|delay| {
            let trial = &trial;
            scope.spawn(move || trial(delay))
        });
        trials.map(|trial| trial.join().unwrap())
    })
}

fn state(world: &World, session: &str) -> String {
    let shown = world.cavvy(["show", session]).json().output().exited(0).json();
    shown[0]["state"].as_str().unwrap().into()
}

/// Runs a turn that leaves a process behind, which a debugger holds for a time once it has come
/// to one of the states that `waitid` is given. Returns the session.
fn held_by_a_debugger(world: &World, flags: &[&str], states: &str, delay: Duration) -> String {
    let sleeper = Sleeper::unique();
    let script = format!("{}; read go", sleeper.detached());
    let mut turn = world.exec(&script).args(flags).live();
    sleeper.wait_until_running();
    let (pid, seconds) = (sleeper.pid().unwrap(), delay.as_secs_f64());
    let debug = python(&format!(
        "import ctypes, time
PTRACE_SEIZE = 0x4206
assert ctypes.CDLL(None).ptrace(PTRACE_SEIZE, {pid}, None, None) == 0
print('attached', flush=True)
os.waitid(os.P_PID, {pid}, {states} | os.WNOWAIT)
time.sleep({seconds})"
    ));
    let debugger = Cli::new(world.command("sh")).args(["-c", &debug]).spawn();
    debugger.expect("attached");
    turn.process.send("\n");
    let session = turn.finish().succeeded().session().to_owned();
    debugger.finish().exited(0);
    session
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn a_sandboxs_processes_have_2_seconds_to_pause() {
    let states = around(2, |delay| {
        let world = World::started(User::Unprivileged);
        state(&world, &held_by_a_debugger(&world, &["--keep"], "os.WSTOPPED", delay))
    });
    assert_eq!(states, ["warm", "idle"]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn a_sandboxs_processes_have_10_seconds_to_die() {
    let complaints = around(10, |delay| {
        let world = World::started(User::Unprivileged);
        held_by_a_debugger(&world, &[], "os.WEXITED", delay);
        world.assert_no_process_left();
        world.daemon().report().contains("stuck in the kernel")
    });
    assert_eq!(complaints, [false, true]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn the_spare_helper_is_kept_for_5_minutes() {
    let is_kept = around(300, |delay| {
        let world = World::started(User::Unprivileged);
        world.exec("true").output().exited(0);
        sleep(delay);
        spare(world.daemon().pid()).is_some()
    });
    assert_eq!(is_kept, [true, false]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn an_idle_session_cools_and_closes_at_its_times() {
    let state_after = |delay| {
        let config = "[limits]\nidle = '10s'\nclose_after = '20s'";
        let world = World::configured(Runtime::Builtin, User::Unprivileged, config);
        let turn = world.exec("true").args(["--keep"]).turn().succeeded();
        sleep(delay);
        state(&world, turn.session())
    };
    assert_eq!(around(10, state_after), ["warm", "idle"]);
    assert_eq!(around(20, state_after), ["idle", "closed"]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn a_locked_journal_is_waited_for_for_10_seconds() {
    let [below, above] = around(10, |delay| {
        let world = World::started(User::Unprivileged);
        world.exec("true").output().exited(0);
        let other = rusqlite::Connection::open(world.state().join("journal.sqlite")).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();
        let client = world.exec("true").spawn();
        sleep(delay);
        drop(other);
        let output = client.finish();
        world.exec("true").output().exited(0);
        output
    });
    below.exited(0);
    assert_mentions(&above.exited(125).err(), &["journal", "locked"]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn a_stage_that_is_in_use_is_waited_for_for_30_seconds() {
    let [below, above] = around(30, |delay| {
        let world = World::started(User::Unprivileged);
        let turn = world.exec("touch new").args(["--staged"]).turn().succeeded();
        let lock = File::open(world.state().join("stages").join(turn.session())).unwrap();
        lock.lock().unwrap();
        let client = world.cavvy(["apply", turn.session()]).spawn();
        sleep(delay);
        drop(lock);
        (client.finish(), world.read("new").is_some())
    });
    assert_eq!([below.1, above.1], [true, false]);
    below.0.exited(0);
    assert_mentions(&above.0.err(), &["a turn is using it"]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn systemd_has_15_seconds_to_make_a_scope() {
    let world = World::new(User::Unprivileged);
    let run = world.create_folder(world.root().join("run"));
    world.create_folder(run.join("systemd"));
    // `systemd-run` asks at one of these, and neither answers.
    let _manager = ["bus", "systemd/private"].map(|name| {
        let listener = UnixListener::bind(run.join(name)).unwrap();
        world.user.own(&run.join(name));
        listener
    });
    let mut daemon = world.command(world.binary("cavvyd"));
    daemon.env("XDG_RUNTIME_DIR", &run).args(["--detached", "--socket"]).arg(world.socket());
    let (_daemon, began) = (Process::spawn(daemon), Instant::now());
    let listens = around(15, |delay| {
        sleep(delay.saturating_sub(began.elapsed()));
        world.user.connect(&world.socket()).is_ok()
    });
    assert_eq!(listens, [false, true]);
    world.exec("true").output().exited(0);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn a_command_of_doctor_has_a_minute() {
    let [below, above] = around(60, |delay| {
        let mut world = World::new(User::Unprivileged);
        let script = format!("sleep {}; echo 0.0.1", delay.as_secs());
        let claude = world.write_script(world.root().join("bin/claude"), &script);
        world.configure(&format!("harnesses.claude.command = {claude:?}"));
        world.start();
        world.cavvy(["doctor"]).output().exited(0).out()
    });
    assert_mentions(&below, &["0.0.1 at"]);
    assert_mentions(&above, &["it took over 60 s"]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn codex_has_a_minute_to_list_its_models() {
    let [below, above] = around(60, |delay| {
        let mut world = World::new(User::Unprivileged);
        let (prefix, copy) = (Runtime::Codex.prefix(), world.root().join("codex"));
        world.link_tree(&prefix, &copy);
        let real = copy.join(Runtime::Codex.program().strip_prefix(prefix).unwrap());
        let script = format!("[ $1 != debug ] || sleep {}; exec {real:?} \"$@\"", delay.as_secs());
        let slow = world.write_script(world.root().join("bin/codex"), &script);
        world.configure(&format!("harnesses.codex.command = {slow:?}"));
        world.start();
        world.model.script([Reply::text("Hello.")]);
        let run = world.run(Runtime::Codex, "Hello.").option("--mount", copy);
        run.args(["--permissions", "ask"]).output()
    });
    below.exited(0);
    assert_mentions(&above.exited(2).err(), &["can be judged", "took too long"]);
}

#[test]
#[ignore = "slow: `make test-slow` runs it"]
fn a_folder_in_memory_takes_a_million_files() {
    let fill = python(
        "import itertools
used = os.statvfs('/dev/shm').f_files - os.statvfs('/dev/shm').f_ffree
try:
    for count in itertools.count(used):
        os.mknod(f'/dev/shm/{count}')
except OSError as error:
    print(count, error.strerror)",
    );
    let world = World::started(User::Unprivileged);
    // Each of these calls is held.
    let filled = world.exec(&fill).spawn().deadline(Duration::from_secs(900)).finish();
    assert_eq!(filled.exited(0).out(), "1048576 No space left on device\n");
}
