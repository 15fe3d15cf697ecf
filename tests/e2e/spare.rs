//! The helper that waits for the next sandbox, with a copy of the host's mounts.

use cavvy_tests::fixture::process_table::{read, spare};
use cavvy_tests::fixture::{User, World, eventually};
use rustix::process::Signal;

/// The daemon's host is a mount namespace, in which parts of `/etc` and `/usr` are the world's.
/// Its mounts are shared, as they are under systemd, and the machine's do not reach it.
fn own_host() -> World {
    let mut world = World::new(User::Unprivileged);
    world.configure("resources.cgroup = 'off'");
    world.write("../ssl/openssl.cnf", "first\n");
    for folder in ["../local/etc", "../local/disk", "disk"] {
        world.create_folder(folder);
    }
    let mounts = r#"mount --bind "$1/ssl" /etc/ssl; mount --bind "$1/local" /usr/local
        mount --make-rshared /; exec "$0""#;
    let mut daemon = world.command("/usr/bin/unshare");
    daemon.args(["--map-root-user", "--mount", "sh", "-ec", mounts]);
    daemon.arg(world.binary("cavvyd")).arg(world.home());
    world.start_as(daemon);
    world
}

/// Runs a script on that host, in the workdir.
fn on_host(world: &World, script: &str) {
    let (daemon, workdir) = (world.daemon().pid(), world.workdir());
    world.shell(&format!(
        "nsenter --user --mount --preserve-credentials --target {daemon} \
         sh -ec 'cd \"$0\"; {script}' {workdir:?}"
    ));
}

fn wait_for_a_base(world: &World) {
    world.exec("true").output().exited(0);
    eventually("a helper has laid its base", || {
        let mounts = spare(world.daemon().pid()).and_then(|spare| read(spare.pid(), "mountinfo"));
        // Its terminals come last.
        mounts.is_some_and(|mounts| mounts.contains("max=128"))
    });
}

#[test]
fn the_spare_helper_serves_once_is_replaced_and_ends_with_the_daemon() {
    let mut world = own_host();
    let daemon = world.daemon().pid();
    let next_spare = |world: &World| {
        world.exec("[ ! -e /tmp/seen ] && touch /tmp/seen").output().exited(0);
        eventually("a helper is ready", || spare(daemon).is_some());
        spare(daemon).unwrap()
    };
    let first = next_spare(&world);
    let network = std::fs::read_link(format!("/proc/{}/ns/net", first.pid())).unwrap();
    let inside = world.exec("readlink /proc/self/ns/net").output().exited(0).out();
    assert_eq!(inside.trim_end(), network.to_str().unwrap());

    next_spare(&world).kill();
    eventually("it is dead", || spare(daemon).is_none());
    let last = next_spare(&world);
    world.stop(Signal::KILL);
    eventually("it has exited", || read(last.pid(), "cmdline").unwrap_or_default().is_empty());
}

#[test]
fn a_spare_helper_shows_nothing_that_the_host_has_since_replaced_or_mounted() {
    let world = own_host();
    let seen_after = |change: &str, look: &str| {
        wait_for_a_base(&world);
        on_host(&world, change);
        world.exec(look).output().exited(0).out()
    };
    let replace = "echo second > ../ssl/new; mv ../ssl/new ../ssl/openssl.cnf";
    assert_eq!(seen_after(replace, "cat /etc/ssl/openssl.cnf"), "second\n");
    let secret = "rmdir ../local/etc; mkdir ../local/etc; touch ../local/etc/token ../local/public";
    let listed = seen_after(secret, "cd /usr/local; find . | sort");
    assert_eq!(listed, ".\n./disk\n./etc\n./public\n");
    let mount = "mount -t tmpfs tmpfs disk; mount --make-unbindable disk; touch disk/mounted";
    assert_eq!(seen_after(mount, "ls disk"), "mounted\n");
}

#[test]
fn a_later_mount_of_the_hosts_does_not_reach_a_sandbox() {
    let world = own_host();
    wait_for_a_base(&world);
    let look = "echo ready; read go; find disk /usr/local/disk -type f";
    let mut sandbox = world.exec(look).option("--permissions", "read-only").spawn();
    sandbox.expect("ready");
    let mount = "for at in disk /usr/local/disk; do mount -t tmpfs tmpfs $at; touch $at/late; done";
    on_host(&world, mount);
    sandbox.send("\n");
    assert_eq!(sandbox.finish().exited(0).out(), "ready\n");
    let later = world.exec(look).input("\n").output().exited(0).out();
    assert_eq!(later, "ready\ndisk/late\n/usr/local/disk/late\n");
}
