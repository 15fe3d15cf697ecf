use cavvy_tests::fixture::{Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::{Servers, attempts, printed};
use crate::probes::Probes;

as_both_users!(a_host_is_reached_only_if_allowed_and_only_through_the_proxy);
fn a_host_is_reached_only_if_allowed_and_only_through_the_proxy(user: User) {
    let world = World::started(user);
    let Servers { local, plain, tls, .. } = &Servers::start(&world);
    let probes = Probes::default()
        .with("plain", format!("curl -fs http://{plain}/hello"))
        .with("again", format!("curl -fs http://{plain}/hello"))
        .with("tls", format!("curl -fs --cacert cert.pem https://{tls}/hello"))
        .with("localhost", format!("curl -fs http://localhost:{local}/hello"))
        .with("loopback", format!("curl -fs http://127.0.0.1:{local}/hello"))
        .with("by the proxy", format!("curl -fs --noproxy '' http://localhost:{local}/hello"));
    let hosts = [plain, tls, &format!("localhost:{local}")];

    let turn = world.exec(&probes.script()).turn();
    probes.assert_refused(&printed(&turn));
    assert_eq!(attempts(&turn), hosts.map(|host| format!("-{host}")));

    let around = Probes::default()
        .with("directly", format!("curl -fs --noproxy '*' http://{plain}/hello"))
        .with("another host", format!("curl -fs -H 'Host: other.test' http://{plain}/hello"));
    let exec = world.exec(&(probes.script() + &around.script()));
    let turn = hosts.iter().fold(exec, |exec, host| exec.option("--allow-host", host)).turn();
    probes.assert_allowed(&printed(&turn));
    around.assert_refused(&printed(&turn));
    let other = format!("-{}", plain.replace("127.0.0.2", "other.test"));
    assert_eq!(attempts(&turn), [&hosts.map(|host| format!("+{host}"))[..], &[other]].concat());

    let output = world.exec(&format!("curl -s http://{plain}/hello")).output().exited(0);
    for told in [output.out(), output.err()] {
        assert_mentions(&told, &[&format!("--allow-host {plain} would allow it")]);
    }
    let refusal = world.exec("true").option("--allow-host", "https://example.com");
    refusal.refused("INVALID_REQUEST").mentions(&["no scheme"]);
}

on_every_runtime!(an_agent_knows_its_hosts_and_its_runtime_wants_no_others);
fn an_agent_knows_its_hosts_and_its_runtime_wants_no_others(runtime: Runtime) {
    let world = World::with(runtime, User::current());
    let Servers { plain, tls, .. } = &Servers::start(&world);
    let command = format!("curl -s http://{plain}/hello http://{tls}/hello");
    world.model.script([Reply::shell(command), Reply::text("Done.")]);
    let turn = world.run(runtime, "Fetch.").option("--allow-host", plain).turn().succeeded();
    assert_mentions(&turn.tool_output(), &["hello", &format!("--allow-host {tls}")]);
    assert_eq!(attempts(&turn), [format!("+{plain}"), format!("-{tls}")]);
    assert!(world.model.requests()[0].mentions(plain));
}

#[test]
fn an_upstream_proxy_is_used_and_its_credentials_stay_outside() {
    let mut world = World::new(User::current());
    let servers = Servers::start(&world);
    let Servers { plain, local, proxy, folder, .. } = &servers;
    let url = |password| format!("http://me:{password}@127.0.0.1:{proxy}");
    let script = format!(
        "get() {{ curl -sS --cacert cert.pem \"$@\"; }}
         get http://a.example.test/hello https://a.example.test/hello http://{plain}/hello \
             http://localhost:{local}/hello http://refused.test/hello
         get --connect-to other.test:443:a.example.test:443 https://other.test/hello
         env; cat /proc/[0-9]*/environ ~/.config/cavvy/*; true"
    );
    let mut run = |variable: String, config: String| {
        world.configure(&config);
        world.write(folder.join("proxy.log"), "");
        let mut daemon = world.command(world.binary("cavvyd"));
        daemon.env("HTTPS_PROXY", &variable).env("http_proxy", &variable);
        world.start_as(daemon);
        let hosts = ["*.example.test", plain, &format!("localhost:{local}")];
        let exec =
            hosts.iter().fold(world.exec(&script), |exec, host| exec.option("--allow-host", host));
        let turn = exec.turn().succeeded();
        let all =
            printed(&turn) + &turn.joined("network", "reason") + &world.stop(Signal::TERM).err();
        assert!(!all.contains("pass%40word") && !all.contains("pass@word"), "{all}");
        (turn, world.read(folder.join("proxy.log")).unwrap())
    };

    let configured = format!("[network]\nproxy = '{}'", url("pass%40word"));
    for (variable, config) in [(url("pass%40word"), String::new()), (url("wrong"), configured)] {
        let (turn, log) = run(variable, config);
        assert_eq!(printed(&turn).matches("hello\n").count(), 4, "{}", printed(&turn));
        let connect = "CONNECT a.example.test:443\n";
        assert_eq!(log, format!("GET http://a.example.test/hello\n{connect}{connect}"));
        assert_eq!(attempts(&turn)[4..], ["-refused.test:80", "-other.test:443"]);
    }
    let (turn, _) = run(url("wrong"), String::new());
    assert_mentions(&turn.joined("network", "reason"), &["wants other credentials"]);
}

#[test]
fn only_a_background_session_has_the_network_between_turns() {
    let world = World::started(User::current());
    let Servers { plain, .. } = &Servers::start(&world);
    let script = format!(
        "(until [ -e go ]; do sleep 0.05; done; curl -s http://{plain}/hello >fetched) >/dev/null 2>&1 &"
    );
    let exec = world.exec(&script).args(["--keep", "--background", "--allow-host", plain]);
    exec.turn().succeeded();
    world.write("go", "");
    eventually("it has fetched", || world.read("fetched").is_some_and(|text| text == "hello\n"));

    // The connection outlives its command in a paused child, so only the daemon can close it.
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port().to_string();
    let hold = format!(
        "held = socket.create_connection(('127.0.0.1', {port})); held.recv(1)\n\
         if os.fork() == 0: held.recv(1)"
    );
    let live =
        world.exec(&crate::probes::python(&hold)).args(["--keep", "--forward-in", &port]).live();
    let mut connection = super::forwards::accept(&server);
    std::io::Write::write_all(&mut connection, b"x").unwrap();
    live.finish().succeeded();
    assert_eq!(std::io::Read::read(&mut connection, &mut [0]).unwrap(), 0);
}

#[test]
fn codex_is_still_told_in_a_warm_turn_that_it_has_no_network() {
    let world = World::with(Runtime::Codex, User::current());
    world.model.respond(|_| Reply::text("Done."));
    let first = world.run(Runtime::Codex, "One.").args(["--keep"]).turn().succeeded();
    assert_eq!(world.cavvy(["show", first.session()]).json().output().json()[0]["state"], "warm");
    world.resume(first.session(), "Two.").turn().succeeded();
    let request = world.model.last_request();
    assert!(request.mentions("Two.") && request.mentions("Network access is restricted"));
    assert!(!request.mentions("Network access is enabled"));
}
