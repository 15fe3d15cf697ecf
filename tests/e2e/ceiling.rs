//! The `[host]` table: each thing that it forbids, beside a twin that it allows.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use cavvy_proto::v1::{CreateSessionRequest, Handle, SendTurnRequest, create_session_request};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

#[track_caller]
fn forbidden(cli: Cli, key: &str) -> String {
    let refusal = cli.refused("HOST_FORBIDS");
    refusal.mentions(&[&format!("`{key}`")]);
    refusal.message
}

fn folder(world: &World, name: &str) -> PathBuf {
    world.create_folder(world.home().join(name))
}

fn restart(world: &mut World, config: &str) {
    world.stop(Signal::TERM);
    world.configure(config);
    world.start();
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn options_are_bound_however_they_are_given() {
    let mut world = World::new(User::current());
    let [tools, outside, _] = ["tools", "outside", "project-2"].map(|name| folder(&world, name));
    let (project, home) = (world.workdir(), world.home());
    for inside in [&project, &tools] {
        symlink(&outside, inside.join("out")).unwrap();
        symlink(home.join("missing"), inside.join("dangling")).unwrap();
    }
    symlink(&project, home.join("in")).unwrap();
    // This port is held, and no test connects to it.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    world.configure(&format!(
        "[host]
         workdirs = ['~/project']
         mounts = ['~/tools']
         allow_hosts = ['*.example.test', 'localhost:*']
         forward_ports = [{port}]
         [profiles]
         wide.allow_hosts = ['other.test']
         narrow.allow_hosts = ['a.example.test']"
    ));
    world.start();

    let path = |name: &str| text(&home.join(name)).to_owned();
    let exec = |flag, value: &str| world.exec("true").option(flag, value);
    for (flag, refused, allowed, key) in [
        ("-C", path("outside"), path("project"), "workdirs"),
        ("-C", path("project-2"), path("in"), "workdirs"),
        ("-C", path("project/../outside"), path("project/../project"), "workdirs"),
        ("--mount", path("outside"), path("tools"), "mounts"),
        ("--mount", path("tools/out:rw"), path("tools:rw"), "mounts"),
        ("--allow-host", "*.test".into(), "*.a.example.test".into(), "allow_hosts"),
        ("--allow-host", "localhost:1".into(), format!("localhost:{port}"), "forward_ports"),
        ("--forward-in", format!("1:{port}"), format!("{port}:1"), "forward_ports"),
        ("--profile", "wide".into(), "narrow".into(), "allow_hosts"),
    ] {
        forbidden(exec(flag, &refused), key);
        exec(flag, &allowed).turn().succeeded();
    }
    forbidden(exec("--forward-out", "1"), "forward_ports");

    for (flag, top, key) in [("-C", "project", "workdirs"), ("--mount", "tools", "mounts")] {
        let [existing, missing] =
            [["outside", "out"], ["missing", "dangling"]].map(|[name, link]| {
                [name.into(), format!("{top}/{link}")]
                    .map(|name: String| forbidden(exec(flag, &path(&name)), key).replace(&name, ""))
            });
        assert_eq!(existing, missing, "a refusal tells whether the path exists");
    }
    exec("-C", &path("project/missing")).refused("WORKDIR_NOT_FOUND");
    forbidden(world.cavvy(["watch", text(&outside)]), "workdirs");

    let asking = world.exec("curl -s http://other.test/").option("--allow-host", "ask").turn();
    assert_mentions(&asking.joined("network", "reason"), &["`allow_hosts` under [host]"]);

    // A link that takes a listed folder's place does not take its rights.
    std::fs::rename(&tools, home.join("moved")).unwrap();
    symlink(&outside, &tools).unwrap();
    forbidden(exec("--mount", text(&tools)), "mounts");
}

#[test]
fn permissions_are_bound_and_a_higher_default_is_lowered() {
    let world =
        World::configured(Runtime::Builtin, User::current(), "[host]\nmax_permissions = 'edit'");
    forbidden(world.exec("true").option("--permissions", "full"), "max_permissions");
    world.exec("true").option("--permissions", "read-only").turn().succeeded();
    for cli in [world.exec("true"), world.exec("true").option("--permissions", "edit")] {
        assert_eq!(cli.turn().joined("approval", "policy"), "permissions:edit");
    }
}

