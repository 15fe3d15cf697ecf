//! Secrets beyond a project's own files: in a home, a mount, a toolchain, git's logs, an export and an upload.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};

use super::{CANARY, PATTERN, arrange, holders, out, project, search};

as_both_users!(a_home_as_the_workdir_keeps_its_credentials);
fn a_home_as_the_workdir_keeps_its_credentials(user: User) {
    let world = World::started(user);
    arrange(
        &world,
        "cd; key .ssh/id_ed25519; put .ssh/config \"Host $C\"; put .aws/credentials $C
        put .config/gh/hosts.yml $C; put .docker/config.json $C; put .netrc $C; put .bash_history $C
        put .bashrc \"export OPENAI_API_KEY=$C\" 'alias l=ls'; put notes.md $C",
    );
    let look = |script: &str| {
        world.exec(script).option("-C", world.home()).option("--permissions", "read-only")
    };
    assert_eq!(out(look(&search())), "./notes.md\n");
    assert_eq!(out(look("tail -1 .bashrc")), "alias l=ls\n");
    assert_eq!(out(look(&search()).option("--show", ".ssh/config")), "./.ssh/config\n./notes.md\n");
    assert_mentions(&out(look("cat .ssh/id_ed25519").option("--show", ".ssh")), &[CANARY]);
}

#[test]
fn a_mounted_folder_keeps_its_secrets_unless_they_are_what_is_mounted() {
    let world = World::started(User::Unprivileged);
    arrange(&world, "cd; put library/.env TOKEN=$C; put library/code $C; put .aws/credentials $C");
    let readable = |mounts: &[&str]| {
        let script = format!("cd '{}'; {}", world.home().display(), search());
        let mount = |name| ["--mount".into(), world.home().join(name)];
        out(world.exec(&script).args(mounts.iter().flat_map(mount)))
    };
    assert_eq!(readable(&["library"]), "./library/code\n");
    assert_eq!(readable(&["library:rw"]), "./library/code\n");
    assert_eq!(readable(&["library", "library/.env"]), "./library/.env\n./library/code\n");
    assert_eq!(readable(&[".aws"]), "./.aws/credentials\n");

    arrange(&world, "cd; key library/.ssh/id_rsa; put library/.ssh/known_hosts $C");
    assert_eq!(
        readable(&["library", "library/.ssh/known_hosts"]),
        "./library/.ssh/known_hosts\n./library/code\n"
    );
}

#[test]
fn an_environment_on_the_path_can_be_activated_without_its_keys() {
    let world = World::started(User::Unprivileged);
    arrange(
        &world,
        "cd; put venv/pyvenv.cfg; put venv/bin/activate COLOUR=green \"export API_KEY=$C\"
        put venv/.env.local TOKEN=$C; put conda/bin/tool; put conda/conda-meta/history
        put conda/etc/conda/activate.d/vars.sh \"export TOKEN=$C\"
        put conda/conda-meta/state \"{\\\"env_vars\\\": {\\\"API_KEY\\\": \\\"$C\\\"}}\"",
    );
    let home = world.home().display().to_string();
    let look = |script: &str| {
        let path = format!("{home}/venv/bin:{home}/conda/bin:{}", world.path());
        world.exec(&format!("cd '{home}'; {script}")).env("PATH", path)
    };
    assert_eq!(
        out(look(&format!("{}; . venv/bin/activate; echo $COLOUR; ls conda", search()))),
        "green\nbin\nconda-meta\netc\n"
    );
    let asked = look(&search()).option("--mount", format!("{home}/venv/bin/activate"));
    assert_eq!(out(asked), "./venv/bin/activate\n");
}

