//! `cavvy run --attempts`: starts the tries, asks their approvals, and cancels all on a signal.

use std::cell::RefCell;
use std::pin::pin;

use cavvy::v1::attempt_update::Kind as Update;
use cavvy::v1::event::Kind;
use cavvy::v1::{Attempt, Event};
use cavvy::{Client, Error};
use futures_util::future::join_all;
use futures_util::{Stream, TryStreamExt};

use super::follow::Follower;
use super::request::{self, TurnKind};
use super::{Context, uploads};
use crate::args::Run;
use crate::console::Console;
use crate::exit::{ExitCodes, Failure};
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::view::{AnswerFormat, EventView, TranscriptMode, attempts as view};

pub(super) async fn run(
    mut run: Run,
    count: u32,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let models =
        if run.agent.model.len() > 1 { std::mem::take(&mut run.agent.model) } else { Vec::new() };
    let (mut request, client) =
        signals.or(async { Ok((request::run(run).await?, context.client().await?)) }).await?;
    let terminal = context.terminal;
    if request.upload {
        signals.or(uploads::send_workdir(&mut request.settings, None, &client, terminal)).await?;
    }
    let TurnKind::Run { prompt } = &request.work else {
        return Err(Failure::invalid("attempts are new sessions; leave out --continue"));
    };
    // They can be cancelled only once the daemon has named them, so an earlier signal waits for that.
    let mut starting =
        pin!(async { Ok(client.run_attempts(prompt, count, &models, request.options()).await?) });
    let (started, early) = match signals.or(&mut starting).await {
        Err(Failure::Signalled(signal)) => {
            signals.ignore_hangup();
            (signals.or(starting).await?, Some(signal))
        }
        started => (started?, None),
    };
    for attempt in &started {
        view::started(attempt, &mut terminal.screen);
        if request.upload {
            uploads::record_folder(&attempt.session, &request.settings.workdir);
        }
    }
    if request.detach && early.is_none() {
        let screen = &mut terminal.screen;
        if !screen.setup.json {
            started.iter().for_each(|it| screen.print(&crate::terminal::escape::name(&it.session)));
        }
        return Ok(0);
    }
    let mut running = Running { client: &client, started, ended: Vec::new(), terminal };
    let outcome = match early {
        Some(signal) => Err(Failure::Signalled(signal)),
        None => signals.or(running.follow(Approvals::Ask)).await,
    };
    signals.ignore_hangup();
    let code = match outcome {
        Ok(()) => i32::from(!running.ended.iter().any(view::has_succeeded)),
        Err(Failure::Signalled(signal)) => {
            signals.or(running.cancel()).await?;
            signals.or(running.follow(Approvals::Skip)).await?;
            ExitCodes::Usual.signalled(signal)
        }
        Err(Failure::Unwritable) => {
            return signals.or(running.cancel()).await.and(Err(Failure::Unwritable));
        }
        Err(Failure::Refused(mut report) | Failure::Failed(mut report)) => {
            report.message += "\nthe attempts may go on; `cavvy ls` shows them";
            return Err(Failure::Failed(report));
        }
    };
    running.ended.sort_by_key(|attempt| attempt.number);
    let are_clones = !request.settings.repo.is_empty();
    view::table(&running.ended, are_clones, &mut running.terminal.screen);
    Ok(code)
}

/// The attempts that were started, and the results so far.
struct Running<'a> {
    client: &'a Client,
    started: Vec<Attempt>,
    ended: Vec<Attempt>,
    terminal: &'a mut Terminal,
}

/// What becomes of approvals. After a cancel they are all over, and may have been shown.
#[derive(Clone, Copy, PartialEq)]
enum Approvals {
    Ask,
    Skip,
}

impl Running<'_> {
    /// Returns once all have ended. If the future is dropped, it can be called again.
    async fn follow(&mut self, approvals: Approvals) -> Result<(), Failure> {
        let sessions = self.started.iter().map(|attempt| attempt.session.clone()).collect();
        let updates = self.client.follow_attempts(sessions).await?.try_filter(|update| {
            std::future::ready(approvals == Approvals::Ask || matches!(update, Update::Ended(_)))
        });
        let results = RefCell::new(Vec::new());
        let console = Console::new(self.client.clone(), &self.terminal.screen);
        let view =
            EventView::transcript(&self.terminal.screen, TranscriptMode::Live, AnswerFormat::Text);
        let events = pin!(events(updates, &self.started, &results));
        let mut follower = Follower::new(events, view, self.terminal).asking(console);
        follower.status = Some("the attempts are running");
        while follower.next().await?.is_some() {
            for attempt in results.take() {
                if self.ended.iter().all(|known| known.number != attempt.number) {
                    view::ended(&attempt, &mut follower.terminal.screen);
                    self.ended.push(attempt);
                }
            }
        }
        follower.terminal.screen.hide_spinner();
        Ok(())
    }

    /// Each is tried, even if another cannot be reached.
    async fn cancel(&self) -> Result<(), Failure> {
        let calls =
            self.started.iter().map(|attempt| self.client.cancel(&attempt.session, Some(1)));
        join_all(calls)
            .await
            .into_iter()
            .try_for_each(|it| it.map(drop).map_err(Failure::after_start))
    }
}

/// The approvals, each with its attempt's name. A result is put aside, and an empty event stands for
/// it, so that it is not shown between a question and its answer.
fn events<'a>(
    updates: impl Stream<Item = Result<Update, Error>> + 'a,
    started: &'a [Attempt],
    results: &'a RefCell<Vec<Attempt>>,
) -> impl Stream<Item = Result<Event, Error>> + 'a {
    updates.map_ok(|update| match update {
        Update::Ended(attempt) => {
            results.borrow_mut().push(attempt);
            Event::default()
        }
        Update::Event(mut event) => {
            let attempt = started.iter().find(|attempt| attempt.session == event.session);
            if let (Some(Kind::Approval(approval)), Some(attempt)) = (&mut event.kind, attempt) {
                let agent = format!("attempt {} {}", attempt.number, approval.agent);
                approval.agent = agent.trim_end().into();
            }
            event
        }
    })
}
