//! Finds or creates the session that a request names, and submits the request to it, at most once
//! for each idempotency key.

use std::sync::Arc;
use std::time::SystemTime;

use cavvy_proto::v1::StopReason;
use cavvy_sandbox::Isolation;

use super::cursor::Cursor;
use super::handle::SessionHandle;
use super::registry::run_to_completion;
use super::request::{Accepted, HubIdentity, Request, RequestKind, Sender};
use super::{Sessions, cleanup};
use crate::blocking::blocking;
use crate::execute::{FileRequest, Work};
use crate::harness::{COMMAND, ProgramSearch};
use crate::history::memory;
use crate::journal::{Conversation, Cost, Receipt, Record};
use crate::plan::choice::Choice;
use crate::plan::workdir;
use crate::request::backend::{Backend, Until};
use crate::request::submission::{NativeHandle, Source};
use crate::request::{
    Account, Caller, CallerId, Options, Reason, Refusal, SessionId, WorkdirPath, keeps_its_workdir,
    needs_one_workdir,
};
use crate::text::sample;

/// An accepted request: its session, its turn, and a cursor over that turn's events.
pub struct Submitted {
    pub session: String,
    pub turn: u32,
    /// The turn's events.
    pub cursor: Cursor,
    /// An earlier request with the same key did the work.
    pub repeated: bool,
}

impl Sessions {
    pub async fn submit(&self, request: Request) -> Result<Submitted, Refusal> {
        request.kind.check()?;
        let _waiting = request.abandoned.clone().drop_guard();
        let sessions = self.clone();
        run_to_completion(async move {
            let key = request.receipt.as_ref().map(|Receipt { caller, key, .. }| {
                sessions.key_lock(&format!("{}\0{key}", caller.as_str()))
            });
            let _one_per_key = match &key {
                Some(key) => Some(key.lock().await),
                None => None,
            };
            let earlier =
                sessions.find_by_receipt(&request.caller.account, request.receipt.as_ref()).await?;
            let repeated = earlier.is_some();
            let (handle, Accepted { turn, from_seq }) = match earlier {
                Some(earlier) => earlier,
                None => sessions.accept(request).await?,
            };
            let session = handle.id.to_string();
            let cursor = Cursor::new(handle, from_seq, turn, Until::EndOfTurn(turn));
            Ok(Submitted { session, turn, cursor, repeated })
        })
        .await
    }

    async fn find_by_receipt(
        &self,
        account: &Account,
        receipt: Option<&Receipt>,
    ) -> Result<Option<(Arc<SessionHandle>, Accepted)>, Refusal> {
        let Some(receipt) = receipt else { return Ok(None) };
        let Some((fingerprint, session, turn)) =
            self.journal().receipt(account, receipt.key.clone()).await?
        else {
            return Ok(None);
        };
        if fingerprint != receipt.fingerprint {
            let key = sample(&receipt.key);
            let message = format!(
                "the idempotency key {key} was used for a different request; use a new key"
            );
            return Err(Refusal::new(Reason::IdempotencyConflict, message));
        }
        let handle = self.handle(&session).await?;
        let from_seq = self.start_of(&handle, turn).await?;
        Ok(Some((handle, Accepted { turn, from_seq })))
    }

    async fn accept(
        &self,
        mut request: Request,
    ) -> Result<(Arc<SessionHandle>, Accepted), Refusal> {
        // A sub-agent's turn is part of one that has been accepted.
        if !matches!(request.sender, Sender::Parent(_)) {
            self.refresh().await?;
        }
        request.changes = request.changes.expanded(&self.config())?;
        self.check_workdir_access(&request).await?;
        let workdir = match request.workdir.take() {
            Some(path) => Some(workdir::find(path, self.config()).await?),
            None => None,
        };
        let (handle, is_new) = self.find_or_create(&request, workdir).await?;
        if !(is_new || matches!(request.sender, Sender::Hub(_) | Sender::HubDryRun(_))) {
            self.refuse_if_hub_owned(&handle.id).await?;
        }
        let is_dry_run = request.sender.is_dry_run();
        let outcome = handle.submit(request).await;
        if (outcome.is_err() || is_dry_run) && is_new {
            // This stops the runtime, if the refusal came after its start.
            let _ = handle.release().await;
            let _ = cleanup::purge(self.data(), &handle.id).await;
        }
        Ok((handle, outcome?))
    }

