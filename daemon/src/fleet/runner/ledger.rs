//! Reports to the hub what its turns have spent, and brings back the balances that they ask for.
//!
//! A spending stays marked in the journal until a hub has stored it, so none is lost with a link.

use cavvy_link::{Balance, LedgerAnswer, LedgerReport, Spending};
use futures_util::{Stream, stream};
use tokio::sync::mpsc;
use tonic::Streaming;

use crate::budget::Question;
use crate::request::{CallerId, Reason, Refusal};
use crate::session::Sessions;

/// The limits on one report.
const MAX_SPENDINGS: u32 = 1024;
const MAX_QUESTIONS: usize = 256;

struct Reporter {
    sessions: Sessions,
    answers: Streaming<LedgerAnswer>,
    questions: mpsc::Receiver<Question>,
    /// The questions for the first report that leaves no spending unsent.
    waiting: Vec<Question>,
    /// What the report that has no answer yet holds.
    sent: Option<(Vec<Spending>, Vec<Question>)>,
}

pub(super) fn reports(
    sessions: Sessions,
    answers: Streaming<LedgerAnswer>,
) -> impl Stream<Item = Result<LedgerReport, Refusal>> {
    let questions = sessions.ledger().uplink.connect();
    let reporter = Reporter { sessions, answers, questions, waiting: Vec::new(), sent: None };
    stream::try_unfold(reporter, |mut reporter| async {
        reporter.take_answer().await?;
        Ok(reporter.next_report().await?.map(|report| (report, reporter)))
    })
}

impl Reporter {
    async fn take_answer(&mut self) -> Result<(), Refusal> {
        let Some((spendings, questions)) = self.sent.take() else { return Ok(()) };
        let unanswered = || Refusal::new(Reason::Unreachable, "the hub has not answered");
        let mut balances = self
            .answers
            .message()
            .await
            .ok()
            .flatten()
            .ok_or_else(unanswered)?
            .balances
            .into_iter();
        for Question { asked, answer } in questions {
            let balance = asked.map_or(Some(Balance::default()), |_| balances.next());
            let _ = answer.send(balance.ok_or_else(unanswered)?);
        }
        if !spendings.is_empty() {
            self.sessions.journal().mark_sent(spendings).await?;
        }
        Ok(())
    }

    /// Waits until there is something to send. Returns nothing once a later link has taken over.
    async fn next_report(&mut self) -> Result<Option<LedgerReport>, Refusal> {
        loop {
            // The questions are taken first, so that all that was spent before them is read.
            let room = MAX_QUESTIONS - self.waiting.len();
            self.waiting.extend(std::iter::from_fn(|| self.questions.try_recv().ok()).take(room));
            let mut spendings = self.sessions.journal().unsent_spending(MAX_SPENDINGS).await?;
            if !(spendings.is_empty() && self.waiting.is_empty()) {
                let is_all = spendings.len() < MAX_SPENDINGS as usize;
                let questions = if is_all { std::mem::take(&mut self.waiting) } else { Vec::new() };
                for spending in &mut spendings {
                    spending.caller = CallerId::from(&spending.caller).for_hub().into();
                }
                let asked = questions.iter().filter_map(|it| it.asked.clone()).collect();
                self.sent = Some((spendings.clone(), questions));
                return Ok(Some(LedgerReport { spendings, questions: asked }));
            }
            tokio::select! {
                question = self.questions.recv() => match question {
                    Some(question) => self.waiting.push(question),
                    None => return Ok(None),
                },
                () = self.sessions.ledger().uplink.spent.notified() => {}
            }
        }
    }
}
