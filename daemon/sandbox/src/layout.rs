//! Decides what exists inside a sandbox beside its [`BaseRoot`]. Whatever neither lists does not.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::base::{BaseRoot, SYSTEM};
use crate::limits::Limits;
use crate::plan::{
    Access, Cache, Mount, OverlayDirs, Plan, RootStep, StepKind, WorkdirView, removable_covers,
};
use crate::protection::{self, PathProtections, ResolvedProtections, Route};

/// The folder for what cavvy itself puts into a sandbox.
pub const OWN: &str = "/.cavvy";
/// The private home folder, which starts empty in every sandbox. If [`Spec::home`] puts it elsewhere,
/// this is a link to it, so that the paths in a runtime's stored conversation hold on every machine.
pub const HOME: &str = "/.cavvy/home";
pub(crate) const HOSTNAME: &str = "cavvy";

/// Where software installed below `/usr` keeps its configuration, tokens included.
const SYSTEM_CONFIGURATION: [&str; 2] = ["/usr/etc", "/usr/local/etc"];

/// What a read-only workdir of `/` leaves out: the kernel's folders and those that hold sockets.
const NOT_IN_WHOLE_ROOT: [&str; 6] = ["/proc", "/sys", "/dev", "/run", "/tmp", OWN];

const TEMPORARY: [&str; 3] = ["/dev/shm", "/tmp", "/var/tmp"];

/// What a sandbox holds beside the system's programs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spec {
    pub workdir: Mount,
    /// If present, the sandbox sees the workdir through an overlay, and changes only this.
    pub stage: Option<OverlayDirs>,
    pub limits: Limits,
    /// Where the private home is. Files and mounts that are listed below [`HOME`] go there.
    pub home: PathBuf,
    /// Runtimes, conversations and the like.
    pub mounts: Vec<Mount>,
    /// These lie on top of `mounts`.
    pub caches: Vec<Cache>,
    /// Links to create outside every mount, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Files and folders in `mounts` to cover, by their path inside, each with the content to
    /// show if it is a file.
    pub covers: Vec<(PathBuf, String)>,
    /// The user's name in `/etc/passwd`, if it is not to be `root` or `agent`.
    pub user: Option<String>,
    /// Files to create, by their path inside, which is below [`OWN`].
    pub files: Vec<(PathBuf, String)>,
    /// Names in the workdir to cover, each with the content to show if it is a file.
    pub masks: Vec<(PathBuf, String)>,
    /// Paths of the host that stay invisible and in place even where a mount contains them.
    pub hidden: Vec<PathBuf>,
    pub guards: PathProtections,
    /// The user's real home folder, which is covered if it lies in a system folder.
    pub host_home: Option<PathBuf>,
    /// A loopback port whose listener the daemon wants.
    pub listen: Option<u16>,
    /// Whether each change to a writable workdir waits for an answer on [`WriteRequests`](crate::WriteRequests).
    pub announce_writes: bool,
}

impl Spec {
    /// A sandbox with nothing but a workdir.
    pub fn of(workdir: Mount) -> Self {
        Self {
            workdir,
            stage: None,
            limits: Limits::default(),
            home: HOME.into(),
            mounts: Vec::new(),
            caches: Vec::new(),
            links: Vec::new(),
            covers: Vec::new(),
            user: None,
            files: Vec::new(),
            masks: Vec::new(),
            hidden: Vec::new(),
            guards: PathProtections::default(),
            host_home: None,
            listen: None,
            announce_writes: false,
        }
    }

    /// Where a path that may be below [`HOME`] is inside.
    pub fn placed(&self, path: &Path) -> PathBuf {
        let in_home = |rest| self.home.iter().chain(rest).collect();
        path.strip_prefix(HOME).map_or_else(|_| path.into(), in_home)
    }

    /// The mounts through which the sandbox can change the workdir: its own, and any other
    /// writable one that shows the same files.
    pub(crate) fn workdir_views(&self) -> Vec<WorkdirView> {
        let Mount { source: workdir, access, .. } = &self.workdir;
        if !self.announce_writes || *access == Access::ReadOnly {
            return Vec::new();
        }
        let at = |inside, part: &Path| WorkdirView {
            inside,
            part: part.to_owned(),
            ..WorkdirView::default()
        };
        let view = |Mount { source, target, .. }: &Mount| match workdir.strip_prefix(source) {
            Ok(rest) => Some(at(target.join(rest), Path::new(""))),
            Err(_) => Some(at(target.clone(), source.strip_prefix(workdir).ok()?)),
        };
        let writable = self.mounts.iter().filter(|mount| mount.access == Access::Writable);
        let others = writable.clone().filter(|_| self.stage.is_none()).filter_map(view);
        let others = others.filter(|view| !view.inside.starts_with(&self.workdir.target));
        let outside = writable.filter(|mount| self.guards.announced.contains(&mount.source));
        let outside = outside.map(|mount| at(mount.target.clone(), &mount.source));
        let skipped_by_git = self.guards.skipped_by_git.clone();
        let own = view(&self.workdir).map(|own| WorkdirView { skipped_by_git, ..own });
        own.into_iter().chain(others).chain(outside).collect()
    }
}