    /// Refuses the request's workdir, or else its session's, if the caller may not work there.
    async fn check_workdir_access(&self, request: &Request) -> Result<(), Refusal> {
        let (config, caller) = (self.config(), &request.caller);
        // A sub-agent has its parent's workdir, a runner has checked the hub's requests, and a
        // discard leaves the workdir alone.
        let is_exempt = !matches!(request.sender, Sender::Client)
            || matches!(request.kind, RequestKind::Files(FileRequest::Discard));
        if is_exempt || !config.host.binds(caller) {
            return Ok(());
        }
        if let Source::Session(name) | Source::Exactly(name) = &request.source
            && let Ok(record) = self.find_for(caller, name).await.map(|it| it.record())
            && workdir::origin(&config, &record).is_some()
            && request.workdir.as_ref().is_none_or(|path| *path == *record.workdir)
        {
            return Ok(());
        }
        let path = match (&request.source, &request.workdir) {
            (Source::New, None) => return Ok(()),
            (_, Some(path)) => path.clone(),
            (Source::NativeHandle(native), None) => native.workdir.clone(),
            (Source::Session(name) | Source::Exactly(name), None) => {
                self.find_for(caller, name).await?.record().workdir.into()
            }
        };
        workdir::admit(config, caller, &path).await
    }

    async fn find_for(&self, caller: &Caller, name: &str) -> Result<Arc<SessionHandle>, Refusal> {
        self.handle(&self.find(&caller.account, name).await?).await
    }

    /// Refuses a local turn in a hub's session. The hub numbers the turns, and would take this one
    /// for its own.
    async fn refuse_if_hub_owned(&self, id: &SessionId) -> Result<(), Refusal> {
        let (data, file) = (self.data(), self.data().state.hub_marker(id));
        if data.config.get().host.upload(id).is_some() && blocking(move || file.exists()).await {
            let message =
                "the session is a hub's; go on with it through the hub, or fork it with -C";
            return Err(Refusal::invalid(message));
        }
        Ok(())
    }

    /// The session for a request, and whether it is one that is not stored yet.
    async fn find_or_create(
        &self,
        request: &Request,
        workdir: Option<WorkdirPath>,
    ) -> Result<(Arc<SessionHandle>, bool), Refusal> {
        if let Sender::Parent(parent) = &request.sender {
            let creator = self.handle(&parent.enforcer.context.session).await?.creator();
            let options =
                Options { harness: request.changes.options.harness.clone(), ..Options::default() };
            let workdir = workdir.unwrap_or_else(|| parent.enforcer.context.workdir.clone());
            let record = empty_record(workdir, options);
            return Ok((self.spawn_actor(Record { creator, ..record }), true));
        }
        let (caller, identity) = (&request.caller, request.sender.hub_identity());
        let creator = caller.account.id.clone();
        let original = match &request.source {
            Source::New => {
                let harness = match request.kind {
                    RequestKind::Work(Work::Command(..)) => Some(COMMAND.into()),
                    _ => request.changes.options.harness.clone(),
                };
                let named = Options { harness, ..request.changes.options.clone() };
                let record = match (workdir, named.repo.clone()) {
                    (Some(workdir), None) => {
                        self.new_record(workdir, named, caller.clone()).await?
                    }
                    (None, Some(repo)) => {
                        let id = identity.map_or_else(SessionId::random, |it| it.id.clone());
                        self.record_for_clone(id, repo, named, caller.clone()).await?
                    }
                    _ => return Err(needs_one_workdir()),
                };
                let record = self.with_hub_identity(Record { creator, ..record }, identity);
                return Ok((self.spawn_actor(record), true));
            }
            Source::Session(name) | Source::Exactly(name) => self.find_for(caller, name).await?,
            Source::NativeHandle(native) => match self.session_of(&caller.account, native).await? {
                Some(record) => self.handle(&record.id).await?,
                None => {
                    let record = self.record_for_native_handle(native, workdir).await?;
                    return Ok((self.spawn_actor(Record { creator, ..record }), true));
                }
            },
        };
        match workdir.filter(|workdir| identity.is_some() || *workdir != original.record().workdir)
        {
            None => Ok((original, false)),
            Some(_) if matches!(request.source, Source::Exactly(_)) => Err(keeps_its_workdir()),
            Some(workdir) => Ok((self.fork(&original, workdir, creator, identity).await?, true)),
        }
    }

