//! `cavvy watch`: prints changes, or runs a command on them.

mod job;

use std::ffi::OsString;
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, WatchRequest};
use cavvy::{Client, Error};
use futures_util::future::OptionFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use rustix::process::Signal as Posix;
use tokio::signal::unix::{self, SignalKind};

use self::job::Job;
use super::Context;
use super::follow::Follower;
use crate::args::Watch;
use crate::exit::{Failure, Signal};
use crate::input;
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::view::{EventView, json, warn};

const COMMAND_DEBOUNCE: Duration = Duration::from_millis(50);
/// With this much input waiting for the next run, further changes wait in the daemon.
const MAX_INPUT_BYTES: usize = 64 << 20;
/// The pause between tries to reach a daemon that has been away for long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

type Events = BoxStream<'static, Result<Event, Error>>;

pub(super) async fn run(
    watch: Watch,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let request = request(&watch, context.connector.is_remote())?;
    let client = signals.or(context.client()).await?;
    let events = signals.or(async { Ok(client.watch(request.clone()).await?) }).await?;
    let view = EventView::watch(&context.terminal.screen);
    if watch.command.is_empty() {
        let mut follower = Follower::new(events, view, context.terminal);
        while signals.or(follower.next()).await?.is_some() {}
        return Ok(0);
    }
    let mut runner = Runner {
        is_due: !watch.postpone && (watch.since.is_none() || watch.restart),
        words: watch.command,
        restarts: watch.restart,
        view,
        terminal: context.terminal,
        input: String::new(),
        job: None,
    };
    let events = patiently(client, request, events);
    let (failure, signal) = tokio::select! {
        biased;
        signal = signals.next() => (Failure::Signalled(signal), match signal {
            Signal::Interrupt => Posix::INT,
            Signal::Terminate => Posix::TERM,
            Signal::Hangup => Posix::HUP,
        }),
        ended = runner.follow(events) => match ended {
            Ok(()) => (Failure::Signalled(Signal::Interrupt), Posix::QUIT),
            Err(failure) => (failure, Posix::TERM),
        },
    };
    if let Some(job) = &mut runner.job {
        tokio::select! {
            () = job.stop(signal) => {}
            _ = signals.next() => job.signal(Posix::KILL),
        }
    }
    Err(failure)
}

fn request(watch: &Watch, is_remote: bool) -> Result<WatchRequest, Failure> {
    let has_command = !watch.command.is_empty();
    let paths = watch.paths.iter().map(|path| input::workdir(Some(path)));
    let mut paths = paths.collect::<Result<Vec<_>, _>>()?;
    let debounce = watch.debounce.or(has_command.then_some(COMMAND_DEBOUNCE));
    let too_long = |_| Failure::invalid("the debounce may be up to an hour");
    Ok(WatchRequest {
        path: if has_command { String::new() } else { paths.remove(0) },
        paths,
        include: watch.include.clone(),
        exclude: watch.exclude.clone(),
        track_all: watch.track_all,
        runner: watch.runner.clone().unwrap_or_default(),
        debounce: debounce.map(TryInto::try_into).transpose().map_err(too_long)?,
        since: watch.since.clone().unwrap_or_default(),
        skip_ignored: watch.skip_ignored || (has_command && !watch.track_all),
        no_diffs: watch.no_diffs || has_command,
        current_folder: input::current_folder().filter(|_| !is_remote).unwrap_or_default(),
        wait_for_folder: has_command,
    })
}

/// The same events, but a lost daemon is waited for without limit. Its error is passed on once.
fn patiently(client: Client, request: WatchRequest, events: Events) -> Events {
    let next = |(client, mut request, mut events): (Client, WatchRequest, Events)| async move {
        let event = loop {
            if let Some(event) = events.next().await {
                break event;
            }
            events = loop {
                tokio::time::sleep(RETRY_PAUSE).await;
                match client.watch(request.clone()).await {
                    Ok(events) => break events,
                    Err(error) if is_outage(&error) => {}
                    Err(error) => break stream::iter([Err(error)]).boxed(),
                }
            };
        };
        match &event {
            Ok(event) => request.since.clone_from(&event.cursor),
            Err(_) => events = stream::empty().boxed(),
        }
        Some((event, (client, request, events)))
    };
    // Each new stream would count from 1 again.
    let mut seq = 0;
    let number = move |event| {
        seq += 1;
        Event { seq, ..event }
    };
    stream::unfold((client, request, events), next).map_ok(number).boxed()
}

