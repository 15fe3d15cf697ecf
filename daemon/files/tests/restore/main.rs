//! Kept turns and undo on the real kernel, checked against an independent scan.

#[expect(dead_code, reason = "the tracker's tests use the rest")]
#[path = "../files/agent.rs"]
mod agent;
#[expect(dead_code, reason = "the tracker's tests use the rest")]
#[path = "../files/fixture.rs"]
mod fixture;

mod folders;
mod kept;
mod large;
mod random;
mod scene;
mod undo;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

const NOBODY: u32 = 65534;

/// Modes do not bind root, so under root all the other tests run once more without it.
#[test]
fn an_ordinary_user_passes_too() {
    // A sandbox mounts the program, so that user must be able to reach it.
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("restore");
    assert!(
        Command::new("cp")
            .arg(std::env::current_exe().unwrap())
            .arg(&program)
            .status()
            .unwrap()
            .success()
    );
    for path in [scratch.path(), &program] {
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    let mut again = Command::new(program);
    again.env_clear().current_dir("/");
    if rustix::process::geteuid().is_root() {
        again.uid(NOBODY).gid(NOBODY).args(["--skip", "an_ordinary_user"]);
    } else {
        again.arg("read_only");
    }
    let output = again.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !report.contains(" 0 passed"), "{report}");
}
