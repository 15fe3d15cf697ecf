//! Streams the changes to files and folders with no agent. Nothing of it is journaled.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cavvy_files::patterns::{Outside, PatternBase};
use cavvy_files::{Cursor, Files, Globs, Scope, WatchEvent, WatchFilter};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, WatchRequest};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::Sessions;
use super::capacity::MAX_WATCHES;
use crate::blocking::blocking;
use crate::config::Loaded;
use crate::plan::workdir;
use crate::request::backend::Items;
use crate::request::{Permissions, Reason, Refusal};
use crate::text::{non_empty, sample};
use crate::{events, git_guard};

const MAX_PATHS: usize = 256;
/// The kernel's limit.
const MAX_PATH_BYTES: usize = 4096;
const MAX_DEBOUNCE: Duration = Duration::from_secs(3600);
/// What `skip_ignored` leaves out unless an ignore file makes an exception.
const CLUTTER: &str = ".DS_Store\n*.py[co]\n";
/// How often a folder that is gone is looked for.
const RETURN_POLL: Duration = Duration::from_millis(200);

/// A folder's inode number and creation time. The number alone could be reused.
type FolderIdentity = (u64, Option<SystemTime>);

/// A client's subscription to the changes beneath one folder.
struct Watch {
    stopping: CancellationToken,
    folder: PathBuf,
    identity: Option<FolderIdentity>,
    changes: cavvy_files::Watch,
    /// What it takes to begin again in a new folder, if the client has asked for that.
    again: Option<(Files, Scope, WatchFilter, Duration)>,
    /// Whether the client has been told that the folder is gone.
    is_waiting: bool,
    /// The notices to send before any change, in reverse order.
    opening: Vec<Kind>,
    seq: u64,
    _permit: OwnedSemaphorePermit,
}

/// A path that may be watched.
struct Target {
    /// It is canonical.
    path: PathBuf,
    /// The path itself if it is a folder, and otherwise the one that holds it.
    folder: PathBuf,
    exists: bool,
}

impl Watch {
    /// Returns once the first scan is complete and every change will be seen.
    async fn start(
        sessions: &Sessions,
        request: WatchRequest,
        is_bound: bool,
    ) -> Result<Self, Refusal> {
        crate::request::options::api::no_fleet(request.runner.is_empty())?;
        let scope = if request.track_all { Scope::All } else { Scope::Default };
        let (since, debounce) = (since(&request)?, debounce(&request)?);
        let permit = sessions.capacity().watches.clone().try_acquire_owned().map_err(|_| {
            Refusal::new(
                Reason::QueueFull,
                format!("{MAX_WATCHES} watches are running, which is the limit; end one"),
            )
        })?;
        let (config, waits) = (sessions.config(), request.wait_for_folder);
        let (targets, folder, filter) = blocking(move || {
            let targets = targets(&request, &config, is_bound)?;
            let folder = common_folder(&targets);
            let filter = filter(&request, &targets, &folder)?;
            Ok::<_, Refusal>((targets, folder, filter))
        })
        .await?;
        // After a cursor, a path that is gone is a change like any other.
        let missing = targets
            .iter()
            .rev()
            .filter(|it| !it.exists && since.is_none())
            .map(|it| it.path.display());
        let missing =
            missing.map(|it| events::notice("missing", format!("{it} does not exist yet")));
        let mut opening: Vec<_> = missing.collect();
        let names: Vec<_> =
            filter.named.iter().map(|it| Path::new(".").join(it).display().to_string()).collect();
        let names = if names.is_empty() { String::new() } else { names.join(", ") + " in " };
        opening.push(events::notice("watching", format!("watching {names}{}", folder.display())));
        let identity = identify(&folder).await;
        let files = sessions.data().files.clone();
        let changes = files.watch_from(since, &folder, scope, filter.clone(), debounce).await?;
        let again = waits.then_some((files, scope, filter, debounce));
        let stopping = sessions.shutdown().stopping.clone();
        Ok(Self {
            stopping,
            folder,
            identity,
            changes,
            again,
            is_waiting: false,
            opening,
            seq: 0,
            _permit: permit,
        })
    }