/// A folder that is not found when the daemon is back is waited for too.
fn is_outage(error: &Error) -> bool {
    use cavvy::v1::Reason::{NoRunner, ShuttingDown, Unreachable, WorkdirNotFound};
    matches!(error, Error::Disconnected(_))
        || matches!(error.reason(), Some(NoRunner | ShuttingDown | Unreachable | WorkdirNotFound))
}

/// Runs the command for each batch of changes, one run at a time.
struct Runner<'a> {
    words: Vec<OsString>,
    restarts: bool,
    view: EventView,
    terminal: &'a mut Terminal,
    /// The lines for the next run.
    input: String,
    /// Whether a run should start as soon as it can.
    is_due: bool,
    job: Option<Job>,
}

impl Runner<'_> {
    /// It ends well only at SIGQUIT. The command may still be running.
    async fn follow(&mut self, mut events: Events) -> Result<(), Failure> {
        let listen = |kind| {
            let failed = |error| Failure::invalid(format!("cannot listen for signals: {error}"));
            unix::signal(kind).map_err(failed)
        };
        let mut quit = listen(SignalKind::quit())?;
        let mut user1 = listen(SignalKind::user_defined1())?;
        let mut user2 = listen(SignalKind::user_defined2())?;
        loop {
            let has_room = self.input.len() < MAX_INPUT_BYTES;
            let ended = OptionFuture::from(self.job.as_mut().map(Job::wait));
            tokio::select! {
                _ = quit.recv() => return Ok(()),
                _ = user1.recv() => self.job.iter().for_each(|job| job.signal(Posix::USR1)),
                _ = user2.recv() => self.job.iter().for_each(|job| job.signal(Posix::USR2)),
                Some(status) = ended => {
                    self.job = None;
                    if let Some(status) = status.ok().filter(|status| !status.success()) {
                        warn(&format!("the command failed ({status})"), &mut self.terminal.screen);
                    }
                }
                event = events.try_next(), if has_room => match event {
                    Ok(event) => event.iter().for_each(|event| self.take(event)),
                    Err(error) if is_outage(&error) => {
                        warn(&format!("{error}; waiting for it"), &mut self.terminal.screen);
                    }
                    Err(error) => return Err(Failure::after_start(error)),
                },
            }
            self.terminal.flush().await?;
            if self.is_due && (self.job.is_none() || self.restarts) {
                self.start().await?;
            }
        }
    }

    fn take(&mut self, event: &Event) {
        let is_change = matches!(event.kind, Some(Kind::FileChange(_)));
        let is_lost = matches!(&event.kind, Some(Kind::Notice(it)) if it.code == "must_rescan");
        if is_change || is_lost {
            self.input += &json::event(event, "").finish();
        }
        if !is_change || self.terminal.screen.setup.json {
            self.view.show(event, &mut self.terminal.screen);
        }
        self.is_due = if event.more {
            self.input.len() >= MAX_INPUT_BYTES
        } else {
            self.is_due || !self.input.is_empty()
        };
    }

    async fn start(&mut self) -> Result<(), Failure> {
        if let Some(job) = &mut self.job {
            job.stop(Posix::TERM).await;
        }
        (self.job, self.is_due) = (None, false);
        // The command writes to the same outputs.
        self.terminal.settle().await?;
        match Job::start(&self.words, &self.input) {
            Ok(job) => (self.job, self.input) = (Some(job), String::new()),
            Err(error) => {
                let program = self.words[0].display();
                let remedy = "name a program, or use `sh -c` for a shell's line";
                warn(
                    &format!("cannot run {program}: {error}; {remedy}"),
                    &mut self.terminal.screen,
                );
                // The next run gets these changes too, if that leaves room for any that start it.
                if self.input.len() >= MAX_INPUT_BYTES {
                    self.input.clear();
                }
            }
        }
        self.terminal.flush().await
    }
}
