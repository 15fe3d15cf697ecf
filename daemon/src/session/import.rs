//! Reads an exported file as a new session. Nothing in the file is trusted.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, Event, ListFilesResponse};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use super::data::SessionData;
use super::export::{ExportRecord, MAGIC, MAX_FILE, MAX_RECORD, Manifest, Part, VERSION};
use super::registry::run_to_completion;
use super::request::{HubIdentity, MAX_TITLE};
use super::{Sessions, cleanup};
use crate::blocking::blocking;
use crate::history::checkpoint;
use crate::history::memory::{self, MAX_MEMOS, Memo};
use crate::journal::{Acceptance, Action, Append, Finish, Page, Record, Row};
use crate::plan::{options, workdir};
use crate::request::{Caller, CallerId, OptionChanges, Options, Reason, Refusal, WorkdirPath};
use crate::text::{self, sample};
use crate::turn::Schema;

const MAX_EVENTS: u64 = 1 << 32;
/// How long the client may send nothing.
const SILENCE_LIMIT: Duration = Duration::from_secs(300);
/// How much is stored at once.
const BATCH_BYTES: usize = 1 << 20;

impl Sessions {
    pub async fn import(
        &self,
        workdir: String,
        creator: CallerId,
        identity: Option<HubIdentity>,
        file: impl AsyncRead + Send + Unpin + 'static,
    ) -> Result<v1::Session, Refusal> {
        let sessions = self.clone();
        run_to_completion(async move {
            let workdir = workdir::find(workdir, sessions.config()).await?;
            let mut reader = Reader { file, digest: blake3::Hasher::new(), length: 0 };
            let record = sessions.record_from_manifest(workdir, reader.manifest().await?).await?;
            let record =
                sessions.with_hub_identity(Record { creator, ..record }, identity.as_ref());
            let (data, id) = (sessions.data(), record.id.clone());
            data.journal.mark_removed(id.clone()).await?;
            let import = Import {
                data,
                record,
                action: Action::Run,
                rows: Vec::new(),
                bytes: 0,
                file: None,
                files: 0,
                memos: 0,
                file_bytes: 0,
            };
            if let Err(refusal) = import.run(reader).await {
                let _ = cleanup::purge(data, &id).await;
                return Err(refusal);
            }
            cleanup::measure(data.clone(), id.clone()).await;
            Ok(sessions.describe(sessions.record(&id).await?))
        })
        .await
    }

    async fn record_from_manifest(
        &self,
        workdir: WorkdirPath,
        manifest: Manifest,
    ) -> Result<Record, Refusal> {
        let Manifest { options, first_path, title, conversation, cost } = manifest;
        if conversation.as_ref().is_some_and(|conversation| !text::is_word(&conversation.id)) {
            return Err(invalid("its conversation's id is not one"));
        }
        if !(cost.charged().is_finite() && cost.known >= 0.0 && cost.guessed >= 0.0) {
            return Err(invalid("its cost is below 0"));
        }
        let harness = options.harness.clone().ok_or_else(|| invalid("it names no harness"))?;
        let named = Options { harness: Some(harness), ..Options::default() };
        let mut record = self.new_record(workdir, named, Caller::default()).await?;
        // A file may narrow what its session can do, but not widen it.
        let options =
            Options { staged: options.staged.filter(|staged| *staged), ..options.without_grants() };
        let options = options.within(&record.options);
        let changes = OptionChanges { options, ..OptionChanges::default() };
        record.options =
            options::merge(&self.config(), record.options, changes, options::SessionAge::New)
                .map_err(invalid)?
                .0;
        if conversation.is_some() && first_path != *record.workdir {
            if !workdir::can_mount_at(&first_path) {
                return Err(invalid(format!(
                    "its workdir would have to appear at {}",
                    sample(&first_path)
                )));
            }
            record.first_path = first_path;
        }
        let (config, checked) = (self.config(), record.clone());
        blocking(move || {
            checked
                .options
                .output_schema
                .as_deref()
                .map(Schema::compile)
                .transpose()
                .map_err(invalid)?;
            workdir::check(
                &checked.workdir,
                checked.options.permissions.unwrap_or_default(),
                &config,
            )
        })
        .await?;
        Ok(Record { title: text::head(&title, MAX_TITLE).into(), conversation, cost, ..record })
    }
}

struct Reader<R> {
    file: R,
    digest: blake3::Hasher,
    length: u64,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    async fn bytes(&mut self, count: usize) -> Result<Vec<u8>, Refusal> {
        self.length += count as u64;
        if count > MAX_RECORD || self.length > MAX_FILE {
            return Err(invalid("it is larger than 4 GiB, or has a record larger than 4 MiB"));
        }
        let mut bytes = vec![0; count];
        let read = tokio::time::timeout(SILENCE_LIMIT, self.file.read_exact(&mut bytes)).await;
        read.map_err(|_| invalid("its sender was silent for 5 minutes"))?
            .map_err(|_| invalid("it is cut short"))?;
        self.digest.update(&bytes);
        Ok(bytes)
    }

