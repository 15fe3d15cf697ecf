//! The secrets in a workdir: what the agent reads of them, and what is reported and kept.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::{CANARY, arrange, holders, out, project, search};
use crate::probes::Probes;

as_both_users!(an_env_file_is_shown_with_placeholders_unless_the_user_shows_it);
fn an_env_file_is_shown_with_placeholders_unless_the_user_shows_it(user: User) {
    let world = project(user);
    let script = r#". ./.env; echo "$PORT $API_KEY""#;
    for mode in [&[][..], &["--staged"], &["--permissions", "read-only"]] {
        let turn = world.exec(script).args(mode).turn().succeeded();
        assert_eq!(turn.joined("output", "data"), "3000 hidden-by-cavvy-this-is-a-placeholder\n");
        let [notice] = turn.notices("secrets_hidden")[..] else { panic!("{mode:?}") };
        assert_mentions(notice, &["\".env\"", "--show"]);
    }
    let shown = world.exec(script).option("--show", ".env").turn().succeeded();
    assert_eq!(shown.joined("output", "data"), format!("3000 {CANARY}\n"));
    assert_eq!(shown.notices("secrets_hidden"), [""; 0]);

    let again = || world.exec(script).option("--session", shown.session());
    assert_mentions(&out(again()), &[CANARY]);
    assert!(!out(again().option("--reset", "show")).contains(CANARY));
    let hidden = world.exec("! cat .env").option("--show", ".env").option("--hide", ".env");
    hidden.output().exited(0);
}

#[test]
fn secrets_are_found_at_any_depth_and_by_any_name_but_not_among_tracked_or_published_files() {
    let world = project(User::Unprivileged);
    arrange(&world, "put .env.test API_KEY=$C; key tests/fixture.pem; put .aws/task.json $C");
    world.commit_all();
    arrange(
        &world,
        "put services/api/.env.local DATABASE_URL=postgres://me:$C@db/shop
        put data/old/prod.env TOKEN=$C; put .npmrc //example.com/:_authToken=$C
        key deploy; key tls/server.pem; put infra/terraform.tfstate $C; put .aws/credentials $C
        put conf/real SECRET=$C; mkdir web; ln -s ../conf/real web/.env; ln .env src/hard
        put .venv/pyvenv.cfg; put .venv/bin/activate \"export API_KEY=$C\"
        key node_modules/crypto/test/key.pem; put tls/ca.pem '-----BEGIN CERTIFICATE-----' $C",
    );
    let public = "./.aws/task.json\n./.env.test\n./node_modules/crypto/test/key.pem\n\
                  ./tests/fixture.pem\n./tls/ca.pem\n";
    assert_eq!(out(world.exec(&search())), public);
    assert_eq!(out(world.exec(&search()).option("--show", "*")), world.shell(&search()));
    world.exec("rm -r node_modules").output().exited(0);
    assert_eq!(
        out(world.exec("git add -An").option("--git", "write")),
        "add '.venv/pyvenv.cfg'\nadd 'tls/ca.pem'\n"
    );
}

as_both_users!(an_agent_can_neither_destroy_a_secret_nor_uncover_it_for_a_later_session);
fn an_agent_can_neither_destroy_a_secret_nor_uncover_it_for_a_later_session(user: User) {
    let mut world = project(user);
    arrange(&world, "put app/conf/.env TOKEN=$C; put shut/in/.env TOKEN=$C; put plain.env PORT=1");
    let changes = Probes::default()
        .with("appending", "echo PORT=1 >> .env")
        .with("moving its folder", "mv app/conf moved && mv moved app/conf")
        .with("replacing it", "cp .env new && mv new .env");
    let rest = Probes::default().with("a file with no secret", "echo A=b >> plain.env");
    let script = changes.script() + &rest.script();
    let output = out(world.exec(&script));
    changes.assert_refused(&output);
    rest.assert_allowed(&output);
    assert_eq!(world.read(".env").unwrap(), format!("PORT=3000\nAPI_KEY={CANARY}\n"));

    let tricks = "git add -f .env; touch app/CACHEDIR.TAG; chmod 0 shut";
    world.exec(tricks).option("--git", "write").output().exited(0);
    world.stop(Signal::TERM);
    world.start();
    assert_eq!(out(world.exec(&format!("chmod 755 shut; {}", search()))), "");

    world.shell("chmod 755 shut; git add -f .env");
    assert_eq!(out(world.exec(&search())), "./.env\n");
    changes.assert_allowed(&out(world.exec(&script).option("--show", ".env")));
}

