//! Puts calls into the audit trail. `methods` says what is recorded of each.
//!
//! [`Call`] copies the first message of a request, and of its answer where that names the session,
//! as they pass. It writes its record when it is dropped, so a caller cannot avoid one by leaving.

mod methods;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cavvy_proto::{SESSION_HEADER, TURN_HEADER};
use http_body_util::BodyExt;
use hyper::{HeaderMap, Request, Response};
use tonic::body::Body;

use self::methods::Method;
use super::access;
use crate::audit::{self, Entry, Kind, UNKNOWN};
use crate::grpc::{MAX_MESSAGE, PREFIX};
use crate::lock::lock;
use crate::request::{Account, Reason, Refusal};

/// The key under which a refusal at the socket names its caller.
pub const CALLER: &str = "caller";

/// The address of a remote caller, which its listener puts into each request's extensions.
#[derive(Clone, Copy)]
pub struct Peer(pub SocketAddr);

/// Records a `login` or the like, which is no gRPC call. Even a viewer can repeat it.
pub fn record(account: &Account, action: &str, peer: SocketAddr) {
    audit::record(Kind::Read, Entry::new(&account.id, action).with("peer", peer.ip()));
}

/// Records a caller that was refused outside a gRPC call, before it had proved a name.
pub fn refused(call: &'static str, reason: Reason, peer: SocketAddr) {
    let entry = Entry::new(UNKNOWN, "refused").with("call", call).with("peer", peer.ip());
    audit::record(Kind::Refusal, entry.with("reason", reason.word()));
}

/// Records a TLS handshake that has failed, if the client's certificate was the cause.
pub fn failed_handshake(error: &std::io::Error, peer: SocketAddr) {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    if let Some(rustls::Error::InvalidCertificate(_)) = cause {
        refused("handshake", Reason::Unauthenticated, peer);
    }
}

/// What a call has shown so far.
#[derive(Clone, Default)]
pub struct Notes(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    request: FirstMessage,
    answer: FirstMessage,
    session: String,
}

impl Notes {
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        request.extensions().get::<Self>().cloned().unwrap_or_default()
    }

    /// Gives the whole id of the session that the request has named.
    pub fn session(&self, id: &str) {
        lock(&self.0).session = id.into();
    }
}

/// One call of the API, until its record is written.
pub struct Call {
    /// Empty if no method has it, since it is then the caller's own text.
    name: String,
    method: Method,
    actor: String,
    sees_all: bool,
    peer: Option<Peer>,
    notes: Notes,
    /// The headers of its answer, once it has one.
    headers: Option<HeaderMap>,
}

impl Call {
    pub fn begin(caller: Result<Account, &Refusal>, request: &mut Request<Body>) -> Self {
        let path = request.uri().path();
        let name = path.rsplit('/').next().filter(|name| {
            access::required_role(path).is_some() && name.len() <= 32 && crate::text::is_word(name)
        });
        let (name, method) = (name.unwrap_or_default().to_owned(), methods::at(path));
        let (actor, sees_all) = match caller {
            Ok(account) => (account.id.to_string(), account.sees_all),
            Err(refusal) => (refusal.metadata.get(CALLER).map_or(UNKNOWN, |id| id).into(), false),
        };
        let (notes, peer) = (Notes::default(), request.extensions().get().copied());
        if method.reads_request {
            let (seen, body) = (notes.clone(), std::mem::take(request.body_mut()));
            *request.body_mut() = copying(body, move |data| lock(&seen.0).request.add(data));
        }
        request.extensions_mut().insert(notes.clone());
        Self { name, method, actor, sees_all, peer, notes, headers: None }
    }

    pub fn answered(mut self, response: Response<Body>) -> Response<Body> {
        self.headers = Some(response.headers().clone());
        if self.method.answer.is_none() || response.headers().contains_key("grpc-status") {
            return response;
        }
        let mut call = Some(self);
        let copy = move |data: &Bytes| {
            call.take_if(|call| {
                let answer = &mut lock(&call.notes.0).answer;
                answer.add(data);
                answer.message().is_some()
            });
        };
        response.map(|body| copying(body, copy))
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.as_ref()?.get(name)?.to_str().ok()
    }

    fn is_refusal(&self, reason: &str) -> bool {
        match reason {
            "UNAUTHENTICATED" | "NOT_OWNER" | "VIEW_ONLY" | "HOST_FORBIDS" | "DENIED"
            | "BUDGET_SPENT" => true,
            // Another's session is answered exactly as one that does not exist.
            "SESSION_NOT_FOUND" | "NOT_PENDING" => !self.sees_all,
            _ => false,
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Seen { request, answer, session } = std::mem::take(&mut *lock(&self.notes.0));
        let mut entry = Entry::new(&self.actor, self.method.action);
        if let Some(Peer(peer)) = self.peer {
            entry = entry.with("peer", peer.ip());
        }
        if let Some(message) = request.message() {
            entry = (self.method.request)(entry, message);
        }
        entry = entry.session(self.header(SESSION_HEADER).unwrap_or(&session));
        entry = entry.with("turn", self.header(TURN_HEADER).unwrap_or_default());
        let reason = self.header("cavvy-reason").unwrap_or_default();
        let is_refusal = self.is_refusal(reason);
        if is_refusal {
            let refusal = entry.clone().action("refused").with("call", &self.name);
            audit::record(Kind::Refusal, refusal.with("reason", reason));
        }
        // A request that never arrived whole has done nothing.
        let Some(kind) = self.method.kind.filter(|_| request.message().is_some()) else { return };
        match (self.header("grpc-status"), self.method.answer.zip(answer.message())) {
            // With these, a part of the work may have been done. A token can end during its call.
            (Some(_), _) if PARTIAL.contains(&reason) => {
                audit::record(kind, entry.with("error", reason))
            }
            (Some(status), _) if status != "0" => {}
            _ if self.headers.is_none() => audit::record(kind, entry.with("error", "CALLER_LEFT")),
            (_, Some((sessions, message))) => {
                for id in sessions(message) {
                    audit::record(kind, entry.clone().session(&id));
                }
            }
            (_, None) => audit::record(kind, entry),
        }
    }
}

const PARTIAL: [&str; 4] = ["UNREACHABLE", "STORAGE_FAILED", "GIT_FAILED", "UNAUTHENTICATED"];

fn copying(body: Body, mut copy: impl FnMut(&Bytes) + Send + 'static) -> Body {
    Body::new(body.map_frame(move |frame| {
        frame.data_ref().into_iter().for_each(&mut copy);
        frame
    }))
}

/// The beginning of a body, up to the end of its first message.
#[derive(Default)]
struct FirstMessage(Vec<u8>);

impl FirstMessage {
    fn end(&self) -> Option<usize> {
        let length = self.0.get(1..PREFIX)?.try_into().map(u32::from_be_bytes).ok()?;
        Some(PREFIX + length as usize)
    }

    fn add(&mut self, data: &[u8]) {
        if self.end().is_none_or(|end| self.0.len() < end && end <= PREFIX + MAX_MESSAGE) {
            self.0.extend_from_slice(data);
        }
    }

    fn message(&self) -> Option<&[u8]> {
        self.0.get(PREFIX..self.end()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_split_of_a_body_gives_its_first_message() {
        let body = b"\0\0\0\0\x03one\0\0\0\0\x03two";
        for size in 1..=body.len() {
            let mut first = FirstMessage::default();
            body.chunks(size).for_each(|piece| first.add(piece));
            assert_eq!(first.message(), Some(&b"one"[..]), "{size}");
        }
    }
}
