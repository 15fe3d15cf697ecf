//! git tells the same inside as outside, and brings in only what is the workdir's own.

use cavvy_tests::fixture::{User, World, assert_mentions};
use rustix::process::Signal;

use super::{configured, converse, exec_in, in_fork, printed, repository, writing};
use crate::probes::Probes;

const LOOK: &str = "git status --short; git diff; git log --format=%s";

#[track_caller]
fn outside(world: &World, folder: &str) -> String {
    world.shell(&format!("cd {folder}; {LOOK}"))
}

as_both_users!(git_works_in_every_layout);
fn git_works_in_every_layout(user: User) {
    let world = repository(user);
    world.write("../.config/git/ignore", "*.swp\n");
    world.shell(
        "git clone -q . ../lib; git submodule -q add ../lib deps/lib; git commit -qm Second
         git worktree add -q ../linked; git -C ../linked submodule -q update --init
         git clone -q --shared . ../shared; git clone -q --shared ../shared ../chained
         git clone -q --bare . ../bare; git -C ../bare worktree add -q one; git -C ../bare worktree add -q two
         for top in . deps/lib ../linked ../linked/deps/lib ../chained ../bare/one; do
             echo two >> $top/src/a; touch $top/new $top/a.swp
         done",
    );
    // The main checkout's path is the likeliest first path, and the one that is in git's way.
    let first = converse(&world, ".");
    for folder in [".", "deps/lib", "../linked", "../linked/deps/lib", "../chained", "../bare/one"]
    {
        let expected = outside(&world, folder);
        assert_mentions(&expected, &["?? new", "+two", "First"]);
        for mode in [&[][..], &["--staged"], &["--permissions", "read-only"]] {
            let turn = exec_in(&world, folder, LOOK).args(mode).turn().succeeded();
            assert_eq!(printed(&turn), expected, "{folder} {mode:?}");
            assert_eq!(turn.all("notice").len(), 0, "{}", turn.output.report());
        }
        let moved = in_fork(&world, &first, folder, &[], &format!("pwd; {LOOK}"));
        assert_mentions(
            &moved,
            &[&format!("{}\n{}", world.workdir().display(), expected.trim_end())],
        );
    }
    let commit = "git commit -qam Moved && git worktree prune && git log -1 --format=%s";
    in_fork(&world, &first, "../linked", &["--git", "write"], commit);
    assert_eq!(world.shell("git -C ../linked log -1 --format=%s"), "Moved\n");

    for (folder, other) in
        [("../linked", "../project/top"), ("deps/lib", "../../top"), ("../bare/one", "../two/top")]
    {
        let probes = Probes::default().with("another checkout", format!("cat {other}")).with(
            "a commit",
            "git -c user.name=a -c user.email=a@example.com commit --allow-empty -m x",
        );
        probes.assert_refused(&exec_in(&world, folder, &probes.script()).output().out());
        probes.assert_allowed(&world.shell(&format!("cd {folder}\n{}", probes.script())));
    }
}

#[test]
fn a_subfolder_sees_its_own_changes_and_the_history() {
    let world = repository(User::Unprivileged);
    world.shell(
        "printf '*.log\\nout/\\n' > .gitignore; git add .; git commit -qm Second
         git worktree add -q ../linked; git -C ../linked update-index --index-version 4; mkdir out
         for top in . ../linked; do echo two | tee -a $top/top $top/src/a $top/src/new $top/src/a.log $top/untracked; done",
    );
    let look = "git status --short; git diff --name-only; git log --format=%s; ls ..";
    let expected = " M a\n?? new\nsrc/a\nSecond\nFirst\nsrc\n";
    let first = converse(&world, "src");
    for folder in ["src", "../linked/src"] {
        for mode in [&[][..], &["--staged"], &["--permissions", "read-only"]] {
            assert_eq!(
                printed(&exec_in(&world, folder, look).args(mode).turn().succeeded()),
                expected
            );
        }
    }
    assert_mentions(&in_fork(&world, &first, "../linked/src", &[], look), &[expected.trim_end()]);
    assert_eq!(world.shell("git diff --name-only"), "src/a\ntop\n");

    let warm = exec_in(&world, "src", "true").args(["--keep"]).turn();
    world.shell("git add -A; git commit -qm Third");
    let again = world
        .exec("git status --short; git log -1 --format=%s")
        .option("--session", warm.session());
    assert_eq!(again.output().exited(0).out(), "Third\n");

    writing(&world, "src", "true").refused("WORKDIR_REFUSED").mentions(&["whole repository"]);
    exec_in(&world, "out", "git log").output().exited(128);
    world.shell("mkdir ../notes; git init -q ..");
    exec_in(&world, "../notes", "git status").output().exited(128);
}

