//! `cavvy diff`.

use cavvy_tests::fixture::{User, World, assert_mentions};

use super::again;
use super::tree::Tree;

/// Lists the current folder's files with their types, modes, targets and sums.
const SCAN: &str = r"find . -name .git -prune -o ! -type d -printf '%p %y %m %l\n' | sort
    find . -name .git -prune -o -type f -exec cksum {} + | sort";

/// What `cavvy diff` prints if it has nothing to remark.
#[track_caller]
fn patch(world: &World, arguments: &[&str]) -> Vec<u8> {
    let output = world.cavvy(["diff"]).args(arguments).output();
    assert_eq!((output.code, output.err()), (0, String::new()));
    output.stdout
}

/// Applies a patch in a folder, and scans that.
#[track_caller]
fn applied(world: &World, folder: &str, patch: &[u8]) -> String {
    world.write(world.home().join("patch"), patch);
    world.shell(&format!("cd {folder}; git apply ~/patch; {SCAN}"))
}

#[test]
fn git_applies_the_patch_of_a_session_or_of_each_turn() {
    let world = World::started(User::Unprivileged);
    let set_up = r"find . -mindepth 1 -delete; printf 'a\r\nb\r\n' > crlf; printf 'a\nb' > unended
        echo moved > old; echo gone > gone; echo file > folder; echo x > script; ln -s crlf link";
    world.shell(set_up);
    let script = r#"set -e; printf 'a\r\n\033[2J\r\n' > crlf; mv old new; rm gone folder
        mkdir folder; echo in > folder/in; echo passing > passing; echo odd > "$(printf 'a b\n\377')""#;
    let turn = world.exec(script).turn().succeeded();
    let session = turn.session();
    again(&world, session, "rm passing; printf c >> unended; chmod +x script; ln -sfn new link");
    let last = Tree::of(&world);

    let diff = |options: &[&str]| {
        let output = world.cavvy(["diff", session]).args(options).output().exited(0);
        assert_eq!(output.err(), "");
        output.out()
    };
    let whole = diff(&[]);
    assert_mentions(&whole, &["-b\r\n+\x1b[2J\r\n"]);
    assert!(!whole.contains("passing"), "{whole}");
    for patches in [vec![whole], vec![diff(&["--turn", "1"]), diff(&["--turn", "2"])]] {
        world.shell(set_up);
        for patch in patches {
            world.write(world.home().join("patch"), patch);
            world.shell("git apply ~/patch");
        }
        Tree::of(&world).assert_is(&last, "the patched tree");
    }

    let shown = world.cavvy_on_terminal(["diff", session]).output().exited(0).out();
    assert_mentions(&shown, &["\x1b[32m+\\x1b[2J\\r"]);
    assert!(!shown.contains("\x1b[2J"), "{shown:?}");
    let stat = "modified link +1 -1\ndeleted passing -1\nmodified script\n\
                modified unended +1 -1\n4 files changed · +2 -3\n";
    assert_eq!(diff(&["--turn", "2", "--stat"]), stat);
    world.cavvy(["diff", session, "--turn", "9"]).refused("SESSION_NOT_FOUND");
}

