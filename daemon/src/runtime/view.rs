//! A sandbox's files as the agent sees them, for approvals: what an edit would replace, and whether
//! a program's name still leads to the user's program.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cavvy_beneath as beneath;
use cavvy_files::{SecretFormat, is_in_private_folder};
use cavvy_policy::FileText;
use cavvy_sandbox::{Access, Control, Mount};
use rustix::fs::FileType;
use rustix::io::Errno;

use super::protections::Protections;
use crate::plan::Launch;

/// The largest file that an edit is compared with.
const MAX_FILE: u64 = 4 << 20;
/// These variables name code or options that a shell or a reading program loads.
const LOADED: [&str; 8] = [
    "BASH_ENV",
    "ENV",
    "GCONV_PATH",
    "LD_AUDIT",
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "RIPGREP_CONFIG_PATH",
    "ZDOTDIR",
];

/// What is needed to look at a sandbox's files.
pub struct SandboxView {
    /// Absent if the sandbox sees the host's own files.
    control: Option<Control>,
    workdir: Mount,
    /// The workdir, and the other mounts that the agent can write.
    writable: Vec<Mount>,
    home: PathBuf,
    env: BTreeMap<String, String>,
    protections: Arc<Protections>,
    /// Whether a file tool may have written something that a shell loads, such as `~/.profile`.
    may_load_edits: AtomicBool,
}

/// A [`SandboxView`] with the sandbox's root folder. Its methods may block.
pub struct OpenView {
    view: Arc<SandboxView>,
    root: OwnedFd,
}

impl SandboxView {
    pub(super) fn new(
        launch: &Launch,
        control: &Control,
        protections: Arc<Protections>,
    ) -> Arc<Self> {
        let spec = &launch.spec;
        let others = spec.mounts.iter().filter(|mount| mount.access == Access::Writable);
        Arc::new(Self {
            control: control.has_own_root().then(|| control.clone()),
            workdir: spec.workdir.clone(),
            writable: others.chain([&spec.workdir]).cloned().collect(),
            home: spec.home.clone(),
            env: launch.sandbox_env.env.clone(),
            protections,
            may_load_edits: AtomicBool::new(false),
        })
    }

    /// It is cancel-safe.
    pub async fn open(self: Arc<Self>) -> Option<OpenView> {
        let root = match self.control.clone() {
            // A request that is abandoned would end the sandbox.
            Some(control) => {
                tokio::spawn(async move { control.open("/".into()).await }).await.ok()?.ok()?
            }
            None => beneath::reach_root("/".as_ref()).ok()?,
        };
        Some(OpenView { view: self, root })
    }
}

impl OpenView {
    /// The file at a path that a tool was given. A secret is withheld even if the agent may read it,
    /// as in every other diff.
    pub fn text(&self, path: &str) -> FileText {
        let SandboxView { workdir, protections, .. } = &*self.view;
        let whole = self.absolute(path).unwrap_or_default();
        let Ok(inside) = whole.strip_prefix(&workdir.target) else {
            return FileText::Withheld("it may be outside the workdir");
        };
        let on_host = workdir.source.join(inside);
        let bytes = match beneath::read(&self.root, from_root(&whole), MAX_FILE) {
            Err(Errno::NOENT) => return FileText::Absent,
            _ if protections.hides(inside) => return FileText::Withheld("it is hidden"),
            Ok(bytes) => bytes,
            Err(Errno::LOOP) => return FileText::Withheld("its path has a symbolic link"),
            Err(Errno::FBIG) => return FileText::Withheld("it is too large"),
            Err(_) => return FileText::Withheld("it cannot be read"),
        };
        let (folder, name) = (on_host.parent().unwrap_or(&on_host), inside.file_name());
        let format = match is_in_private_folder(folder) {
            true => Some(SecretFormat::Whole),
            false => SecretFormat::of(folder, name.unwrap_or_default().as_bytes()),
        };
        if format.and_then(|it| it.cover(bytes.len() as u64, || Some(bytes.clone()))).is_some() {
            return FileText::Withheld("it holds a secret");
        }
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        text.map_or(FileText::Withheld("it is not text"), FileText::Text)
    }

    /// Notes the paths that a file tool may write. `None` stands for any.
    pub fn note_writes(&self, paths: Option<Vec<&str>>) {
        if !paths.is_some_and(|paths| paths.iter().all(|path| self.is_never_loaded(path))) {
            self.view.may_load_edits.store(true, Ordering::Relaxed);
        }
    }

    /// Whether a shell would run the user's own programs for these names, and nothing besides.
    pub fn runs_only(&self, programs: &[String]) -> bool {
        let view = &self.view;
        let is_foreign = |path: &Path| {
            path.is_relative() || self.is_writable(path) || self.leads_into_writable(path)
        };
        let may_shadow = |folder: &Path, name: &String| {
            let path = folder.join(name);
            self.leads_into_writable(&path)
                || self.is_writable(&path)
                    && beneath::reach_name(&self.root, from_root(&path)).err() != Some(Errno::NOENT)
        };
        !view.may_load_edits.load(Ordering::Relaxed)
            && !self.is_writable(&view.home)
            && !LOADED.iter().flat_map(|name| self.listed(name)).any(is_foreign)
            && self.listed("PATH").all(|folder| {
                folder.is_absolute() && !programs.iter().any(|name| may_shadow(folder, name))
            })
    }

    fn is_never_loaded(&self, path: &str) -> bool {
        let Some(path) = self.absolute(path) else { return false };
        let is_direct = match beneath::reach_name(&self.root, from_root(&path)) {
            Ok(file) => beneath::status(&file, b"")
                .is_ok_and(|status| beneath::file_type(&status) != FileType::Symlink),
            Err(errno) => errno == Errno::NOENT,
        };
        // Runtimes keep their plans and notes in the home.
        let is_in_place = path.starts_with(&self.view.workdir.target)
            || path.extension().is_some_and(|it| it == "md")
            || path.parent() == Some("/tmp".as_ref()) && self.view.home != Path::new("/tmp");
        is_direct && is_in_place && self.listed("PATH").all(|it| Some(it) != path.parent())
    }

    /// `None` if a runtime could take the path for another.
    fn absolute(&self, path: &str) -> Option<PathBuf> {
        let whole = self.view.workdir.target.join(path);
        let is_plain = path.trim() == path && !path.starts_with('~');
        (is_plain && whole.components().all(|part| part != Component::ParentDir))
            .then(|| whole.components().collect())
    }

    fn listed(&self, variable: &str) -> impl Iterator<Item = &Path> + use<'_> {
        let value = self.view.env.get(variable).filter(|value| !value.is_empty());
        value.into_iter().flat_map(|value| value.split(':')).map(Path::new)
    }

    fn is_writable(&self, path: &Path) -> bool {
        self.view.writable.iter().any(|mount| path.starts_with(&mount.target))
    }

    /// The user's toolchains are at the same paths on the host, links included.
    fn leads_into_writable(&self, path: &Path) -> bool {
        let is_inside =
            |real: PathBuf| self.view.writable.iter().any(|it| real.starts_with(&it.source));
        path.canonicalize().is_ok_and(is_inside)
    }
}

fn from_root(path: &Path) -> &[u8] {
    path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes()
}
