//! A daemon's audit trail, as lines of JSON in files that are removed whole.
//!
//! It is not in the journal, where a record that does not fit on a full disk would fail the writes
//! that share its transaction.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use cavvy_proto::v1::AuditRecord;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Kind, Store};
use crate::blocking::blocking;
use crate::config::Loaded;
use crate::lock::lock;
use crate::request::Refusal;
use crate::request::backend::Items;

/// A new file is begun after this size or this time.
const FILE_BYTES: u64 = 64 << 10;
const FILE_TIME: Duration = Duration::from_secs(24 * 3600);
/// A file's time is coarser than that of its last record.
const TIME_SLACK: Duration = Duration::from_secs(2);
const BLOCK: u64 = 4096;

/// The files `KIND-NUMBER.jsonl` in one folder.
#[derive(Clone)]
pub struct FileStore(Arc<Folder>);

struct Folder {
    path: PathBuf,
    config: Box<dyn Fn() -> Arc<Loaded> + Send + Sync>,
    /// The file that each kind is appended to, and when it was begun. Each start begins new ones,
    /// so nothing follows a line that a crash has cut short.
    current: Mutex<[Option<(PathBuf, SystemTime)>; 3]>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    time: String,
    actor: String,
    action: String,
    session: String,
    details: BTreeMap<String, String>,
}

impl FileStore {
    pub fn new(path: PathBuf, config: impl Fn() -> Arc<Loaded> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Folder { path, config: Box::new(config), current: Mutex::default() }))
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Refusal> {
        let folder = self.0.clone();
        blocking(move || work(&folder)).await.map_err(|error| {
            Refusal::storage(format!("cannot use {}: {error}", self.0.path.display()))
        })
    }
}

#[tonic::async_trait]
impl Store for FileStore {
    async fn append(&self, kind: Kind, records: &[AuditRecord]) -> Result<(), Refusal> {
        let lines: String = records.iter().map(encode).collect();
        self.with(move |folder| folder.append(kind, lines.as_bytes())).await
    }

    async fn read(&self, kind: Kind, since: SystemTime) -> Result<Items<AuditRecord>, Refusal> {
        let (store, since) = (self.clone(), since.max(self.0.cutoff()));
        let mut files = self.with(move |folder| folder.files(kind)).await?;
        files.retain(|file| file.changed + TIME_SLACK >= since);
        let contents = stream::iter(files).then(move |StoredFile { path, .. }| {
            let store = store.clone();
            async move { store.with(move |_| records_in(&path, since)).await }
        });
        Ok(contents.map_ok(|records| stream::iter(records).map(Ok)).try_flatten().boxed())
    }

    async fn expire(&self) -> Result<(), Refusal> {
        self.with(|folder| Kind::ALL.into_iter().try_for_each(|kind| folder.expire(kind))).await
    }
}

struct StoredFile {
    number: u64,
    path: PathBuf,
    changed: SystemTime,
    bytes: u64,
}

