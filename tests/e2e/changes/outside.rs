//! A turn's own changes, told from everyone else's.

use std::fs::File;
use std::io::Write;

use cavvy_tests::fixture::{Live, User, World, assert_mentions};
use serde_json::json;

use super::{Mode, again, project, running, undo};

/// Waits until the daemon has seen a file closed with so many bytes.
fn reported(live: &mut Live, path: &str, size: u64) {
    loop {
        let change = live.next("file_change");
        if change["path"] == path && change["size"] == size {
            return;
        }
    }
}

in_both_modes!(a_persons_edits_during_a_turn_are_named_and_never_undone);
fn a_persons_edits_during_a_turn_are_named_and_never_undone(mode: Mode) {
    let world = project(mode);
    world.shell("echo 1 | tee edited removed opened");
    let script = ": >> opened; echo agent > own; read go; echo agent > data/own";
    let mut live = world.exec(script).live();
    reported(&mut live, "own", 6);
    world.shell(
        "yes mine | head -c 40M > NOTES.md; echo mine | tee edited opened data/mine; rm removed",
    );
    live.process.send("\n");
    let turn = live.finish().succeeded();
    assert_eq!(turn.files(), ["created own"]);
    assert_eq!(turn.done()["outside"], json!(["NOTES.md", "edited", "opened", "removed"]));
    assert_eq!((turn.all("file_change").len(), &turn.done()["overlapped"]), (1, &json!(false)));
    let log = world.cavvy(["log", turn.session()]).output().exited(0).err();
    assert_mentions(&log, &["someone else meanwhile changed 4 files:\n  NOTES.md\n"]);
    undo(&world, &turn);
    let left = world.shell("ls . data; cat edited opened; wc -c < NOTES.md");
    assert_eq!(
        left,
        ".:\nNOTES.md\ndata\nedited\nopened\n\ndata:\ndeep\nmine\nsmall\nmine\nmine\n41943040\n"
    );
}

cases!(a_file_that_both_changed_is_a_conflict_and_no_version_is_lost:
    the_person_first("", "echo agent >> file", "+agent\n", "first\nmine\n"),
    the_person_last("echo agent >> file", "", "+agent\n", "first\n"),
    the_person_in_between("echo agent >> file", "echo last > file", "+last\n", "first\nfirst\nagent\nmine\n"));
fn a_file_that_both_changed_is_a_conflict_and_no_version_is_lost(
    early: &str,
    late: &str,
    end: &str,
    undone: &str,
) {
    let world = World::started(User::Unprivileged);
    world.write("file", "first\n");
    let mut live = world.exec(&format!("{early}\necho > mark; read go\n{late}")).live();
    reported(&mut live, "mark", 1);
    world.shell("echo mine >> file");
    live.process.send("\n");
    let turn = live.finish().succeeded();
    let diff = turn.done()["files"][0]["diff"].as_str().unwrap();
    assert!(diff.ends_with(end) && !diff.contains("+mine"), "{diff}");
    assert_eq!(turn.done()["outside"], json!(["file"]));
    let after = world.read("file");
    world.cavvy(["undo", turn.session()]).refused("CONFLICT").mentions(&["\"file\""]);
    world.cavvy(["undo", turn.session(), "--force"]).turn().succeeded();
    assert_eq!(world.shell("cat file*"), undone);
    undo(&world, &turn);
    assert_eq!((world.read("file"), world.shell("ls")), (after, "file\nmark\n".into()));
}

#[test]
fn a_file_that_a_person_has_open_for_writing_is_a_conflict() {
    let world = World::started(User::Unprivileged);
    world.write("log", "first\n");
    let mut theirs = File::options().append(true).open(world.workdir().join("log")).unwrap();
    let (mut live, _) = running(world.exec("exec 3>> log; echo agent >&3; echo ready; read go"));
    theirs.write_all(b"mine\n").unwrap();
    live.process.send("\n");
    let turn = live.finish().succeeded();
    assert_eq!(turn.done()["outside"], json!(["log"]));
    world.cavvy(["undo", turn.session()]).refused("CONFLICT").mentions(&["\"log\""]);
}

