//! Converts the API's requests into what a backend takes.

use std::io;

use cavvy_proto::v1;
use futures_util::StreamExt;
use tonic::Streaming;

use super::access::{Identity, Principal};
use crate::request::backend::{Input, TerminalInput, TerminalInputs};
use crate::request::submission::{HANDLE_VERSION, NativeHandle, Source};
use crate::request::{Caller, Dollars, ProviderAccess, Reason, Refusal, Secret};
use crate::text::non_empty;

pub fn caller(who: &Principal, caller: Option<v1::Caller>) -> Caller {
    let of_login = || who.browser.as_ref()?.caller.as_deref().cloned();
    let v1::Caller { path, providers, env, user_config } =
        caller.or_else(of_login).unwrap_or_default();
    let access = |access: v1::ProviderAccess| ProviderAccess {
        provider: access.provider,
        base_url: non_empty(access.base_url),
        key: Secret::new(&access.api_key),
        variables: (access.variables.into_iter())
            .filter_map(|(name, value)| Some((name, Secret::new(&value)?)))
            .collect(),
    };
    Caller {
        account: who.account(),
        path: non_empty(path),
        providers: providers.into_iter().map(access).collect(),
        env: env.into_iter().collect(),
        user_config: user_config.map(Into::into),
        remote: who.is_remote(),
        daily_budget: match &who.identity {
            Identity::Token(token) => token.daily_budget.map(Dollars::get),
            Identity::User(_) | Identity::Certificate(_) => None,
        },
        hub: None,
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
    let native = NativeHandle { harness, conversation, workdir, model: non_empty(model) };
    Ok(non_empty(session).map_or(Source::NativeHandle(native), Source::Session))
}

/// The bytes in the rest of a client's stream. A message that has none cuts them short.
pub fn input<T: Send + 'static>(messages: Streaming<T>, bytes: fn(T) -> Option<Vec<u8>>) -> Input {
    let cut_short = || io::ErrorKind::InvalidData.into();
    messages.map(move |message| message.ok().and_then(bytes).ok_or_else(cut_short)).boxed()
}

/// The rest of a client's stream, up to a message that is out of place.
pub fn terminal_inputs<T: Send + 'static>(
    messages: Streaming<T>,
    input: fn(T) -> Option<TerminalInput>,
) -> TerminalInputs {
    messages.scan((), move |(), message| std::future::ready(message.ok().and_then(input))).boxed()
}