    async fn number(&mut self) -> Result<u32, Refusal> {
        Ok(u32::from_le_bytes(self.bytes(4).await?.try_into().expect("four bytes were read")))
    }

    async fn part(&mut self) -> Result<Part, Refusal> {
        let length = self.number().await?;
        let entry = ExportRecord::decode(&self.bytes(length as usize).await?[..]);
        entry
            .ok()
            .and_then(|entry| entry.part)
            .ok_or_else(|| invalid("it has a record that cannot be read"))
    }

    async fn manifest(&mut self) -> Result<Manifest, Refusal> {
        let began = Instant::now();
        match self.bytes(MAGIC.len()).await {
            Ok(magic) if magic == MAGIC => {}
            Err(silence) if began.elapsed() >= SILENCE_LIMIT => return Err(silence),
            Ok(_) | Err(_) => return Err(invalid("it was not written by `cavvy export`")),
        }
        let version = self.number().await?;
        if version > VERSION {
            let message = format!(
                "the file has format {version}, and this cavvyd reads only up to {VERSION}; upgrade it"
            );
            return Err(Refusal::new(Reason::NewerFormat, message));
        }
        let Part::Manifest(json) = self.part().await? else {
            return Err(invalid("it does not begin with a manifest"));
        };
        serde_json::from_str(&json)
            .map_err(|error| invalid(format!("its manifest is wrong: {error}")))
    }
}

struct Import<'a> {
    data: &'a SessionData,
    /// Its counters follow the events that have been read.
    record: Record,
    action: Action,
    rows: Vec<Row>,
    bytes: usize,
    file: Option<tokio::fs::File>,
    files: usize,
    memos: usize,
    file_bytes: u64,
}

