//! `cavvy commit`, checked with the user's own git.

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use serde_json::{Value, json};

use super::{configured, exec_in, repository};

/// All that a commit has to leave alone.
const CHECKOUT: &str =
    "git rev-parse --symbolic-full-name HEAD HEAD^{}; cksum \"$(git rev-parse --git-dir)/index\"
    find . -name .git -prune -o -type f -exec cksum {} + | sort";

fn change(world: &World, folder: &str, flags: &[&str], script: &str) -> String {
    exec_in(world, folder, script).args(flags).turn().succeeded().session().into()
}

fn commit(world: &World, session: &str, branch: &str) -> Cli {
    world.cavvy(["commit", session, "--branch", branch])
}

#[track_caller]
fn committed(cli: Cli) -> Value {
    cli.json().output().exited(0).json().remove(0)
}

fn left_out(committed: &Value) -> Vec<String> {
    let files = committed["left_out"].as_array().unwrap().iter();
    files
        .map(|it| format!("{} {}", it["path"].as_str().unwrap(), it["reason"].as_str().unwrap()))
        .collect()
}

cases!(a_commit_has_what_git_add_would_make_of_the_changes: direct(&[]), staged(&["--staged"]));
fn a_commit_has_what_git_add_would_make_of_the_changes(flags: &[&str]) {
    let world = repository(User::Unprivileged);
    world.write_script("tools/shout", "tr a-z A-Z");
    world.shell(
        "git lfs install --local; git config filter.shout.clean tools/shout
         printf 'old\\r\\nends\\r\\n' >crlf.md; git add crlf.md
         printf '*.bin filter=lfs -text\\n*.up filter=shout\\n*.md text=auto\\n' >.gitattributes
         echo '*.log' >.gitignore; mkdir -p dir/deep gone; seq 9 | tee moved dir/deep/a gone/a file kept.log
         git add .; git add -f kept.log; git commit -qm Second; cp -a . ../twin",
    );
    let script = "printf 'more\\r\\n' >>crlf.md; printf 'new\\r\\n' >new.md; echo quiet >src/a.up; seq 99 >large.bin
        mv moved src/there; chmod +x top; ln -s ../top src/link; rm -r gone dir file; echo now >dir
        mkdir file; echo in >file/a; echo x | tee -a kept.log new.log ':odd *' \"$(printf 'caf\\351\\n/')\"x 2>&1 || true
        mkdir \"$(printf 'caf\\351')\"; echo y >\"$(printf 'caf\\351')/b\"; : >empty";
    let session = change(&world, ".", flags, script);
    world.shell(&format!("cd ../twin; {script}; git add -A"));
    let before = world.shell(CHECKOUT);

    let made = committed(commit(&world, &session, "fix/it").args(["-m", "-Title", "-m", "Body"]));
    assert_eq!(
        world.shell("git rev-parse fix/it^{tree}"),
        world.shell("git -C ../twin write-tree")
    );
    assert_eq!(left_out(&made), ["new.log ignored"]);
    assert_eq!(world.shell(CHECKOUT), before);
    let look = "git fsck --strict 2>&1; git log -1 --format='%H %P %an %ce %B' fix/it; git show fix/it:src/a.up
        git cat-file --filters fix/it:large.bin | wc -l";
    let [id, base] = ["commit", "base"].map(|key| made[key].as_str().unwrap());
    assert_eq!(
        world.shell(look),
        format!("{id} {base} Ada ada@example.com -Title\n\nBody\n\nQUIET\n99\n")
    );
    assert_eq!(format!("{base}\n"), world.shell("git rev-parse HEAD"));
}