    pub(super) async fn new_record(
        &self,
        workdir: WorkdirPath,
        named: Options,
        caller: Caller,
    ) -> Result<Record, Refusal> {
        let data = self.data().clone();
        blocking(move || {
            let config = data.config.get();
            let search = ProgramSearch {
                path: &config.host.search_path(caller.search_path()),
                runtimes: &data.state.runtimes(),
                workdir: Some(workdir.as_ref()),
            };
            let choice = Choice { config: &config, caller: &caller, search };
            let options = choice.defaults(&named)?;
            Ok(empty_record(workdir, options))
        })
        .await
    }

    async fn session_of(
        &self,
        account: &Account,
        native: &NativeHandle,
    ) -> Result<Option<Record>, Refusal> {
        if !crate::text::is_word(&native.conversation) {
            let id = sample(&native.conversation);
            return Err(Refusal::invalid(format!(
                "a handle needs a session or a native session id, and {id} is not one"
            )));
        }
        let path = native.workdir.clone();
        // The folder may be gone, and the conversation can still go on in another.
        let workdir = workdir::find(path.clone(), self.config()).await.map_or(path, String::from);
        let found =
            self.journal().session_with(account, native.conversation.clone(), workdir).await?;
        Ok(found.filter(|record| record.options.harness.as_ref() == Some(&native.harness)))
    }

    /// A session for a conversation that this daemon does not have. Its first turn says so.
    async fn record_for_native_handle(
        &self,
        native: &NativeHandle,
        workdir: Option<WorkdirPath>,
    ) -> Result<Record, Refusal> {
        self.config().harness_registry.get(&native.harness)?;
        let path = workdir.map_or_else(|| native.workdir.clone(), String::from);
        let workdir = workdir::find(path, self.config()).await?;
        let named = Options { harness: Some(native.harness.clone()), ..Options::default() };
        let mut record = self.new_record(workdir, named, Caller::default()).await?;
        record.options.model = native.model.clone().or(record.options.model);
        record.conversation =
            Some(Conversation { id: native.conversation.clone(), established: true });
        Ok(record)
    }

    pub(super) fn with_hub_identity(
        &self,
        mut record: Record,
        identity: Option<&HubIdentity>,
    ) -> Record {
        let Some(HubIdentity { id, creator, first_path }) = identity else { return record };
        let can_mount = self.config().host.isolation == Isolation::Namespaces;
        let is_free = can_mount && record.conversation.is_none();
        if let Some(path) =
            first_path.as_ref().filter(|path| is_free && workdir::can_mount_at(path))
        {
            record.first_path = path.clone();
        }
        Record { id: id.clone(), creator: creator.clone(), ..record }
    }

    async fn fork(
        &self,
        original: &SessionHandle,
        workdir: WorkdirPath,
        creator: CallerId,
        identity: Option<&HubIdentity>,
    ) -> Result<Arc<SessionHandle>, Refusal> {
        let (source, checkpoint) = (original.record(), original.checkpoint().await?);
        let mut record = Record {
            creator,
            forked_from: Some(source.id),
            ..empty_record(workdir, source.options)
        };
        if checkpoint.conversation.is_some() {
            if *record.workdir != source.first_path && !workdir::can_mount_at(&source.first_path) {
                let message = format!(
                    "a session that began in {} cannot go on in another folder",
                    source.first_path
                );
                return Err(Refusal::new(Reason::WorkdirRefused, message));
            }
            record.first_path = source.first_path;
            record.conversation = checkpoint.conversation.clone();
        }
        let record = self.with_hub_identity(record, identity);
        let (data, journal) = (self.data(), self.journal());
        journal.mark_removed(record.id.clone()).await?;
        let copy = async {
            let mut reader = memory::Reader::new(journal, &original.id);
            while let Some(memos) = reader.inherited().await? {
                memory::store(journal, &record.id, &memos).await?;
            }
            let folder = data.state.conversation(&record.id);
            blocking(move || checkpoint.copy_to(&folder)).await
        };
        if let Err(refusal) = copy.await {
            let _ = cleanup::purge(data, &record.id).await;
            return Err(refusal);
        }
        Ok(self.spawn_actor(record))
    }
}

fn empty_record(workdir: WorkdirPath, options: Options) -> Record {
    let now = SystemTime::now();
    Record {
        id: SessionId::random(),
        creator: CallerId::default(),
        first_path: workdir.to_string(),
        workdir,
        options,
        forked_from: None,
        title: String::new(),
        conversation: None,
        created: now,
        updated: now,
        turns: 0,
        finished: 0,
        last_seq: 0,
        last_stop: StopReason::Unspecified,
        cost: Cost::default(),
        note: String::new(),
    }
}
