//! Makes blobs of changed files as `git add` would, with the user's settings, filters and ignore rules.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Cursor;
use std::path::Path;
use std::sync::Arc;

use cavvy_sandbox::{Access, Mount, OWN};
use tokio::fs::File;

use super::changes::{Changes, Version};
use super::git::{Git, cut, is_id, lines, records, scratch_failed, unexpected};
use super::tree::{Edits, Entry, Tree};
use crate::git_guard::Repository;
use crate::plan::Plan;
use crate::request::Refusal;
use crate::runtime::{JobSandbox, Launcher, Protections};

/// Each index has only a few paths, and is written nowhere else.
const SETTINGS: [&str; 7] = [
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.untrackedCache=false",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "core.fsync=none",
    "index.sparse=false",
];

/// git in a sandbox that can read the repository, and keeps its new objects apart.
pub struct Blobs {
    pub git: Git,
    /// The top of the user's checkout.
    checkout: String,
    /// The user's and the repository's settings, by their names.
    pub config: BTreeMap<String, String>,
    /// What git has made of each folder of the changes. It lacks the files that git ignores.
    entries: Vec<HashMap<Vec<u8>, Entry>>,
    /// The files in Git LFS.
    pub in_lfs: Vec<Version>,
}

impl Blobs {
    pub async fn start(
        launcher: &Launcher,
        plan: &Plan,
        protections: &Arc<Protections>,
        repository: &Repository,
        changes: &Changes,
    ) -> Result<Self, Refusal> {
        let (own, mut spec) = (changes.scratch.path().join("own"), plan.launch.spec.clone());
        let info = own.join("objects/info");
        tokio::fs::create_dir_all(&info).await.map_err(scratch_failed)?;
        let borrowed = format!("{}/objects\n", repository.common.display());
        tokio::fs::write(info.join("alternates"), borrowed).await.map_err(scratch_failed)?;
        spec.mounts.push(Mount::read_only(changes.versions(), format!("{OWN}/versions")));
        let target = format!("{OWN}/commit").into();
        spec.mounts.push(Mount { source: own, target, access: Access::Writable });

        let sandbox = JobSandbox::start(launcher, plan, spec, Some(protections)).await?;
        let (mut git, (config, entries, in_lfs)) =
            (Git::new(sandbox, &SETTINGS), Default::default());
        git.set("GIT_DIR", repository.folder.to_string_lossy());
        let checkout = repository.top.to_string_lossy().into_owned();
        git.set("CAVVY_CHECKOUT", checkout.clone());
        let mut blobs = Self { git, checkout, config, entries, in_lfs };
        blobs.git.set("GIT_OBJECT_DIRECTORY", blobs.inside("commit/objects"));
        Ok(blobs)
    }

    /// The tracked files that may differ from HEAD in the checkout. It must come before any is added.
    pub async fn modified(&mut self) -> Result<Vec<Vec<u8>>, Refusal> {
        self.git.set("GIT_WORK_TREE", self.checkout.clone());
        let args = ["diff-index", "-z", "--name-only", "--ignore-submodules=all", "HEAD", "--"];
        Ok(records(&self.git.bytes(&args, Vec::new()).await?).map(Vec::from).collect())
    }