cases!(a_patch_gives_the_tree:
outside_a_repository("mkdir top", "", &[]),
in_a_subfolder("git init -q top", "/sub dir/é", &[]),
with_sha_256("git init -q --object-format=sha256 top", "", &[]),
staged_in_a_linked_worktree(
    "git init -q --object-format=sha256 main; cd main
         git -c user.name=A -c user.email=a@example.com commit -qm First --allow-empty
         git worktree add -q ../top",
    "/sub",
    &["--staged"]
));
fn a_patch_gives_the_tree(repository: &str, subfolder: &str, options: &[&str]) {
    let world = World::started(User::Unprivileged);
    let folder = format!("'top{subfolder}'");
    let set_up = format!(
        r"mkdir -p {folder}; cd {folder}; find . -mindepth 1 -name .git -prune -o ! -type d -exec rm {{}} +
        rm -rf was-file; mkdir -p was-folder; echo in > was-folder/in; echo file > was-file
        for name in edited.png gone.png moved.png both.png to-link to-text; do
            printf '\211PNG\0%s' $name > $name
        done
        printf 'caf\351\n' > latin; echo text > to-binary; ln -s latin to-file; ln -s latin link
        : > empty-gone; : > filled; echo text > emptied; yes | head -c 4200000 > large"
    );
    world.shell(repository);
    world.shell(&set_up);
    let script = format!(
        r"set -e; printf '\0more' >> edited.png; chmod +x edited.png; rm gone.png empty-gone
        mv moved.png 'new name.png'; mv both.png both2.png; printf '\377' >> both2.png
        head -c 300000 /dev/urandom > random; printf 'th\351\n' >> latin; seq 100000 > long
        rm to-link to-file; ln -s latin to-link; printf '\0' > to-file; ln -sfn long link
        echo text > to-text; printf '\0' > to-binary; : > 'empty new'; : > emptied; echo a > filled
        rm -r was-file was-folder; mkdir was-file; printf '\0' | tee was-file/in > was-folder
        echo end >> large; {SCAN}"
    );
    let workdir = world.workdir().join(format!("top{subfolder}"));
    let turn = world.exec(&script).option("-C", workdir).args(options).turn().succeeded();
    let (whole, first) = ([turn.session()], [turn.session(), "--turn", "1"]);
    let patches = [patch(&world, &whole), patch(&world, &first)];
    assert!(patches[0] == patches[1]);
    assert!(patches[0].windows(5).any(|bytes| bytes == b"+th\xe9\n"));
    world.shell(&set_up);
    assert_eq!(applied(&world, &folder, &patches[0]), turn.joined("output", "data"));
}

cases!(a_patch_has_no_limit_on_a_file_or_on_their_sum: direct(&[]), staged(&["--staged"]));
fn a_patch_has_no_limit_on_a_file_or_on_their_sum(options: &[&str]) {
    let world = World::started(User::Unprivileged);
    let script = format!(
        "set -e; head -c 5000000 /dev/urandom > huge; truncate -s 34M huge
        yes $(seq 200) | head -c 36000000 | split -b 200000; {SCAN}"
    );
    let turn = world.exec(&script).args(options).turn().succeeded();
    let patch = patch(&world, &[turn.session()]);
    world.shell("mkdir ~/copy");
    assert_eq!(applied(&world, "~/copy", &patch), turn.joined("output", "data"));
}

#[test]
fn lists_and_terminals_get_no_binary_patch() {
    let world = World::started(User::Unprivileged);
    world.write("private", "text\n");
    let script = r"printf '\0' > binary; seq 100000 > long; chmod 600 private; echo a > text";
    let turn = world.exec(script).turn().succeeded();

    let output = world.cavvy(["diff", turn.session()]).output().exited(0);
    assert_eq!(output.out().matches("diff --git").count(), 3);
    assert_eq!(
        output.err(),
        "! no diff for private: only its mode changed, to 600, unseen by git\n"
    );
    let shown = world.cavvy_on_terminal(["diff", turn.session()]).output().exited(0).out();
    assert_mentions(&shown, &["Binary files /dev/null and b/binary differ"]);
    assert!(!shown.contains("literal"));
    assert_eq!(shown.matches("\x1b[32m+").count(), 100_001);

    let mut expected = turn.done()["files"].as_array().unwrap().clone();
    expected.iter_mut().for_each(|file| file["type"] = "file_change".into());
    for options in [&[][..], &["--all"], &["--all", "--turn", "1"]] {
        let listed = world.cavvy(["diff", turn.session()]).args(options).json().output();
        assert_eq!(listed.exited(0).json(), expected);
    }
}

