//! The state folder: full, in use, from a newer release, or holding too much.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use cavvy_tests::fixture::{Cli, Process, Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;

use super::history::Story;
use super::{held, hold, journal, listed, release};

/// A tmpfs in a mount namespace of its own, which lasts for as long as this does.
struct SmallDisk {
    path: PathBuf,
    holder: Process,
}

impl SmallDisk {
    fn mount(world: &World) -> Self {
        let path = world.create_folder("../disk");
        let script = "mount -t tmpfs -o size=24m,mode=700 tmpfs \"$0\" && echo mounted && exec cat";
        let unshare = Cli::new(world.command("unshare")).args(["--map-root-user", "--mount"]);
        let holder = unshare.args(["sh", "-c", script]).args([&path]).spawn();
        holder.expect("mounted");
        Self { path, holder }
    }

    fn inside(&self, world: &World) -> Command {
        let mut command = world.command("/usr/bin/nsenter");
        command.args(["--user", "--mount", "--preserve-credentials", "--target"]);
        command.arg(self.holder.pid().to_string());
        command
    }

    fn start_daemon(&self, world: &mut World) {
        let mut command = self.inside(world);
        command.arg(world.binary("cavvyd")).arg("--socket").arg(world.socket());
        command.arg("--state-dir").arg(self.path.join("state"));
        world.start_as(command);
    }

    fn shell(&self, world: &World, script: &str) -> String {
        Cli::new(self.inside(world)).args(["sh", "-c", script]).args([&self.path]).output().err()
    }

    fn fill(&self, world: &World) {
        let complaint = self.shell(world, "head -c 32M /dev/zero >> \"$0/filler\"");
        assert_mentions(&complaint, &["No space left"]);
    }

    fn free(&self, world: &World) {
        assert_eq!(self.shell(world, "rm \"$0/filler\""), "");
    }
}

#[test]
fn a_full_disk_fails_a_command_clearly_and_corrupts_nothing() {
    let mut world = World::new(User::Unprivileged);
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    let first = world.exec("echo before").turn().succeeded();
    let session = first.session();
    let before = journal(&world, session);
    let again = |world: &World, script: &str| world.exec(script).option("--session", session);

    let live = again(&world, &format!("{}; yes | head -c 900000", held("filled"))).live();
    eventually("the command runs", || world.read("filled").is_some());
    disk.fill(&world);
    release(&world, "filled");
    let failed = live.finish().ended("runtime_error", 125);
    assert_mentions(failed.done()["text"].as_str().unwrap(), &["is full"]);
    disk.fill(&world);
    again(&world, "true").refused("STORAGE_FAILED").mentions(&["is full"]);

    // A daemon has to start on a full disk, or nobody could remove a session to make room.
    world.stop(Signal::KILL);
    disk.fill(&world);
    disk.start_daemon(&mut world);
    assert_eq!(journal(&world, session)[..before.len()], before);
    disk.free(&world);
    assert_eq!(again(&world, "touch after").turn().succeeded().files(), ["created after"]);
    let log = world.cavvy(["log", session, "--turn", "2"]).turn();
    assert_eq!(log.done(), failed.done());
}

#[test]
fn a_staged_turn_that_fills_the_disk_ends_and_can_be_removed() {
    let mut world = World::new(User::Unprivileged);
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    // Without more output, the turn may end before the journal has needed any room.
    let exec = world.exec("head -c 40M /dev/urandom > large; yes | head -c 900000; sleep 600");
    let turn = exec.args(["--staged"]).turn().ended("runtime_error", 125);
    world.cavvy(["rm", "--force", turn.session()]).output().exited(0);
    world.exec("true").turn().succeeded();
}

cases!(removing_a_session_makes_room_on_a_full_disk:
    at_once(None),
    after_a_restart(Some(Signal::TERM)),
);
fn removing_a_session_makes_room_on_a_full_disk(stop: Option<Signal>) {
    let mut world = World::new(User::Unprivileged);
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    // The large session is the older, so the other's pages have to move before the file shrinks.
    let [large, kept] = [5, 2].map(|turns| {
        let session = world.exec("true").turn().succeeded().session().to_owned();
        for _ in 0..turns {
            world.exec("yes | head -c 1000000").option("--session", &session).output().exited(0);
        }
        session
    });
    let events = journal(&world, &kept);
    world.stop(Signal::TERM).exited(0);
    disk.start_daemon(&mut world);
    listed(&world);
    if let Some(signal) = stop {
        world.stop(signal);
        disk.fill(&world);
        disk.start_daemon(&mut world);
    } else {
        disk.fill(&world);
    }

    world.exec("true").refused("STORAGE_FAILED").mentions(&["cavvy rm"]);
    world.cavvy(["rm", &large]).output().exited(0);
    world.exec("true").turn().succeeded();
    assert!(journal(&world, &kept) == events, "the other session has changed");
}

/// The output is still in the journal's log, and moving it from there takes as much room again.
#[test]
fn removing_a_session_makes_room_after_a_crash_that_followed_much_output() {
    let mut world = World::new(User::Unprivileged);
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    let session = world.exec("true").turn().succeeded().session().to_owned();
    for _ in 0..3 {
        world.exec("yes | head -c 1000000").option("--session", &session).output().exited(0);
    }
    world.stop(Signal::KILL);
    disk.fill(&world);
    disk.start_daemon(&mut world);

    world.cavvy(["rm", &session]).output().exited(0);
    world.exec("true").turn().succeeded();
}

