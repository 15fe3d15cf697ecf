//! Finds or makes the session that a request means, and hands the request to it once.

use std::sync::Arc;
use std::time::SystemTime;

use cavvy_proto::v1::StopReason;

use super::cursor::{Cursor, Until};
use super::handle::Handle;
use super::registry::to_the_end;
use super::{Accepted, Errand, Request, Sessions, Work, retention, settings, workdir};
use crate::blocking::blocking;
use crate::harness::{self, COMMAND, Search};
use crate::journal::{Conversation, Cost, Receipt, Record};
use crate::options::Options;
use crate::refusal::{Reason, Refusal};
use crate::text::sample;

/// The format of the handles that this release writes.
pub const HANDLE_VERSION: u32 = 1;
const MAX_PROMPT: usize = 1 << 20;

pub enum Source {
    New,
    /// A session, or a fork of it if the request names another folder.
    Session(String),
    /// A session, and never a fork.
    Exactly(String),
    /// A handle without a session id.
    Token(Token),
}

/// What names a conversation when the session's id is not known.
pub struct Token {
    pub harness: String,
    pub conversation: String,
    pub workdir: String,
    pub model: Option<String>,
}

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
        if let Errand::Work(work) = &request.errand {
            check_work(work)?;
        }
        let _waiting = request.abandoned.clone().drop_guard();
        let sessions = self.clone();
        to_the_end(async move {
            let key = request.receipt.as_ref().map(|receipt| sessions.key_lock(&receipt.key));
            let _one_per_key = match &key {
                Some(key) => Some(key.lock().await),
                None => None,
            };
            let earlier = sessions.earlier(request.receipt.as_ref()).await?;
            let repeated = earlier.is_some();
            let (handle, Accepted { turn, from_seq }) = match earlier {
                Some(earlier) => earlier,
                None => sessions.accept(request).await?,
            };
            let session = handle.id.clone();
            let cursor = Cursor::new(
                sessions.services().journal.clone(),
                handle,
                from_seq,
                turn,
                Until::EndOfTurn(turn),
            );
            Ok(Submitted { session, turn, cursor, repeated })
        })
        .await
    }

    async fn earlier(
        &self,
        receipt: Option<&Receipt>,
    ) -> Result<Option<(Arc<Handle>, Accepted)>, Refusal> {
        let Some(receipt) = receipt else { return Ok(None) };
        let Some((fingerprint, session, turn)) =
            self.services().journal.receipt(receipt.key.clone()).await?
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
        let handle = self.find(&session).await?;
        let from_seq = self.start_of(&handle, turn).await?;
        Ok(Some((handle, Accepted { turn, from_seq })))
    }

    async fn accept(&self, mut request: Request) -> Result<(Arc<Handle>, Accepted), Refusal> {
        let workdir = match request.workdir.take() {
            Some(path) => Some(blocking(move || workdir::resolve(&path)).await?),
            None => None,
        };
        let (handle, is_new) = self.target(&request, workdir).await?;
        let outcome = handle.submit(self.services(), request).await;
        if outcome.is_err() && is_new {
            // This stops the runtime, if the refusal came after its start.
            let _ = handle.release().await;
            let _ = retention::purge(self.services(), &handle.id).await;
        }
        Ok((handle, outcome?))
    }

    /// The session for a request, and whether it is one that is not stored yet.
    async fn target(
        &self,
        request: &Request,
        workdir: Option<String>,
    ) -> Result<(Arc<Handle>, bool), Refusal> {
        let original = match &request.source {
            Source::New => {
                let workdir = workdir
                    .ok_or_else(|| Refusal::invalid("a new session needs `options.workdir`"))?;
                let harness = match request.errand {
                    Errand::Work(Work::Command(..)) => Some(COMMAND.into()),
                    _ => request.changes.options.harness.clone(),
                };
                return Ok((
                    self.enlist(
                        self.new_record(workdir, harness, request.caller.search_path()).await?,
                    ),
                    true,
                ));
            }
            Source::Session(name) | Source::Exactly(name) => self.find(name).await?,
            Source::Token(token) => match self.session_of(token).await? {
                Some(record) => self.find(&record.id).await?,
                None => return Ok((self.enlist(self.stand_in(token, workdir).await?), true)),
            },
        };
        match workdir.filter(|workdir| *workdir != original.settings().workdir) {
            None => Ok((original, false)),
            Some(_) if matches!(request.source, Source::Exactly(_)) => Err(Refusal::invalid(
                "a session keeps its workdir; Resume or CreateSession make a fork in another",
            )),
            Some(workdir) => Ok((self.fork(&original, workdir).await?, true)),
        }
    }

    pub(super) async fn new_record(
        &self,
        workdir: String,
        harness: Option<String>,
        path: String,
    ) -> Result<Record, Refusal> {
        let services = self.services().clone();
        blocking(move || {
            let search = Search {
                path: &path,
                runtimes: &services.state.runtimes(),
                workdir: Some(workdir.as_ref()),
            };
            let options = settings::defaults(&services, harness.as_deref(), &search)?;
            blank_record(workdir, options)
        })
        .await
    }

    async fn session_of(&self, token: &Token) -> Result<Option<Record>, Refusal> {
        if !harness::is_word(&token.conversation) {
            let id = sample(&token.conversation);
            return Err(Refusal::invalid(format!(
                "a handle needs a session or a native session id, and {id} is not one"
            )));
        }
        let path = token.workdir.clone();
        // The folder may be gone, and the conversation can still go on in another.
        let workdir = blocking(move || workdir::resolve(&path).unwrap_or(path)).await;
        let found =
            self.services().journal.session_with(token.conversation.clone(), workdir).await?;
        Ok(found.filter(|record| record.options.harness.as_ref() == Some(&token.harness)))
    }

    /// A session for a conversation that this daemon does not have. Its first turn says so.
    async fn stand_in(&self, token: &Token, workdir: Option<String>) -> Result<Record, Refusal> {
        harness::named(&token.harness)?;
        let path = workdir.unwrap_or_else(|| token.workdir.clone());
        let workdir = blocking(move || workdir::resolve(&path)).await?;
        let mut record =
            self.new_record(workdir, Some(token.harness.clone()), String::new()).await?;
        record.options.model = token.model.clone().or(record.options.model);
        record.conversation =
            Some(Conversation { id: token.conversation.clone(), established: true });
        Ok(record)
    }

    async fn fork(&self, original: &Handle, workdir: String) -> Result<Arc<Handle>, Refusal> {
        let (source, checkpoint) = (original.settings(), original.checkpoint().await?);
        let mut record =
            Record { forked_from: Some(source.id), ..blank_record(workdir, source.options)? };
        if checkpoint.conversation.is_some() {
            if record.workdir != source.first_path && !workdir::can_stand_in(&source.first_path) {
                let message = format!(
                    "a session that began in {} cannot go on in another folder",
                    source.first_path
                );
                return Err(Refusal::new(Reason::WorkdirRefused, message));
            }
            record.first_path = source.first_path;
            record.conversation = checkpoint.conversation.clone();
            self.services().journal.doom(record.id.clone()).await?;
            let folder = self.services().state.conversation(&record.id);
            if let Err(refusal) = blocking(move || checkpoint.copy_to(&folder)).await {
                let _ = retention::purge(self.services(), &record.id).await;
                return Err(refusal);
            }
        }
        Ok(self.enlist(record))
    }
}

fn blank_record(workdir: String, options: Options) -> Result<Record, Refusal> {
    let mut id = [0; 8];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Refusal::storage(format!("cannot make a session id: {error}")))?;
    let now = SystemTime::now();
    Ok(Record {
        id: format!("{:016x}", u64::from_le_bytes(id)),
        first_path: workdir.clone(),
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
    })
}

fn check_work(work: &Work) -> Result<(), Refusal> {
    let problem = match work {
        Work::Prompt(prompt) if prompt.trim().is_empty() => {
            "the prompt is empty; say what the agent should do"
        }
        Work::Prompt(prompt) if prompt.len() > MAX_PROMPT => {
            "the prompt is larger than 1 MiB; put the material in a file that the agent can read"
        }
        Work::Command(argv, _) if argv.first().is_none_or(String::is_empty) => {
            "the command is empty; name a program"
        }
        Work::Command(argv, _) if argv.iter().any(|word| word.contains('\0')) => {
            "the command has a NUL character, which no program can be given"
        }
        _ => return Ok(()),
    };
    Err(Refusal::invalid(problem))
}
