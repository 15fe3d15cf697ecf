//! Runs one turn: sends it, shows it, and cancels it on a signal.

use std::pin::pin;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, Follow};
use cavvy::{AttachOptions, Client, Error};
use futures_util::stream::{LocalBoxStream, StreamExt};
use tokio::time::timeout;

use super::follow::Follower;
use super::request::{TurnKind, TurnRequest};
use super::{Context, on_terminal, uploads};
use crate::console::{Console, Overlay};
use crate::exit::{ExitCodes, Failure, Signal};
use crate::relay::Relay;
use crate::signals::Signals;
use crate::terminal::escape;
use crate::terminal::screen::{OutputSetup, Screen, Style};
use crate::view::json::Object;
use crate::view::{AnswerFormat, EventView, TranscriptMode};

/// How long `--detach` waits for an event before it asks whether the turn is behind another.
const QUEUE_CHECK_DELAY: Duration = Duration::from_millis(100);
/// How long after a signal a turn may still be accepted, and then cancelled, if its clone was just ending.
const CLONE_GRACE: Duration = Duration::from_millis(500);

pub(super) async fn run(
    request: impl Future<Output = Result<TurnRequest, Failure>>,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let (mut request, client) =
        signals.or(async { Ok((request.await?, context.client().await?)) }).await?;
    if request.upload {
        let source = request.work.source();
        signals
            .or(uploads::send_workdir(&mut request.settings, source, &client, context.terminal))
            .await?;
    }
    let is_exec = matches!(request.work, TurnKind::Exec { .. });
    let codes = if is_exec { ExitCodes::Exec } else { ExitCodes::Usual };
    let setup = context.terminal.screen.setup;
    let mut console = Console::new(client.clone(), &context.terminal.screen);
    let (relay, keys) = (request.tty && !setup.json).then(Relay::new).transpose()?.unzip();
    let shared = (is_exec && !request.tty).then(|| console.share_stdin()).flatten();

    if request.detach {
        signals.ignore_hangup();
    }
    // A turn can be cancelled only once the daemon has named it, so an earlier signal waits for
    // that.
    let mut accepting = pin!(async {
        let turn = request.send(&client, shared, keys).await?;
        let answer = answer_format(&request, &client, turn.session(), setup).await;
        Ok((turn, answer))
    });
    let clones = !request.settings.repo.is_empty();
    let waiting = context.terminal.spin_while(clones.then_some("cloning"), &mut accepting);
    let (accepted, early) = match signals.or(async { waiting.await? }).await {
        Err(Failure::Signalled(signal)) => {
            signals.ignore_hangup();
            // The daemon gives a clone up when its caller leaves.
            let limit = if clones { CLONE_GRACE } else { Duration::MAX };
            let waiting = async {
                timeout(limit, accepting).await.unwrap_or(Err(Failure::Signalled(signal)))
            };
            (signals.or(waiting).await, Some(signal))
        }
        accepted => (accepted, None),
    };
    let (turn, answer) = accepted?;
    if request.upload {
        uploads::record_folder(turn.session(), &request.settings.workdir);
    }

    let view = match codes {
        ExitCodes::Exec if !request.detach => EventView::command(&context.terminal.screen),
        // A log is read later and elsewhere, so its hints keep the id.
        _ => EventView::transcript(&context.terminal.screen, TranscriptMode::Live, answer)
            .in_folder(crate::input::current_folder().filter(|_| setup.err_terminal)),
    };
    let id =
        AcceptedTurn { client: &client, session: turn.session().to_owned(), turn: turn.number() };
    let follower = match relay {
        Some(relay) => {
            let overlay = Overlay::new(client.clone(), relay, setup);
            Follower::new(on_terminal::relayed(turn, overlay, setup), view, context.terminal)
        }
        None => Follower::new(turn.boxed_local(), view, context.terminal).asking(console),
    };
    let mut running = Running { id, codes, follower };
    let outcome = match early {
        Some(signal) => Err(Failure::Signalled(signal)),
        None if request.detach => signals.or(running.until_started()).await,
        None => signals.or(running.until_done()).await,
    };
    if request.upload && outcome.is_ok() && setup.err_terminal && !setup.json {
        let hint = format!("  cavvy apply {}", escape::name(&running.id.session));
        running.follower.terminal.screen.note(&[(Style::Dim, &hint)]);
    }
    if clones && outcome.is_ok() && setup.err_terminal && !setup.json {
        let hint =
            format!("  cavvy commit {} --branch NAME --push", escape::name(&running.id.session));
        running.follower.terminal.screen.note(&[(Style::Dim, &hint)]);
    }
    // A terminal that closes also fails the output, and must not cut the cancellation short.
    signals.ignore_hangup();
    match outcome {
        Err(Failure::Signalled(signal)) => running.cancel(signal, signals).await,
        Err(Failure::Unwritable) if !request.detach => {
            signals.or(running.id.cancel()).await?;
            Err(Failure::Unwritable)
        }
        other => other,
    }
}

/// Decides whether standard output gets only the structured answer. The schema may come from an
/// earlier turn or from the daemon's defaults.
async fn answer_format(
    request: &TurnRequest,
    client: &Client,
    session: &str,
    setup: OutputSetup,
) -> AnswerFormat {
    let is_agent = matches!(request.work, TurnKind::Run { .. } | TurnKind::Resume { .. });
    if setup.json || setup.out_terminal || request.detach || !is_agent {
        return AnswerFormat::Text;
    }
    let has_schema = request.settings.output_schema.is_some()
        || (!request.settings.reset.iter().any(|name| name == "output_schema")
            && client.session(session).await.is_ok_and(|session| {
                session.options.is_some_and(|options| options.output_schema.is_some())
            }));
    if has_schema { AnswerFormat::Structured } else { AnswerFormat::Text }
}

