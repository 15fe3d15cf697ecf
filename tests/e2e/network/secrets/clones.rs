//! `--repo`: clones from a git server that wants a login, and their ways back to it.

use cavvy_tests::fixture::{Fleet, Runtime, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::*;

/// Serves a repository with a branch, a tag and a pull request, each of which has its name in `name`.
fn serve(world: &World, servers: &Servers) -> String {
    world.write("../.gitconfig", "[user]\nname = Ada\nemail = ada@example.com");
    world.shell(
        "git init -q -b main; add() { echo $1 >name; git add name; git commit -qm $1; }; add main
         git clone -q --bare . ../../served/app.git; git checkout -q --detach
         for it in heads/next tags/v1 pull/7/head; do add $it; git push -q ../../served/app.git HEAD:refs/$it; done",
    );
    format!("https://{}/smart/app.git", servers.at("api"))
}

fn clones(world: &World) -> usize {
    world.home().join(".local/state/cavvy-uploads").read_dir().map_or(0, Iterator::count)
}

#[test]
fn a_clone_is_worked_in_pushed_from_and_removed_with_its_session() {
    let (world, servers) = scene();
    let url = serve(&world, &servers);
    let script = format!(
        "pwd; git log --format=%s; echo \"<$TOKEN>\"; git ls-remote {url} 2>&1; echo fixed >name"
    );
    world.model.script([Reply::shell(script), Reply::text("Done.")]);
    let run = world.run(Runtime::Builtin, "Fix it.").option("--repo", &url);
    let turn = without_value(servers.with_secret(run, "api").turn().succeeded());
    assert_mentions(&turn.tool_output(), &["/workspace/app\nmain\n<>\n", "403"]);
    let session = turn.session();
    assert_mentions(
        &world.cavvy(["diff", session]).output().exited(0).out(),
        &["a/name", "+fixed"],
    );
    world.cavvy(["rm", session]).refused("CONFLICT").mentions(&["--push"]);
    world.resume(session, "x").option("--repo", format!("{url}#next")).refused("INVALID_REQUEST");

    let commit = |branch| world.cavvy(["commit", session, "--push", "--branch", branch]);
    commit("fix").refused("MISSING_VARIABLE");
    servers.caller(commit("next")).refused("CONFLICT").mentions(&["on the server"]);
    servers
        .caller(commit("fix"))
        .env("TOKEN", "another")
        .refused("GIT_FAILED")
        .mentions(&["tries it again"]);
    world.cavvy(["rm", session]).refused("CONFLICT");
    servers.caller(commit("fix")).output().exited(0);
    // Neither a later turn nor a bundle needs the login.
    world.exec("echo again >name").option("--session", session).turn().succeeded();
    world.cavvy(["rm", session]).refused("CONFLICT");
    world
        .cavvy(["commit", session, "-b", "fix", "-m", "Again", "--bundle", "../fix.bundle"])
        .output()
        .exited(0);
    let served =
        "cd ../../served/app.git; git fsck 2>&1; git log --format=%s fix; git show fix:name";
    assert_eq!(world.shell(served), "Fix it.\nmain\nfixed\n");
    let bundled = "git fetch -q ../fix.bundle fix:fix; git log --format=%s fix; git show fix:name";
    assert_eq!(world.shell(bundled), "Again\nFix it.\nmain\nagain\n");
    assert_eq!((holders(&world), clones(&world)), (String::new(), 1));
    world.cavvy(["rm", session]).output().exited(0);
    assert_eq!(clones(&world), 0);
}

#[test]
fn any_revision_is_cloned_and_a_failure_leaves_nothing() {
    let (mut world, servers) = scene();
    let url = serve(&world, &servers);
    let exec = |world: &World, revision: &str, script: &str| {
        servers.with_secret(world.exec(script), "api").option("--repo", format!("{url}#{revision}"))
    };
    let anonymous = world
        .exec("true")
        .env("GIT_SSL_CAINFO", servers.folder.join("cert.pem"))
        .option("--repo", &url);
    anonymous.refused("GIT_FAILED").mentions(&["wants a login", "--secret"]);
    exec(&world, "nothing", "true").refused("GIT_FAILED").mentions(&["nothing"]);
    assert_eq!(clones(&world), 0);

    let id = world.shell("git rev-parse --short HEAD~2");
    for (revision, name) in [
        ("next", "heads/next"),
        ("v1", "tags/v1"),
        ("pull/7/head", "pull/7/head"),
        (id.trim(), "heads/next"),
    ] {
        let turn = exec(&world, revision, "git status --short; cat name").turn().succeeded();
        assert_eq!(printed(&turn), format!("{name}\n"));
    }
    let script = "git commit -q --allow-empty -m Own; git push -q origin HEAD:own";
    exec(&world, "next", script).option("--git", "write").turn().succeeded();
    assert_eq!(world.shell("git -C ../../served/app.git log -1 --format=%s own"), "Own\n");

    // A server that never answers holds the clone up, until its caller leaves or the daemon dies.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (kept, address) = (clones(&world), silent.local_addr().unwrap());
    let hanging = |world: &World| {
        let client = world.exec("true").option("--repo", format!("http://{address}/app")).spawn();
        (client, silent.accept().unwrap())
    };
    let (client, _connection) = hanging(&world);
    client.signal(Signal::INT);
    client.finish();
    eventually("the clone is gone", || clones(&world) == kept);
    let _waiting = hanging(&world);
    world.stop(Signal::KILL);
    world.configure("[host]\nallow_hosts = ['example.com']");
    world.start();
    exec(&world, "next", "true").refused("HOST_FORBIDS");
    world.exec("true").option("--repo", &url).refused("HOST_FORBIDS").mentions(&["allow_hosts"]);
    assert_eq!(clones(&world), kept);
}

#[test]
fn a_push_has_the_files_as_they_are_and_a_clone_with_more_is_not_removed() {
    let (world, servers) = scene();
    let url = serve(&world, &servers);
    let start = |flags: &[&str], script: &str| {
        let exec = servers.with_secret(world.exec(script), "api").option("--repo", &url);
        exec.args(flags).turn().succeeded().session().to_owned()
    };
    let push = |session: &str| {
        servers
            .caller(world.cavvy(["commit", session, "--push", "-b", session]))
            .output()
            .exited(0);
        world.shell(&format!("git -C ../../served/app.git grep . {session} | cut -d: -f2-"))
    };
    let writing = ["--git", "write"];
    let script = "echo bad | tee name debug; git add .; git commit -qm Try; rm debug; echo main >name; echo x >x";
    let session = start(&writing, script);
    assert_eq!(push(&session), "name:main\nx:x\n");
    world.cavvy(["rm", &session]).output().exited(0);

    let branch =
        "git switch -qc side; git commit -q --allow-empty -m Side; git switch -q main; echo x >x";
    let secret = "echo SECRET_KEY=sk-live-9876543210abcdefghij >.env; echo x >x";
    for session in [start(&writing, branch), start(&[], secret)] {
        assert_eq!(push(&session), "name:main\nx:x\n");
        world.cavvy(["rm", &session]).refused("CONFLICT");
    }

    let later = "(until [ -e go ]; do sleep 0.02; done; echo x >x) >/dev/null 2>&1 &";
    let session = start(&["--keep", "--background"], later);
    let clone = world.home().join(".local/state/cavvy-uploads").join(&session);
    world.write(clone.join("go"), "");
    eventually("it has written", || world.read(clone.join("x")).is_some_and(|it| it == "x\n"));
    world.cavvy(["rm", &session]).refused("CONFLICT");
    assert_eq!(push(&session), "name:main\nx:x\n");
}

#[test]
fn a_clone_adds_to_its_branch_and_pulls_what_others_have_added() {
    let (world, servers) = scene();
    let url = format!("{}#next", serve(&world, &servers));
    let start = || servers.with_secret(world.exec("echo x >x"), "api").option("--repo", &url);
    let push = |session: &str, branch: &str| {
        servers.caller(world.cavvy(["commit", session, "--push", "-b", branch, "-m", "Ours"]))
    };
    let staged = start().args(["--staged"]).turn().succeeded();
    push(staged.session(), "next").refused("CONFLICT");

    for branch in ["fix", "next"] {
        let turn = start().turn().succeeded();
        let session = turn.session();
        let exec = |script: &str| servers.caller(world.exec(script).option("--session", session));
        push(session, branch).output().exited(0);
        let status = printed(&exec("git status --short; echo y >y").turn().succeeded());
        assert_eq!(status, if branch == "next" { "" } else { "?? x\n" });
        world.shell(&format!(
            "git fetch -q ../../served/app.git {branch}; git checkout -q FETCH_HEAD; echo theirs >name
             git commit -qam Theirs; git push -q ../../served/app.git HEAD:{branch}"
        ));
        push(session, branch).refused("CONFLICT").mentions(&["pull them"]);
        let pull = format!(
            "git symbolic-ref HEAD refs/heads/{branch} && git reset -q && git pull --rebase origin {branch}"
        );
        exec(&pull).option("--git", "write").turn().succeeded();
        push(session, branch).output().exited(0);
        let served = format!(
            "cd ../../served/app.git; git log -3 --format=%s {branch}; git grep -h . {branch}"
        );
        assert_eq!(world.shell(&served), "Ours\nTheirs\nOurs\ntheirs\nx\ny\n");
        world.cavvy(["undo", session]).turn().succeeded();
        push(session, branch).refused("CONFLICT").mentions(&["may revert"]);
        push(session, branch).args(["--force"]).output().exited(0);
        world.cavvy(["rm", session]).output().exited(0);
    }
}

#[test]
fn a_clone_commits_what_was_taken_back_and_no_stopped_rebase() {
    let (world, servers) = scene();
    let url = serve(&world, &servers);
    let start = servers.with_secret(world.exec("mv name moved; seq 9 >n"), "api");
    let turn = start.option("--repo", &url).turn().succeeded();
    let session = turn.session();
    let exec = |script: &str| servers.caller(world.exec(script).option("--session", session));
    let push = || servers.caller(world.cavvy(["commit", session, "--push", "-b", "main"]));
    let pushed = || {
        push().output().exited(0);
        world.shell("git -C ../../served/app.git grep -v '^[2-8]$' main | cut -d: -f2-")
    };
    assert_eq!(pushed(), "moved:main\nn:1\nn:9\n");
    exec("mv moved name").turn().succeeded();
    assert_eq!(pushed(), "n:1\nn:9\nname:main\n");
    exec("(echo debug; echo main; echo fix) >name").turn().succeeded();
    pushed();
    exec("(echo main; echo fix) >name").turn().succeeded();
    assert_eq!(pushed(), "n:1\nn:9\nname:main\nname:fix\n");

    let pull = exec("! git pull --rebase origin next").option("--git", "write");
    pull.turn().succeeded();
    push().refused("CONFLICT").mentions(&["half-way"]);
}

#[test]
fn through_a_hub_each_attempt_has_a_clone_of_its_own() {
    let mut fleet = Fleet::start("");
    let servers = servers(&fleet.world);
    let api = servers.at("local_plain_api");
    let url = serve(&fleet.world, &servers)
        .replace(&format!("https://{}", servers.at("api")), &format!("http://{api}"));
    fleet.add("closed", Runtime::Builtin, "");
    let run = |fleet: &Fleet| {
        servers.with_secret(fleet.run("Go."), "local_plain_api").option("--repo", &url)
    };
    run(&fleet).refused("HOST_FORBIDS").mentions(&["allow_hosts"]);
    let host =
        format!("allow_hosts = ['{api}']\nforward_ports = [{}]", servers.apis["local_plain_api"]);
    fleet.add("open", Runtime::Builtin, &host);
    fleet.world.model.respond(|request| match request.tool_results().is_empty() {
        true => Reply::shell("echo more >>name"),
        false => Reply::text("Done."),
    });
    let lines = run(&fleet).args(["--attempts", "2", "--json"]).output().exited(0).json();
    let session = lines.last().unwrap()["session"].as_str().unwrap();
    let commit = fleet.cavvy(["commit", session, "--branch", "best", "--push"]);
    servers.with_secret(commit, "local_plain_api").output().exited(0);
    assert_eq!(fleet.world.shell("git -C ../../served/app.git show best:name"), "main\nmore\n");
    assert_eq!([&fleet.runners[0].world, &fleet.runners[1].world].map(clones), [0, 2]);
    assert_eq!([&fleet.runners[1].world, &fleet.hubs[0]].map(holders), ["", ""]);
}
