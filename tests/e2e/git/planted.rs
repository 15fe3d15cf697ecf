//! What an agent leaves behind does not mislead a later turn, an undo, or the user's git.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;

use super::{configured, exec_in, printed, repository, writing};

#[test]
fn a_note_for_rerere_and_too_many_indexes_are_set_aside() {
    let world = repository(User::Unprivileged);
    world.write("../private", "s3cr3t\n");
    let hash = "a".repeat(40);
    let plant = format!(
        "mkdir -p .git/rr-cache/{hash}; echo x > .git/rr-cache/{hash}/preimage
         printf '{hash}\\t{}/private\\0' > .git/MERGE_RR",
        world.home().display()
    );
    let copied = "git commit -q --allow-empty -m x; cat .git/rr-cache/*/postimage || true";
    let turn = writing(&world, ".", &plant).turn().succeeded();
    assert_mentions(&turn.notices("git_disarmed").concat(), &["MERGE_RR"]);
    assert_eq!(world.shell(copied), "");

    // The user's own note stays, and so does the empty one that a commit leaves.
    world.shell(&plant);
    assert_eq!(writing(&world, ".", "true").turn().succeeded().all("notice").len(), 0);
    assert_eq!(world.shell(copied), "s3cr3t\n");
    let commit = writing(&world, ".", "git commit -q --allow-empty -m y; test -e .git/MERGE_RR");
    assert_eq!(commit.turn().succeeded().all("notice").len(), 0);

    let many = "git update-index --split-index; cd .git; cp index big; truncate -s 200M big
                for n in 1 2 3 4; do ln big sharedindex.ffffffff$n; done";
    let turn = writing(&world, ".", many).turn().succeeded();
    assert_eq!(turn.notices("git_disarmed").len(), 2, "{}", turn.output.report());
    assert_eq!(world.shell("git ls-files"), "src/a\ntop\n");
}

#[test]
fn a_nested_repository_empties_no_file_and_freezes_none_in_silence() {
    let world = repository(User::Unprivileged);
    world.shell("echo 'fn main() {}' | tee src/auth.rs src/b; printf '[a]\\ntoken = t0ken\\nb = c\\n' > own.cfg");
    let plant = "git init -q x; ln -s ../../../../src/b x/.git/objects/info/alternates
        printf '\\n# x\\n' >> src/b
        for path in ../../src/auth.rs ../../own.cfg ../../missing /usr/bin/env; do
            printf '[include]\\npath = %s\\n' $path >> x/.git/config
        done";
    exec_in(&world, ".", plant).turn().succeeded();
    let turn = exec_in(&world, ".", "test -s /usr/bin/env; cat src/auth.rs src/b own.cfg")
        .turn()
        .succeeded();
    assert_eq!(printed(&turn), "fn main() {}\nfn main() {}\n\n# x\n[a]\n\tb = \"c\"\n");
    assert_mentions(&turn.notices("git_frozen").concat(), &["src/auth.rs", "missing", "project/x"]);
}

