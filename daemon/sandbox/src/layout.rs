//! Decides what exists inside a sandbox. Whatever is not listed here does not.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::guard::{self, Route};
use crate::plan::{Access, Entry, Mount, Plan, Stage, What};

/// The folder for what cavvy itself puts into a sandbox.
pub const OWN: &str = "/.cavvy";
/// The private home folder. It starts empty in every sandbox.
pub const HOME: &str = "/.cavvy/home";
pub(crate) const HOSTNAME: &str = "cavvy";

/// The size of each folder that lives in memory: the home, `/tmp`, `/var/tmp` and `/dev/shm`.
const SCRATCH_BYTES: u64 = 4 << 30;

/// Programs and libraries.
const SYSTEM: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/nix/store"];

/// Where software installed below `/usr` keeps its configuration, tokens included.
const SYSTEM_CONFIGURATION: [&str; 2] = ["/usr/etc", "/usr/local/etc"];

/// The parts of `/etc` that programs need and that hold no secrets. File modes are no guide,
/// because the sandbox's user may be root.
const ETC: [&str; 17] = [
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/os-release",
    "/etc/protocols",
    "/etc/services",
    "/etc/mime.types",
    "/etc/terminfo",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust/extracted",
    "/etc/pki/tls/certs",
    "/etc/crypto-policies",
    "/etc/fonts",
    "/etc/maven/m2.conf",
    "/etc/maven/logging",
];

const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Parts of procfs that describe the host, most of them guarded only by being root's.
const PROC_MASKS: [&str; 10] = [
    "/proc/cmdline",
    "/proc/keys",
    "/proc/kcore",
    "/proc/kpagecgroup",
    "/proc/kpagecount",
    "/proc/kpageflags",
    "/proc/sched_debug",
    "/proc/slabinfo",
    "/proc/timer_list",
    "/proc/vmallocinfo",
];

/// What a read-only workdir of `/` leaves out: the kernel's folders and those that hold sockets.
const NOT_IN_WHOLE_ROOT: [&str; 6] = ["/proc", "/sys", "/dev", "/run", "/tmp", OWN];

/// What a sandbox holds beside the system's programs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    /// If it is writable, its `.git` is still read-only.
    pub workdir: Mount,
    /// If present, the sandbox sees the workdir through an overlay, and changes only this.
    pub stage: Option<Stage>,
    /// Runtimes, conversations and the like.
    pub mounts: Vec<Mount>,
    /// Files to create, by their path inside, which is below [`OWN`].
    pub files: Vec<(PathBuf, String)>,
    /// Names in the workdir to cover, each with the content to show if it is a file.
    pub masks: Vec<(PathBuf, String)>,
    /// Paths of the host that stay invisible and in place even where a mount contains them.
    pub hidden: Vec<PathBuf>,
    /// The user's real home folder, which is covered if it lies in a system folder.
    pub host_home: Option<PathBuf>,
    /// A loopback port whose listener the daemon wants.
    pub listen: Option<u16>,
}

/// Whether every sandbox shows this canonical path of the host.
pub fn is_system_path(path: &Path) -> bool {
    let within = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    within(&SYSTEM) && !within(&SYSTEM_CONFIGURATION)
}

/// Looks at the host and lists the steps. It may block.
pub(crate) fn plan(spec: &Spec) -> io::Result<Plan> {
    let mut layout = Layout {
        plan: Plan { listen: spec.listen, ..Plan::default() },
        hidden: spec.hidden.iter().map(|path| guard::route(path)).collect(),
    };
    layout.system(spec.host_home.as_deref());
    layout.etc();
    layout.kernel();
    for folder in ["/tmp", "/var/tmp", HOME] {
        layout.scratch(folder);
    }
    layout.plan.readable.push(OWN.into());
    for (path, content) in &spec.files {
        layout.add(path, What::File { content: content.clone() });
    }
    for mount in &spec.mounts {
        layout.mount(mount);
    }
    layout.workdir(spec)?;
    Ok(layout.plan)
}

struct Layout {
    plan: Plan,
    hidden: Vec<Route>,
}

impl Layout {
    fn add(&mut self, at: impl Into<PathBuf>, what: What) {
        self.plan.entries.push(Entry { at: at.into(), what });
    }

    fn mask(&mut self, at: impl Into<PathBuf>) {
        self.add(at, What::Mask { content: String::new() });
    }