#[test]
fn turns_that_overlap_each_have_their_own_changes() {
    let world = World::started(User::Unprivileged);
    let (mut live, session) = running(world.exec("echo 1 > long; echo ready; read go"));
    world.cavvy(["undo", &session]).refused("SESSION_BUSY");
    let reader = world.exec("cat long").option("--permissions", "read-only").turn().succeeded();
    let short = world.exec("echo 2 > short").turn().succeeded();
    live.process.send("\n");
    let long = live.finish().succeeded();
    let later = world.exec("echo 3 > later").turn().succeeded();
    for (turn, is_told) in [(&long, true), (&short, true), (&reader, false), (&later, false)] {
        assert_eq!(!turn.notices("overlap").is_empty(), is_told, "{}", turn.output.report());
    }
    assert_eq!(
        (long.files(), &long.done()["outside"]),
        (vec!["created long".into()], &json!(["short"]))
    );
    undo(&world, &long);
    assert_eq!(world.shell("ls"), "later\nshort\n");
}

/// One thread opens whatever path a buffer holds, while another swaps the buffer, and a third a link.
const RACE: &str = r#"
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
static char path[64] = "/dev/null";
static volatile int number;
static void *swap_text(void *unused) {
    for (char name[64] = {0};;) {
        sprintf(name, "file%d", number);
        memcpy(path, name, 16);
        __sync_synchronize();
        memcpy(path, "/dev/null\0\0\0\0\0\0", 16);
        __sync_synchronize();
    }
}
static void *swap_link(void *unused) {
    for (char name[64];;) {
        sprintf(name, "../file%d", number + 100);
        symlink(name, ".cache/next"), rename(".cache/next", ".cache/link");
        symlink("/dev/null", ".cache/next"), rename(".cache/next", ".cache/link");
    }
}
int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, swap_text, 0);
    pthread_create(&thread, 0, swap_link, 0);
    for (int round = 0; round < 600; round++) {
        number = round % 100;
        int fd = open(round % 2 ? path : ".cache/link", O_WRONLY | O_TRUNC);
        if (fd >= 0) write(fd, "x", 1), close(fd);
    }
}
"#;

in_both_modes!(a_racing_thread_cannot_pass_a_write_off_as_someone_elses);
fn a_racing_thread_cannot_pass_a_write_off_as_someone_elses(mode: Mode) {
    let world = project(mode);
    world.write(".cache/race.c", RACE);
    world.shell("cc -w -pthread -o .cache/race .cache/race.c; for n in $(seq 0 199); do echo old > file$n; done");
    let turn = world.exec(".cache/race").turn().succeeded();
    let written = world.shell("grep -Lx old file* || true").lines().count();
    assert!(written > 0, "no write reached a file");
    assert_eq!((turn.files().len(), &turn.done()["outside"]), (written, &json!([])));
    undo(&world, &turn);
    assert_eq!(world.shell("cat file* | uniq"), "old\n");
}

#[test]
fn a_descriptor_or_a_mapping_from_an_earlier_turn_writes_as_the_later_one() {
    let world = World::started(User::Unprivileged);
    world.shell("echo 0 | tee plain mapped");
    let holder = r#"python3 -c '
import mmap, os, socket
ours, theirs = socket.socketpair()
with open("plain", "r+b") as file:
    socket.send_fds(ours, [b"x"], [file.fileno()])
with open("mapped", "r+b") as file:
    memory = mmap.mmap(file.fileno(), 0)
memory[:1] = b"1"
open("/tmp/ready", "w").close()
open("/tmp/go").read()
os.write(socket.recv_fds(theirs, 1, 1)[1][0], b"2")
memory[:1] = b"2"
open("/tmp/done", "w").write("done")
os.read(theirs.fileno(), 1)'"#;
    let script =
        format!("mkfifo /tmp/ready /tmp/go /tmp/done; {holder} > /dev/null 2>&1 & cat /tmp/ready");
    let first = world.exec(&script).args(["--keep"]).turn().succeeded();
    assert_eq!(first.files(), ["modified mapped"]);
    let second = again(&world, first.session(), "echo > /tmp/go; cat /tmp/done");
    assert_eq!(
        (second.files(), &second.done()["outside"]),
        (vec!["modified mapped".into(), "modified plain".into()], &json!([]))
    );
    undo(&world, &second);
    assert_eq!(world.shell("cat plain mapped"), "0\n1\n");
}