#[test]
fn a_shown_secret_has_no_diff_but_is_undone_and_goes_with_its_session() {
    let world = project(User::Unprivileged);
    let script = "echo PORT=1 >> .env; echo 'print(2)' >> src/main.py";
    let turn = world.exec(script).option("--show", ".env").turn().succeeded();
    let session = turn.session();
    assert_eq!(turn.files(), ["modified .env", "modified src/main.py"]);
    assert_eq!(turn.done()["files"][0]["diff_omitted"], "hidden");
    let patch = world.cavvy(["diff", session]).output();
    assert_mentions(&patch.out(), &["+print(2)"]);
    assert_mentions(&patch.err(), &[".env"]);
    for arguments in [&["diff"][..], &["diff", "--json"], &["log"], &["log", "--json"]] {
        let output = world.cavvy(arguments).args([session]).output();
        assert!(!output.report().contains(CANARY), "{arguments:?}");
    }
    let file = world.home().join("session.export");
    world.cavvy(["export", session]).args([&file]).output().exited(0);
    assert_eq!(holders(&world, &file), "");

    world.cavvy(["undo", session]).output().exited(0);
    assert_eq!(world.read(".env").unwrap(), format!("PORT=3000\nAPI_KEY={CANARY}\n"));
    assert_ne!(holders(&world, &world.state()), "");
    world.cavvy(["rm", session]).output().exited(0);
    assert_eq!(holders(&world, &world.state()), "");
}

#[test]
fn a_secret_that_an_undo_brings_back_is_hidden_again() {
    let world = project(User::Unprivileged);
    let turn = world.exec("rm .env").option("--show", ".env").turn().succeeded();
    assert_eq!(turn.done()["files"][0]["diff_omitted"], "hidden");
    world.cavvy(["undo", turn.session()]).output().exited(0);
    let again = world.exec(&search()).option("--session", turn.session());
    assert_eq!(out(again.option("--reset", "show")), "");
    assert_eq!(world.shell(&search()), "./.env\n");
}

#[test]
fn a_tracked_file_has_its_diff_whatever_its_name() {
    let world = project(User::Unprivileged);
    arrange(&world, "put .env.test API_KEY=made-up");
    world.commit_all();
    let turn = world.exec("echo PORT=1 >> .env.test").turn().succeeded();
    assert_mentions(&out(world.cavvy(["diff", turn.session()])), &[" API_KEY=made-up\n+PORT=1"]);
}

#[test]
fn a_repository_that_the_agent_makes_gets_no_placeholder() {
    let world = World::started(User::Unprivileged);
    arrange(&world, "put .env API_KEY=$C; put main.py 'print(1)'");
    assert_eq!(out(world.exec("git init -q; git add -A; git ls-files")), "main.py\n");
}

#[test]
fn a_hidden_file_that_the_user_then_commits_and_edits_gets_no_placeholder() {
    let world = project(User::Unprivileged);
    arrange(&world, "put .env.test API_KEY=made-up");
    world.exec("true").output().exited(0);
    world.commit_all();
    world.shell("echo PORT=1 >> .env.test");
    world.exec("git add -u; true").option("--git", "write").output().exited(0);
    assert_eq!(world.shell("git show :.env.test"), "API_KEY=made-up\n");
}

#[test]
fn what_a_session_wrote_stays_its_own_until_the_user_puts_a_secret_in() {
    let world = World::started(User::Unprivileged);
    let first = world.exec("echo API_KEY=fill-me-in > .env").turn().succeeded();
    let again = |script| world.exec(script).option("--session", first.session());
    assert_eq!(out(again("echo PORT=1 >> .env; cat .env")), "API_KEY=fill-me-in\nPORT=1\n");
    assert_eq!(out(again("cat .env")), "API_KEY=fill-me-in\nPORT=1\n");
    world.shell(&format!("echo TOKEN={CANARY} >> .env"));
    assert!(!out(again("cat .env")).contains(CANARY));

    let staged = world.exec("echo TOKEN=new > app.env").args(["--staged"]).turn().succeeded();
    world.cavvy(["apply", staged.session()]).output().exited(0);
    assert_eq!(world.read("app.env").unwrap(), "TOKEN=new\n");
    world.cavvy(["undo", staged.session()]).output().exited(0);
    assert_eq!(world.read("app.env"), None);
}

#[test]
fn a_warm_sandbox_is_replaced_when_a_secret_comes_or_changes() {
    let world = project(User::Unprivileged);
    // Enough names that the tree is watched, and not walked again.
    world.shell("mkdir many; cd many; seq 1500 | sed 's/$/.c/' | xargs touch");
    let first = world.exec("true").args(["--keep"]).turn().succeeded();
    let again = |script: &str| {
        out(world.exec(script).option("--session", first.session()).args(["--keep"]))
    };
    arrange(&world, "key many/new/deep/deploy; put next PORT=4000 API_KEY=$C; mv next .env");
    assert_eq!(again(&format!("{}; grep PORT .env", search())), "PORT=4000\n");
    world.shell("echo PORT=5000 >> .env");
    assert_eq!(again(&format!("{}; tail -1 .env", search())), "PORT=5000\n");
}

