//! Approvals, replies and messages into a running turn.

use cavvy_proto::v1::{self, Verdict};

use crate::refusal::Refusal;
use crate::session::{Answer, Sessions};

const MAX_REPLY: usize = 1 << 20;

pub async fn approvals(
    sessions: &Sessions,
    request: v1::ListApprovalsRequest,
) -> Result<Vec<v1::PendingApproval>, Refusal> {
    let session = match super::convert::given(request.session) {
        Some(name) => Some(sessions.get(&name).await?.record.id),
        None => None,
    };
    Ok(sessions.services().desk.approvals(session.as_deref()))
}

pub async fn answer(
    sessions: &Sessions,
    by: String,
    request: v1::AnswerApprovalRequest,
) -> Result<v1::AnswerApprovalResponse, Refusal> {
    let verdict = request.verdict();
    if !matches!(verdict, Verdict::Approved | Verdict::ApprovedAlways | Verdict::Refused) {
        return Err(Refusal::invalid("the verdict must be APPROVED, APPROVED_ALWAYS or REFUSED"));
    }
    let session = sessions.services().desk.answer(&request.id, Answer { verdict, by })?;
    Ok(v1::AnswerApprovalResponse { session })
}

pub fn reply(sessions: &Sessions, request: v1::ReplyRequest) -> Result<v1::ReplyResponse, Refusal> {
    let v1::ReplyRequest { id, text, is_error } = request;
    if text.len() > MAX_REPLY {
        return Err(Refusal::invalid("a reply may have 1 MiB; send a shorter one"));
    }
    sessions.services().desk.reply(&id, if is_error { Err(text) } else { Ok(text) })?;
    Ok(v1::ReplyResponse {})
}
