//! Reads a repository's files as far as the sandbox may, and a user's own from their request.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_files::SecretFormat;
use cavvy_proto::paths::lexical;
use cavvy_proto::user_config::{Settings, is_document};
use cavvy_proto::v1::{UserConfig, UserFile};

/// The folder below which a user's own files are named.
pub(super) const PERSONAL: &str = "~";
/// The limit on one file of instructions, definitions or settings.
pub(super) const MAX_FILE: u64 = 256 << 10;
/// How many names are listed in all, and how many folders deep.
const MAX_NAMES: usize = 16_384;
pub(super) const MAX_DEPTH: usize = 8;
/// How many names of one folder are looked at in the search for nested files.
const MAX_PROBED: usize = 1024;
const NEVER_ENTERED: [&str; 3] = ["node_modules", "__pycache__", "venv"];

const OUTSIDE: &str =
    "it is outside the workdir; copy it there, or give its text with --instructions";
const NOT_SENT: &str = "your own instructions can import only Markdown and text files that exist";
const HIDDEN: &str = "it is hidden, or a link to a file of git's or the daemon's";
const RULED: &str = "a policy or a deny rule keeps the agent from reading it";
/// The files that may be imported from above the workdir too, since some harness reads them there.
const USUAL_NAMES: [&str; 3] = [".claude/CLAUDE.md", "CLAUDE.md", "AGENTS.md"];

/// Where one turn's instructions may come from, and the session's rules. Host paths are canonical.
pub struct Scope<'a> {
    pub workdir: &'a Path,
    /// Its path inside the sandbox.
    pub cwd: &'a Path,
    /// The allowed folders from the repository's top to the workdir.
    pub folders: Vec<PathBuf>,
    /// The user's own folders above those, the outermost first.
    pub parents: Vec<PathBuf>,
    /// A runtime's folder in one of these is a user's own, and not a repository's.
    pub homes: Vec<PathBuf>,
    /// The folders of the workspace around the workdir that the sandbox can read.
    pub workspace: Vec<PathBuf>,
    pub user_config: Option<&'a UserConfig>,
    /// Whether the sandbox cannot read this path, or not as it is.
    pub is_hidden: &'a dyn Fn(&Path) -> bool,
    /// The same for the files of version control, which takes longer to tell.
    pub is_replaced: &'a dyn Fn(&Path) -> bool,
    /// Whether the policies would let the agent read this text at this path.
    pub may_read: &'a dyn Fn(&Path, &str) -> bool,
    pub deny_rules: &'a [String],
    pub rules_on_calls: bool,
    pub rules_on_results: bool,
}

/// A file's text, and its path without links.
pub(super) struct TextFile {
    pub real: PathBuf,
    pub text: String,
    /// Whether a runtime would read the same text from it.
    pub is_utf8: bool,
}

/// A file's contents, and its path without links.
pub(super) struct File {
    pub real: PathBuf,
    pub bytes: Vec<u8>,
    pub is_executable: bool,
}

