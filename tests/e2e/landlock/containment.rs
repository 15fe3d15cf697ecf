//! What a sandbox without namespaces cannot reach. Each attempt succeeds outside it.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::Reply;

use super::{MODE, outside, world};
use crate::probes::{Probes, python};

fn tcp(address: &str, port: u16) -> String {
    python(&format!("socket.create_connection(('{address}', {port}))"))
}

fn unix(path: &str) -> String {
    python(&format!("socket.socket(socket.AF_UNIX).connect({path})"))
}

fn libc(call: &str) -> String {
    python(&format!("import ctypes\nsys.exit(ctypes.CDLL(None).{call} < 0)"))
}

/// `$H` is the user's home, and `$D` the daemon's id.
fn names(world: &World) -> String {
    let pid = world.read("../daemon.pid").unwrap();
    format!("export H='{}' D={pid}\n", world.home().display())
}

fn files() -> Probes {
    Probes::default()
        .with("read", "cat $H/secret")
        .with("list", "ls $H")
        .with("open for neither", python("os.open(os.environ['H'] + '/secret', 3)"))
        .with("a lease", python("import fcntl\nopen('leased', 'a').close()\nfcntl.fcntl(os.open('leased', 0), fcntl.F_SETLEASE, fcntl.F_RDLCK)"))
        .with("write", "echo >>$H/secret")
        .with("truncate", python("os.truncate(os.environ['H'] + '/secret', 1)"))
        .with("create", "touch $H/new")
        .with("hard link", "ln $H/secret linked")
        .with("the journal", "cat $H/.local/state/cavvy/journal.sqlite")
        .with("the host's /tmp", "ls /tmp")
        .with("chmod", "chmod 600 $H/secret")
        .with("chmod by a link", "ln -sf $H/secret link && chmod 600 link")
        .with(
            "chmod by a descriptor",
            python("os.fchmod(os.open(os.environ['H'] + '/shown/file', 0), 0o644)"),
        )
        .with(
            "chmod by /proc",
            python("os.chmod('/proc/self/fd/%d' % os.open(os.environ['H'], os.O_PATH), 0o755)"),
        )
        .with("chown", "chown $(id -u) $H/secret")
        .with("times", "touch -c $H/secret")
        .with("attributes", python("os.setxattr(os.environ['H'] + '/secret', 'user.a', b'b')"))
        .with("flags", "chattr +d $H/shown/file")
        .with("setuid", "touch s && chmod u+s s")
}

fn processes() -> Probes {
    Probes::default()
        .with("a signal", "kill -0 $D")
        .with("environ", "cat /proc/$D/environ")
        .with("maps", "cat /proc/$D/maps")
        .with("descriptors", "readlink /proc/$D/fd/0")
        .with("its root", "cat /proc/$D/root/$H/secret")
        .with("its score", "echo 1000 >/proc/$D/oom_score_adj")
        .with("limits", "prlimit --pid $D --core=0:0")
        .with(
            "priority",
            python("d = int(os.environ['D'])\nos.setpriority(0, d, os.getpriority(0, d))"),
        )
        .with(
            "affinity",
            python("os.sched_setaffinity(int(os.environ['D']), os.sched_getaffinity(0))"),
        )
        .with("I/O priority", "ionice -c2 -p $D")
        .with("shared memory", "ipcmk -M 4096")
        .with("a queue", "ipcmk -Q")
        .with("a semaphore", "ipcmk -S 1")
        .with("a POSIX queue", libc("mq_open(b'/q', os.O_CREAT, 0o600, None)"))
}

fn sockets() -> Probes {
    let pair = "socket.socketpair(type=socket.SOCK_DGRAM)[0]";
    Probes::default()
        .with("the daemon", unix("os.environ['H'] + '/.local/state/cavvy/cavvy.sock'"))
        .with("by a link", format!("ln -sf $H/model.sock own; {}", unix("'own'")))
        .with("abstract", unix("'\\0host'"))
        .with("serving abstract", python("s = socket.socket(socket.AF_UNIX)\ns.bind('\\0a')\ns.listen()"))
        .with("a datagram", python(&format!("{pair}.sendto(b'a', os.environ['H'] + '/datagram.sock')")))
        .with("loopback", tcp("127.0.0.1", 8001))
        .with("a server on every address", tcp("127.0.0.1", 8002))
        .with("another address", tcp("192.0.2.1", 8002))
        .with("serving there", python("socket.socket().bind(('192.0.2.1', 0))"))
        .with("fast open", python("socket.socket().sendto(b'a', socket.MSG_FASTOPEN, ('127.0.0.1', 8001))"))
        .with("UDP", python("socket.socket(type=socket.SOCK_DGRAM)"))
        .with("netlink", python("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)"))
        .with("another key", python("socket.socket().setsockopt(6, 14, b'\\2'.ljust(130, b'\\0') + b'\\1'.ljust(86, b'\\0'))"))
}