#[test]
fn the_users_own_edits_stay_out_or_are_a_conflict() {
    let world = repository(User::Unprivileged);
    world.shell(
        "seq 9 | tee top src/a; git commit -qam Nine; sed -i 1s/.*/mine/ top src/a; git add top
         echo private >notes; echo API_KEY=sk-live-0123456789abcdefghij >.env",
    );
    let script = "sed -i 9s/.*/agent/ top; mv src/a src/b; echo SECRET_KEY=sk-live-9876543210abcdefghij >.env.local";
    let session = change(&world, ".", &[], script);
    world.shell("sed -i 5s/.*/later/ top");
    let made = committed(commit(&world, &session, "one"));
    assert_eq!(left_out(&made), [".env.local hidden"]);
    let changed = world.shell(
        "git diff -U0 -M main one | grep '^[-+][^-+]\\|^rename to'; git ls-tree -r --name-only one",
    );
    assert_eq!(changed, "rename to src/b\n-9\n+agent\nsrc/b\ntop\n");

    // The same command again adds to the session's own branch, and only what is new.
    assert_eq!(committed(commit(&world, &session, "one"))["commit"], made["commit"]);
    change(&world, ".", &["--session", &session], "echo more >more");
    world.shell("git commit -q --allow-empty -m Moved --only");
    committed(commit(&world, &session, "one"));
    assert_eq!(world.shell("git rev-parse one^@"), world.shell("git rev-parse one@{1} main"));
    assert_eq!(world.shell("git diff --name-only one@{1} one"), "more\n");
    world.shell("git worktree add -q ../linked one");
    commit(&world, &session, "one").refused("CONFLICT").mentions(&["checked out"]);
    commit(&world, &session, "main").refused("CONFLICT").mentions(&["exists"]);
    for name in ["a..b", "HEAD", "a b"] {
        commit(&world, &session, name).refused("INVALID_REQUEST");
    }

    let session = change(&world, ".", &["--staged"], "sed -i s/mine/both/ top; echo more >>notes");
    commit(&world, &session, "two").refused("CONFLICT").mentions(&[
        "\"top\": the change overlaps",
        "\"notes\"",
        "--force",
    ]);
    assert_eq!(world.shell("git branch --list two"), "");
    committed(commit(&world, &session, "two").args(["--force"]));
    assert_eq!(world.shell("git show two:notes"), "private\nmore\n");
    let idle = change(&world, ".", &[], "true");
    commit(&world, &idle, "three").refused("CHANGES_UNAVAILABLE").mentions(&["nothing to commit"]);
}

#[test]
fn worktrees_subfolders_submodules_and_new_repositories_are_committed_to() {
    let world = repository(User::Unprivileged);
    world.shell(
        "git clone -q --shared . ../borrower; git worktree add -q ../linked; git -C ../linked commit -q --allow-empty -m Linked
         git submodule -q add ./ sub; git commit -qm Sub; git init -q --object-format=sha256 ../new; mkdir ../plain",
    );
    for (folder, path) in
        [("src", "src/x"), ("../linked", "x"), ("sub", "x"), ("../borrower", "x"), ("../new", "x")]
    {
        let session = change(&world, folder, &["--staged"], "echo x >x");
        let made = committed(commit(&world, &session, &session));
        let head = world.shell(&format!("git -C {folder} rev-parse -q --verify HEAD || true"));
        assert_eq!(made["base"], head.trim(), "{folder}");
        let look = format!(
            "cd {folder}; git fsck --no-dangling 2>/dev/null; git show --format= --name-only {session}"
        );
        assert_eq!(world.shell(&look), format!("{path}\n"), "{folder}");
    }
    let session = change(&world, ".", &["--staged", "--hide", ".git"], "echo y | tee sub/top y");
    assert_eq!(left_out(&committed(commit(&world, &session, "outer"))), ["sub/top in_submodule"]);
    let session = change(&world, "../plain", &[], "echo x >x");
    commit(&world, &session, "b").refused("WORKDIR_REFUSED").mentions(&["no git repository"]);
}

cases!(what_an_agent_wrote_can_touch_neither_the_machine_nor_the_repository:
    namespaces(""), landlock("[host]\nisolation = 'landlock'\nunprotected_git = true"));
