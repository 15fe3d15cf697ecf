//! Streams a folder's changes with no agent. Nothing of it is journaled.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use cavvy_files::patterns::{Outside, PatternBase};
use cavvy_files::{Change, Globs, Recording, Scope, Update, WatchFilter};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Event, WatchRequest};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::Sessions;
use super::capacity::MAX_WATCHES;
use crate::blocking::blocking;
use crate::events;
use crate::plan::workdir;
use crate::request::backend::Items;
use crate::request::{Permissions, Reason, Refusal};
use crate::text::sample;

/// inotify does not tell of a folder's removal while anyone, such as a shell, is still in it.
const CHECK_FOLDER: Duration = Duration::from_secs(2);

/// A folder's inode number and creation time. The number alone could be reused.
type FolderIdentity = (u64, Option<SystemTime>);

/// A client's subscription to the changes in one folder.
struct Watch {
    draining: CancellationToken,
    folder: String,
    identity: Option<FolderIdentity>,
    recording: Recording,
    filter: WatchFilter,
    /// The notices to send before any change, in reverse order.
    opening: Vec<Kind>,
    seq: u64,
    _permit: OwnedSemaphorePermit,
}

impl Watch {
    /// Returns once the first scan is complete and every change will be seen.
    async fn start(sessions: &Sessions, request: WatchRequest) -> Result<Self, Refusal> {
        let WatchRequest { path, include, exclude, track_all, runner } = request;
        crate::request::options::api::no_fleet(runner.is_empty())?;
        let scope = if track_all { Scope::All } else { Scope::Default };
        let permit = sessions.capacity().watches.clone().try_acquire_owned().map_err(|_| {
            Refusal::new(
                Reason::QueueFull,
                format!("{MAX_WATCHES} watches are running, which is the limit; end one"),
            )
        })?;
        let config = sessions.config();
        let (folder, filter) = blocking(move || {
            let folder = workdir::resolve(&path, &config)?;
            workdir::check(&folder, Permissions::ReadOnly, &config)?;
            let (include, exclude) = (globs(&include, &folder)?, globs(&exclude, &folder)?);
            Ok::<_, Refusal>((String::from(folder), WatchFilter { include, exclude }))
        })
        .await?;
        let mut recording = sessions.data().files.watch(folder.as_ref(), scope, filter.clone());
        let mut opening = Vec::new();
        while let Update::Notice(notice) = recording.next().await? {
            // The scan's progress is out of date by the time that it could be sent.
            opening.extend(
                (notice.code != "scanning").then(|| events::notice(notice.code, notice.message)),
            );
        }
        opening.push(events::notice("watching", format!("watching {folder}")));
        let identity = identify(folder.clone()).await;
        let draining = sessions.shutdown().draining.clone();
        Ok(Self { draining, folder, identity, recording, filter, opening, seq: 0, _permit: permit })
    }

    async fn next(&mut self) -> Result<Event, Refusal> {
        let kind = loop {
            if let Some(kind) = self.opening.pop() {
                break kind;
            }
            let update = self.draining.run_until_cancelled(self.recording.next());
            let Ok(update) = tokio::time::timeout(CHECK_FOLDER, update).await else {
                if identify(self.folder.clone()).await == self.identity {
                    continue;
                }
                let message =
                    format!("{} was removed or replaced; watch it again", sample(&self.folder));
                return Err(Refusal::new(Reason::WorkdirNotFound, message));
            };
            match update.ok_or_else(Refusal::shutting_down)?? {
                Update::Change(change) if self.wants(&change) => {
                    break Kind::FileChange(events::file_change(change));
                }
                Update::Notice(notice) => break events::notice(notice.code, notice.message),
                Update::Change(_) | Update::Ready(_) => {}
            }
        };
        self.seq += 1;
        Ok(Event {
            seq: self.seq,
            time: Some(SystemTime::now().into()),
            kind: Some(kind),
            ..Event::default()
        })
    }

    fn wants(&self, change: &Change) -> bool {
        self.filter.selects(&change.path)
            || matches!(&change.kind, cavvy_files::ChangeKind::Renamed { from } if self.filter.selects(from))
    }
}

async fn identify(folder: String) -> Option<FolderIdentity> {
    tokio::fs::metadata(folder).await.ok().map(|found| (found.ino(), found.created().ok()))
}

fn globs(patterns: &[String], folder: &str) -> Result<Globs, Refusal> {
    let home = cavvy_proto::paths::home();
    let site = PatternBase { workdir: folder.as_ref(), alias: None, home: home.as_deref() };
    let resolved = site.resolve(patterns, Outside::Refuse);
    resolved.and_then(|patterns| Globs::new(&patterns)).map_err(Refusal::invalid)
}

/// The caller has checked that the path may be watched.
pub async fn stream(sessions: &Sessions, request: WatchRequest) -> Result<Items<Event>, Refusal> {
    let watch = Watch::start(sessions, request).await?;
    let next = |mut watch: Watch| async { Ok(Some((watch.next().await?, watch))) };
    Ok(Box::pin(futures_util::stream::try_unfold(watch, next)))
}