#[test]
fn a_planted_pointer_brings_nothing_into_a_later_sandbox() {
    let mut world = repository(User::Unprivileged);
    world.shell("git worktree add -q ../linked; git clone -q --shared . ../shared");
    let (git, head) = (world.workdir().join(".git"), world.shell("git rev-parse HEAD"));
    let (git, shared) = (git.display(), world.home().join("shared/.git"));
    let plants = [
        format!("echo gitdir: {git} > .git"),
        format!("echo gitdir: {git}/worktrees/linked > .git"),
        format!("ln -s {git} .git"),
        format!("git init -q; echo {git} > .git/commondir"),
        format!(
            "mkdir own; echo ref: refs/heads/main > own/HEAD; echo {git} > own/commondir; echo $PWD/.git > own/gitdir; echo gitdir: own > .git"
        ),
        format!("git init -q; echo {git}/objects > .git/objects/info/alternates"),
        format!("git init -q; rm -r .git/objects; ln -s {}/objects .git/objects", shared.display()),
    ];
    let folder = |number: usize| format!("../plant{number}");
    for (number, plant) in plants.iter().enumerate() {
        world.create_folder(folder(number));
        let turn = exec_in(&world, &folder(number), plant).turn().succeeded();
        assert_mentions(&turn.notices("git_unprotected").concat(), &["\".git\""]);
    }
    world.stop(Signal::TERM);
    world.start();

    let probes = Probes::default()
        .with("its objects", format!("git cat-file -p {head}"))
        .with("its folder", format!("ls {git}/objects"));
    for (number, plant) in plants.iter().enumerate() {
        world.shell(&format!("mv {} ../renamed", folder(number)));
        let turn = exec_in(&world, "../renamed", &probes.script()).turn().succeeded();
        probes.assert_refused(&printed(&turn));
        assert_eq!(turn.notices("git_unavailable").len(), 1, "{plant}");
        probes.assert_allowed(&world.shell(&format!("cd ../renamed\n{}", probes.script())));
        world.shell(&format!("mv ../renamed {}", folder(number)));
    }
    writing(&world, &folder(0), "true").refused("WORKDIR_REFUSED").mentions(&["link back"]);
    let trusted =
        exec_in(&world, &folder(5), &probes.script()).option("--mount", format!("{git}/objects"));
    probes.assert_allowed(&trusted.output().out());
    probes.assert_allowed(&exec_in(&world, "../shared", &probes.script()).output().out());
}

#[test]
fn the_ceiling_binds_the_folders_that_git_brings() {
    let world = configured(User::Unprivileged, "[host]\nworkdirs = ['HOME/open']");
    world.shell(
        "git clone -q . ../open/main
         for main in project open/main; do
             git -C ~/$main worktree add -q ~/open/${main#*/}-linked; git clone -q --shared ~/$main ~/open/${main#*/}-shared
         done",
    );
    for kind in ["linked", "shared"] {
        exec_in(&world, &format!("../open/main-{kind}"), "git log").turn().succeeded();
        let turn = exec_in(&world, &format!("../open/project-{kind}"), "git log").turn();
        assert_eq!(turn.output.code, 128);
        assert_mentions(&turn.notices("git_unavailable").concat(), &["[host]"]);
    }
}

#[test]
fn credentials_in_a_repositorys_configuration_cannot_be_read() {
    let world = repository(User::Unprivileged);
    world.shell(
        "git clone -q . ../lib; git submodule -q add ../lib lib; git commit -qm Second; git worktree add -q ../linked
         git remote add origin https://me:t0ken@example.com/a.git
         git config url.https://t0ken@example.com/.insteadOf git@example.com:
         git config http.proxy me:t0ken@example.com:3128
         git config credential.helper '!echo password=t0ken'
         git config include.path more; git config -f .git/more http.https://example.com/.extraHeader 'Authorization: t0ken'
         git -C lib remote set-url origin https://t0ken@example.com/lib.git",
    );
    let search =
        "git remote get-url origin; grep -rl t0ken $(git rev-parse --git-common-dir) | wc -l";
    assert_eq!(world.shell(search), "https://me:t0ken@example.com/a.git\n3\n");
    for folder in [".", "../linked"] {
        for mode in [&[][..], &["--git", "write"], &["--staged"], &["--permissions", "read-only"]] {
            let output = exec_in(&world, folder, search).args(mode).output().exited(0).out();
            assert_eq!(output, "https://example.com/a.git\n0\n", "{folder} {mode:?}");
        }
    }
}