impl Import<'_> {
    async fn run(mut self, mut reader: Reader<impl AsyncRead + Unpin>) -> Result<(), Refusal> {
        loop {
            let digest = reader.digest.clone();
            match reader.part().await? {
                Part::Row(row) => self.row(row).await?,
                Part::Page(page) => self.page(page).await?,
                Part::Memo(json) => self.memo(&json).await?,
                Part::File(name) => self.begin_file(OsStr::from_bytes(&name).into()).await?,
                Part::Data(data) => self.data(&data).await?,
                Part::Digest(claimed) if claimed == digest.finalize().as_bytes() => break,
                Part::Digest(_) | Part::Manifest(_) => {
                    return Err(invalid("it was damaged on the way"));
                }
            }
        }
        if self.record.finished != self.record.turns {
            return Err(invalid("its last turn has no end"));
        }
        self.end_file().await?;
        Ok(self
            .data
            .journal
            .accept(Acceptance { record: self.record, turn: None, receipt: None })
            .await?)
    }

    /// Events must be what clients rely on: numbered without gaps, in turns that end with `done`.
    async fn row(&mut self, row: Row) -> Result<(), Refusal> {
        let record = &mut self.record;
        let event = Event::decode(&row.body[..])
            .map_err(|_| invalid("it has an event that cannot be read"))?;
        let omitted = matches!(&event.kind, Some(Kind::Output(output)) if output.omitted && output.data.is_empty());
        let in_place = row.first_seq() == record.last_seq + 1
            && row.seq < MAX_EVENTS
            && event.turn == record.finished + 1;
        if !in_place || (row.omitted > 0 && !omitted) {
            return Err(invalid(format!(
                "its events are out of order at number {}",
                record.last_seq + 1
            )));
        }
        (record.last_seq, record.turns) = (row.seq, event.turn);
        self.bytes += row.body.len() + size_of::<Row>();
        self.rows.push(row);
        if let Some(Kind::Started(started)) = &event.kind {
            self.action = match started.action() {
                v1::Action::Run | v1::Action::Unspecified => Action::Run,
                v1::Action::Rebase => Action::Rebase,
                v1::Action::Rewind => Action::Rewind { to: started.to(), conversation: true },
                v1::Action::Undo if started.to.is_some() => {
                    Action::Rewind { to: started.to(), conversation: false }
                }
                v1::Action::Undo => Action::Undo { turn: started.undoes, staged: started.staged },
                v1::Action::Compact => Action::Compact,
                v1::Action::Apply => Action::Apply,
                v1::Action::Discard => Action::Discard,
            };
        }
        let mut finish = None;
        if let Some(Kind::Done(done)) = event.kind {
            (record.finished, record.last_stop) = (event.turn, done.stop_reason());
            finish = Some(Finish {
                stop: record.last_stop,
                session_cost: record.cost,
                changed: !done.files.is_empty(),
                overlapped: done.overlapped,
            });
        }
        if finish.is_some() || self.bytes >= BATCH_BYTES {
            self.bytes = 0;
            let append = Append {
                rows: std::mem::take(&mut self.rows),
                finish,
                action: self.action,
                ..Append::default()
            };
            self.data.journal.append(record.id.clone(), event.turn, append).await?;
        }
        Ok(())
    }

    async fn page(&mut self, page: Page) -> Result<(), Refusal> {
        // A page that pointed back to an earlier one would keep a client paging for ever.
        let next = page.number.checked_add(1).map(|next| next.to_string());
        let leads_on =
            |body: ListFilesResponse| body.next_page.is_empty() || Some(body.next_page) == next;
        if !(1..=self.record.finished).contains(&page.turn)
            || !ListFilesResponse::decode(&page.body[..]).is_ok_and(leads_on)
        {
            return Err(invalid("it has a list of files that cannot be read"));
        }
        Ok(self.data.journal.add_page(self.record.id.clone(), page).await?)
    }

    async fn memo(&mut self, json: &str) -> Result<(), Refusal> {
        self.memos += 1;
        let memo = serde_json::from_str(json)
            .ok()
            .filter(|memo: &Memo| memo.is_inherited() && self.memos <= MAX_MEMOS);
        let memo =
            memo.ok_or_else(|| invalid("it has too many memos, or one that cannot be read"))?;
        Ok(memory::store(&self.data.journal, &self.record.id, &[memo]).await?)
    }

    async fn begin_file(&mut self, name: PathBuf) -> Result<(), Refusal> {
        self.end_file().await?;
        self.files += 1;
        if self.files > checkpoint::MAX_FILES || !is_plain(&name) {
            return Err(invalid(format!(
                "it has too many files, or one at the path {}",
                sample(&name.to_string_lossy())
            )));
        }
        let folder = self.data.state.conversation(&self.record.id);
        self.file = Some(
            blocking(move || checkpoint::create(&folder, &name)).await.map_err(unwritable)?.into(),
        );
        Ok(())
    }

    async fn data(&mut self, data: &[u8]) -> Result<(), Refusal> {
        self.file_bytes += data.len() as u64;
        if self.file_bytes > checkpoint::MAX_BYTES {
            return Err(invalid(format!(
                "its conversation is larger than {} MiB",
                checkpoint::MAX_BYTES >> 20
            )));
        }
        self.file
            .as_mut()
            .ok_or_else(|| invalid("it has data outside a file"))?
            .write_all(data)
            .await
            .map_err(unwritable)
    }

    async fn end_file(&mut self) -> Result<(), Refusal> {
        let Some(mut file) = self.file.take() else { return Ok(()) };
        file.flush().await.map_err(unwritable)
    }
}

/// Whether a path stays below the folder that it is joined to.
fn is_plain(path: &Path) -> bool {
    (1..=crate::dir_tree::MAX_DEPTH).contains(&path.components().count())
        && path.components().all(|part| matches!(part, Component::Normal(_)))
}

fn unwritable(error: io::Error) -> Refusal {
    use io::ErrorKind::{
        AlreadyExists, InvalidFilename, InvalidInput, IsADirectory, NotADirectory,
    };
    match error.kind() {
        AlreadyExists | InvalidFilename | InvalidInput | IsADirectory | NotADirectory => {
            invalid(format!("one of its files cannot be created: {error}"))
        }
        _ => Refusal::storage(format!("cannot store the conversation: {error}")),
    }
}

fn invalid(why: impl Display) -> Refusal {
    Refusal::new(
        Reason::InvalidExport,
        format!("cannot import the file: {why}; export the session again"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_record_and_a_file_may_reach_their_limits() {
        let fits = async |length, count| {
            let (file, digest) = (tokio::io::repeat(0), blake3::Hasher::new());
            Reader { file, digest, length }.bytes(count).await.is_ok()
        };
        assert!(fits(0, MAX_RECORD).await && !fits(0, MAX_RECORD + 1).await);
        assert!(fits((4 << 30) - 1, 1).await && !fits(4 << 30, 1).await);
        let deep = |levels| is_plain("a/".repeat(levels).as_ref());
        assert!(deep(24) && !deep(25));
    }

    #[tokio::test(start_paused = true)]
    async fn a_sender_may_be_silent_for_5_minutes() {
        let (_sender, file) = tokio::io::duplex(1);
        let mut reader = Reader { file, digest: blake3::Hasher::new(), length: 0 };
        let read = crate::testing::given_up_at(Duration::from_secs(300), reader.manifest()).await;
        assert!(read.map(drop).unwrap_err().message.contains("silent for 5 minutes"));
    }
}