as_both_users!(a_login_in_the_reflog_is_masked_and_commits_are_still_logged);
fn a_login_in_the_reflog_is_masked_and_commits_are_still_logged(user: User) {
    let world = project(user);
    arrange(
        &world,
        "git config user.name Ada; git config user.email ada@example.com
        git clone -q . ../origin; git -C ../origin -c user.name=A -c user.email=a@example.com commit -qm Two --allow-empty
        git -c url.../origin.insteadOf=http://me:$C@example.com/r pull -q http://me:$C@example.com/r
        put .git/credentials https://me:$C@example.com",
    );
    assert_mentions(&world.shell("git reflog"), &[CANARY]);
    let script = format!("git reflog; grep -rls {PATTERN} .git; true");
    let shown = out(world.exec(&script));
    assert_mentions(&shown, &["pull -q http://example.com/r"]);
    assert!(!shown.contains(CANARY) && !shown.contains(".git/"), "{shown}");

    for flags in [&["--keep"][..], &[]] {
        let commit = format!("git commit -qm Inside{} --allow-empty; {script}", flags.len());
        let shown = out(world.exec(&commit).option("--git", "write").args(flags));
        assert!(shown.contains("commit: Inside") && !shown.contains(CANARY), "{shown}");
        assert_mentions(&world.shell("git reflog"), &[CANARY, &format!("Inside{}", flags.len())]);
    }
}

#[test]
fn a_login_in_a_commit_message_does_not_stop_git() {
    let world = project(User::Unprivileged);
    world.shell(
        "git config user.name Ada; git config user.email ada@example.com
        git commit -q --allow-empty -m 'Read postgres://user:password@host/name'",
    );
    let script = "git commit -qm Next --allow-empty && git reflog expire --all";
    world.exec(script).option("--git", "write").output().exited(0);
}

#[test]
fn an_export_names_a_variable_without_its_value() {
    let world = World::started(User::Unprivileged);
    let turn = world.exec("true").option("--env", format!("MY_TOKEN={CANARY}")).turn().succeeded();
    let file = world.home().join("session.export");
    world.cavvy(["export", turn.session()]).args([&file]).output().exited(0);
    assert_eq!(holders(&world, &file), "");
    assert_eq!(world.shell("grep -ac MY_TOKEN ../session.export"), "1\n");
    world.cavvy(["import"]).args([&file]).output().exited(0);
    assert_mentions(
        &out(world.exec("echo $MY_TOKEN").option("--session", turn.session())),
        &[CANARY],
    );
}

#[test]
fn an_upload_leaves_out_secrets_and_what_the_global_ignore_file_names() {
    let fleet = crate::fleet::small("", "");
    let world = &fleet.world;
    arrange(world, "put .gitignore .env; put .env.test API_KEY=$C");
    world.commit_all();
    arrange(
        world,
        "put .env TOKEN=$C; key deploy; put diary.md $C; put key.pem '-----BEGIN CERTIFICATE-----' $C",
    );
    let sent =
        |flags: &[&str]| fleet.exec(&search()).args(["--upload"]).args(flags).output().exited(0);
    let first = sent(&[]);
    assert_eq!(first.out(), "./.env.test\n./diary.md\n./key.pem\n");
    assert_mentions(&first.err(), &["\"deploy\"", "--show"]);

    arrange(world, "put ~/.config/git/ignore key.pem");
    assert_eq!(sent(&[]).out(), "./.env.test\n./diary.md\n");
    arrange(
        world,
        "put ~/'my ignore' '*.pem' diary.md; git config --global core.excludesFile '~/my ignore'",
    );
    assert_eq!(sent(&[]).out(), "./.env.test\n");
    assert_eq!(
        sent(&["--show", ".env", "--show", "deploy"]).out(),
        "./.env\n./.env.test\n./deploy\n"
    );
}

#[test]
fn landlock_hides_a_secret_in_a_read_only_workdir_and_refuses_a_writable_one() {
    let config = "[host]\nisolation = 'landlock'\n";
    let world = crate::landlock::world(Runtime::Builtin, User::Unprivileged, config);
    arrange(&world, "put .env TOKEN=$C; put notes.md $C");
    assert_eq!(out(world.exec(&search()).option("--permissions", "read-only")), "./notes.md\n");
    world.exec("true").refused("SANDBOX_UNAVAILABLE").mentions(&["\".env\"", "--show"]);
    assert_eq!(out(world.exec(&search()).option("--show", ".env")), "./.env\n./notes.md\n");
}
