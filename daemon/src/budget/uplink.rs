//! The way from a runner's turns to whichever link to a hub is open.

use cavvy_link::{Balance, BudgetQuestion};
use tokio::sync::{Notify, mpsc, oneshot, watch};

/// Questions that wait for the next report. After that, their turns wait.
const QUEUED_QUESTIONS: usize = 256;

/// A question for the hub. It is answered after all that was spent before has been stored there.
pub struct Question {
    /// Absent if the turn only waits for that.
    pub asked: Option<BudgetQuestion>,
    pub answer: oneshot::Sender<Balance>,
}

/// Where a hub's turns put their questions, and say that there is something to report.
#[derive(Default)]
pub struct Uplink {
    link: watch::Sender<Option<mpsc::Sender<Question>>>,
    pub spent: Notify,
}

impl Uplink {
    /// Gives a new link the questions from now on.
    pub fn connect(&self) -> mpsc::Receiver<Question> {
        let (sender, questions) = mpsc::channel(QUEUED_QUESTIONS);
        self.link.send_replace(Some(sender));
        questions
    }

    /// Waits for as long as it takes to reach a hub.
    pub(super) async fn ask(&self, asked: &BudgetQuestion) -> Balance {
        let mut links = self.link.subscribe();
        loop {
            if let Some(balance) = self.try_ask(Some(asked.clone())).await {
                return balance;
            }
            let _ = links.changed().await;
        }
    }

    /// Gives up if there is no link, or if it breaks.
    pub(super) async fn try_ask(&self, asked: Option<BudgetQuestion>) -> Option<Balance> {
        let link = self.link.borrow().clone()?;
        let (answer, answered) = oneshot::channel();
        link.send(Question { asked, answer }).await.ok()?;
        answered.await.ok()
    }
}