    async fn next(&mut self) -> Result<Event, Refusal> {
        let (kind, more) = loop {
            if let Some(kind) = self.opening.pop() {
                break (kind, false);
            }
            if std::mem::take(&mut self.is_waiting) {
                let stopping = self.stopping.clone();
                let back = stopping.run_until_cancelled(self.begin_again()).await;
                break (back.ok_or_else(Refusal::shutting_down)??, false);
            }
            let event = self.stopping.run_until_cancelled(self.changes.next()).await;
            let failure = match event.ok_or_else(Refusal::shutting_down)? {
                Ok(WatchEvent::Change { change, more }) => {
                    break (Kind::FileChange(events::file_change(change)), more);
                }
                Ok(WatchEvent::Notice(it)) => break (events::notice(it.code, it.message), false),
                // inotify does not tell of a folder's removal while anyone, such as a shell, is in it.
                Ok(WatchEvent::Tick) => None,
                Err(error) => Some(error),
            };
            if identify(&self.folder).await != self.identity {
                break (self.lose_folder()?, false);
            } else if let Some(error) = failure {
                return Err(error.into());
            }
        };
        self.seq += 1;
        Ok(Event {
            seq: self.seq,
            time: Some(SystemTime::now().into()),
            cursor: self.changes.cursor().to_string(),
            more,
            kind: Some(kind),
            ..Event::default()
        })
    }

    /// The notice that the folder is gone, unless that ends the watch.
    fn lose_folder(&mut self) -> Result<Kind, Refusal> {
        let gone = format!("{} was removed or replaced", sample(&self.folder.to_string_lossy()));
        if self.again.is_none() {
            return Err(Refusal::new(Reason::WorkdirNotFound, format!("{gone}; watch it again")));
        }
        self.is_waiting = true;
        Ok(events::notice("missing", format!("{gone}; waiting for it")))
    }

    /// Waits for a folder at the same path, watches it, and gives the notice of that.
    async fn begin_again(&mut self) -> Result<Kind, Refusal> {
        let (files, scope, filter, debounce) = self.again.clone().expect("only such a watch waits");
        let folder = &self.folder;
        self.changes = loop {
            tokio::time::sleep(RETURN_POLL).await;
            self.identity = identify(folder).await;
            // A link could lead to a folder that may not be watched.
            let is_real = tokio::fs::canonicalize(folder).await.is_ok_and(|real| real == *folder);
            if is_real && self.identity.is_some() {
                let changes = files.watch_from(None, folder, scope, filter.clone(), debounce).await;
                if identify(folder).await == self.identity {
                    break changes?;
                }
            }
        };
        Ok(events::notice("must_rescan", format!("{} is back; rescan it", folder.display())))
    }
}

impl Target {
    /// It may block.
    fn of(path: &str, config: &Loaded, is_bound: bool) -> Result<Self, Refusal> {
        let admit = |path| if is_bound { config.host.check_named_workdir(path) } else { Ok(()) };
        admit(path)?;
        let given = Path::new(path);
        let found = given.is_absolute().then(|| config.host.resolve_workdir(path)).transpose()?;
        let (file, exists) = match &found {
            Some(Ok(real)) => (Some(&**real).filter(|real| !real.is_dir()), true),
            Some(Err(error)) => {
                (Some(given).filter(|_| error.kind() == ErrorKind::NotFound), false)
            }
            None => (None, false),
        };
        let parts = file.and_then(|file| file.parent()?.to_str().zip(file.file_name()));
        let folder = parts.map_or(path, |(folder, _)| folder);
        admit(folder)?;
        let folder = workdir::resolve(folder, config)?;
        workdir::check(&folder, Permissions::ReadOnly, config)?;
        let folder = PathBuf::from(String::from(folder));
        let path = parts.map_or_else(|| folder.clone(), |(_, name)| folder.join(name));
        Ok(Self { path, folder, exists })
    }
}