cases!(package_caches_make_room_on_a_short_disk:
    for_a_turn(0),
    for_its_undo(3),
);
fn package_caches_make_room_on_a_short_disk(free_mb: u32) {
    let mut world = World::new(User::Unprivileged);
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    world.exec(&super::room::download(18 << 20)).turn().succeeded();
    // The caches are in use until a moment after the turn.
    world.stop(Signal::TERM).exited(0);
    disk.start_daemon(&mut world);
    disk.fill(&world);
    assert_eq!(disk.shell(&world, &format!("truncate -s -{free_mb}M \"$0/filler\"")), "");
    world.shell("head -c 4M /dev/urandom > data; cp data ../data");
    let turn = world.exec("echo short > data").turn().succeeded();
    world.cavvy(["undo", turn.session()]).turn().succeeded();
    world.shell("cmp data ../data");
}

on_every_runtime!(a_full_disk_fails_an_agent_clearly_and_its_conversation_goes_on);
fn a_full_disk_fails_an_agent_clearly_and_its_conversation_goes_on(runtime: Runtime) {
    let mut world = World::new(User::Unprivileged);
    world.configure(&format!("[harnesses.{}]\ncommand = {:?}", runtime.name(), runtime.program()));
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    let (mut story, first) =
        Story::begin(&world, false, |prompt| world.run(runtime, prompt).args(["--keep"]));
    let session = first.session();

    world.model.script([Reply::of([Item::gate("filled"), Item::text("word ".repeat(20_000))])]);
    let live = world.resume(session, "Say a lot.").live();
    world.model.wait_at("filled");
    disk.fill(&world);
    world.model.release("filled");
    live.finish().failed_with(&["is full"]);

    disk.free(&world);
    for name in ["with room again", "after that"] {
        story.go_on(&world, name, |prompt| world.resume(session, prompt));
    }
    journal(&world, session);
}

/// Starts a daemon that is expected to give up, and returns what it said.
fn refused_start(world: &World) -> String {
    let daemon = Cli::new(world.command(world.binary("cavvyd")));
    daemon.option("--socket", world.home().join("other.sock")).output().exited(2).err()
}

#[test]
fn a_second_daemon_and_state_from_a_newer_release_are_refused() {
    let mut world = World::started(User::Unprivileged);
    let (live, session) = hold(&world, "first");
    assert_mentions(&refused_start(&world), &["another cavvyd", world.state().to_str().unwrap()]);
    release(&world, "first");
    live.finish().succeeded();
    world.stop(Signal::TERM).exited(0);

    let file = world.state().join("journal.sqlite");
    let current = fs::read(&file).unwrap();
    let mut newer = current.clone();
    // This is where SQLite's header keeps `user_version`.
    newer[60..64].copy_from_slice(&999_u32.to_be_bytes());
    fs::write(&file, &newer).unwrap();
    assert_mentions(&refused_start(&world), &["format 999", "upgrade"]);
    assert!(fs::read(&file).unwrap() == newer, "the newer journal was changed");
    fs::write(&file, current).unwrap();
    world.start();
    assert_eq!(listed(&world), [session]);
}

#[test]
fn old_sessions_are_removed_by_size_and_by_age() {
    let mut world = World::with(Runtime::Codex, User::Unprivileged);
    world.model.script([Reply::text("Hello.")]);
    let agent = world.run(Runtime::Codex, "Hello.").turn().succeeded();
    let conversation = world.state().join("conversations").join(agent.session());
    // The oldest is still open when the daemon dies.
    let [open, closed, newest] = [true, false, false].map(|keep| {
        let loud = world.exec("touch kept; yes | head -c 700000").args(keep.then_some("--keep"));
        loud.turn().succeeded().session().to_owned()
    });
    let mut restart = |retention: &str, left: &[&str]| {
        world.stop(Signal::KILL);
        world.configure(&format!("[retention]\n{retention}\n"));
        world.start();
        eventually(&format!("{retention} leaves {left:?}"), || listed(&world) == left);
    };
    restart("max_size_mb = 3", &[&newest, &closed, &open, agent.session()]);
    assert!(conversation.exists());
    restart("max_size_mb = 2", &[&newest, &closed]);
    eventually("the conversation is removed", || !conversation.exists());
    restart("max_age = \"1ms\"", &[]);
    assert!(world.read("kept").is_some());
}

#[test]
fn a_workdir_larger_than_the_states_disk_runs_and_can_be_undone() {
    let mut world = World::new(User::Unprivileged);
    let disk = SmallDisk::mount(&world);
    disk.start_daemon(&mut world);
    world.shell("for n in $(seq 60); do head -c 1M /dev/urandom > $n; done; cksum * > ../sums");
    let turn = world.exec("echo short > 1; rm 2; echo new > made").turn().succeeded();
    assert_eq!(turn.files(), ["modified 1", "deleted 2", "created made"]);
    world.cavvy(["undo", turn.session()]).turn().succeeded();
    world.shell("cksum * | cmp - ../sums");

    // The store stops short of the disk's end, so that the turn can end and be undone.
    let turn = world.exec("rm * 2> /dev/null").turn().ended("done", 1);
    assert_mentions(&turn.notices("not_kept").concat(), &["--no-undo"]);
    assert!(!turn.files().is_empty());
    assert_eq!(disk.shell(&world, "head -c 7M /dev/zero > \"$0/filler\"; rm \"$0/filler\""), "");
    world.cavvy(["undo", turn.session()]).turn().succeeded();
    world.shell("cksum * | cmp - ../sums");
}
