use std::net::{TcpListener, TcpStream};

use cavvy_tests::DEADLINE;
use cavvy_tests::fixture::{User, World, assert_mentions, eventually};

use super::{Servers, attempts, printed};
use crate::probes::{Probes, python};

pub fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let mut accepted = None;
    eventually("a connection comes", || {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    let (stream, _) = accepted.unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

as_both_users!(a_port_of_the_host_appears_inside);
fn a_port_of_the_host_appears_inside(user: User) {
    let world = World::started(user);
    let Servers { local, .. } = &Servers::start(&world);
    let probes = Probes::default()
        .with("same port", format!("curl -fs http://127.0.0.1:{local}/hello"))
        .with("low port", "curl -fs http://localhost/hello");
    probes.assert_refused(&printed(&world.exec(&probes.script()).turn()));
    let forwards = ["--forward-in", &local.to_string(), "--forward-in", &format!("{local}:80")];
    let turn = world.exec(&probes.script()).args(forwards).turn();
    probes.assert_allowed(&printed(&turn));
    assert_eq!(attempts(&turn), [format!("+localhost:{local}")]);

    for flag in ["--forward-in", "--forward-out"] {
        let own = world.exec("true").option(flag, format!("{local}:47801"));
        own.refused("INVALID_REQUEST").mentions(&["cavvy's own"]);
    }
}

as_both_users!(a_port_of_the_sandbox_appears_on_the_hosts_loopback_only);
fn a_port_of_the_sandbox_appears_on_the_hosts_loopback_only(user: User) {
    let world = World::started(user);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    // Development servers often listen on ::1 alone, where the machine has IPv6.
    let serve = python(
        "import http.server as h\n\
         six = os.path.exists('/proc/net/if_inet6')\n\
         class Server(h.HTTPServer): address_family = socket.AF_INET6 if six else socket.AF_INET\n\
         server = Server(('::1' if six else '127.0.0.1', 3000), h.SimpleHTTPRequestHandler)\n\
         print('ready', flush=True); server.serve_forever()",
    );
    let exec = |script: &str| world.exec(script).option("--forward-out", format!("{port}:3000"));
    exec("true").refused("INVALID_REQUEST").mentions(&[
        &port.to_string(),
        "in use",
        "--forward-out",
    ]);
    drop(taken);

    world.write("page", "served inside");
    let mut live = exec(&serve).live();
    let session = live.session();
    assert_mentions(live.next("output")["data"].as_str().unwrap(), &["ready"]);
    let fetch = format!("curl -fs http://127.0.0.1:{port}/page");
    assert_eq!(world.shell(&fetch), "served inside");
    // A listener on all addresses would leave no other address free for this port.
    TcpListener::bind(("127.0.0.2", port)).unwrap();

    let others = Probes::default()
        .with("directly", &fetch)
        .with("by the proxy", format!("{fetch} --noproxy ''"));
    let other =
        |host: &str| printed(&world.exec(&others.script()).option("--allow-host", host).turn());
    others.assert_refused(&other("*:*"));
    others.assert_allowed(&other(&format!("localhost:{port}")));

    world.cavvy(["cancel", &session]).output().exited(0);
    live.finish();
    exec("true").turn().succeeded();
}
