//! Shows a stream of events as fast as the output takes them.

use cavvy::v1::Event;
use cavvy::v1::event::Kind;
use cavvy::{AttachOptions, Error};
use futures_util::{Stream, TryStreamExt};
use tokio::time::{Instant, sleep_until};

use super::Context;
use crate::exit::{Codes, Failure};
use crate::terminal::{FRAME, Terminal};
use crate::view::{Answer, Telling, View};

pub struct Follower<'a, Events> {
    events: Events,
    view: View,
    pub terminal: &'a mut Terminal,
    /// What the spinner says instead of the turn's activity.
    pub status: Option<&'static str>,
    began: Instant,
    next_frame: Instant,
}

impl<'a, Events: Stream<Item = Result<Event, Error>> + Unpin> Follower<'a, Events> {
    pub fn new(events: Events, view: View, terminal: &'a mut Terminal) -> Self {
        let began = Instant::now();
        Self { events, view, terminal, status: None, began, next_frame: began + FRAME }
    }

    /// Shows the next event and returns it. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Event>, Failure> {
        let spins =
            self.terminal.screen.setup.spinner && !matches!(self.view, View::Passthrough(_));
        loop {
            // Events that are ready go first, so a flood of them is written in batches.
            tokio::select! {
                biased;
                event = self.events.try_next(), if !self.terminal.screen.is_full() => {
                    match &event {
                        Ok(Some(event)) => self.view.show(event, &mut self.terminal.screen),
                        Ok(None) | Err(_) => self.view.finish(&mut self.terminal.screen),
                    }
                    return event.map_err(Failure::midway);
                }
                written = self.terminal.advance() => written?,
                () = sleep_until(self.next_frame), if spins => self.spin(),
            }
        }
    }

    fn spin(&mut self) {
        self.next_frame = Instant::now() + FRAME;
        let label = self.status.map(str::to_owned).or_else(|| self.view.activity());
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
