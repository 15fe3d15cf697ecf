//! Shows a stream of events as fast as the output takes them.

use std::time::Duration;

use cavvy::v1::Event;
use cavvy::v1::event::Kind;
use cavvy::{AttachOptions, Error};
use futures_util::{Stream, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use super::Context;
use crate::exit::{Codes, Failure};
use crate::terminal::{FRAME, Terminal, escape};
use crate::view::{Answer, Telling, View};

/// How long the spinner shows a `scanning` notice. They come each second, and no event marks the
/// end of the scan.
const PROGRESS_LIMIT: Duration = Duration::from_millis(1500);

pub struct Follower<'a, Events> {
    events: Events,
    view: View,
    pub terminal: &'a mut Terminal,
    /// What the spinner says instead of the turn's activity.
    pub status: Option<&'static str>,
    /// The last event if it was a `scanning` notice, and when it came.
    progress: Option<(String, Instant)>,
    began: Instant,
    next_frame: Instant,
}

impl<'a, Events: Stream<Item = Result<Event, Error>> + Unpin> Follower<'a, Events> {
    pub fn new(events: Events, view: View, terminal: &'a mut Terminal) -> Self {
        let began = Instant::now();
        Self {
            events,
            view,
            terminal,
            status: None,
            progress: None,
            began,
            next_frame: began + FRAME,
        }
    }

    /// Shows the next event and returns it. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        loop {
            let spins = self.terminal.screen.setup.spinner
                && (self.progress.is_some() || matches!(self.view, View::Transcript(_)));
            // Events that are ready go first, so a flood of them is written in batches.
            tokio::select! {
                biased;
                event = self.events.try_next(), if !self.terminal.screen.is_full() => {
                    match &event {
                        Ok(Some(event)) => self.show(event),
                        Ok(None) | Err(_) => self.view.finish(&mut self.terminal.screen),
                    }
                    return event.map_err(Failure::midway);
                }
                written = self.terminal.advance() => written?,
                () = sleep_until(self.next_frame), if spins => self.spin(),
            }
        }
    }

    fn show(&mut self, event: &Event) {
        match &event.kind {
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

/// Shows a session's events, and gives the exit code of the last turn that ended in them.
pub(super) async fn replay(
    session: &str,
    options: AttachOptions,
    context: Context<'_>,
) -> Result<i32, Failure> {
    let events = context.client().await?.attach(session, options).await?;
    let view = View::transcript(&context.terminal.screen, Telling::Replay, Answer::Text);
    let mut follower = Follower::new(events, view, context.terminal);
    let mut code = 0;
    while let Some(event) = follower.next().await? {
        if let Some(Kind::Done(done)) = &event.kind {
            code = Codes::Usual.of_done(done);
        }
    }
    Ok(code)
}