/// Whether every sandbox shows this canonical path of the host.
pub fn is_system_path(path: &Path) -> bool {
    let within = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
    within(&SYSTEM) && !within(&SYSTEM_CONFIGURATION)
}

/// Whether a name in the home is of the kind under which tools keep their own files.
pub fn is_for_tools(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || name == "go"
}

/// The folders among the system's that no sandbox may read.
pub(crate) fn system_secrets(host_home: Option<&Path>) -> impl Iterator<Item = &Path> {
    // A system account's home may be a system folder itself, such as /usr/sbin.
    let home = host_home.filter(|home| is_system_path(home) && home.components().count() > 3);
    SYSTEM_CONFIGURATION.map(Path::new).into_iter().chain(home)
}

/// Looks at the host and lists the steps that follow the base. It may block.
pub(crate) fn plan(spec: &Spec, base: &BaseRoot) -> io::Result<Plan> {
    let hidden: Vec<_> = spec.hidden.iter().map(|path| protection::route(path)).collect();
    let mut layout = Layout {
        plan: Plan { listen: spec.listen, workdir_views: spec.workdir_views(), ..Plan::default() },
        guard: ResolvedProtections::new(&spec.guards, &hidden),
        hidden,
        scratch: spec.limits.scratch,
    };
    layout.guard_base(base, spec.host_home.as_deref());
    layout.etc(spec.user.as_deref(), &spec.home);
    for folder in TEMPORARY {
        layout.scratch(folder.as_ref());
    }
    layout.home(spec);
    layout.plan.readable.push(OWN.into());
    for (path, content) in &spec.files {
        layout.add(spec.placed(path), StepKind::File { content: content.clone() });
    }
    for (path, to) in &spec.links {
        layout.add(path, StepKind::Link { to: to.clone() });
    }
    for mount in &spec.mounts {
        layout.check_missing(mount)?;
        layout.mount(&Mount { target: spec.placed(&mount.target), ..mount.clone() });
    }
    for cache @ Cache { source, .. } in &spec.caches {
        layout.add(source, StepKind::Cache { cache: cache.clone(), bytes: spec.limits.scratch });
        layout.guard(&Mount { access: Access::Writable, ..Mount::read_only(source, source) });
    }
    for (path, content) in &spec.covers {
        layout.add(path, StepKind::Mask { content: content.clone() });
    }
    layout.workdir(spec)?;
    layout.pin_ways_to_covers();
    Ok(layout.plan)
}

struct Layout {
    plan: Plan,
    hidden: Vec<Route>,
    guard: ResolvedProtections,
    scratch: u64,
}

impl Layout {
    fn add(&mut self, at: impl Into<PathBuf>, what: StepKind) {
        self.plan.entries.push(RootStep { at: at.into(), what });
    }

    fn mask(&mut self, at: impl Into<PathBuf>) {
        self.add(at, StepKind::Mask { content: String::new() });
    }

    fn scratch(&mut self, at: &Path) {
        self.add(at, StepKind::Scratch { bytes: self.scratch });
        self.plan.writable.push(at.into());
    }

    fn home(&mut self, Spec { home, workdir, .. }: &Spec) {
        self.scratch(home);
        if home != Path::new(HOME) {
            self.add(HOME, StepKind::Link { to: home.clone() });
        }
        // What is written beside the workdir would be lost with the sandbox, so it has to fail.
        let above = workdir.target.parent().and_then(|parent| parent.strip_prefix(home).ok());
        if let Some(first) = above.and_then(|way| way.iter().next()).filter(|it| !is_for_tools(it))
        {
            self.add(home.join(first), StepKind::ReadOnlyFolder);
        }
    }

    /// Covers are watched by their paths, so no folder on the way to one may be renamed.
    fn pin_ways_to_covers(&mut self) {
        let entries = &self.plan.entries;
        let is_mount = |step: &&RootStep| !matches!(step.what, StepKind::Pin);
        let is_in_scratch = |folder: &&Path| {
            let around = entries.iter().filter(is_mount).rfind(|it| folder.starts_with(&it.at));
            around.is_some_and(|it| matches!(it.what, StepKind::Scratch { .. }) && it.at != *folder)
        };
        let covers = removable_covers(entries);
        let folders: BTreeSet<_> = covers.iter().flat_map(|it| it.at.ancestors().skip(1)).collect();
        let folders: Vec<_> = folders.into_iter().filter(is_in_scratch).collect();
        folders.into_iter().for_each(|folder| self.add(folder, StepKind::Pin));
    }

