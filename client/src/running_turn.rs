//! The calls on a running turn (approvals, messages and replies), and the check of policy files.

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};

use crate::v1::{self, PendingApproval, Verdict};
use crate::{Client, Error};

/// An answer to an approval.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    /// Allows it this once.
    Approve,
    /// Allows what the approval's `always` describes, for the rest of the session.
    ApproveAlways,
    /// Refuses it.
    Refuse,
}

impl From<Decision> for Verdict {
    fn from(decision: Decision) -> Self {
        match decision {
            Decision::Approve => Self::Approved,
            Decision::ApproveAlways => Self::ApprovedAlways,
            Decision::Refuse => Self::Refused,
        }
    }
}

impl Client {
    /// Streams the approvals that wait, the oldest first: one session's, or with `None` all.
    pub async fn approvals(
        &self,
        session: Option<&str>,
    ) -> Result<BoxStream<'static, Result<PendingApproval, Error>>, Error> {
        let request = v1::ListApprovalsRequest { session: session.unwrap_or_default().to_owned() };
        Ok(self.api().list_approvals(request).await?.into_inner().err_into().boxed())
    }

    /// Answers an approval, and returns the id of its session. The first answer wins, and a later
    /// one is refused as `NotPending`.
    ///
    /// ```no_run
    /// use cavvy::Decision;
    /// use cavvy::v1::event::Kind;
    ///
    /// # async fn example(client: cavvy::Client, mut turn: cavvy::Turn) -> Result<(), cavvy::Error> {
    /// while let Some(event) = turn.next().await? {
    ///     if let Some(Kind::Approval(ask)) = event.kind {
    ///         let is_test = ask.tool == "bash" && ask.preview == "cargo test";
    ///         let decision = if is_test { Decision::Approve } else { Decision::Refuse };
    ///         client.answer(&ask.id, decision).await?;
    ///     }
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn answer(&self, approval: &str, decision: Decision) -> Result<String, Error> {
        self.send_answer(approval, decision, "").await
    }

    /// Refuses an approval, and tells the model why. With a reason, a refused tool call does not
    /// end the turn.
    pub async fn refuse(&self, approval: &str, reason: &str) -> Result<String, Error> {
        self.send_answer(approval, Decision::Refuse, reason).await
    }

    async fn send_answer(
        &self,
        id: &str,
        decision: Decision,
        reason: &str,
    ) -> Result<String, Error> {
        let verdict = Verdict::from(decision).into();
        let request = v1::AnswerApprovalRequest { id: id.into(), verdict, reason: reason.into() };
        Ok(self.api().answer_approval(request).await?.into_inner().session)
    }

    /// Puts a message into a session's running turn, and returns that turn's number.
    ///
    /// It returns once the input policies have passed the message, so it may wait for an
    /// approval. If the turn has ended it is refused as `NoRunningTurn`, and the text can be sent
    /// as a prompt instead.
    ///
    /// ```no_run
    /// use cavvy::TurnOptions;
    /// use cavvy::v1::Reason;
    ///
    /// # async fn example(client: cavvy::Client, session: &str) -> Result<(), cavvy::Error> {
    /// let text = "leave the lock file alone";
    /// match client.say(session, text).await {
    ///     Err(error) if error.reason() == Some(Reason::NoRunningTurn) => {
    ///         client.resume(session, text, TurnOptions::default()).await?;
    ///     }
    ///     other => println!("turn {} has it", other?),
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn say(&self, session: &str, text: &str) -> Result<u32, Error> {
        let request = v1::SayRequest { session: session.to_owned(), text: text.to_owned() };
        Ok(self.api().say(request).await?.into_inner().turn)
    }

    /// Answers a `ToolRequest` with the tool's result, or a `ContinuationRequest` with the next
    /// message or an empty one. It is for a stream from [`crate::AttachOptions::serve`], since a
    /// [`crate::Turn`] answers by itself.
    pub async fn reply(&self, request: &str, reply: Result<String, String>) -> Result<(), Error> {
        let (is_error, text) = (reply.is_err(), reply.unwrap_or_else(|fault| fault));
        self.api().reply(v1::ReplyRequest { id: request.to_owned(), text, is_error }).await?;
        Ok(())
    }

    /// Validates policy files, and tells what they would say to a sample. A wrong file is refused
    /// as `InvalidPolicy`.
    pub async fn check_policy(
        &self,
        files: Vec<v1::PolicyFile>,
        sample: Option<v1::PolicySample>,
    ) -> Result<v1::CheckPolicyResponse, Error> {
        Ok(self.api().check_policy(v1::CheckPolicyRequest { files, sample }).await?.into_inner())
    }
}