/// Reads files by a folder and a name in it. No link leads out of that folder.
pub(super) struct Reader<'a> {
    pub scope: Scope<'a>,
    personal: BTreeMap<&'a Path, &'a UserFile>,
    names_left: Cell<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        let files = scope.user_config.iter().flat_map(|config| &config.files).take(MAX_NAMES);
        let files = files.map(|file| (Path::new(&file.path), file));
        let personal =
            files.filter(|(path, file)| lexical(path) == *path && !file.path.contains('\0'));
        Self { personal: personal.collect(), scope, names_left: MAX_NAMES.into() }
    }

    /// Whether there were more names than the client or the daemon has listed.
    pub fn is_cut(&self) -> bool {
        self.names_left.get() == 0 || self.scope.user_config.is_some_and(|config| config.is_cut)
    }

    /// A path as a message has it.
    pub fn shown(&self, path: &Path) -> String {
        path.strip_prefix(self.scope.workdir).unwrap_or(path).display().to_string()
    }

    /// Whether Claude Code finds this file at the same path in the sandbox.
    pub fn is_shown(&self, path: &Path) -> bool {
        path.starts_with(self.scope.workdir)
            || (path.starts_with("~/.claude") && !path.starts_with("~/.claude/projects"))
    }

    /// The paths of the user's own files.
    pub fn personal_paths(&self) -> impl Iterator<Item = &'a Path> {
        self.personal.keys().copied()
    }

    /// Only a caller can bring what a runtime keeps in a home.
    fn is_in_a_home(&self, folder: &Path, name: &Path) -> bool {
        name.as_os_str().as_encoded_bytes().starts_with(b".")
            && self.scope.homes.iter().any(|home| home == folder)
    }

    pub fn has(&self, folder: &Path, name: &str) -> bool {
        let path = folder.join(name);
        if folder == Path::new(PERSONAL) {
            return self.personal.contains_key(&*path);
        }
        !self.is_in_a_home(folder, name.as_ref()) && path.symlink_metadata().is_ok()
    }

    fn personal(&self, path: &Path) -> io::Result<File> {
        let file = self.personal.get(path).ok_or(io::ErrorKind::NotFound)?;
        if !file.problem.is_empty() {
            return Err(io::Error::other(crate::text::head(&file.problem, 256)));
        }
        Ok(File { real: path.into(), bytes: file.content.clone(), is_executable: file.executable })
    }

    /// A link to a file that is no instruction file is judged as the agent's own reading would be.
    pub fn file(&self, folder: &Path, name: &Path, limit: u64) -> io::Result<File> {
        if folder == Path::new(PERSONAL) {
            return self.personal(&folder.join(name));
        } else if self.is_in_a_home(folder, name) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = open(folder, name, limit, self.scope.is_hidden)?;
        let is_usual = USUAL_NAMES.iter().chain(&["SKILL.md"]).any(|it| file.real.ends_with(it));
        if file.real != folder.join(name) && !is_usual {
            self.judge(&file.real, &file)?;
            // Nothing has looked for secrets above the workdir.
            if !file.real.starts_with(self.scope.workdir) {
                return file.unless_secret();
            }
        }
        Ok(file)
    }

    fn judge(&self, path: &Path, file: &File) -> io::Result<()> {
        let Scope { workdir, is_replaced, may_read, .. } = &self.scope;
        if is_replaced(&file.real) {
            return Err(io::Error::other(HIDDEN));
        }
        let text = cavvy_proto::text::decode_lossy(&file.bytes);
        let is_free = may_read(path.strip_prefix(workdir).unwrap_or(path), &text);
        is_free.then_some(()).ok_or_else(|| io::Error::other(RULED))
    }

    pub fn text(&self, folder: &Path, name: &Path) -> io::Result<TextFile> {
        self.file(folder, name, MAX_FILE).map(File::into_text)
    }

    pub fn settings(&self, folder: &Path, name: &Path) -> io::Result<Settings> {
        if folder == Path::new(PERSONAL) {
            let file = self.personal(&folder.join(name))?;
            return Ok(Settings::select(name, serde_json::from_slice(&file.bytes)?));
        } else if self.is_in_a_home(folder, name) {
            return Err(io::ErrorKind::NotFound.into());
        }
        // A key in it makes it a secret, and that is among what does not pass.
        let path = folder.join(name);
        let is_hidden = |real: &Path| real != path && (self.scope.is_hidden)(real);
        Settings::parse(name, &open(folder, name, MAX_FILE, &is_hidden)?.bytes)
    }

    /// The path that a file's import names. Links are not followed.
    pub fn resolve(&self, from: &Path, import: &str) -> PathBuf {
        let path = lexical(&if import.starts_with("~/") {
            import.into()
        } else {
            from.with_file_name(import)
        });
        let is_personal = self.personal.contains_key(from) || self.personal.contains_key(&*path);
        if is_personal { path } else { crate::home::expand(&path) }
    }

    /// A document of the user's own, or a file that the agent could read.
    pub fn imported(&self, path: &Path) -> io::Result<TextFile> {
        let Scope { workdir, folders, parents, workspace, .. } = &self.scope;
        let usual = folders.iter().chain(parents).find_map(|folder| {
            USUAL_NAMES.iter().find(|name| folder.join(name) == path).map(|name| (folder, name))
        });
        let mut tops = [*workdir].into_iter().chain(workspace.iter().map(PathBuf::as_path));
        let inside = tops.find_map(|top| Some((top, path.strip_prefix(top).ok()?)));
        let absent = |why| Err(io::Error::new(io::ErrorKind::NotFound, why));
        let file = match (usual, inside) {
            _ if self.personal.contains_key(path) && is_document(path) => {
                self.personal(path)?.unless_secret()?
            }
            (Some((folder, name)), _) => self.file(folder, name.as_ref(), MAX_FILE)?,
            (None, Some((top, name))) => {
                let file = self.file(top, name, MAX_FILE)?;
                self.judge(path, &file).map(|()| file)?
            }
            (None, None) => return absent(if path.is_absolute() { OUTSIDE } else { NOT_SENT }),
        };
        Ok(file.into_text())
    }

    /// The files in a folder's subfolder `name`, by their paths from there. Names that begin with a
    /// dot are left out.
    pub fn list(&self, folder: &Path, name: &Path, depth: usize) -> Vec<PathBuf> {
        let start = folder.join(name);
        if folder == Path::new(PERSONAL) {
            let inside = self.personal_paths().filter_map(|path| path.strip_prefix(&start).ok());
            let is_listed = |path: &&Path| {
                path.file_name().is_some()
                    && path.iter().all(|it| it.to_str().is_some_and(is_entered))
            };
            return inside.filter(is_listed).map(PathBuf::from).collect();
        } else if self.is_in_a_home(folder, name) {
            return Vec::new();
        }
        let (mut waiting, mut files) = (VecDeque::from([PathBuf::new()]), Vec::new());
        while let Some(inner) = waiting.pop_front() {
            let real = start.join(&inner).canonicalize().ok();
            let real = real.filter(|it| it.starts_with(folder) && !(self.scope.is_hidden)(it));
            let entries =
                real.and_then(|real| real.read_dir().ok()).into_iter().flatten().flatten();
            for entry in entries.take(self.names_left.get()) {
                self.names_left.update(|left| left - 1);
                let path = inner.join(entry.file_name());
                if !entry.file_name().to_str().is_some_and(is_entered) {
                    continue;
                } else if !entry.path().is_dir() {
                    files.push(path);
                } else if path.iter().count() < depth {
                    waiting.push_back(path);
                }
            }
        }
        files.sort();
        files
    }

    /// The subfolders of the workdir that have one of these names, among the nearest `limit`.
    pub fn nested(&self, names: &[&str], limit: usize) -> Vec<PathBuf> {
        let (mut waiting, mut found) = (VecDeque::from([PathBuf::new()]), Vec::new());
        for _ in 0..limit {
            let Some(inner) = waiting.pop_front() else { break };
            let entries =
                self.scope.workdir.join(&inner).read_dir().into_iter().flatten().flatten();
            let mut has_one = false;
            for entry in entries.take(MAX_PROBED) {
                let Ok(name) = entry.file_name().into_string() else { continue };
                has_one |= names.contains(&&*name);
                let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
                if is_folder && is_entered(&name) && name != "target" && waiting.len() < limit {
                    waiting.push_back(inner.join(name));
                }
            }
            found.extend((has_one && inner.file_name().is_some()).then_some(inner));
        }
        found.retain(|inner| !(self.scope.is_hidden)(&self.scope.workdir.join(inner)));
        found.sort();
        found
    }
}

