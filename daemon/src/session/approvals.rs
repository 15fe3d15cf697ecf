//! Passes a client's answer to the approval or the request that waits for it.

use cavvy_proto::v1::{self, Verdict};

use super::Sessions;
use crate::enforce::Answer;
use crate::request::{Refusal, not_pending};

const MAX_REPLY: usize = 1 << 20;
const MAX_REASON: usize = 16 << 10;

/// `may_answer` is asked about the approval's session.
pub fn answer(
    sessions: &Sessions,
    may_answer: impl Fn(&str) -> bool,
    by: String,
    request: v1::AnswerApprovalRequest,
) -> Result<v1::AnswerApprovalResponse, Refusal> {
    let verdict = request.verdict();
    if !matches!(verdict, Verdict::Approved | Verdict::ApprovedAlways | Verdict::Refused) {
        return Err(Refusal::invalid("the verdict must be APPROVED, APPROVED_ALWAYS or REFUSED"));
    }
    let reason = request.reason.trim().to_owned();
    Refusal::check([
        (!reason.is_empty() && verdict != Verdict::Refused, "only a refusal can have a reason"),
        (reason.len() > MAX_REASON, "a reason may have 16 KiB; send a shorter one"),
    ])?;
    let pending_requests = sessions.pending();
    if !pending_requests.session_of(&request.id).is_some_and(|session| may_answer(&session)) {
        return Err(not_pending("approval", &request.id));
    }
    let session = pending_requests.answer(&request.id, Answer { verdict, by, reason })?;
    Ok(v1::AnswerApprovalResponse { session })
}

/// `may_reply` is asked about the request's session.
pub fn reply(
    sessions: &Sessions,
    may_reply: impl Fn(&str) -> bool,
    request: v1::ReplyRequest,
) -> Result<(), Refusal> {
    let v1::ReplyRequest { id, text, is_error } = request;
    if text.len() > MAX_REPLY {
        return Err(Refusal::invalid("a reply may have 1 MiB; send a shorter one"));
    }
    let pending_requests = sessions.pending();
    if !pending_requests.session_of(&id).is_some_and(|session| may_reply(&session)) {
        return Err(not_pending("request", &id));
    }
    pending_requests.reply(&id, if is_error { Err(text) } else { Ok(text) })
}
