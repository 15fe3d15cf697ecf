//! Between the API's messages and the daemon's own types.

use cavvy_proto::v1;

use super::access::{Principal, Role};
use crate::execute::Work;
use crate::journal::{Receipt, Record};
use crate::request::caller::{Caller, ProviderAccess, Secret};
use crate::request::options::api as options;
use crate::request::refusal::{Reason, Refusal};
use crate::session::Sessions;
use crate::session::intake::HANDLE_VERSION;
use crate::session::queries::{Follow, Summary};
use crate::session::request::{NativeHandle, Request, RequestKind, Source};

pub const MAX_KEY: usize = 256;

/// What the calls that open a session or add a turn have in common.
pub struct Asked {
    /// The call's name. A key that is used with another call is a conflict.
    pub call: &'static str,
    pub source: Source,
    pub options: Option<v1::SessionOptions>,
    pub caller: Caller,
    pub kind: RequestKind,
    pub keep: bool,
    pub idempotency_key: String,
}

impl TryFrom<Asked> for Request {
    type Error = Refusal;

    fn try_from(asked: Asked) -> Result<Self, Refusal> {
        let Asked { call, source, options, caller, kind, keep, idempotency_key } = asked;
        let mut options = options.unwrap_or_default();
        let workdir = given(std::mem::take(&mut options.workdir));
        let mut request = Self {
            source,
            workdir,
            changes: options::changes(options)?,
            caller,
            kind,
            keep,
            receipt: None,
            abandoned: Default::default(),
            identity: None,
            is_trial: false,
            is_from_hub: false,
        };
        if idempotency_key.len() > MAX_KEY {
            return Err(Refusal::invalid(format!("an idempotency key may have {MAX_KEY} bytes")));
        }
        let caller = request.caller.account.id.clone();
        request.receipt = given(idempotency_key).map(|key| Receipt {
            caller,
            key,
            fingerprint: fingerprint(call, &request),
        });
        Ok(request)
    }
}

/// A digest of what a request asks for. It leaves out the caller, whose key may have been renewed
/// and must not be stored in any form, and empty options, of which later releases have more.
fn fingerprint(call: &str, request: &Request) -> [u8; 32] {
    let source = match &request.source {
        Source::New | Source::Child(_) => Vec::new(),
        Source::Session(id) | Source::Exactly(id) => vec![id],
        Source::NativeHandle(token) => vec![&token.conversation, &token.workdir],
    };
    let work = match &request.kind {
        RequestKind::Open | RequestKind::Files(_) => &[][..],
        RequestKind::Work(Work::Prompt(prompt)) => std::slice::from_ref(prompt),
        RequestKind::Work(Work::Command(argv, _)) => argv,
    };
    // A client chooses this by whether it has a terminal.
    let options =
        crate::request::options::Options { on_ask: None, ..request.changes.options.clone() };
    let all = serde_json::json!([
        call,
        source,
        request.workdir,
        options,
        request.changes.reset,
        request.changes.profiles,
        work,
        request.keep
    ]);
    blake3::hash(all.to_string().as_bytes()).into()
}

pub fn given(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

pub fn caller(who: &Principal, caller: Option<v1::Caller>) -> Caller {
    let v1::Caller { path, providers, env } = caller.unwrap_or_default();
    let access = |access: v1::ProviderAccess| ProviderAccess {
        provider: access.provider,
        base_url: given(access.base_url),
        key: Secret::new(&access.api_key),
    };
    Caller {
        account: who.account(),
        path: given(path),
        providers: providers.into_iter().map(access).collect(),
        env: env.into_iter().collect(),
        remote: who.is_remote(),
    }
}

pub fn resumed(source: Option<v1::resume_request::Source>) -> Result<Source, Refusal> {
    match source {
        Some(v1::resume_request::Source::Session(id)) => Ok(Source::Session(id)),
        Some(v1::resume_request::Source::Handle(handle)) => self::source(handle),
        None => Err(Refusal::invalid("Resume needs a `session` or a `handle`")),
    }
}

pub fn opened(source: Option<v1::create_session_request::Source>) -> Result<Source, Refusal> {
    match source {
        Some(v1::create_session_request::Source::Session(id)) => Ok(Source::Session(id)),
        Some(v1::create_session_request::Source::Handle(handle)) => self::source(handle),
        None => Ok(Source::New),
    }
}

/// The request, how far it goes, and its turn.
pub fn attachment(
    request: tonic::Request<v1::AttachRequest>,
) -> Result<(v1::AttachRequest, Follow, Option<u32>), Refusal> {
    if request.get_ref().serve {
        // A turn waits for whoever serves it.
        Principal::of(&request).require(Role::Remote)?;
    }
    let request = request.into_inner();
    let follow = match request.follow() {
        v1::Follow::Unspecified => Follow::Turn,
        v1::Follow::None => Follow::Stored,
        v1::Follow::Session => Follow::Session,
    };
    let turn = (request.turn > 0).then_some(request.turn);
    Ok((request, follow, turn))
}

fn source(handle: v1::Handle) -> Result<Source, Refusal> {
    if handle.version > HANDLE_VERSION {
        let message = format!(
            "the handle has format {}, and this cavvyd reads only up to {HANDLE_VERSION}; upgrade it",
            handle.version
        );
        return Err(Refusal::new(Reason::NewerFormat, message));
    }
    let v1::Handle { session, harness, native_session_id: conversation, workdir, model, .. } =
        handle;
    Ok(given(session).map_or_else(
        || {
            Source::NativeHandle(NativeHandle {
                harness,
                conversation,
                workdir,
                model: given(model),
            })
        },
        Source::Session,
    ))
}

pub fn handle(record: &Record) -> v1::Handle {
    v1::Handle {
        version: HANDLE_VERSION,
        harness: record.options.harness.clone().unwrap_or_default(),
        session: record.id.to_string(),
        native_session_id: record
            .conversation
            .as_ref()
            .map(|conversation| conversation.id.clone())
            .unwrap_or_default(),
        workdir: record.workdir.to_string(),
        model: record.options.model.clone().unwrap_or_default(),
    }
}

/// A session with all that it remembers.
pub async fn describe(sessions: &Sessions, name: &str) -> Result<v1::Session, Refusal> {
    let summary = sessions.get(name).await?;
    let memory = sessions.memory(&summary.record.id).await?;
    let recalled = std::mem::take(&mut *memory.state());
    Ok(v1::Session {
        labels: recalled.labels.into_iter().collect(),
        tasks: recalled.tasks.into_iter().map(v1::Task::from).collect(),
        goal: recalled.goal,
        parent: recalled.parent,
        ..session(summary)
    })
}

pub fn session(Summary { record, state }: Summary) -> v1::Session {
    let handle = Some(handle(&record));
    v1::Session {
        id: record.id.into(),
        creator: record.creator.to_string(),
        state: state.into(),
        options: Some(v1::SessionOptions {
            workdir: record.workdir.into(),
            ..options::to_api(record.options)
        }),
        title: record.title,
        created: Some(record.created.into()),
        updated: Some(record.updated.into()),
        turns: record.turns,
        last_seq: record.last_seq,
        last_stop_reason: record.last_stop.into(),
        cost: record.cost.total(),
        cost_estimated: record.cost.is_estimate(),
        forked_from: record.forked_from.map(String::from).unwrap_or_default(),
        handle,
        ..v1::Session::default()
    }
}
