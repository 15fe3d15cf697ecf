//! Finds the subtree of cgroups that was handed to the daemon, and takes it over.
//!
//! Being able to write a cgroup proves nothing: root can write them all, and a desktop's user most
//! of their own. Nothing here writes before the delegation is established.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Controller, SANDBOX, Subtree, write};
use crate::error::Obstacle;

const MOUNT: &str = "/sys/fs/cgroup";
/// Where the daemon goes, because a cgroup that gives controllers to others holds no process.
const LEAF: &str = "cavvyd";
/// systemd's marks on the cgroup of a system unit with `Delegate=yes`. A user's manager sets none.
const MARKS: [&str; 2] = ["user.delegate", "trusted.delegate"];

const DELEGATE: &str = "run `cavvy shutdown` and let a client start the daemon from a systemd \
    login, or start `cavvyd --delegated` in a unit with Delegate=yes";

/// When the daemon's cgroup counts as its own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Delegation {
    /// If systemd has marked it as delegated.
    #[default]
    Auto,
    /// Whoever started the daemon says that it is.
    Own,
    /// Never.
    Off,
}

impl Subtree {
    /// Call it before the daemon has a child. It may block.
    pub(crate) fn claim(delegation: Delegation) -> Result<Self, Obstacle> {
        if delegation == Delegation::Off {
            return Err(Obstacle::new(
                "cgroups are turned off",
                "remove `cgroup = \"off\"` under [resources] in the configuration",
            ));
        }
        let own = own_cgroup()?;
        let root = own.parent().filter(|_| own.ends_with(LEAF)).unwrap_or(&own);
        if delegation == Delegation::Auto && !is_marked(root) {
            let cause = format!("the daemon's cgroup {} is not delegated to it", root.display());
            return Err(Obstacle::new(cause, DELEGATE));
        }
        take_over(root, &own).map_err(|error| {
            Obstacle::new(format!("cannot manage the cgroup {}: {error}", root.display()), DELEGATE)
        })
    }
}

fn own_cgroup() -> Result<PathBuf, Obstacle> {
    let unified = rustix::fs::statfs(MOUNT)
        .is_ok_and(|found| i128::from(found.f_type) == i128::from(libc::CGROUP2_SUPER_MAGIC));
    let table = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    place_in(&table).filter(|_| unified).ok_or_else(|| {
        Obstacle::new(
            format!("the daemon has no cgroup v2 at {MOUNT}"),
            "boot with systemd.unified_cgroup_hierarchy=1; in a container, put the limits on the \
             container",
        )
    })
}

/// A process that is outside the root of its cgroup namespace has `..` in its path.
fn place_in(table: &str) -> Option<PathBuf> {
    let path = table.lines().find_map(|line| line.strip_prefix("0::/"))?;
    (!path.split('/').any(|name| name == "..")).then(|| Path::new(MOUNT).join(path))
}

fn is_marked(cgroup: &Path) -> bool {
    MARKS.iter().any(|mark| {
        let mut value = [0; 1];
        rustix::fs::getxattr(cgroup, *mark, &mut value) == Ok(1) && value == *b"1"
    })
}

fn take_over(root: &Path, own: &Path) -> io::Result<Subtree> {
    let lock = File::open(root)?;
    lock.try_lock().map_err(|_| io::Error::other("another daemon manages it"))?;
    // A daemon that was started from inside some other delegated unit must leave that alone.
    let me = std::process::id().to_string();
    if fs::read_to_string(root.join("cgroup.procs"))?.lines().any(|pid| pid != me) {
        return Err(io::Error::other("other processes are in it"));
    }
    let mut leftovers = Vec::new();
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        match entry.file_name().to_string_lossy() {
            name if name == LEAF || !entry.file_type()?.is_dir() => {}
            name if name.starts_with(SANDBOX) => leftovers.push(entry.path()),
            name => return Err(io::Error::other(format!("something else has made {name} in it"))),
        }
    }
    for leftover in leftovers {
        super::remove(&leftover)?;
    }
    if own == root {
        fs::create_dir_all(root.join(LEAF))?;
        write(&root.join(LEAF), "cgroup.procs", me)?;
    }
    let offered = fs::read_to_string(root.join("cgroup.controllers"))?;
    let enable = |controller: &Controller| {
        offered.split_whitespace().any(|name| name == controller.name())
            && write(root, "cgroup.subtree_control", format!("+{}", controller.name())).is_ok()
    };
    let controllers = Controller::ALL.into_iter().filter(enable).collect();
    Ok(Subtree { root: root.into(), controllers, _lock: lock })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_place_inside_the_unified_hierarchy_counts() {
        let found = ["1:cpu:/a\n0::/b/c.scope\n", "1:cpu:/a\n", "0::/../b\n"].map(place_in);
        assert_eq!(found, [Some("/sys/fs/cgroup/b/c.scope".into()), None, None]);
    }
}
