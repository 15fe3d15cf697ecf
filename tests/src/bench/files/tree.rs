//! A large repository that is generated once, and kept in the tests' cache.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::bench::{LONG_DEADLINE, time_of};
use crate::fixture::{Cli, User, World, cache};

const FILES_PER_FOLDER: usize = 20;
const FOLDERS_PER_PARENT: usize = 50;
const LINES_PER_FILE: usize = 25;
/// The only folder in which a benchmark may write. It starts empty.
pub const SCRATCH: &str = "scratch";

#[derive(Clone, Copy, PartialEq)]
pub enum Git {
    /// Everything is committed, and the index is fresh.
    Clean,
    Absent,
}

/// A tree that no other run uses until this is dropped.
pub struct Tree {
    pub path: PathBuf,
    /// It lies outside a tree that is not in git.
    repository: PathBuf,
    _lock: File,
}

impl Tree {
    pub fn open(files: usize, git: Git) -> Self {
        let world = World::new(User::current());
        let folder = cache::folder(format!("trees/{files}"));
        let lock = cache::lock(&folder);

        let (path, whole) = (folder.join("tree"), folder.join("whole"));
        if !whole.exists() {
            eprintln!("Generating {files} files in {}", path.display());
            empty(&path);
            generate(&world, &path, files);
            File::create(whole).expect("the cache is writable");
        }
        empty(&path.join(SCRATCH));
        // One set of files serves both kinds of tree, with the repository moved in or out.
        let (inside, outside) = (path.join(".git"), folder.join("git"));
        let (from, to) = if git == Git::Clean { (outside, inside) } else { (inside, outside) };
        if from.exists() {
            fs::rename(from, &to).expect("the cache is writable");
        }
        let tree = Self { path, repository: to, _lock: lock };
        // This brings what the benchmark will read into the kernel's caches.
        tree.status(&world);
        tree
    }

    /// Times `git status`, and asserts that the repository is clean.
    pub fn status(&self, world: &World) -> Duration {
        status(git(world, &self.path).option("--git-dir", &self.repository))
    }
}

fn status(git: Cli) -> Duration {
    let (time, output) = time_of(git.args(["status", "--porcelain"]));
    assert_eq!(output.out(), "");
    time
}

fn git(world: &World, path: &Path) -> Cli {
    Cli::new(world.command("git")).option("-C", path)
}

fn empty(folder: &Path) {
    if let Err(error) = fs::remove_dir_all(folder) {
        assert_eq!(error.kind(), ErrorKind::NotFound, "cannot empty {}", folder.display());
    }
    fs::create_dir(folder).expect("the cache is writable");
}

/// Writes one pack and checks it out, which leaves what a fresh clone has.
fn generate(world: &World, path: &Path, files: usize) {
    time_of(git(world, path).args(["init", "-q", "-b", "main"]));
    let import = ["-c", "pack.compression=1", "fast-import", "--quiet", "--depth=0"];
    let mut import = git(world, path).args(import).spawn().deadline(LONG_DEADLINE);
    import.send("commit refs/heads/main\ncommitter Test <test@example.com> 0 +0000\ndata 0\n");
    for file in 0..files {
        let folder = file / FILES_PER_FOLDER;
        let name = format!("part-{}/module-{folder}/file-{file}.txt", folder / FOLDERS_PER_PARENT);
        let line = |line| format!("This is line {line} of the file number {file}.\n");
        let text: String = (0..LINES_PER_FILE).map(line).collect();
        import.send(format!("M 100644 inline {name}\ndata {}\n{text}", text.len()));
    }
    import.finish().exited(0);
    time_of(git(world, path).args(["reset", "-q", "--hard"]));
    // Git reads again each file that is as new as its index, until a later status renews that.
    std::thread::sleep(Duration::from_millis(1100));
    status(git(world, path));
    time_of(Cli::new(world.command("sync")).option("--file-system", path));
}