    fn guard_base(&mut self, base: &BaseRoot, host_home: Option<&Path>) {
        for (at, source) in base.binds() {
            let mount = Mount::read_only(source, at);
            if at.starts_with("/etc") {
                self.plan.entries.extend(self.guard.entries(&mount));
            } else if !at.starts_with("/sys") {
                self.guard(&mount);
            }
        }
        if base.binds().any(|(at, _)| at.starts_with("/sys")) {
            self.plan.readable.push("/sys".into());
        }
        base.secrets.iter().for_each(|path| self.mask(path));
        for folder in system_secrets(host_home) {
            if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                self.mask(folder);
            }
        }
        self.plan.readable.push("/proc".into());
        self.plan.writable.push("/dev".into());
    }

    fn etc(&mut self, user: Option<&str>, home: &Path) {
        let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let name = user.unwrap_or(if uid == 0 { "root" } else { "agent" });
        let home = home.to_str().filter(|it| !it.contains([':', '\n'])).unwrap_or(HOME);
        let files = [
            ("/etc/passwd", format!("{name}:x:{uid}:{gid}::{home}:{}\n", login_shell())),
            ("/etc/group", format!("{name}:x:{gid}:\n")),
            ("/etc/hosts", format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n")),
            ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n".to_owned()),
        ];
        for (path, content) in files {
            self.add(path, StepKind::File { content });
        }
        self.plan.readable.push("/etc".into());
    }

    fn mount(&mut self, mount: &Mount) {
        self.add(
            &mount.target,
            StepKind::Bind { source: mount.source.clone(), access: mount.access },
        );
        self.guard(mount);
    }

    /// Covers what is hidden in a mount, and holds in place what must not change.
    fn guard(&mut self, mount: &Mount) {
        match mount.access {
            Access::ReadOnly => self.plan.readable.push(mount.target.clone()),
            Access::Writable => self.plan.writable.push(mount.target.clone()),
        }
        self.plan.entries.extend(self.guard.entries(mount));
    }

    fn workdir(&mut self, Spec { workdir, stage, masks, .. }: &Spec) -> io::Result<()> {
        if workdir.target == Path::new("/") {
            self.whole_root(workdir)?;
        } else {
            self.check_missing(workdir)?;
            let (source, access) = (workdir.source.clone(), workdir.access);
            self.plan.setgid = source.metadata()?.mode() & libc::S_ISGID != 0;
            let what = match stage.clone() {
                Some(stage) => StepKind::Overlay { source, stage, access },
                None => StepKind::Bind { source, access },
            };
            self.add(&workdir.target, what);
            self.guard(workdir);
        }
        for (name, content) in masks {
            // An earlier turn may have made it in the stage.
            let mut layers = stage.iter().map(|stage| &stage.upper).chain([&workdir.source]);
            if layers.any(|layer| layer.join(name).symlink_metadata().is_ok()) {
                self.add(workdir.target.join(name), StepKind::Mask { content: content.clone() });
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
    fn check(
        access: Access,
        prepare: impl Fn(&Path),
        hidden: &[&str],
        expected: &[(&str, StepKind)],
    ) {
        let scratch = tempfile::tempdir().unwrap();
        let source = scratch.path().canonicalize().unwrap();
        prepare(&source);
        let spec = Spec {
            hidden: hidden.iter().map(|name| source.join(name)).collect(),
            ..Spec::of(Mount { source, target: "/w".into(), access })
        };
        let entries = plan(&spec, &BaseRoot::now()).unwrap().entries;
        let found: Vec<_> = entries
            .iter()
            .filter_map(|entry| Some((entry.at.to_str()?.strip_prefix("/w/")?, &entry.what)))
            .collect();
        assert_eq!(found, expected.iter().map(|(at, what)| (*at, what)).collect::<Vec<_>>());
    }

    fn mask() -> StepKind {
        StepKind::Mask { content: String::new() }
    }

    #[test]
    fn the_way_to_a_hidden_folder_is_pinned_only_where_it_could_be_moved() {
        let prepare = |dir: &Path| std::fs::create_dir_all(dir.join("a/b/state/inner")).unwrap();
        let hidden = ["a/b/state", "a/b/state/missing"];
        let pinned = [
            ("a", StepKind::Pin),
            ("a/b", StepKind::Pin),
            ("a/b/state", StepKind::Pin),
            ("a/b/state", mask()),
        ];
        check(Access::Writable, prepare, &hidden, &pinned);
        check(
            Access::ReadOnly,
            prepare,
            &["a/b/state", "a/b/state/inner"],
            &[("a/b/state", mask())],
        );
    }
}