#[test]
fn a_watch_neither_shows_nor_stores_a_secret() {
    let world = project(User::Unprivileged);
    let mut watch = world.cavvy(["watch", "."]).live();
    watch.next("notice");
    world.shell("echo PORT=1 >> .env");
    assert_eq!(watch.next("file_change")["diff_omitted"], "hidden");
    world.shell("echo 'print(2)' >> src/main.py");
    assert_mentions(watch.next("file_change")["diff"].as_str().unwrap(), &["+print(2)"]);
    assert_eq!(holders(&world, &world.state()), "");
}

#[test]
fn the_model_is_told_what_is_hidden_and_no_link_makes_it_an_instruction() {
    let world = project(User::Unprivileged);
    world.shell("ln -s .env AGENTS.md");
    for (flags, is_shown) in [(&[][..], false), (&["--show", ".env"], true)] {
        world.model.script([Reply::text("Hello.")]);
        world.run(Runtime::Builtin, "Hello.").args(flags).turn().succeeded();
        let request = world.model.last_request();
        assert_eq!([request.mentions(CANARY), request.mentions("--show")], [is_shown, !is_shown]);
    }
}

as_both_users!(a_file_that_the_user_saves_during_a_turn_is_covered_again);
fn a_file_that_the_user_saves_during_a_turn_is_covered_again(user: User) {
    let world = project(user);
    arrange(
        &world,
        "key tls/a.pem; key tls/b.pem; put notes.md $C; put .aws/credentials $C
        git remote add origin https://me:$C@example.com/r",
    );
    let script = format!(
        r#"grep -q PORT .env && echo ready; until [ -e ../signals/saved ]; do sleep 0.05; done
        for _ in $(seq 200); do [ -n "$({0})" ] || break; sleep 0.05; done
        {0}; grep PORT .env; echo A=1 >> .env || echo refused"#,
        search()
    );
    let signals = world.workdir().with_file_name("signals");
    for mode in [&[][..], &["--staged"]] {
        world.shell("rm -rf ../signals; mkdir ../signals");
        let command = world.exec(&script).option("--hide", "notes.md").option("--mount", &signals);
        let mut live = command.args(mode).live();
        live.next("output");
        arrange(
            &world,
            "sed -i s/none// .env notes.md; mv tls/a.pem tls/a.pem~; key tls/a.pem; rm tls/a.pem~
            rm -r tls/b.pem .aws; key tls/b.pem; put .aws/credentials $C; git config pull.rebase true
            touch ../signals/saved",
        );
        let output = live.finish().succeeded().joined("output", "data");
        assert!(!output.contains("./") && !output.contains(CANARY), "{mode:?}: {output}");
        assert_mentions(&output, &["PORT=3000\n", "refused\n"]);
        assert_eq!(world.read(".env").unwrap(), format!("PORT=3000\nAPI_KEY={CANARY}\n"));
    }
}

#[test]
fn git_refuses_to_add_placeholders_and_takes_other_files_of_that_name() {
    let world = project(User::Unprivileged);
    arrange(
        &world,
        "put .gitignore .env '!*.env'; put 'my app/a b.env' TOKEN=$C; put docs/.env PORT=1",
    );
    let hidden = Probes::default()
        .with("by force", "git add -f .env")
        .with("through an exception", "git add -A")
        .with("in a new repository", "(cd 'my app' && git init -q && git add .)");
    let harmless = Probes::default().with("its namesake", "git add -f docs/.env");
    let script = hidden.script() + &harmless.script() + "\ngit show :docs/.env";
    let output = out(world.exec(&script).option("--git", "write"));
    hidden.assert_refused(&output);
    harmless.assert_allowed(&output);
    assert!(output.ends_with("PORT=1\n"), "{output}");
    assert_eq!(world.shell("git ls-files '*.env'"), "docs/.env\n");
}

#[test]
fn a_notice_names_a_tracked_env_file_with_a_real_key() {
    let world = World::started(User::Unprivileged);
    arrange(
        &world,
        "git init -q; put .env API_KEY=sk_live_$C; put .env.test API_KEY=test; git add -A",
    );
    let turn = world.exec("true").turn().succeeded();
    assert_mentions(&turn.notices("secrets_in_git").concat(), &["in \".env\", because", "git rm"]);

    world.shell("git rm -q --cached .env");
    assert_eq!(world.exec("true").turn().notices("secrets_in_git"), [""; 0]);
    let shown = world.cavvy_on_terminal(["exec", "--", "cat", ".env"]).output().exited(0).out();
    assert_mentions(&shown, &["API_KEY=hidden-by-cavvy", "--show"]);
}