    /// Those of the paths that `git add --all` would add to the checkout's index. It must follow `modified`.
    pub async fn untracked(&self, mut paths: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, Refusal> {
        if !paths.is_empty() {
            let args = ["ls-files", "-z", "--others", "--exclude-standard", "--full-name", ":/"];
            let listed = self.git.bytes(&args, Vec::new()).await?;
            let listed: HashSet<_> = records(&listed).collect();
            paths.retain(|path| listed.contains(&path[..]));
        }
        Ok(paths)
    }

    /// What the checkout has at those of these paths that `base` has.
    pub async fn add_from_checkout(
        &mut self,
        mut paths: Vec<Vec<u8>>,
        base: &Tree,
    ) -> Result<Edits, Refusal> {
        paths.retain(|path| base.file(path).is_some());
        if paths.is_empty() {
            return Ok(Edits::new());
        }
        let mut found =
            self.index(self.checkout.clone(), "checkout", &paths, base, "--update").await?;
        Ok(paths.into_iter().map(|path| (path.clone(), found.remove(&path))).collect())
    }

    /// Hashes every version in the changes. Files that `base` has count as tracked.
    pub async fn add(&mut self, changes: &Changes, base: &Tree) -> Result<(), Refusal> {
        for (index, folder) in changes.folders.iter().enumerate() {
            let (name, files) = (index.to_string(), self.inside(&format!("versions/{index}")));
            let entries = self.index(files, &name, &folder.paths, base, "--all").await?;
            self.entries.push(entries);
            if self.config.keys().any(|name| name.starts_with("filter.lfs.")) {
                let listed =
                    self.git.bytes(&["ls-files", "-z", ":(attr:filter=lfs)"], Vec::new()).await?;
                self.in_lfs
                    .extend(records(&listed).map(|it| Version { path: it.into(), folder: index }));
            }
        }
        Ok(())
    }

    /// Adds a folder's files to a new index, in which `paths` start as `base` has them.
    async fn index(
        &mut self,
        folder: String,
        name: &str,
        paths: &[Vec<u8>],
        base: &Tree,
        which: &str,
    ) -> Result<HashMap<Vec<u8>, Entry>, Refusal> {
        self.git.set("GIT_WORK_TREE", folder);
        self.git.set("GIT_INDEX_FILE", self.inside(&format!("commit/index-{name}")));
        let tracked = paths.iter().filter_map(|path| Some(base.file(path)?.line(path)));
        self.git
            .bytes(&["update-index", "-z", "--index-info"], tracked.flatten().collect())
            .await?;
        self.git.text(&["add", which], "").await?;
        let listed = self.git.bytes(&["ls-files", "-z", "--stage"], Vec::new()).await?;
        records(&listed).map(staged).collect::<Option<_>>().ok_or_else(|| unexpected("ls-files"))
    }

    pub fn of(&self, version: &Version) -> Option<&Entry> {
        self.entries[version.folder].get(&version.path)
    }

    /// Stores bytes that have been through their filter already.
    pub async fn store(&self, bytes: Vec<u8>) -> Result<String, Refusal> {
        let id = self.git.text(&["hash-object", "-w", "--no-filters", "--stdin"], bytes).await?;
        is_id(&id).then_some(id).ok_or_else(|| unexpected("hash-object"))
    }

    pub async fn pack(&self, ids: &[&str], file: &mut File) -> Result<(), Refusal> {
        let args = ["pack-objects", "--quiet", "--stdout", "--window=0", "--compression=1"];
        self.git.pipe(&args, Cursor::new(lines(ids)), file).await
    }

    /// It must come first. It also has each filter run in the checkout, where its scripts are, and fail the commit if it fails.
    pub async fn read_config(&mut self) -> Result<(), Refusal> {
        let listed = self.git.text(&["config", "-z", "--list"], "").await?;
        let pairs = listed.split('\0').filter_map(|setting| setting.split_once('\n'));
        self.config = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        self.git.settings.push(format!("lfs.storage={}", self.inside("commit/lfs")));
        for (name, command) in self.config.iter().filter(|(_, command)| !command.is_empty()) {
            let filter = name.strip_suffix(".clean").or(name.strip_suffix(".process"));
            if let Some(filter) = filter.filter(|it| it.starts_with("filter.")) {
                self.git.settings.push(format!("{name}=cd \"$CAVVY_CHECKOUT\" || exit; {command}"));
                self.git.settings.push(format!("{filter}.required=true"));
            }
        }
        Ok(())
    }

    fn inside(&self, path: &str) -> String {
        self.git.sandbox.inside(&Path::new(OWN).join(path))
    }
}

/// A record of `git ls-files --stage`.
fn staged(record: &[u8]) -> Option<(Vec<u8>, Entry)> {
    let (fields, path) = cut(record, b'\t')?;
    let mut fields = std::str::from_utf8(fields).ok()?.split(' ');
    let (mode, id) = (u32::from_str_radix(fields.next()?, 8).ok()?, fields.next()?);
    let entry = Entry { mode, id: id.into() };
    (is_id(id) && entry.is_file()).then(|| (path.into(), entry))
}