    fn scratch(&mut self, at: &str) {
        self.add(at, What::Scratch { bytes: SCRATCH_BYTES });
        self.plan.writable.push(at.into());
    }

    fn system(&mut self, host_home: Option<&Path>) {
        for folder in SYSTEM.map(Path::new) {
            match folder.read_link() {
                Ok(to) => self.add(folder, What::Link { to }),
                Err(_) if folder.is_dir() => self.mount(&Mount::read_only(folder, folder)),
                Err(_) => {}
            }
        }
        // A system account's home may be a system folder itself, such as /usr/sbin.
        let home = host_home.filter(|home| is_system_path(home) && home.components().count() > 3);
        for folder in SYSTEM_CONFIGURATION.map(Path::new).into_iter().chain(home) {
            if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                self.mask(folder);
            }
        }
    }

    fn etc(&mut self) {
        let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let name = if uid == 0 { "root" } else { "agent" };
        let files = [
            ("/etc/passwd", format!("{name}:x:{uid}:{gid}::{HOME}:{}\n", login_shell())),
            ("/etc/group", format!("{name}:x:{gid}:\n")),
            ("/etc/hosts", format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")),
            ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".to_owned()),
        ];
        for (path, content) in files {
            self.add(path, What::File { content });
        }
        self.add("/etc/mtab", What::Link { to: "/proc/self/mounts".into() });
        // Distributions keep a part of each Java runtime here, under a name with its version.
        let names = std::fs::read_dir("/etc").into_iter().flatten().flatten();
        let java = names.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java"));
        for path in ETC.map(PathBuf::from).into_iter().chain(java.map(|entry| entry.path())) {
            let Ok(source) = path.canonicalize() else { continue };
            // That folder holds the passwords of Java's remote management.
            let passwords = source.join("management").is_dir().then(|| path.join("management"));
            self.add(path, What::Bind { source, access: Access::ReadOnly });
            if let Some(passwords) = passwords {
                self.mask(passwords);
            }
        }
        self.plan.readable.push("/etc".into());
    }

    fn kernel(&mut self) {
        self.add("/proc", What::Proc);
        for path in PROC_MASKS.into_iter().filter(|path| Path::new(path).exists()) {
            self.mask(path);
        }
        self.plan.readable.push("/proc".into());
        for path in DEVICES.into_iter().filter(|path| Path::new(path).exists()) {
            self.add(path, What::Device);
        }
        for (path, to) in DEVICE_LINKS {
            self.add(path, What::Link { to: to.into() });
        }
        self.add("/dev/pts", What::Terminals);
        self.scratch("/dev/shm");
        self.plan.writable.push("/dev".into());
    }

    fn mount(&mut self, mount: &Mount) {
        self.add(&mount.target, What::Bind { source: mount.source.clone(), access: mount.access });
        self.guard(mount, &[]);
    }

    /// Covers what is hidden in a mount, and makes the ends of `frozen` read-only.
    fn guard(&mut self, mount: &Mount, frozen: &[Route]) {
        let inside = |path: &PathBuf| {
            let rest = path
                .strip_prefix(&mount.source)
                .ok()
                .filter(|rest| !rest.as_os_str().is_empty())?;
            Some(mount.target.join(rest))
        };
        let ends = |routes: &[Route]| -> BTreeSet<PathBuf> {
            routes.iter().filter_map(|route| inside(route.end.as_ref()?)).collect()
        };
        let masks = ends(&self.hidden);
        match mount.access {
            Access::ReadOnly => self.plan.readable.push(mount.target.clone()),
            Access::Writable => {
                self.plan.writable.push(mount.target.clone());
                let steps = self.hidden.iter().chain(frozen).flat_map(|route| &route.through);
                for path in steps.filter_map(inside).collect::<BTreeSet<_>>() {
                    self.add(path, What::Pin);
                }
                for path in ends(frozen) {
                    self.add(path, What::Freeze);
                }
            }
        }
        for path in &masks {
            if !path.ancestors().skip(1).any(|above| masks.contains(above)) {
                self.mask(path);
            }
        }
    }

    fn workdir(&mut self, Spec { workdir, stage, masks, .. }: &Spec) -> io::Result<()> {
        if workdir.target == Path::new("/") {
            self.whole_root(workdir)?;
        } else {
            self.check_missing(workdir)?;
            let (source, access) = (workdir.source.clone(), workdir.access);
            self.plan.setgid = source.metadata()?.mode() & libc::S_ISGID != 0;
            let what = match stage.clone() {
                Some(stage) => What::Overlay { source, stage, access },
                None => What::Bind { source, access },
            };
            self.add(&workdir.target, what);
            self.guard(workdir, &guard::git_routes(&workdir.source));
        }
        for (name, content) in masks {
            if workdir.source.join(name).symlink_metadata().is_ok() {
                self.add(workdir.target.join(name), What::Mask { content: content.clone() });
            }
        }
        Ok(())
    }

    /// Nothing can be mounted on a name that does not exist, so the sandbox could create it.
    fn check_missing(&self, workdir: &Mount) -> io::Result<()> {
        let covered = |path: &Path| {
            self.hidden.iter().flat_map(|route| &route.end).any(|end| path.starts_with(end))
        };
        let mut missing = self.hidden.iter().flat_map(|route| &route.missing);
        match missing.find(|path| path.starts_with(&workdir.source) && !covered(path)) {
            Some(path) if workdir.access == Access::Writable => Err(io::Error::other(format!(
                "the agent could create {}, which the daemon would trust; create it, or use another workdir",
                path.display()
            ))),
            _ => Ok(()),
        }
    }

    /// Shows the host's top folders one by one, since the root itself has to be the sandbox's.
    fn whole_root(&mut self, workdir: &Mount) -> io::Result<()> {
        if *workdir != Mount::read_only("/", "/") {
            return Err(io::Error::other(
                "only the host's own root, read-only, can be a workdir at /",
            ));
        }
        for entry in std::fs::read_dir("/")? {
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type()?);
            let taken =
                NOT_IN_WHOLE_ROOT.iter().chain(&SYSTEM).any(|other| path == Path::new(other));
            let hidden = self.hidden.iter().any(|route| route.end.as_ref() == Some(&path));
            if !taken && !hidden && (kind.is_dir() || kind.is_file()) {
                self.mount(&Mount::read_only(&path, &path));
            }
        }
        Ok(())
    }
}

