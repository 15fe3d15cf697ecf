//! Reads the host's files, and records enough to tell cheaply whether they have changed since.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{FileType, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use cavvy_beneath::{self as beneath, Follow};

use super::agent_folders::AgentFolders;
use super::known;

/// The kernel's own limit on links in one lookup.
const MAX_LINKS: usize = 40;
const MAX_ENTRIES: usize = 16_384;
/// A second change within a tick of the file system's clock would leave the same time.
const TICK: Duration = Duration::from_millis(20);

/// A folder's entries, each with its type.
pub(super) type Listing = Rc<BTreeMap<OsString, FileType>>;

/// An existing path with its symlinks resolved.
pub(super) struct ResolvedPath {
    /// Each link on the way, with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    pub end: PathBuf,
    pub found: Metadata,
    /// A link that an agent may have made leads out of its folder, or to another name.
    pub planted: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: (u64, u64),
    /// Absent for a folder that was only passed through.
    changed: Option<(i64, i64)>,
}

impl Stamp {
    fn of(found: &Metadata, with_time: bool) -> Self {
        let changed = with_time.then(|| (found.ctime(), found.ctime_nsec()));
        Self { inode: (found.dev(), found.ino()), changed }
    }
}

/// The inode and change time of each path that a [`HostReader`] looked at.
pub(super) struct HostStamps(BTreeMap<PathBuf, Option<Stamp>>);

impl HostStamps {
    pub fn are_current(&self) -> bool {
        self.0.iter().all(|(path, then)| {
            let with_time = then.is_some_and(|then| then.changed.is_some());
            path.symlink_metadata().ok().map(|found| Stamp::of(&found, with_time)) == *then
        })
    }

    pub fn include(&self, folder: &Path) -> bool {
        self.0.keys().any(|path| path.starts_with(folder))
    }
}

/// Resolves paths, lists folders and reads files, and records a stamp for each.
pub(super) struct HostReader<'a> {
    pub agent_folders: &'a AgentFolders,
    began: SystemTime,
    stamps: BTreeMap<PathBuf, Option<Stamp>>,
    listings: HashMap<PathBuf, Listing>,
}

impl<'a> HostReader<'a> {
    pub fn new(agent_folders: &'a AgentFolders) -> Self {
        let (stamps, listings) = Default::default();
        Self { agent_folders, began: SystemTime::now(), stamps, listings }
    }

    /// Absent if something changed so lately that a further change might not show.
    pub fn finish(self) -> Option<HostStamps> {
        let settled = (self.began - TICK).duration_since(SystemTime::UNIX_EPOCH).ok()?;
        let settled = (settled.as_secs().cast_signed(), i64::from(settled.subsec_nanos()));
        let mut times = self.stamps.values().flatten().filter_map(|stamp| stamp.changed);
        times.all(|changed| changed < settled).then_some(HostStamps(self.stamps))
    }

    fn look(&mut self, path: &Path) -> Option<Metadata> {
        let found = path.symlink_metadata().ok();
        // A listed folder's change time already covers added and removed entries.
        if !path.parent().is_some_and(|parent| self.listings.contains_key(parent)) {
            let stamp = found.as_ref().map(|found| Stamp::of(found, !found.is_dir()));
            self.stamps.entry(path.into()).or_insert(stamp);
        }
        found.filter(|found| !found.is_dir() || can_enter(found))
    }

    pub fn resolve(&mut self, path: &Path) -> Option<ResolvedPath> {
        let (mut here, mut links) = (PathBuf::from("/"), Vec::new());
        let mut ahead: Vec<_> = names(path.is_absolute().then_some(path)?).collect();
        while let Some(name) = ahead.pop() {
            if name == ".." {
                here.pop();
                continue;
            }
            let next = here.join(name);
            if !self.look(&next)?.is_symlink() {
                here = next;
                continue;
            }
            let target = next.read_link().ok().filter(|_| links.len() < MAX_LINKS)?;
            if target.is_absolute() {
                here = PathBuf::from("/");
            }
            ahead.extend(names(&target));
            links.push((next, target));
        }
        let mut folders = links.iter().filter_map(|(link, _)| self.agent_folders.containing(link));
        let planted =
            folders.any(|folder| !here.starts_with(folder) || here.file_name() != path.file_name());
        // The sandbox helper takes paths only as UTF-8.
        let is_text = |(link, target): &(PathBuf, PathBuf)| {
            link.join(target).to_str().and(link.to_str()).is_some()
        };
        here.to_str().filter(|_| links.iter().all(is_text))?;
        Some(ResolvedPath { found: here.symlink_metadata().ok()?, links, end: here, planted })
    }

    /// The entries of a canonical folder. If it has too many, these are some of them, including
    /// every name that the search for credentials knows.
    pub fn list(&mut self, folder: &Path) -> Listing {
        if let Some(listing) = self.listings.get(folder) {
            return listing.clone();
        }
        let found = folder.symlink_metadata().ok();
        self.stamps.insert(folder.into(), found.as_ref().map(|found| Stamp::of(found, true)));
        let open = found.filter(|found| found.is_dir() && can_enter(found));
        let entries = open.and_then(|_| folder.read_dir().ok()).into_iter().flatten().flatten();
        let entries = entries.filter(|entry| entry.file_name().to_str().is_some());
        let typed = entries.filter_map(|entry| Some((entry.file_name(), entry.file_type().ok()?)));
        let mut listing: BTreeMap<_, _> = typed.take(MAX_ENTRIES + 1).collect();
        if listing.len() > MAX_ENTRIES {
            let private = known::PRIVATE.map(|(name, _)| name);
            for name in private.into_iter().chain(known::SETTINGS).chain(known::VERSION_FOLDERS) {
                let found = folder.join(name).symlink_metadata().ok();
                listing.extend(found.map(|found| (name.into(), found.file_type())));
            }
        }
        let listing = Rc::new(listing);
        self.listings.insert(folder.into(), listing.clone());
        listing
    }

    pub fn has_too_many_names(&mut self, folder: &Path) -> bool {
        self.list(folder).len() > MAX_ENTRIES
    }

    /// Whether a canonical folder has something at this relative path.
    pub fn has(&mut self, folder: &Path, path: &str) -> bool {
        let (first, rest) = path.split_once('/').unwrap_or((path, ""));
        self.list(folder).contains_key(OsStr::new(first))
            && (rest.is_empty() || self.look(&folder.join(path)).is_some())
    }

    /// The beginning of a plain file with a canonical path, unless it is a native program.
    pub fn text(&mut self, path: &Path, limit: u64) -> Option<String> {
        let file = beneath::open_path(path, Follow::Never).ok()?;
        let (stamp, mut head) = (Stamp::of(&file.metadata().ok()?, true), Vec::new());
        file.take(limit).read_to_end(&mut head).ok()?;
        if head.starts_with(b"\x7fELF") {
            return None;
        }
        self.stamps.insert(path.into(), Some(stamp));
        Some(String::from_utf8_lossy(&head).into_owned())
    }
}

/// A path's names, the last first.
fn names(path: &Path) -> impl Iterator<Item = OsString> {
    let named = |part: &Component<'_>| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(named).map(|part| part.as_os_str().to_owned())
}

/// Root can look into other users' folders here, but has no such right in a sandbox.
fn can_enter(folder: &Metadata) -> bool {
    let bit = if folder.gid() == 0 { 0o010 } else { 0o001 };
    folder.uid() == 0 || folder.mode() & bit != 0 || !rustix::process::geteuid().is_root()
}