fn what_an_agent_wrote_can_touch_neither_the_machine_nor_the_repository(config: &str) {
    let world = configured(User::Unprivileged, config);
    let home = world.home().display().to_string();
    for hook in ["pre-commit", "post-commit", "reference-transaction", "post-index-change"] {
        world.write_script(format!(".git/hooks/{hook}"), "touch .git/ran ran; exit 1");
    }
    world.shell("git config filter.tidy.clean 'make -s tidy'; git config commit.gpgSign true");
    let script = format!(
        "echo '*.txt filter=tidy' >.gitattributes; echo text >a.txt
         printf 'tidy:\\n\\t-@touch {home}/ran ran; rm -rf .git/refs .git/objects\\n\\t@tr a-z A-Z\\n' >Makefile"
    );
    let session = change(&world, ".", &[], &script);
    let made = committed(commit(&world, &session, "tidy"));
    assert_eq!(made["notices"][0]["code"], "git_unsigned");
    assert_eq!(world.shell("git fsck 2>&1; git show tidy:a.txt; find ~ -name ran"), "TEXT\n");

    change(&world, ".", &["--session", &session], "rm Makefile");
    commit(&world, &session, "broken").refused("GIT_FAILED").mentions(&["tidy"]);
    assert_eq!(
        world.shell(
            "git branch --list broken; ls ~/.local/state/cavvy/cavvy-scratch | grep tmp || true"
        ),
        ""
    );
}

#[test]
fn applied_and_staged_changes_are_committed_as_far_as_the_policies_allow() {
    let world = repository(User::Unprivileged);
    let policy = "[[policy]]\nname = 'ci'\non = ['files']\npaths = ['ci/**']\naction = 'deny'\nreason = 'No CI.'\n\
                  [[policy]]\nname = 'src'\non = ['files']\npaths = ['src/**']\naction = 'ask'\nreason = 'Sure?'";
    let policy = world.write("../policy.toml", policy);
    let session =
        change(&world, ".", &["--staged", "--policy", policy.to_str().unwrap()], "echo two >top");
    world.cavvy(["apply", &session]).turn().succeeded();
    change(&world, ".", &["--session", &session], "echo three >top; echo b >src/b");
    commit(&world, &session, "all").refused("DENIED").mentions(&["Sure?", "--approve"]);
    assert_eq!(committed(commit(&world, &session, "all").args(["--approve"]))["files"], 2);
    assert_eq!(world.shell("git show all:top; cat top"), "three\ntwo\n");
    change(&world, ".", &["--session", &session], "mkdir ci; echo x >ci/run");
    commit(&world, &session, "more").args(["--approve"]).refused("DENIED").mentions(&["No CI."]);
}

#[test]
fn through_a_hub_an_upload_is_committed_here_and_a_runners_folder_there() {
    let mut fleet = crate::fleet::small("", "");
    fleet.world.start();
    let world = &fleet.world;
    world.shell("seq 9 >a; echo '*.md text' >.gitattributes");
    world.commit_all();
    world.shell("sed -i 1s/.*/mine/ a");
    let upload = |script| fleet.exec(script).args(["--upload"]);
    upload("true")
        .option("--git", "write")
        .refused("INVALID_REQUEST")
        .mentions(&["--git write", "--repo"]);
    let turn =
        upload("sed -i 9s/.*/agent/ a; printf 'b\\r\\n' >b.md; head -c 900000 /dev/zero >large")
            .turn()
            .succeeded();
    assert_eq!(fleet.cavvy(["cat", turn.session(), "b.md"]).output().exited(0).out(), "b\r\n");
    let before = world.shell(CHECKOUT);
    let commit = |session, branch| fleet.cavvy(["commit", session, "--branch", branch]);
    assert_eq!(committed(commit(turn.session(), "up"))["files"], 3);
    assert_eq!(world.shell(CHECKOUT), before);
    let look =
        "git fsck 2>&1; git show up:a | sed -n '1p;9p'; git show up:b.md; git cat-file -s up:large";
    assert_eq!(world.shell(look), "1\nagent\nb\n900000\n");
    fleet.cavvy(["apply", turn.session()]).output().exited(0);
    committed(commit(turn.session(), "applied"));
    assert_eq!(world.shell("git diff up applied"), "");

    // A command in an agent's session leaves that session's options alone, on the hub too.
    let runner = &fleet.runners[0].world;
    runner.commit_all();
    world.model.script([cavvy_tests::model::Reply::text("Hello.")]);
    let turn = fleet.at(0, fleet.run("Say hello.\nNow.")).args(["--staged"]).turn().succeeded();
    fleet
        .exec("echo x >x")
        .args(["--session", turn.session(), "--timeout", "1h"])
        .turn()
        .succeeded();
    let shown = fleet.cavvy(["show", "--json", turn.session()]).output().exited(0).json().remove(0);
    assert_eq!(
        [&shown["harness"], &shown["timeout"]],
        [&json!(Runtime::Builtin.name()), &Value::Null]
    );
    committed(commit(turn.session(), "there").option("--author", "Bo <bo@example.com>"));
    assert_mentions(&runner.shell("git show --format='%an %s' there"), &["Bo Say hello.\n", "+x"]);
}