/// There is at least one. It may block.
fn targets(
    request: &WatchRequest,
    config: &Loaded,
    is_bound: bool,
) -> Result<Vec<Target>, Refusal> {
    let WatchRequest { path, paths, .. } = request;
    if paths.len() > MAX_PATHS {
        let message =
            format!("a watch takes up to {MAX_PATHS} paths; name their folder, with --include");
        return Err(Refusal::invalid(message));
    }
    if request.current_folder.len() > MAX_PATH_BYTES {
        return Err(Refusal::invalid("the current folder's path is too long; leave it out"));
    }
    let first = Some(path).filter(|path| !path.is_empty() || paths.is_empty());
    let all = first.into_iter().chain(paths).map(|path| Target::of(path, config, is_bound));
    let all = all.collect::<Result<Vec<_>, _>>()?;
    let is_lone = paths.is_empty() && request.since.is_empty();
    if is_lone && all.iter().all(|it| !it.exists && it.path.extension().is_none()) {
        let message =
            format!("cannot watch {}: it does not exist; name a folder that does", sample(path));
        return Err(Refusal::new(Reason::WorkdirNotFound, message));
    }
    Ok(all)
}

fn common_folder(targets: &[Target]) -> PathBuf {
    let mut above = targets.iter().take(1).flat_map(|first| first.folder.ancestors());
    let holds_all = |folder: &&Path| targets.iter().all(|it| it.folder.starts_with(folder));
    above.find(holds_all).unwrap_or(Path::new("/")).into()
}

/// It may block.
fn filter(
    request: &WatchRequest,
    targets: &[Target],
    folder: &Path,
) -> Result<WatchFilter, Refusal> {
    let home = cavvy_proto::paths::home();
    let site = PatternBase { workdir: folder, alias: None, home: home.as_deref() };
    let globs = |patterns: &[String]| {
        let patterns = site.also_from(&request.current_folder, patterns);
        let resolved = site.resolve(&patterns, Outside::Refuse);
        resolved.and_then(|patterns| Globs::new(&patterns)).map_err(Refusal::invalid)
    };
    let named = targets.iter().filter_map(|it| it.path.strip_prefix(folder).ok());
    let mut named: Vec<_> = named.map(Path::to_owned).collect();
    named.sort();
    named.dedup();
    if named == [PathBuf::new()] {
        named.clear();
    }
    let (include, exclude) = (globs(&request.include)?, globs(&request.exclude)?);
    let WatchRequest { skip_ignored, no_diffs, .. } = *request;
    let global_ignores = if skip_ignored {
        CLUTTER.to_owned() + &git_guard::global_ignores(folder, crate::home::real_paths())
    } else {
        String::new()
    };
    Ok(WatchFilter { include, exclude, named, skip_ignored, global_ignores, no_diffs })
}

fn since(request: &WatchRequest) -> Result<Option<Cursor>, Refusal> {
    let wrong = |()| {
        let given = sample(&request.since);
        Refusal::invalid(format!("{given} is not a cursor; give the `cursor` of a watch's event"))
    };
    non_empty(request.since.clone()).map(|text| text.parse().map_err(wrong)).transpose()
}

fn debounce(request: &WatchRequest) -> Result<Duration, Refusal> {
    let debounce = Duration::try_from(request.debounce.unwrap_or_default()).ok();
    let debounce = debounce.filter(|it| *it <= MAX_DEBOUNCE);
    debounce.ok_or_else(|| Refusal::invalid("the debounce must be from 0 to an hour"))
}

async fn identify(folder: &Path) -> Option<FolderIdentity> {
    let found = tokio::fs::metadata(folder).await.ok().filter(std::fs::Metadata::is_dir)?;
    Some((found.ino(), found.created().ok()))
}

/// `is_bound` says that the caller may name only the folders that the host lists.
pub async fn stream(
    sessions: &Sessions,
    request: WatchRequest,
    is_bound: bool,
) -> Result<Items<Event>, Refusal> {
    let watch = Watch::start(sessions, request, is_bound).await?;
    let next = |mut watch: Watch| async { Ok(Some((watch.next().await?, watch))) };
    Ok(Box::pin(futures_util::stream::try_unfold(watch, next)))
}
