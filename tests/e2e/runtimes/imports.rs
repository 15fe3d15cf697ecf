//! The `@path` imports of a `CLAUDE.md`.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;

use crate::policies::with_policy;

/// Those of the words that the model's last request has.
fn received<'a>(world: &World, words: &'a str) -> Vec<&'a str> {
    let request = world.model.last_request();
    words.split(' ').filter(|word| request.mentions(&format!("rule-{word}"))).collect()
}

#[test]
fn imports_reach_the_model_once_each() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    world.write("CLAUDE.md", "@AGENTS.md\n");
    world.write("AGENTS.md", "rule-top. Ask @alice of @docs/style.md.\n`@a.md`\n```\n@a.md\n```\n");
    world.write("docs/style.md", "rule-nested @../CLAUDE.md @style.md @./more.md @../AGENTS.md");
    world.write("docs/more.md", "rule-relative");
    world.write("more.md", "rule-misplaced");
    world.write("a.md", "rule-code");
    world.model.script([Reply::text("Read.")]);
    let turn = world.run(Runtime::Claude, "Hello.").turn().succeeded();
    assert_eq!(
        received(&world, "top nested relative misplaced code"),
        ["top", "nested", "relative"]
    );
    assert_eq!(world.model.last_request().body.to_string().matches("rule-").count(), 3);
    assert_eq!(turn.notices("instructions_skipped"), [""; 0]);
}

#[test]
fn an_import_gives_the_model_nothing_that_it_could_not_read() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let outside = world.write(world.home().join("diary.md"), "rule-outside");
    for (path, word) in [
        ("denied.md", "denied"),
        ("ruled.md", "ruled"),
        ("withheld.md", "withheld"),
        ("free.md", "free"),
    ] {
        world.write(path, format!("rule-{word}"));
    }
    world.write(".claude/settings.json", r#"{"permissions": {"deny": ["Read(./denied.md)"]}}"#);
    world.commit_all();
    world.write("private/notes.md", "rule-hidden");
    world.write(".env", "API_KEY=rule-secret\n");
    world.write(".git/notes.md", "rule-git");
    world.write("shared.conf", "[remote \"a\"]\nurl = https://me:rule-git@example.com/a\n");
    world.shell("git config include.path ../shared.conf");
    world.write(".hg/hgrc", "[auth]\nwork.password = rule-git\n");
    world.shell(&format!(
        "ln -s {} out.md; ln -s .env env.md; ln -s ruled.md by.md",
        outside.display()
    ));
    let refused = format!(
        "{} ~/diary.md ../diary.md out.md .env env.md private/notes.md .git/notes.md denied.md \
         .hg/hgrc shared.conf ruled.md by.md withheld.md missing.md",
        outside.display()
    );
    world.write("CLAUDE.md", format!("@{} @free.md", refused.replace(' ', " @")));
    let policy = "[[policy]]\nname = 'a'\non = ['tool_call:read']\npaths = ['ruled.md']\naction = 'deny'\n\
                  [[policy]]\nname = 'b'\non = ['tool_result']\nmatches = 'rule-withheld'\naction = 'deny'\n";
    world.model.script([Reply::text("Read.")]);
    let run = world.run(Runtime::Builtin, "Hello.").option("--hide", "private/");
    let turn = with_policy(&world, run, policy).turn().succeeded();

    assert_eq!(received(&world, "outside secret hidden git denied ruled withheld free"), ["free"]);
    let notices = turn.notices("instructions_skipped");
    let named = notices.iter().filter_map(|notice| notice.strip_prefix('@')?.split(' ').next());
    assert_eq!(named.collect::<Vec<_>>().join(" "), refused);
    assert_mentions(notices[1], &["outside the workdir", "--instructions"]);
}

#[test]
fn above_the_workdir_only_instruction_files_are_imported() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    world.write("CLAUDE.md", "@AGENTS.md @plans.md @app/style.md");
    world.write("AGENTS.md", "rule-top");
    world.write("plans.md", "rule-above");
    world.write("app/style.md", "rule-inside");
    world.commit_all();
    world.model.script([Reply::text("Read.")]);
    let turn = world.run(Runtime::Claude, "Hello.").option("-C", "app").turn().succeeded();
    assert_eq!(received(&world, "top above inside"), ["top", "inside"]);
    assert!(
        matches!(turn.notices("instructions_skipped")[..], [only] if only.starts_with("@plans.md"))
    );
}

#[test]
fn a_member_imports_what_it_can_read_of_its_workspace() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.write("package.json", r#"{"workspaces": ["app"]}"#);
    world.write("app/package.json", "{}");
    world.write(".claude/settings.json", r#"{"permissions": {"deny": ["Read(./denied.md)"]}}"#);
    world.write("app/CLAUDE.md", "@../free.md @../denied.md @../a.csv @../linked.md @../.env @../by.md @../.git/notes.md @../out.md");
    for (path, word) in
        [("free.md", "free"), ("denied.md", "denied"), ("a.csv", "hidden"), ("linked.md", "linked")]
    {
        world.write(path, format!("rule-{word}"));
    }
    world.commit_all();
    world.write(".env", "API_KEY=rule-secret\n");
    world.write(".git/notes.md", "rule-git");
    world.write("../diary.md", "rule-outside");
    world.shell("ln -s ../linked.md app/link; ln -s .env by.md; ln -s ../diary.md out.md");
    world.model.script([Reply::text("Read.")]);
    let run = world
        .run(Runtime::Builtin, "Hello.")
        .args(["-C", "app", "--hide", "*.csv", "--hide", "./link"]);
    assert_eq!(run.turn().succeeded().notices("instructions_skipped").len(), 7);
    assert_eq!(received(&world, "free denied hidden linked secret git outside"), ["free"]);
}

#[test]
fn an_import_reads_nothing_that_a_toolchain_or_a_nested_repository_hides() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.write("package.json", r#"{"workspaces": ["app"]}"#);
    world.write("app/package.json", "{}");
    let tool = world.write_script("tools/bin/deploy", "API_TOKEN=rule-toolchain-0123456789");
    world.write_script("tools/bin/greet", "echo rule-free");
    world.write("app/CLAUDE.md", "@../tools/bin/deploy @../tools/bin/greet @lib/shared.conf");
    world.commit_all();
    world.write("app/lib/shared.conf", "[remote \"a\"]\nurl = https://me:rule-git@example.com/a\n");
    world.shell("git init -q app/lib; git -C app/lib config include.path ../shared.conf");
    let look = "echo seen: $(grep -ho 'rule-[a-z]*' ../tools/bin/* lib/shared.conf | cut -c6-).";
    world.model.script([Reply::shell(look), Reply::text("Read.")]);
    let path = format!("{}:{}", tool.parent().unwrap().display(), world.path());
    let turn = world.run(Runtime::Builtin, "Hello.").args(["-C", "app"]).env("PATH", path).turn();
    assert_mentions(&turn.succeeded().tool_output(), &["seen: free."]);
    assert_eq!(received(&world, "free toolchain git"), ["free"]);
}

#[test]
fn a_repository_imports_the_users_own_instructions_and_nothing_beside_them() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    world.write("../.claude/for-this.md", "rule-own");
    world.write("../.claude/projects/a/notes.md", "rule-history");
    world.write("CLAUDE.md", "@~/.claude/for-this.md @~/.claude/projects/a/notes.md");
    world.model.script([Reply::text("Read.")]);
    world.run(Runtime::Claude, "Hello.").turn().succeeded();
    assert_eq!(received(&world, "own history"), ["own"]);
}