fn is_entered(name: &str) -> bool {
    !name.starts_with('.') && !NEVER_ENTERED.contains(&name)
}

impl File {
    /// Judges a file that no cover of the sandbox's stands for.
    pub fn unless_secret(self) -> io::Result<Self> {
        let Self { real, bytes, .. } = &self;
        let form = real.parent().zip(real.file_name());
        let form =
            form.and_then(|(folder, name)| SecretFormat::of(folder, name.as_encoded_bytes()));
        if form.and_then(|form| form.cover(bytes.len() as u64, || Some(bytes.clone()))).is_some() {
            return Err(io::Error::other("it holds a secret"));
        }
        Ok(self)
    }

    pub fn into_text(self) -> TextFile {
        // The user's own files are decoded before a runtime gets them.
        let is_utf8 = self.real.starts_with(PERSONAL) || str::from_utf8(&self.bytes).is_ok();
        TextFile { is_utf8, text: cavvy_proto::text::decode_lossy(&self.bytes), real: self.real }
    }
}

pub(super) fn open(
    folder: &Path,
    name: &Path,
    limit: u64,
    is_hidden: &dyn Fn(&Path) -> bool,
) -> io::Result<File> {
    let name = name.as_os_str().as_encoded_bytes();
    let file = beneath::open_linked_file(beneath::reach_root(folder)?, name)?;
    let real = std::fs::read_link(beneath::proc_path(&file))?;
    if is_hidden(&real) {
        return Err(io::Error::other(HIDDEN));
    }
    let is_executable = file.metadata()?.permissions().mode() & 0o100 != 0;
    Ok(File { real, bytes: beneath::read_all(file, limit)?, is_executable })
}