#[test]
fn files_that_a_patch_lacks_are_named_and_it_fails() {
    let world = World::started(User::Unprivileged);
    let script = "echo s3cr3t > new.key; truncate -s 34M huge; echo a > text; mkdir -p a/.GIT; echo a > a/.GIT/b";
    let turn = world.exec(script).option("--hide", "*.key").turn().succeeded();
    world.shell("printf mine | dd of=huge conv=notrunc");

    let output = world.cavvy(["diff", turn.session()]).output().exited(1);
    let text = "diff --git a/text b/text\nnew file mode 100644\n--- /dev/null\n+++ b/text\n@@ -0,0 +1 @@\n+a\n";
    assert_eq!(output.out(), text);
    let named =
        ["a/.GIT/b: git applies nothing", "huge: its contents are not kept", "new.key: hidden"];
    assert_mentions(&output.err(), &named);
    assert_mentions(&output.err(), &["lacks 3 files"]);
}

#[test]
fn the_patch_of_an_imported_session_has_paths_from_the_top_too() {
    let world = World::started(User::Unprivileged);
    let set_up = "rm -rf sub; mkdir sub; cd sub; echo '-- a' > 'a b'; seq 9 > old; echo a > gone";
    world.shell(&format!("git init -q; {set_up}"));
    let script = format!("echo '++ b' > 'a b'; mv old new; rm gone; echo b > made; {SCAN}");
    let workdir = world.workdir().join("sub");
    let turn = world.exec(&script).option("-C", &workdir).turn().succeeded();
    world.cavvy(["export", turn.session(), "../export"]).output().exited(0);
    let import = world.cavvy(["import", "../export"]).option("-C", &workdir).output().exited(0);

    let patch = patch(&world, &[import.out().trim()]);
    world.shell(set_up);
    assert_eq!(applied(&world, "sub", &patch), turn.joined("output", "data"));
}

#[test]
fn what_a_person_changed_between_turns_is_left_out() {
    let world = World::started(User::Unprivileged);
    let set_up = r"rm -f *; for name in edited moved mode undone; do (echo $name; seq 20) > $name; done
        printf '\351\n' >> edited";
    let turns = [
        "seq 101 120 > made; sed -i '2s/$/ one/' edited moved mode made undone; echo 1 > log",
        "sed -i '18s/$/ two/' edited mode made; sed -i '2s/ one//' undone; mv moved renamed
         echo 2 >> log",
        "sed -i '6s/$/ three/' edited renamed undone",
    ];
    let expected = world.shell(&format!("{set_up}; {}; {SCAN}", turns.join("; ")));

    world.shell(set_up);
    let first = world.exec(turns[0]).turn().succeeded();
    let session = first.session();
    world.shell("sed -i '10s/$/ mine/' edited moved made; chmod +x mode; echo mine >> log");
    again(&world, session, turns[1]);
    world.shell("sed -i '14s/$/ mine/' edited renamed undone");
    again(&world, session, turns[2]);

    let (patch, listed) = (patch(&world, &[session]), patch(&world, &[session, "--json"]));
    assert!(!String::from_utf8_lossy(&listed).contains("mine"));
    world.shell(set_up);
    assert_eq!(applied(&world, ".", &patch), expected);
}

#[test]
fn turns_that_overlap_with_a_persons_edit_are_listed_one_after_the_other() {
    let world = World::started(User::Unprivileged);
    world.write("file", "start\n");
    let first = world.exec("echo one > file; echo one > made").turn().succeeded();
    world.shell("echo mine > file; rm made");
    again(&world, first.session(), "echo two > file; echo two > made");

    let output = world.cavvy(["diff", first.session()]).output().exited(0);
    let out = output.out();
    let is_edit = |line: &&str| line.starts_with(['+', '-']) && !line.contains(' ');
    let edits: Vec<_> = out.lines().filter(is_edit).collect();
    assert_eq!(edits, ["-start", "+one", "-mine", "+two", "+one", "+two"]);
    assert_mentions(&output.err(), &["file comes more than once", "made comes more than once"]);
}