/// A turn that is being shown until it ends.
struct Running<'a> {
    id: AcceptedTurn<'a>,
    codes: ExitCodes,
    follower: Follower<'a, LocalBoxStream<'static, Result<Event, Error>>>,
}

impl Running<'_> {
    async fn until_done(&mut self) -> Result<i32, Failure> {
        let (mut code, mut omitted) = (self.codes.failed(), false);
        while let Some(event) = self.next().await? {
            match &event.kind {
                Some(Kind::Output(output)) => omitted |= output.omitted,
                Some(Kind::Done(done)) => code = self.codes.of_done(done),
                _ => {}
            }
        }
        if omitted {
            let message = format!(
                "the output is incomplete: it was replayed, and the daemon stores only its \
                 beginning and its end; the exit code would have been {code}"
            );
            return Err(Failure::failed("OUTPUT_INCOMPLETE", message));
        }
        Ok(code)
    }

    async fn until_started(&mut self) -> Result<i32, Failure> {
        let id = self.id.clone();
        let mut behind = pin!(async {
            tokio::time::sleep(QUEUE_CHECK_DELAY).await;
            if !id.is_behind_another().await.unwrap_or(false) {
                std::future::pending::<()>().await;
            }
        });
        loop {
            let event = tokio::select! {
                biased;
                event = self.next() => event?,
                () = &mut behind => {
                    id.show_queued(&mut self.follower.terminal.screen);
                    break;
                }
            };
            match event.map(|event| event.kind) {
                Some(Some(Kind::Started(_))) | None => break,
                Some(Some(Kind::Notice(notice))) if notice.code == "queued" => break,
                Some(Some(Kind::Done(done))) => return Ok(self.codes.of_done(&done)),
                Some(_) => {}
            }
        }
        id.show_detached(&mut self.follower.terminal.screen);
        Ok(0)
    }

    /// Cancels the turn and shows the rest of it, unless a second signal comes.
    async fn cancel(&mut self, signal: Signal, signals: &mut Signals) -> Result<i32, Failure> {
        self.follower.status = Some("cancelling");
        let id = self.id.clone();
        let cancelling = async {
            let was_queued = id.cancel().await?;
            // A queued turn's Done waits for the turns before it, which may take hours.
            if was_queued { Err(Failure::Signalled(signal)) } else { Ok(()) }
        };
        // Ctrl-C ends the whole pipeline, so the output may close. The request must still arrive.
        let showing = async {
            match self.until_done().await {
                Err(Failure::Unwritable) => Ok(false),
                other => other.map(|_| true),
            }
        };
        match signals.or(async { tokio::try_join!(cancelling, showing) }).await {
            Ok(((), true)) => Ok(self.codes.signalled(signal)),
            Ok(((), false)) | Err(Failure::Signalled(_)) => Err(Failure::Signalled(signal)),
            Err(failure) => Err(failure),
        }
    }

    async fn next(&mut self) -> Result<Option<Event>, Failure> {
        self.follower.next().await.map_err(|failure| match failure {
            Failure::Failed(mut report) => {
                let session = &self.id.session;
                report.message += &format!("\n`cavvy attach {session}` shows how the turn ends");
                Failure::Failed(report)
            }
            other => other,
        })
    }
}

/// The session and number of a turn, for calls on it while its stream is being read.
#[derive(Clone)]
struct AcceptedTurn<'a> {
    client: &'a Client,
    session: String,
    turn: u32,
}

impl AcceptedTurn<'_> {
    /// Returns whether the turn was still queued.
    async fn cancel(&self) -> Result<bool, Failure> {
        let answer = self.client.cancel(&self.session, Some(self.turn)).await;
        Ok(answer.map_err(Failure::after_start)?.withdrawn.contains(&self.turn))
    }

    /// Tells a turn that waits from one that is only slow to start, by the session's last event.
    async fn is_behind_another(&self) -> Result<bool, Error> {
        if self.turn == 1 {
            return Ok(false);
        }
        let last_seq = self.client.session(&self.session).await?.last_seq;
        let options = AttachOptions::new().from_seq(last_seq).follow(Follow::None);
        let last = self.client.attach(&self.session, options).await?.next().await?;
        Ok(last.is_none_or(|event| {
            let ended = matches!(event.kind, Some(Kind::Done(_)));
            event.turn + u32::from(ended) < self.turn
        }))
    }

    fn show_queued(&self, screen: &mut Screen) {
        if screen.setup.json {
            let queued = Object::of_type("queued").with("session", &self.session);
            queued.with("turn", self.turn).show(screen);
        } else {
            let (turn, session) = (self.turn, escape::name(&self.session));
            let line = format!("! turn {turn} of session {session} is queued behind another");
            screen.note(&[(Style::Yellow, &line)]);
        }
    }

    fn show_detached(&self, screen: &mut Screen) {
        if !screen.setup.json {
            let session = escape::name(&self.session);
            screen.note(&[(Style::Dim, &format!("  cavvy attach {session}"))]);
            screen.print(&session);
        }
    }
}