impl Folder {
    fn cutoff(&self) -> SystemTime {
        let age = (self.config)().retention.audit_max_age.0;
        SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// The oldest first.
    fn files(&self, kind: Kind) -> io::Result<Vec<StoredFile>> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let own = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let number = name.strip_prefix(kind.name())?.strip_prefix('-')?;
            let number = number.strip_suffix(".jsonl")?.parse().ok()?;
            let status = entry.metadata().ok()?;
            let (changed, bytes) = (status.modified().ok()?, status.len().next_multiple_of(BLOCK));
            Some(StoredFile { number, path: entry.path(), changed, bytes })
        };
        let mut files: Vec<_> = entries.flatten().filter_map(own).collect();
        files.sort_unstable_by_key(|file| file.number);
        Ok(files)
    }

    fn append(&self, kind: Kind, lines: &[u8]) -> io::Result<()> {
        let has_room = |(path, begun): &(PathBuf, SystemTime)| {
            begun.elapsed().is_ok_and(|age| age < FILE_TIME)
                && fs::metadata(path).is_ok_and(|status| status.len() < FILE_BYTES)
        };
        let current = lock(&self.current)[kind as usize].clone();
        let (path, is_new) = match current.filter(has_room) {
            Some((path, _)) => (path, false),
            None => (self.begin_file(kind)?, true),
        };
        let mut file = File::options().append(true).create(true).open(path)?;
        let length = file.metadata()?.len();
        if let Err(error) = file.write_all(lines).and_then(|()| file.sync_data()) {
            if file.set_len(length).is_err() {
                lock(&self.current)[kind as usize] = None;
            }
            return Err(error);
        }
        if is_new && let Err(error) = self.expire(kind) {
            tracing::warn!("cannot remove old audit records: {error}");
        }
        Ok(())
    }

    fn begin_file(&self, kind: Kind) -> io::Result<PathBuf> {
        crate::state::private_folder(&self.path)?;
        let number = self.files(kind)?.last().map_or(1, |last| last.number.saturating_add(1));
        let path = self.path.join(format!("{}-{number:08}.jsonl", kind.name()));
        lock(&self.current)[kind as usize] = Some((path.clone(), SystemTime::now()));
        Ok(path)
    }

    /// Leaves room for the newest file to grow. That one goes only by its age.
    fn expire(&self, kind: Kind) -> io::Result<()> {
        let (cutoff, limit) = (self.cutoff(), kind.max_bytes(&(self.config)().retention));
        let mut used = FILE_BYTES;
        for (index, file) in self.files(kind)?.into_iter().rev().enumerate() {
            used += file.bytes;
            if file.changed < cutoff || (used > limit && index > 0) {
                fs::remove_file(file.path)?;
            }
        }
        Ok(())
    }
}

fn encode(record: &AuditRecord) -> String {
    let time = humantime::format_rfc3339_nanos(super::time(record)).to_string();
    let AuditRecord { actor, action, session, details, .. } = record.clone();
    let line = Line { time, actor, action, session, details: details.into_iter().collect() };
    serde_json::to_string(&line).expect("strings can be serialised") + "\n"
}

/// A damaged line is skipped, and a file that has just expired is empty.
fn records_in(path: &Path, since: SystemTime) -> io::Result<Vec<AuditRecord>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        bytes => bytes?,
    };
    let decode = |line| {
        let Line { time, actor, action, session, details } = serde_json::from_slice(line).ok()?;
        let time = humantime::parse_rfc3339(&time).ok().filter(|time| *time >= since)?;
        let details = details.into_iter().collect();
        Some(AuditRecord { time: Some(time.into()), actor, action, session, details })
    };
    Ok(bytes.split(|byte| *byte == b'\n').filter_map(decode).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Presence;

    #[tokio::test]
    async fn refusals_push_out_only_older_refusals_and_stay_within_their_quarter() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("config.toml");
        fs::write(&file, "[retention]\naudit_max_size_mb = 1").unwrap();
        let config = Arc::new(Loaded::read(Some((file, Presence::Required)), Vec::new()).unwrap());
        let store = FileStore::new(folder.path().join("audit"), move || config.clone());
        let record = |number: usize| AuditRecord {
            time: Some(SystemTime::now().into()),
            actor: format!("{number:01000}"),
            ..AuditRecord::default()
        };
        let action = [record(0)];
        store.append(Kind::Action, &action).await.unwrap();
        let refusals: Vec<_> = (0..600).map(record).collect();
        for some in refusals.chunks(20) {
            store.append(Kind::Refusal, some).await.unwrap();
        }
        let read = async |kind| -> Vec<_> {
            store.read(kind, SystemTime::UNIX_EPOCH).await.unwrap().try_collect().await.unwrap()
        };
        assert_eq!(read(Kind::Action).await, action);
        let kept = read(Kind::Refusal).await;
        assert!(kept.len() > 100 && refusals.ends_with(&kept), "{}", kept.len());
        let files = store.0.files(Kind::Refusal).unwrap();
        assert!(files.iter().map(|file| file.bytes).sum::<u64>() <= 256 << 10);
    }
}
