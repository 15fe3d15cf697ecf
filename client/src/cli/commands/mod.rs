//! Carries out a command, and gives its exit code.

mod acp;
mod activity;
mod approvals;
mod attempts;
mod audit;
mod cat;
mod chat;
mod commit;
mod daemon;
mod drain;
mod files;
mod follow;
mod images;
mod interface;
mod latest;
mod on_terminal;
mod paths;
mod rebase;
pub mod request;
mod runners;
mod server;
mod sessions;
mod storage;
mod target;
mod tokens;
mod transfer;
mod turn;
mod uploads;
mod usage;
mod watch;
mod web;

use std::num::NonZeroU32;

use cavvy::v1::preview_request::Request as Preview;
use cavvy::v1::{ApplyRequest, RewindRequest, UndoRequest};
use cavvy::{Client, Connector, Decision};
use clap::CommandFactory;

use self::request::{TurnKind, TurnRequest};
use crate::args::{Apply, Cli, Command, Policy, Resume, Rewind, Run, Undo};
use crate::exit::Failure;
use crate::input::Piped;
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::terminal::screen::Stream;

pub async fn run(cli: Cli, terminal: &mut Terminal, signals: &mut Signals) -> Result<i32, Failure> {
    let connector = match (cli.socket, cli.server) {
        (Some(socket), _) => Connector::new().socket(socket),
        (None, Some(url)) => Connector::new().server(url),
        (None, None) => Connector::new(),
    };
    let connector = if connector.is_remote() { connector } else { connector.bring_user_config() };
    let (mut command, mut context) = (cli.command, Context { connector, terminal });
    signals.or(target::resolve(&mut command, &mut context)).await?;
    if context.connector.is_remote() {
        server::check_paths(&command)?;
    }
    dispatch(command, context, signals).await
}

async fn dispatch(
    command: Command,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    // A signal cancels a turn. Every other command exits at once on one.
    let work: std::pin::Pin<Box<dyn Future<Output = Result<(), Failure>>>> = match command {
        Command::Run(run) => return prompt(run, context, signals).await,
        Command::Exec(exec) => return turn::run(request::exec(exec), context, signals).await,
        Command::Shell(shell) => {
            let exec = on_terminal::shell(shell, context.connector.is_remote());
            return turn::run(request::exec(exec), context, signals).await;
        }
        Command::Chat(chat) => return chat::run(chat, context, signals).await,
        Command::Acp(acp) => return acp::run(acp, context.connector, signals).await,
        Command::Codex(it) => return interface::run("codex", it, context, signals).await,
        Command::Claude(it) => return interface::run("claude", it, context, signals).await,
        Command::Opencode(it) => return interface::run("opencode", it, context, signals).await,
        Command::Resume(arguments) => return resume(arguments, context, signals).await,
        Command::Compact(session) => {
            return turn::run(async { Ok(request::compact(session.id)) }, context, signals).await;
        }
        Command::Undo(arguments) => return undo(arguments, context, signals).await,
        Command::Rewind(arguments) => return rewind(arguments, false, context, signals).await,
        Command::Rebase(session) => Box::pin(rebase::command(session.id, context)),
        Command::Apply(arguments) => return apply(arguments, context, signals).await,
        Command::Discard(session) => {
            return act(TurnKind::Discard { session: session.id }, context, signals).await;
        }
        Command::Diff(diff) => Box::pin(files::diff(diff, context)),
        Command::Watch(watch) => return watch::run(watch, context, signals).await,
        Command::Cat { session, path } => {
            Box::pin(cat::run(session, path.unwrap_or_default(), context))
        }
        Command::Commit(arguments) => Box::pin(commit::run(arguments, context)),
        Command::Attach { session, from } => {
            return attach(&session.id, from, context, signals).await;
        }
        Command::Log { session, turn } => Box::pin(follow::log(session.id, turn, context)),
        Command::Rm { sessions, force } => {
            return signals.or(sessions::remove(sessions, force, context)).await;
        }
        Command::Say { session, text, no_stdin } => Box::pin(approvals::say(
            session.id,
            text.unwrap_or_default(),
            Piped::unless(no_stdin),
            context,
        )),
        Command::Approvals { session } => Box::pin(approvals::list(session, context)),
        Command::Approve { id, always } => {
            let decision = if always { Decision::ApproveAlways } else { Decision::Approve };
            Box::pin(approvals::answer(id, decision, None, context))
        }
        Command::Deny { id, reason } => {
            Box::pin(approvals::answer(id, Decision::Refuse, reason, context))
        }
        Command::Policy(Policy::Check(check)) => {
            return signals.or(approvals::check(check, context)).await;
        }
        Command::Show(session) => Box::pin(sessions::show(session.id, context)),
        Command::Ls(ls) => Box::pin(sessions::list(ls, context)),
        Command::Events { meta } => Box::pin(activity::follow(meta, context)),
        Command::Cancel { session, turn } => Box::pin(sessions::cancel(session.id, turn, context)),
        Command::Close(session) => Box::pin(sessions::close(session.id, context)),
        Command::Detach(session) => Box::pin(sessions::detach(session.id, context)),
        Command::Export { session, file } => {
            Box::pin(transfer::export(session.id, file.unwrap_or_default(), context))
        }
        Command::Import { file, workdir, runner } => {
            Box::pin(transfer::import(file, workdir, runner, context))
        }
        Command::Usage(usage) => Box::pin(usage::run(usage, context)),
        Command::Storage { command } => Box::pin(storage::run(command, context)),
        Command::Web(arguments) => Box::pin(web::run(arguments, context)),
        Command::Harnesses => Box::pin(daemon::harnesses(context)),
        Command::Install { harness } => Box::pin(daemon::install(harness, context)),
        Command::Doctor => return signals.or(daemon::doctor(context)).await,
        Command::Token(command) => Box::pin(tokens::run(command, context)),
        Command::Runners { command } => Box::pin(runners::run(command, context)),
        Command::Upload(upload) => Box::pin(uploads::command(upload, context)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "cavvy", &mut script);
            context.terminal.screen.raw(Stream::Out, &script);
            return Ok(0);
        }
        Command::Manual { folder } => {
            let failed = |error| format!("cannot write the pages to {}: {error}", folder.display());
            let written = clap_mangen::generate_to(Cli::command(), &folder);
            return written.map(|()| 0).map_err(|error| Failure::invalid(failed(error)));
        }
        Command::FitImages { files } => {
            Box::pin(images::fit_in_place(files, &mut context.terminal.screen))
        }
        Command::Audit(audit) => Box::pin(audit::list(audit, context)),
        Command::Drain { undo } => return drain::run(undo, context, signals).await,
        Command::Shutdown => Box::pin(daemon::shutdown(context)),
    };
    signals.or(work).await.map(|()| 0)
}

