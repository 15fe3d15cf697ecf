//! A world that always has the same path, because stored state names folders by absolute paths,
//! also under checksums.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{RECORD, Record};
use crate::fixture::{Cli, KEY, Process, User, World, eventually};

/// The home, as cavvy sees it.
pub const HOME: &str = "/mnt/home";

/// The reasoning in the stored conversations, and its signature.
pub(super) const THOUGHT: &str = "I should make the changes.";
pub(super) const SEALED: &str = "c2VhbGVk";

/// Holds the namespaces until its input ends.
const HOLDER: &str = r#"mount --bind "$1" "$0/bin"; mount --rbind "$0" /mnt
hostname machine; echo mounted; exec cat"#;
/// A stage's upper layer has its meaning in these attributes, and in devices numbered 0, 0, which
/// any user may make.
const ATTRIBUTES: &str = "--xattrs --xattrs-include='user.*'";
const LISTING: &str = r#"find . -mindepth 1 \( -name .git -o -name build \) -prune -o \
    -printf '%p %y %m %l\n' -type f -exec sha256sum --tag {} + | LC_ALL=C sort"#;

/// A world that is at `/mnt` in a mount namespace of its own, with a host name of its own.
pub struct Machine {
    pub world: World,
    holder: Process,
}

impl Machine {
    /// `binaries` is the folder of the `cavvy` and `cavvyd` that it runs.
    pub fn new(user: User, binaries: &Path) -> Self {
        let world = World::new(user);
        world.model.take_over(THOUGHT, SEALED);
        world.create_folder(world.root().join("bin"));
        let holder = Cli::new(world.command("unshare"))
            .args(["--map-current-user", "--keep-caps", "--mount", "--uts", "sh", "-ec", HOLDER])
            .args([world.root(), binaries])
            .spawn();
        holder.expect("mounted");
        Self { world, holder }
    }

    /// Starts a daemon that also listens on a free port. Returns its URL.
    #[track_caller]
    pub fn start(&mut self) -> String {
        self.start_with(&[], "[remote]\nlisten = '127.0.0.1:0'");
        self.url()
    }

    /// Starts `cavvyd`. No session is too old for it, and it has the provider `local`.
    #[track_caller]
    pub fn start_with(&mut self, arguments: &[&str], config: &str) {
        self.world.write("../.config/key", KEY);
        self.world.configure(&format!(
            "retention.max_age = '36500d'\n{config}\n\
             [providers.local]\nbase_url = '{}'\napi_key_file = '{HOME}/.config/key'\n",
            self.world.model.url()
        ));
        let mut command = self.command("project", "/mnt/bin/cavvyd");
        command.args(arguments);
        self.world.start_as(command);
    }

    /// Where the daemon says that it listens.
    #[track_caller]
    pub fn url(&self) -> String {
        let find = || {
            let log = self.world.daemon().report();
            let (port, _) = log.split_once("https://127.0.0.1:")?.1.split_once([' ', '\n'])?;
            Some(format!("https://127.0.0.1:{port}"))
        };
        eventually("the daemon names its port", || find().is_some());
        find().expect("the log only grows")
    }

    /// The CLI, in a folder of the home. The words are split at spaces.
    pub fn cavvy(&self, folder: &str, words: &str) -> Cli {
        let cli = self.world.client(self.command(folder, "/mnt/bin/cavvy"));
        cli.env("CAVVY_SOCKET", format!("{HOME}/.local/state/cavvy/cavvy.sock"))
            .args(words.split(' '))
    }

    /// `cavvy exec` of a shell script.
    pub fn exec(&self, folder: &str, script: &str) -> Cli {
        self.cavvy(folder, "exec").operands(["--", "sh", "-ec", script])
    }

    /// What a command that has to succeed prints under `--json`.
    #[track_caller]
    pub fn json(&self, words: &str) -> Vec<Value> {
        self.cavvy("project", words).json().output().exited(0).json()
    }

    /// Runs a script that has to succeed, outside any sandbox. It makes the folder if need be.
    #[track_caller]
    pub fn shell(&self, folder: &str, script: &str) -> String {
        self.world.shell(&format!("umask 022; mkdir -p ~/{folder}; cd ~/{folder}\n{script}"))
    }

    /// The names, types, modes, targets and hashes in a folder, without `.git` and `build`.
    #[track_caller]
    pub fn listing(&self, folder: &str) -> String {
        self.shell(folder, LISTING)
    }

    pub fn record(&self) -> Record {
        let text = self.world.read(self.world.home().join(RECORD)).expect("it has a record");
        serde_json::from_str(&text).expect("the record is whole")
    }

    /// Archives the home, without the configuration and the runtimes. The daemon must have ended.
    pub(super) fn pack(&self, record: &Record, archive: &Path) {
        let record = serde_json::to_vec(record).expect("it is plain data");
        self.world.write(self.world.home().join(RECORD), record);
        // An overlay's work folder has the mode 0, which only root can read.
        let script = format!(
            "cd; unshare --map-root-user tar -cf .config/home.tar {ATTRIBUTES} --sort=name \
                 --numeric-owner --exclude=./.config --exclude=./.local/state/cavvy/runtimes .
             if grep -aoF \"$0\" .config/home.tar >&2; then exit 1; fi
             xz -9 -c .config/home.tar"
        );
        let worlds = self.world.root().parent().and_then(Path::parent).expect("it is in the cache");
        self.world.create_folder("../.config");
        let pack = Cli::new(self.world.command("sh")).args(["-ec", &script]).args([worlds]);
        std::fs::write(archive, pack.output().exited(0).stdout).expect("the checkout is writable");
    }

    /// Files get the current time, so that nothing expires as the archive grows older.
    pub(super) fn unpack(&self, archive: &Path) {
        let script = format!("cd; tar -xJp --touch --no-same-owner {ATTRIBUTES}");
        let bytes = std::fs::read(archive).expect("a release has this archive");
        Cli::new(self.world.command("sh")).args(["-ec", &script]).input(bytes).output().exited(0);
    }

    /// The capabilities that entering gives end with the `exec`, unless the user is root.
    fn command(&self, folder: &str, program: impl AsRef<OsStr>) -> Command {
        // An ordinary user's root is in a new user namespace, from which no other can be entered.
        let user = if self.world.user == User::Root { User::current() } else { self.world.user };
        let mut command = user.command("/usr/bin/nsenter");
        command.current_dir("/");
        command.args(["--user", "--mount", "--uts", "--preserve-credentials", "--target"]);
        command.arg(self.holder.pid().to_string()).env("HOME", HOME);
        command.args(["/usr/bin/env", "-C", &format!("{HOME}/{folder}")]).arg(program);
        command
    }
}

impl Drop for Machine {
    /// Opens the overlays' work folders, without which only root could remove the world.
    fn drop(&mut self) {
        let mut find = self.world.command("find");
        find.arg(self.world.state()).args("-type d -perm 0 -exec chmod 700 {} ;".split(' '));
        // A machine that never had a daemon has no such folder.
        let _ = find.output();
    }
}
