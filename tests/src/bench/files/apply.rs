//! What `cavvy apply` and `cavvy commit` take for a small change in a large tree.

use std::fs;
use std::time::Duration;

use super::tree::{Git, SCRATCH, Tree};
use crate::bench::{Contest, Row, Target, alternate, time_of};
use crate::fixture::{Turn, User, World};

pub(super) fn merging(files: usize, runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::started(User::current()));
    vec![alternate(&mut Apply { tree, world }, runs, Target::Times(2.0))]
}

pub(super) fn committing(files: usize, runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::started(User::current()));
    vec![alternate(&mut Commit { tree, world }, runs, Target::Times(2.0))]
}

/// The whole command, for one new file and one that is changed, beside `git status`.
struct Commit {
    tree: Tree,
    world: World,
}

impl Contest for Commit {
    fn baseline(&mut self) -> Duration {
        self.tree.status(&self.world)
    }

    fn cavvy(&mut self) -> Duration {
        let script =
            format!("echo $$ $(date +%N) | tee -a part-0/module-0/file-0.txt {SCRATCH}/new");
        let staged = self.world.exec(&script).option("-C", &self.tree.path).args(["--staged"]);
        let session = staged.turn().succeeded().session().to_owned();
        let (time, output) =
            time_of(self.world.cavvy(["commit", &session, "--branch", &session]).json());
        assert_eq!(output.json()[0]["files"], 2);
        self.world.shell(&format!("git -C '{}' branch -qD {session}", self.tree.path.display()));
        time
    }
}

/// The whole command, for one new file and one that has to be merged, beside `git status`.
struct Apply {
    tree: Tree,
    world: World,
}

impl Contest for Apply {
    fn baseline(&mut self) -> Duration {
        self.tree.status(&self.world)
    }

    fn cavvy(&mut self) -> Duration {
        let [both, new] = ["both", "new"].map(|name| self.tree.path.join(SCRATCH).join(name));
        let write = |text| fs::write(&both, text).expect("the folder is writable");
        write("1\n2\n3\n");
        let script = format!("cd {SCRATCH}; sed -i s/1/one/ both; echo new > new");
        let staged = self.world.exec(&script).option("-C", &self.tree.path).args(["--staged"]);
        let staged = staged.turn().succeeded();
        write("1\n2\nthree\n");
        let (time, output) = time_of(self.world.cavvy(["apply", staged.session()]).json());
        assert_eq!(Turn::new(output).succeeded().done()["text"], "2 files were applied (1 merged)");
        for path in [both, new] {
            fs::remove_file(path).expect("it was just applied");
        }
        time
    }
}