async fn prompt(run: Run, context: Context<'_>, signals: &mut Signals) -> Result<i32, Failure> {
    match run.attempts {
        Some(count) => attempts::run(run, count, context, signals).await,
        None => turn::run(request::run(run), context, signals).await,
    }
}

/// Goes back to the session's interface if that is open, and otherwise follows its events.
async fn attach(
    id: &str,
    from: Option<u64>,
    mut context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    if from.is_none()
        && let Some(code) = interface::attach(id, &mut context, signals).await?
    {
        return Ok(code);
    }
    signals.or(follow::attach(id, from.unwrap_or(1), context)).await
}

/// A stage is applied by the daemon, and an uploaded session's changes by this process.
async fn apply(args: Apply, context: Context<'_>, signals: &mut Signals) -> Result<i32, Failure> {
    let client = signals.or(context.client()).await?;
    let found = signals.or(async { Ok(client.session(&args.session.id).await?) }).await?;
    if found.upload.is_some() {
        return signals.or(uploads::apply(client, found, args, &mut context.terminal.screen)).await;
    }
    let Apply { session, overwrite, all, on_ask, paths } = args;
    if session.workdir.is_some() && session.named.is_some() {
        return Err(Failure::invalid(
            "-C is for a session whose workdir was uploaded; leave it out",
        ));
    }
    let on_ask = request::on_ask(on_ask, false).into();
    let paths =
        paths::from_workdir(&paths, latest::workdir(&found).as_ref(), session.workdir.as_deref())?;
    let apply = ApplyRequest { session: session.id, force: overwrite.force, on_ask, all, paths };
    if overwrite.dry_run {
        return signals.or(files::dry_run(Preview::Apply(apply), context)).await;
    }
    act(TurnKind::Apply(apply), context, signals).await
}

async fn resume(args: Resume, context: Context<'_>, signals: &mut Signals) -> Result<i32, Failure> {
    let rebases = args.rebase;
    let request = signals.or(request::resume(args)).await?;
    if let Some(session) = request.work.source().filter(|_| rebases) {
        let client = signals.or(context.client()).await?;
        signals.or(rebase::run(&client, session, &mut context.terminal.screen)).await?;
    }
    turn::run(async { Ok(request) }, context, signals).await
}

async fn undo(args: Undo, mut context: Context<'_>, signals: &mut Signals) -> Result<i32, Failure> {
    let Undo { session, turn, apply, to, no_turn, overwrite } = args;
    if let Some(to) = to {
        return rewind(Rewind { session, to, overwrite }, true, context, signals).await;
    }
    if turn.is_none() {
        let (id, apply) = (&session.id, apply.map(NonZeroU32::get));
        let local = uploads::undo(id, apply, no_turn, &overwrite, &mut context);
        if let Some(code) = signals.or(local).await? {
            return Ok(code);
        }
    }
    let turn = turn.map_or(0, NonZeroU32::get);
    let undo = UndoRequest { session: session.id, turn, force: overwrite.force };
    if overwrite.dry_run {
        return signals.or(files::dry_run(Preview::Undo(undo), context)).await;
    }
    act(TurnKind::Undo(undo), context, signals).await
}

async fn rewind(
    Rewind { session, to, overwrite }: Rewind,
    files_only: bool,
    context: Context<'_>,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let request = RewindRequest { session: session.id, to, force: overwrite.force, files_only };
    if overwrite.dry_run {
        return signals.or(files::dry_run(Preview::Rewind(request), context)).await;
    }
    act(TurnKind::Rewind(request), context, signals).await
}

/// Runs a turn that the daemon carries out by itself.
async fn act(kind: TurnKind, context: Context<'_>, signals: &mut Signals) -> Result<i32, Failure> {
    turn::run(async { Ok(TurnRequest::of(kind)) }, context, signals).await
}

/// What every command gets: a connector for the daemon, and the terminal.
struct Context<'a> {
    connector: Connector,
    terminal: &'a mut Terminal,
}

impl Context<'_> {
    async fn client(&self) -> Result<Client, Failure> {
        Ok(self.connector.clone().connect().await?)
    }

    /// Where a command that names no session looks for one. `workdir` is the value of `-C`.
    fn here(&self, workdir: Option<&std::path::Path>) -> Result<latest::Here, Failure> {
        latest::Here::new(workdir, self.connector.is_remote())
    }
}