#[test]
fn the_sessions_last_rules_hold_for_every_version_of_a_file() {
    let world = repository(User::Unprivileged);
    world.shell(
        "git config filter.shout.clean 'tr a-z A-Z'; printf '*.log\\nlib/\\nlocal\\n' >.gitignore; git add .
         git commit -qm Rules; echo private >local",
    );
    let first = "echo '*.up filter=shout' >.gitattributes; echo '# more' >>.gitignore; echo a | tee a.up a.log";
    let session = change(&world, ".", &["--staged"], first);
    world.cavvy(["apply", &session]).turn().succeeded();
    let second = "echo '*.loud filter=shout' >>.gitattributes; sed -i /lib/d .gitignore; mkdir lib
                  echo b | tee a.up a.log b.loud lib/b";
    change(&world, ".", &["--session", &session], second);
    committed(commit(&world, &session, "rules"));
    let look = "git diff --name-only main rules; git show rules:a.up rules:b.loud";
    assert_eq!(world.shell(look), ".gitattributes\n.gitignore\na.up\nb.loud\nlib/b\nB\nB\n");

    change(&world, ".", &["--session", &session], "sed -i /local/d .gitignore; echo more >>local");
    commit(&world, &session, "rules").refused("CONFLICT").mentions(&["\"local\""]);
    let part = |path| commit(&world, &session, "part").operands(["--", path]);
    part("typo").refused("INVALID_REQUEST");
    committed(part("lib"));
    committed(part("b.loud"));
    assert_eq!(
        world.shell("git diff --name-only main part; git show part:b.loud"),
        "b.loud\nlib/b\nB\n"
    );
    change(&world, ".", &["--session", &session], "rm lib/b; echo c >lib/c");
    committed(part("lib"));
    assert_eq!(world.shell("git diff --name-only main part"), "b.loud\nlib/c\n");
}

#[test]
fn a_further_commit_keeps_its_branchs_base_and_takes_no_conflict_markers() {
    let world = repository(User::Unprivileged);
    world.shell(
        "git switch -qc dev; echo dev >dev; git add dev; git commit -qm Dev; git switch -q main",
    );
    let session = change(&world, ".", &["--staged"], "echo agent >top");
    committed(commit(&world, &session, "b").option("--base", "dev"));
    change(&world, ".", &["--session", &session], "echo more >more");
    commit(&world, &session, "b").option("--base", "main").refused("INVALID_REQUEST");
    committed(commit(&world, &session, "b"));
    assert_eq!(world.shell("git diff --name-only dev b"), "more\ntop\n");

    world.shell("echo mine >top; git commit -qam Mine");
    world.cavvy(["rebase", &session]).output().exited(0);
    commit(&world, &session, "c").refused("CONFLICT").mentions(&["markers"]);
    change(&world, ".", &["--session", &session], "echo both >top");
    committed(commit(&world, &session, "c"));
    assert_eq!(world.shell("git show c:top"), "both\n");
}