fn login_shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The entries inside a workdir that is mounted at `/w`.
    fn check(access: Access, prepare: impl Fn(&Path), hidden: &[&str], expected: &[(&str, What)]) {
        let scratch = tempfile::tempdir().unwrap();
        let source = scratch.path().canonicalize().unwrap();
        prepare(&source);
        let spec = Spec {
            hidden: hidden.iter().map(|name| source.join(name)).collect(),
            workdir: Mount { source, target: "/w".into(), access },
            stage: None,
            mounts: vec![],
            files: vec![],
            masks: vec![],
            host_home: None,
            listen: None,
        };
        let entries = plan(&spec).unwrap().entries;
        let found: Vec<_> = entries
            .iter()
            .filter_map(|entry| Some((entry.at.to_str()?.strip_prefix("/w/")?, &entry.what)))
            .collect();
        assert_eq!(found, expected.iter().map(|(at, what)| (*at, what)).collect::<Vec<_>>());
    }

    fn mask() -> What {
        What::Mask { content: String::new() }
    }

    #[test]
    fn the_way_to_a_hidden_folder_is_pinned_only_where_it_could_be_moved() {
        let prepare = |dir: &Path| std::fs::create_dir_all(dir.join("a/b/state/inner")).unwrap();
        let hidden = ["a/b/state", "a/b/state/missing"];
        let pinned =
            [("a", What::Pin), ("a/b", What::Pin), ("a/b/state", What::Pin), ("a/b/state", mask())];
        check(Access::Writable, prepare, &hidden, &pinned);
        check(
            Access::ReadOnly,
            prepare,
            &["a/b/state", "a/b/state/inner"],
            &[("a/b/state", mask())],
        );
    }

    #[test]
    fn git_is_frozen_through_a_link_and_through_a_gitfile() {
        let link = |dir: &Path| {
            std::fs::create_dir_all(dir.join("meta/git")).unwrap();
            std::os::unix::fs::symlink("meta/git", dir.join(".git")).unwrap();
        };
        check(
            Access::Writable,
            link,
            &[],
            &[(".git", What::Pin), ("meta", What::Pin), ("meta/git", What::Freeze)],
        );
        let file = |dir: &Path| {
            std::fs::create_dir(dir.join(".bare")).unwrap();
            std::fs::write(dir.join(".git"), "gitdir: ./.bare\n").unwrap();
        };
        check(Access::Writable, file, &[], &[(".bare", What::Freeze), (".git", What::Freeze)]);
    }
}