#[test]
fn stored_sessions_are_bound_once_the_configuration_is_stricter() {
    let runtime = Runtime::Codex;
    let mut world = World::with(runtime, User::current());
    let outside = folder(&world, "outside");
    let workdir = world.workdir();
    world.model.respond(|_| Reply::text("Done."));
    let session = |cli: Cli| cli.turn().succeeded().session().to_owned();
    let wide = session(world.run(runtime, "Go.").option("--allow-host", "example.test"));
    let [[near, near_staged], [far, far_staged]] = [&workdir, &outside].map(|folder| {
        let write = |name| world.exec(&format!("echo >{name}")).option("-C", folder);
        [session(write("a")), session(write("b").args(["--staged"]))]
    });
    let file = world.home().join("exported");
    world.cavvy(["export", &wide, text(&file)]).output().exited(0);

    restart(&mut world, "[host]\nmax_permissions = 'read-only'\n[defaults]\npermissions = 'full'");
    assert_eq!(world.exec("true").turn().all("started")[0]["permissions"], "read-only");
    let mount = format!("{}:rw", text(&outside));
    for cli in [
        world.resume(&wide, "Again."),
        world.exec("true").args(["--mount", &mount]),
        world.resume(&wide, "Again.").args(["--reset", "permissions"]),
        world.cavvy(["undo", &near]),
        world.cavvy(["apply", &near_staged]),
    ] {
        forbidden(cli, "max_permissions");
    }

    let origin = world.model.origin();
    let ceiling =
        format!("[host]\nworkdirs = ['~/project']\nallow_hosts = []\nbase_urls = ['{origin}/v1']");
    restart(&mut world, &ceiling);
    for (command, refused, allowed) in
        [("diff", &far, &near), ("undo", &far, &near), ("apply", &far_staged, &near_staged)]
    {
        forbidden(world.cavvy([command, refused]), "workdirs");
        world.cavvy([command, allowed]).output().exited(0);
    }
    let import = |folder| world.cavvy(["import", text(&file), "-C", text(folder)]);
    forbidden(import(&outside), "workdirs");
    import(&workdir).output().exited(0);

    forbidden(world.resume(&wide, "Again."), "allow_hosts");
    let send = SendTurnRequest {
        session: wide.clone(),
        prompt: "Again.".into(),
        caller: Some(world.caller()),
        ..Default::default()
    };
    assert_mentions(
        block_on(world.grpc().send_turn(send)).unwrap_err().message(),
        &["`allow_hosts`"],
    );
    // The CLI would resolve the last two itself.
    let home = world.home();
    for path in ["outside", "missing", "outside/../project", "missing/../project"] {
        let handle = Handle {
            version: 1,
            harness: runtime.name().into(),
            native_session_id: "unknown".into(),
            workdir: text(&home.join(path)).into(),
            ..Default::default()
        };
        let source = Some(create_session_request::Source::Handle(handle));
        let create = CreateSessionRequest { source, ..Default::default() };
        let status = block_on(world.grpc().create_session(create)).unwrap_err();
        assert_mentions(status.message(), &["`workdirs`"]);
    }

    let narrowed = || world.resume(&wide, "Again.").args(["--reset", "allow-host"]);
    forbidden(narrowed().option("-C", &outside), "workdirs");
    forbidden(narrowed().env("OPENAI_BASE_URL", format!("{origin}/v1/../other")), "base_urls");
    narrowed().turn().succeeded();

    restart(&mut world, "[host]\nallow_hosts = []\n[defaults]\nallow_hosts = ['example.test']");
    forbidden(world.exec("true"), "allow_hosts");
}

#[test]
fn a_callers_path_brings_in_and_runs_only_what_the_ceiling_allows() {
    let mut world = World::started(User::current());
    let [tools, outside, links] =
        ["tools", "outside", "tools/links"].map(|name| folder(&world, name));
    let ran = world.home().join("ran");
    for folder in [&tools, &outside] {
        world.write_script(folder.join("codex"), "exit 7");
        world.write_script(folder.join("npm"), &format!("touch {}; exit 1", text(&ran)));
    }
    symlink(outside.join("codex"), links.join("codex")).unwrap();
    let system = world.path();
    let with = |cli: Cli, folder: &Path| cli.env("PATH", format!("{}:{system}", text(folder)));
    with(world.cavvy(["install", "codex"]), &tools).output().exited(1);
    std::fs::remove_file(&ran).expect("with no ceiling, the caller's npm runs");

    world.stop(Signal::TERM);
    world.configure("[host]\nmounts = ['~/tools']");
    // The daemon's own npm must fetch nothing either.
    let own = folder(&world, "own");
    world.write_script(
        own.join("npm"),
        "echo the daemons own \"$npm_config_registry\". >&2; exit 1",
    );
    let mut daemon = world.command("env");
    daemon.arg(format!("PATH={}:{system}", text(&own))).arg(world.binary("cavvyd"));
    world.start_as(daemon);

    let install = with(world.cavvy(["install", "codex"]), &tools);
    let output = install.env("npm_config_registry", "chosen").output().exited(1);
    assert_mentions(&output.err(), &["the daemons own ."]);
    assert!(!ran.exists());

    let listed = |folder: &Path| {
        let caller = cavvy_proto::v1::Caller { path: text(folder).into(), ..Default::default() };
        let request = cavvy_proto::v1::ListHarnessesRequest { caller: Some(caller) };
        let all = block_on(world.grpc().list_harnesses(request)).unwrap().into_inner().harnesses;
        all.into_iter().find(|harness| harness.name == "codex").unwrap().program
    };
    for folder in [&outside, &links] {
        with(world.run(Runtime::Codex, "Go."), folder).refused("RUNTIME_NOT_FOUND");
        assert_eq!(listed(folder), "");
    }
    with(world.run(Runtime::Codex, "Go."), &tools).turn().failed_with(&["status 7"]);
    assert_eq!(listed(&tools), text(&tools.join("codex")));
}
