//! Shows a stream of events as fast as the output takes them.

use std::num::NonZeroU32;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, Follow};
use cavvy::{AttachOptions, Error};
use futures_util::{Stream, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use super::Context;
use crate::console::Console;
use crate::exit::{ExitCodes, Failure};
use crate::terminal::screen::Style;
use crate::terminal::{FRAME, Terminal, escape};
use crate::view::{AnswerFormat, EventView, TranscriptMode};

/// How long the spinner shows a `scanning` notice. They come each second, and no event marks the
/// end of the scan.
const PROGRESS_LIMIT: Duration = Duration::from_millis(1500);

/// Reads a stream of events and shows each, with the spinner and any approval prompts.
pub struct Follower<'a, Events> {
    events: Events,
    view: EventView,
    console: Option<Console>,
    /// How the stream ended, until the events that the console held back have been shown.
    end: Option<Result<(), Error>>,
    pub terminal: &'a mut Terminal,
    /// What the spinner says instead of the turn's activity.
    pub status: Option<&'static str>,
    /// The last event if it was a `scanning` notice, and when it came.
    progress: Option<(String, Instant)>,
    began: Instant,
    next_frame: Instant,
}

impl<'a, Events: Stream<Item = Result<Event, Error>> + Unpin> Follower<'a, Events> {
    pub fn new(events: Events, view: EventView, terminal: &'a mut Terminal) -> Self {
        let began = Instant::now();
        Self {
            events,
            view,
            terminal,
            console: None,
            end: None,
            status: None,
            progress: None,
            began,
            next_frame: began + FRAME,
        }
    }

    /// Prompts the user at the terminal for approvals.
    pub fn asking(self, console: Console) -> Self {
        Self { console: Some(console), ..self }
    }

    /// Shows the next event and returns it. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        let no_status = (Style::Plain, String::new(), String::new());
        loop {
            if let Some(event) = self.console.as_mut().and_then(Console::pop) {
                self.show(&event);
                return Ok(Some(event));
            }
            if let Some(end) = self.end.take() {
                self.view.finish(&mut self.terminal.screen);
                return end.map(|()| None).map_err(Failure::after_start);
            }
            let spins = self.terminal.screen.setup.spinner
                && (self.progress.is_some() || matches!(self.view, EventView::Transcript(_)));
            let is_full = self.terminal.screen.is_full();
            let step = async {
                match &mut self.console {
                    Some(console) => console.step(&no_status, self.terminal).await,
                    None => self.terminal.advance().await,
                }
            };
            // Events that are ready go first, so a flood of them is written in batches.
            tokio::select! {
                biased;
                event = self.events.try_next(), if !is_full => match (event, &mut self.console) {
                    (Ok(Some(event)), Some(console)) => console.push(event),
                    (Ok(Some(event)), None) => {
                        self.show(&event);
                        return Ok(Some(event));
                    }
                    (end, console) => {
                        console.iter_mut().for_each(Console::stop_asking);
                        self.end = Some(end.map(drop));
                    }
                },
                written = step => written?,
                () = sleep_until(self.next_frame), if spins => self.spin(),
            }
        }
    }

    fn show(&mut self, event: &Event) {
        match &event.kind {
            // It is no event of the daemon's, and only keeps a place in their order.
            None if event.seq == 0 => {}
            Some(Kind::Notice(notice))
                if notice.code == "scanning" && self.terminal.screen.setup.spinner =>
            {
                self.progress = Some((escape::name(&notice.message), Instant::now()));
            }
            _ => {
                self.end_progress();
                self.view.show(event, &mut self.terminal.screen);
            }
        }
    }

    fn end_progress(&mut self) {
        if self.progress.take().is_some() {
            self.terminal.screen.hide_spinner();
        }
    }

    fn spin(&mut self) {
        self.next_frame = Instant::now() + FRAME;
        if self.progress.as_ref().is_some_and(|(_, came)| came.elapsed() > PROGRESS_LIMIT) {
            return self.end_progress();
        }
        let progress = self.progress.as_ref().map(|(message, _)| message.as_str());
        let label = self.status.or(progress).map(str::to_owned).or_else(|| self.view.activity());
        if let Some(label) = label.filter(|_| self.terminal.screen.is_empty()) {
            self.terminal.spin(&format!("{label} · {}s", self.began.elapsed().as_secs()));
        }
    }
}

/// Shows a session's events until the running turn ends, and prompts for pending approvals.
pub(super) async fn attach(session: &str, from: u64, context: Context<'_>) -> Result<i32, Failure> {
    let client = context.client().await?;
    let mut console = Console::new(client.clone(), &context.terminal.screen);
    console.replay(session, from).await?;
    let events = client.attach(session, AttachOptions::new().from_seq(from)).await?;
    let view =
        EventView::transcript(&context.terminal.screen, TranscriptMode::Replay, AnswerFormat::Text);
    replay(Follower::new(events, view, context.terminal).asking(console)).await
}

pub(super) async fn log(
    session: String,
    turn: Option<NonZeroU32>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let options = AttachOptions::new().follow(Follow::None).turn(turn.map_or(0, NonZeroU32::get));
    let events = context.client().await?.attach(&session, options).await?;
    let view =
        EventView::transcript(&context.terminal.screen, TranscriptMode::Replay, AnswerFormat::Text);
    replay(Follower::new(events, view, context.terminal)).await.map(drop)
}

/// Gives the exit code of the last turn that ended in the events.
async fn replay(mut follower: Follower<'_, cavvy::Events>) -> Result<i32, Failure> {
    let mut code = 0;
    while let Some(event) = follower.next().await? {
        if let Some(Kind::Done(done)) = &event.kind {
            code = ExitCodes::Usual.of_done(done);
        }
    }
    Ok(code)
}
