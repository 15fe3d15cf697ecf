//! Between the API's messages and the daemon's own types.

use std::time::Duration;

use cavvy_proto::v1;

use crate::gateway::{Access, Secret};
use crate::journal::{Receipt, Record};
use crate::options::{Options, Permissions, Span};
use crate::refusal::{Reason, Refusal};
use crate::session::{
    Caller, Changes, Errand, HANDLE_VERSION, Request, Source, Summary, Token, Work,
};

const MAX_KEY: usize = 256;

/// What the calls that open a session or add a turn have in common.
pub(super) struct Asked {
    /// The call's name. A key that is used with another call is a conflict.
    pub call: &'static str,
    pub source: Source,
    pub options: Option<v1::SessionOptions>,
    pub caller: Option<v1::Caller>,
    pub errand: Errand,
    pub keep: bool,
    pub idempotency_key: String,
}

impl TryFrom<Asked> for Request {
    type Error = Refusal;

    fn try_from(asked: Asked) -> Result<Self, Refusal> {
        let Asked { call, source, options, caller: who, errand, keep, idempotency_key } = asked;
        let mut options = options.unwrap_or_default();
        let workdir = given(std::mem::take(&mut options.workdir));
        let mut request = Self {
            source,
            workdir,
            changes: changes(options)?,
            caller: caller(who),
            errand,
            keep,
            receipt: None,
            abandoned: Default::default(),
        };
        if idempotency_key.len() > MAX_KEY {
            return Err(Refusal::invalid(format!("an idempotency key may have {MAX_KEY} bytes")));
        }
        request.receipt = given(idempotency_key)
            .map(|key| Receipt { key, fingerprint: fingerprint(call, &request) });
        Ok(request)
    }
}

/// A digest of what a request asks for. It leaves out the caller, whose key may have been renewed
/// and must not be stored in any form, and empty options, of which later releases have more.
fn fingerprint(call: &str, request: &Request) -> [u8; 32] {
    let source = match &request.source {
        Source::New => Vec::new(),
        Source::Session(id) | Source::Exactly(id) => vec![id],
        Source::Token(token) => vec![&token.conversation, &token.workdir],
    };
    let work = match &request.errand {
        Errand::Open | Errand::Files(_) => &[][..],
        Errand::Work(Work::Prompt(prompt)) => std::slice::from_ref(prompt),
        Errand::Work(Work::Command(argv, _)) => argv,
    };
    let mut options = serde_json::json!(request.changes.options);
    if let Some(options) = options.as_object_mut() {
        options.retain(|_, value| !matches!(value.to_string().as_str(), "null" | "[]" | "{}"));
    }
    let all = serde_json::json!([
        call,
        source,
        request.workdir,
        options,
        request.changes.reset,
        work,
        request.keep
    ]);
    blake3::hash(all.to_string().as_bytes()).into()
}

pub(super) fn given(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

pub(super) fn caller(caller: Option<v1::Caller>) -> Caller {
    let v1::Caller { path, providers } = caller.unwrap_or_default();
    let access = |access: v1::ProviderAccess| Access {
        provider: access.provider,
        base_url: given(access.base_url),
        key: Secret::new(&access.api_key),
    };
    Caller { path: given(path), providers: providers.into_iter().map(access).collect() }
}

fn changes(options: v1::SessionOptions) -> Result<Changes, Refusal> {
    let permissions = match v1::Permissions::try_from(options.permissions) {
        Ok(v1::Permissions::Unspecified) => None,
        Ok(v1::Permissions::ReadOnly) => Some(Permissions::ReadOnly),
        Ok(v1::Permissions::Full) => Some(Permissions::Full),
        Err(_) => {
            let message =
                "this daemon does not know the permissions that were asked for; upgrade cavvyd";
            return Err(Refusal::invalid(message));
        }
    };
    let span = |timeout| {
        Duration::try_from(timeout).ok().filter(|timeout| *timeout <= Span::MAX).map(Span)
    };
    let wrong_timeout =
        || Refusal::invalid("the timeout must be more than 0 and less than a hundred years");
    Ok(Changes {
        reset: options.reset,
        options: Options {
            harness: given(options.harness),
            model: given(options.model),
            permissions,
            timeout: options
                .timeout
                .map(|timeout| span(timeout).ok_or_else(wrong_timeout))
                .transpose()?,
            instructions: options.instructions,
            disable_tools: options.disable_tools,
            provider_tools: options.provider_tools,
            max_iterations: options.max_iterations,
            max_cost: options.max_cost,
            max_session_cost: options.max_session_cost,
            output_schema: options.output_schema,
            background: options.background,
            staged: options.staged,
            track_all: options.track_all,
            native_options: options.native_options.into_iter().collect(),
        },
    })
}

pub(super) fn source(handle: v1::Handle) -> Result<Source, Refusal> {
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
        || Source::Token(Token { harness, conversation, workdir, model: given(model) }),
        Source::Session,
    ))
}

pub(super) fn handle(record: &Record) -> v1::Handle {
    v1::Handle {
        version: HANDLE_VERSION,
        harness: record.options.harness.clone().unwrap_or_default(),
        session: record.id.clone(),
        native_session_id: record
            .conversation
            .as_ref()
            .map(|conversation| conversation.id.clone())
            .unwrap_or_default(),
        workdir: record.workdir.clone(),
        model: record.options.model.clone().unwrap_or_default(),
    }
}

pub(super) fn session(Summary { record, state }: Summary) -> v1::Session {
    let handle = Some(handle(&record));
    let options = record.options;
    v1::Session {
        id: record.id,
        state: state.into(),
        options: Some(v1::SessionOptions {
            workdir: record.workdir,
            harness: options.harness.unwrap_or_default(),
            model: options.model.unwrap_or_default(),
            permissions: v1::Permissions::from(options.permissions.unwrap_or_default()).into(),
            timeout: options.timeout.and_then(|span| span.0.try_into().ok()),
            instructions: options.instructions,
            disable_tools: options.disable_tools,
            provider_tools: options.provider_tools,
            max_iterations: options.max_iterations,
            max_cost: options.max_cost,
            max_session_cost: options.max_session_cost,
            output_schema: options.output_schema,
            background: options.background,
            native_options: options.native_options.into_iter().collect(),
            reset: Vec::new(),
            staged: options.staged,
            track_all: options.track_all,
        }),
        title: record.title,
        created: Some(record.created.into()),
        updated: Some(record.updated.into()),
        turns: record.turns,
        last_seq: record.last_seq,
        last_stop_reason: record.last_stop.into(),
        cost: record.cost.total(),
        forked_from: record.forked_from.unwrap_or_default(),
        handle,
    }
}
