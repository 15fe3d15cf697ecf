//! Carries out a command, and gives its exit code.

mod daemon;
mod files;
mod follow;
mod request;
mod sessions;
mod transfer;
mod turn;

use std::num::NonZeroU32;

use cavvy::v1::{ApplyRequest, Follow, UndoRequest};
use cavvy::{AttachOptions, Client, Connector};

use self::request::{Request, Work};
use crate::args::{Cli, Command};
use crate::exit::Failure;
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::view::patch::Form;

pub async fn run(cli: Cli, terminal: &mut Terminal, signals: &mut Signals) -> Result<i32, Failure> {
    let connector = match cli.socket {
        Some(socket) => Connector::new().socket(socket),
        None => Connector::new(),
    };
    let context = Context { connector, terminal };
    // A turn is cancelled by a signal. Every other command just leaves.
    let work: std::pin::Pin<Box<dyn Future<Output = Result<(), Failure>>>> = match cli.command {
        Command::Run(run) => return turn::run(request::run(run), context, signals).await,
        Command::Exec(exec) => return turn::run(request::exec(exec), context, signals).await,
        Command::Resume(resume) => {
            return turn::run(request::resume(resume), context, signals).await;
        }
        Command::Undo { session, turn, care } => {
            let turn = turn.map_or(0, NonZeroU32::get);
            let undo = UndoRequest { session: session.id, turn, force: care.force };
            return act(Work::Undo(undo), care.dry_run, context, signals).await;
        }
        Command::Apply { session, care } => {
            let apply = ApplyRequest { session: session.id, force: care.force };
            return act(Work::Apply(apply), care.dry_run, context, signals).await;
        }
        Command::Discard(session) => {
            return act(Work::Discard { session: session.id }, false, context, signals).await;
        }
        Command::Diff { session, turn, stat } => {
            let form = if stat { Form::Stat } else { Form::Whole };
            Box::pin(files::diff(session.id, turn, form, context))
        }
        Command::Watch(watch) => Box::pin(files::watch(watch, context)),
        Command::Attach { session, from } => {
            let options = AttachOptions::new().from_seq(from);
            return signals.or(follow::replay(&session.id, options, context)).await;
        }
        Command::Log { session, turn } => Box::pin(async move {
            let turn = turn.map_or(0, NonZeroU32::get);
            let options = AttachOptions::new().follow(Follow::None).turn(turn);
            follow::replay(&session.id, options, context).await.map(drop)
        }),
        Command::Rm { sessions, force } => {
            return signals.or(sessions::remove(sessions, force, context)).await;
        }
        Command::Show(session) => Box::pin(sessions::show(session.id, context)),
        Command::Ls { all, limit } => Box::pin(sessions::list(all, limit, context)),
        Command::Cancel { session, turn } => Box::pin(sessions::cancel(session.id, turn, context)),
        Command::Close(session) => Box::pin(sessions::close(session.id, context)),
        Command::Detach(session) => Box::pin(sessions::detach(session.id, context)),
        Command::Export { session, file } => Box::pin(transfer::export(session.id, file, context)),
        Command::Import { file, workdir } => Box::pin(transfer::import(file, workdir, context)),
        Command::Harnesses => Box::pin(daemon::harnesses(context)),
        Command::Install { harness } => Box::pin(daemon::install(harness, context)),
        Command::Shutdown => Box::pin(daemon::shutdown(context)),
    };
    signals.or(work).await.map(|()| 0)
}

/// Runs a turn that the daemon carries out by itself, or shows what it would do.
async fn act(
    work: Work,
    dry_run: bool,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    match work.preview().filter(|_| dry_run) {
        Some(preview) => signals.or(files::dry_run(preview, context)).await,
        None => turn::run(async { Ok(Request::of(work)) }, context, signals).await,
    }
}

/// What every command works with.
struct Context<'a> {
    connector: Connector,
    terminal: &'a mut Terminal,
}

impl Context<'_> {
    async fn client(&self) -> Result<Client, Failure> {
        Ok(self.connector.clone().connect().await?)
    }
}
