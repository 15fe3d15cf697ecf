//! Checks inotify's limits, cgroups and free disk space.

use cavvy_proto::v1::Check;
use cavvy_sandbox::{Controller, Factory};
use rustix::fs::inotify;

use super::{failed, ok, warning};
use crate::runtime::Launcher;
use crate::state::Moment;

/// The tracker needs one watch for each folder, and shares the limit with the user's editors.
const FEW_WATCHES: u64 = 30_000;

/// It may block.
pub(super) fn checks(launcher: &Launcher) -> Vec<Check> {
    let state = match launcher.state.check_room(Moment::TurnStart) {
        Ok(()) => ok("state", "the state folder's disk has room"),
        Err(refusal) => failed("state", refusal, "free some space, or set CAVVY_STATE_DIR"),
    };
    let limit = |name: &str| {
        std::fs::read_to_string(format!("/proc/sys/fs/inotify/{name}")).ok()?.trim().parse().ok()
    };
    let limits = ["max_user_watches", "max_user_instances", "max_queued_events"].map(limit);
    let opened = inotify::init(inotify::CreateFlags::CLOEXEC).map(drop);
    let mut checks = vec![state, inotify_check(limits, opened), cgroup(&launcher.sandboxes)];
    checks.extend(Controller::ALL.map(|controller| controller_check(launcher, controller)));
    checks
}

fn inotify_check(limits: [Option<u64>; 3], opened: rustix::io::Result<()>) -> Check {
    let [watches, instances, events] =
        limits.map(|limit| limit.map_or("unknown".into(), |limit| limit.to_string()));
    let detail = format!("{watches} watches, {instances} instances, {events} queued events");
    match opened {
        Err(error) => warning(
            "inotify",
            format!("{detail}; no instance is left, so workdirs are scanned: {error}"),
            "run `sudo sysctl fs.inotify.max_user_instances=1024`",
        ),
        Ok(()) if limits[0].is_some_and(|watches| watches < FEW_WATCHES) => warning(
            "inotify",
            format!("{detail}; a workdir with more folders than watches is scanned"),
            "run `sudo sysctl fs.inotify.max_user_watches=524288`",
        ),
        Ok(()) => ok("inotify", detail),
    }
}

fn cgroup(sandboxes: &Factory) -> Check {
    match sandboxes.subtree() {
        Ok(subtree) => ok("cgroup", format!("{} is delegated", subtree.root.display())),
        Err(obstacle) => warning("cgroup", &obstacle.cause, &obstacle.remedy),
    }
}

fn controller_check(launcher: &Launcher, controller: Controller) -> Check {
    let name = format!("cgroup.{}", controller.name());
    let flag = match controller {
        Controller::Memory => "--memory",
        Controller::Pids => "--pids",
        Controller::Cpu => "--cpus",
    };
    let subtree = launcher.sandboxes.subtree();
    match (launcher.sandboxes.enforces(controller), subtree) {
        (Ok(()), Ok(subtree)) if subtree.controllers.contains(&controller) => {
            ok(&name, format!("{flag} is enforced"))
        }
        (Ok(()), _) => ok(&name, format!("{flag} is enforced with RLIMIT_NPROC instead")),
        (Err(obstacle), Ok(_)) => {
            warning(&name, format!("{flag} is refused: {}", obstacle.cause), obstacle.remedy)
        }
        (Err(_), Err(_)) => warning(&name, format!("{flag} is refused"), "see cgroup"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inotify_limit_that_is_in_the_way_is_named() {
        let remedy =
            |watches, opened| inotify_check([Some(watches), Some(128), None], opened).remedy;
        assert_eq!(remedy(FEW_WATCHES, Ok(())), "");
        assert!(remedy(8192, Ok(())).contains("max_user_watches"));
        assert!(remedy(FEW_WATCHES, Err(rustix::io::Errno::MFILE)).contains("max_user_instances"));
    }
}
