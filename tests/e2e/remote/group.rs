use cavvy_tests::fixture::{Cli, User, World};

#[test]
fn a_group_shares_the_systems_daemon() {
    let world = World::new(User::current());
    let mut unshare = Cli::new(world.command("unshare"));
    if User::current() != User::Root {
        // An ordinary user's only other identities are those in /etc/subuid.
        unshare = unshare.args(["--map-auto", "--map-root-user"]);
    }
    let output = unshare
        .args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"])
        .args(["sh", "-c", include_str!("group.sh")])
        .env("BIN", world.binary(""))
        .output()
        .exited(0);
    let expected = "\
        socket: 660 50\n\
        folder: 710 50\n\
        primary: ok\n\
        supplementary: ok\n\
        exec: ok\n\
        its own session: ok\n\
        another member's session: SESSION_NOT_FOUND\n\
        a member's session, for the owner: ok\n\
        token create x: NOT_OWNER\n\
        token ls: NOT_OWNER\n\
        shutdown: NOT_OWNER\n\
        a member's npm: the daemon's\n\
        the owner's npm: the caller's\n\
        outsider: DAEMON_UNAVAILABLE\n\
        outsider, open mode: NOT_OWNER\n\
        root: NOT_OWNER\n\
        folder that the group can write: FOREIGN_SERVER\n\
        folder of a third user: FOREIGN_SERVER\n\
        another path: FOREIGN_SERVER\n\
        owner: ok\n";
    assert_eq!(output.out(), expected, "{}", output.report());
}