#[test]
fn a_lender_or_a_link_back_that_an_agent_could_choose_is_not_shown() {
    let world = repository(User::Unprivileged);
    world.shell(
        "cd; git init -q --bare had/lender; git init -q --bare other; ln -s other mine
         for name in had/lender mine; do
             git init -q of-${name#*/}; echo $PWD/$name/objects > of-${name#*/}/.git/objects/info/alternates
         done
         mkdir had/sub; echo s3cr3t > had/file; git clone -q --bare project bare; git -C bare worktree add -q one",
    );
    let other = world.home().join("other");
    let look = |folder| exec_in(&world, folder, &format!("ls {}/objects", other.display())).turn();
    let plant = format!(
        "rm -r lender; ln -s {} lender; echo 'ref: refs/heads/main' > HEAD
         printf '[core]\\nworktree = sub\\n' > config; echo 'gitdir: ..' > sub/.git",
        other.display()
    );
    exec_in(&world, "../had", &plant).turn().succeeded();
    let turn = look("../of-lender");
    assert_eq!(printed(&turn), "");
    assert_mentions(&turn.notices("git_unavailable").concat(), &["a link that an agent"]);
    assert_mentions(&printed(&look("../of-mine")), &["pack"]);

    let turn = exec_in(&world, "../had/sub", "! cat ../file").turn().succeeded();
    assert_mentions(&turn.notices("git_unavailable").concat(), &["look like a git folder"]);
    writing(&world, "../had/sub", "true").refused("WORKDIR_REFUSED");
    // A bare repository can get further checkouts after a sandbox has committed to it.
    let commit = "git commit -q --allow-empty -m x";
    writing(&world, "../bare/one", commit).turn().succeeded();
    world.shell("git -C ../bare worktree add -q two");
    writing(&world, "../bare/two", commit).turn().succeeded();
}

#[test]
fn neither_alternates_nor_a_path_tell_what_exists_beyond_the_ceiling() {
    let world = configured(
        User::Unprivileged,
        "[host]\nworkdirs = ['HOME/project']\nmounts = ['HOME/open']",
    );
    let home = world.home().display().to_string();
    let lines = format!("{home}/closed/objects\n{home}/closed/../project/.git/objects\n");
    world.write(".git/objects/info/alternates", &lines);
    world.shell("mkdir -p ../open/bin; cd ../open/bin; printf '#!/bin/sh\\necho tool' > tool; chmod +x tool");
    let look = || {
        let path = format!("{home}/closed/objects:{home}/open/bin:{}", world.path());
        let cli = exec_in(&world, ".", "tool; cat .git/objects/info/alternates").env("PATH", path);
        let turn = cli.turn().succeeded();
        assert_eq!(printed(&turn), format!("tool\n{lines}"));
        ["git_unavailable", "toolchain_left_out"].map(|code| turn.notices(code).concat())
    };
    let before = look();
    for notice in &before {
        assert_mentions(notice, &["closed/objects"]);
    }
    world.shell("mkdir -p ../closed/objects/pack");
    assert_eq!(look(), before);
}

#[test]
fn skills_and_the_mounts_of_mcp_servers_follow_no_link_of_an_agents() {
    for config in
        ["[skills.a]\npath = '~/had/a'", "[mcp_servers.a]\ncommand = 'true'\nmounts = ['~/had/a']"]
    {
        let world = configured(User::Unprivileged, config);
        world.shell("cd; mkdir had real; touch real/SKILL.md; ln -s ../real had/a");
        world.model.script([Reply::text("Hello.")]);
        // It is not refused. Whether the server then answers does not matter here.
        assert!(!world.run(Runtime::Builtin, "Hello.").turn().session().is_empty());
        exec_in(&world, "../had", "true").turn().succeeded();
        let refusal = world.run(Runtime::Builtin, "Hello.").refused("INVALID_REQUEST");
        refusal.mentions(&["had/a", "an agent may have made"]);
    }
}

#[test]
fn a_link_of_the_sessions_does_not_keep_its_changes_from_an_undo() {
    let world = World::started(User::Unprivileged);
    world.shell("mkdir src x y z; echo one | tee src/a b c");
    let script = "echo two | tee src/a b c; ln -s ../src x/.env; ln b y/.env";
    let turn = world.exec(script).option("--hide", ".env").turn().succeeded();
    world.shell("ln -s ../c z/.env");
    world.cavvy(["undo", turn.session()]).refused("CONFLICT").mentions(&["\"c\"", "hidden"]);
    let undo = world.cavvy(["undo", turn.session(), "--force"]).output().exited(1);
    assert_eq!(world.shell("cat src/a b c"), "one\none\ntwo\n", "{}", undo.report());
    let later = world.exec("ls src").option("--hide", ".env").turn();
    assert_mentions(&later.notices("hidden_by_link").concat(), &["\"src\"", "x/.env"]);
}

#[test]
fn hiding_goes_through_linked_folders_and_the_links_in_hidden_ones() {
    let world = World::started(User::Unprivileged);
    world.shell(
        "mkdir -p real/config real/vault; ln -s real/config .; ln -s real/vault secrets; ln -s ../../token secrets/link
         echo s3cr3t | tee config/prod.yml config/a.key secrets/id token; echo open > config/dev.yml",
    );
    let script = "cat config/* real/config/* secrets/id real/vault/id token; true";
    let look = || world.exec(script).option("--show", "*");
    assert_eq!(printed(&look().turn()).matches("s3cr3t").count(), 7);
    let patterns = ["config/prod.yml", "/config/*.key", "secrets/", "mistyped", "*.pem"];
    let turn = patterns.iter().fold(look(), |cli, it| cli.option("--hide", it)).turn().succeeded();
    assert_eq!(printed(&turn), "open\nopen\n");
    assert_mentions(&turn.notices("hidden_nothing").concat(), &["[\"mistyped\"]"]);
}