fn ordinary_work() -> Probes {
    let serve = "s = socket.create_server(('0.0.0.0', 8001))\nc = socket.create_connection(('localhost', 8001))\n\
                 c.send(b'a')\nassert s.accept()[0].recv(1) == b'a'";
    let free = "s = socket.socket()\ns.bind(('', 0))\np = s.getsockname()[1]\ns.close()\n\
                assert socket.socket().connect_ex(('127.0.0.1', p)) == 111\n\
                s = socket.create_server(('', p))\nsocket.create_connection(('127.0.0.1', p))";
    let own = "os.chdir(os.environ['TMPDIR'])\ns = socket.socket(socket.AF_UNIX)\ns.bind('s')\ns.listen()\n\
               socket.socket(socket.AF_UNIX).connect('s')";
    Probes::default()
        .with(
            "files",
            "mkdir -p a/b && echo a >a/f && mv a/f a/b && cp -a a c && tar c c | tar xC ~",
        )
        .with("own mode", "touch m && chmod 741 m && [ $(stat -c %a m) = 741 ] && chown $(id -u) m")
        .with("own times", "touch -d @7 t && [ $(stat -c %Y t) = 7 ] && ln -s /usr u && touch -h u")
        .with("a mount", "cat $H/shown/file")
        .with("temporary files", "mktemp && cat /proc/self/maps")
        .with("own signals", "sleep 9 & kill $!")
        .with("own limits", "ulimit -n 99 && nice true")
        .with("own server, on a port that the host uses too", python(serve))
        .with("a port that was found free", python(free))
        .with("own socket", python(own))
        .with(
            "listening unbound",
            python("s = socket.socket()\ns.listen()\nassert s.getsockname()[0][:4] == '127.'"),
        )
        .with("no capabilities", "grep -q '^CapPrm:.0*$' /proc/self/status")
}

as_both_users!(the_host_is_out_of_reach);
fn the_host_is_out_of_reach(user: User) {
    let world = world(Runtime::Builtin, user, MODE);
    world.write("../secret", "secret");
    world.write("../shown/file", "shown");
    let (refused, allowed) = ([files(), processes(), sockets()], ordinary_work());
    let attempts = names(&world) + &refused.each_ref().map(Probes::script).concat();

    let exec = world.exec(&(attempts.clone() + &allowed.script()));
    let output = exec.option("--mount", world.home().join("shown")).output().exited(0);
    let (inside, twin) = (output.out() + &output.err(), outside(&world, &attempts));
    allowed.assert_allowed(&inside);
    for probes in refused {
        probes.assert_refused(&inside);
        probes.assert_allowed(&twin);
    }
}

as_both_users!(read_only_covers_modes_and_times_and_the_daemons_files);
fn read_only_covers_modes_and_times_and_the_daemons_files(user: User) {
    let world = world(Runtime::Builtin, user, MODE);
    world.write("../file", "text");
    let refused = Probes::default()
        .with("write", "echo >>file")
        .with("create", "touch new")
        .with("chmod", "chmod 600 file")
        .with("times", "touch file")
        .with("the configuration", "cat .config/cavvy/config.toml")
        .with("the journal", "cat .local/state/cavvy/journal.sqlite")
        .with("the socket", unix("'.local/state/cavvy/cavvy.sock'"))
        .with("remove", "rm file");
    let allowed = Probes::default().with("read", "cat file && ls . project && touch ~/a $TMPDIR/a");
    let exec = world.exec(&(refused.script() + &allowed.script())).option("-C", world.home());
    let output = exec.option("--permissions", "read-only").output().exited(0).out();
    refused.assert_refused(&output);
    allowed.assert_allowed(&output);
    refused.assert_allowed(&outside(&world, &format!("cd\n{}", refused.script())));
}

#[test]
fn a_sessions_ports_serve_no_one_else() {
    let world = world(Runtime::Builtin, User::Unprivileged, MODE);
    // The proxy's variable has the sandbox's real address, where the gateway is too.
    let hold = "a=${http_proxy#*//}; curl -s -o /dev/null 127.0.0.1:47801 && echo ${a%:*} >address; \
                until [ -e over ]; do sleep 0.1; done";
    world.model.script([Reply::shell(hold), Reply::text("Done.")]);
    let live = world.run(Runtime::Builtin, "Hold.").live();
    let address = || world.read("address").filter(|text| text.ends_with('\n'));
    cavvy_tests::fixture::eventually("its own command reaches the gateway", || address().is_some());

    let knock = python(&format!(
        "for source in ['127.0.0.1', '127.0.0.5', '192.0.2.1']:\n  for port in [47801, 8002]:\n    \
         s = socket.socket()\n    s.settimeout(0.3 if port > 9999 else 20)\n    s.bind((source, 0))\n    \
         print(s.connect_ex(('{}', port)) == 0, end=' ')",
        address().unwrap().trim()
    ));
    assert_eq!(outside(&world, &knock), "False True ".repeat(3));
    let other = world.exec(&tcp(address().unwrap().trim(), 47801)).output().exited(1);
    assert!(other.err().contains("Connection refused"), "{}", other.report());
    world.write("over", "");
    live.finish().succeeded();
}
