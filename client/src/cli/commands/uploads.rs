//! Sends a folder to a hub, and applies what a session did to its copy.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::pin::pin;

use cavvy::v1::event::Kind;
use cavvy::v1::{Done, Event, Session, SessionOptions, SessionState};
use cavvy::{Client, LocalApply, UploadProgress, Uploaded, upload_patterns};
use cavvy_snapshot::patterns::union;
use tokio::sync::watch;

use super::{Context, latest, paths};
use crate::args::{Apply, OverwriteArgs, SessionArg, Upload};
use crate::exit::{ExitCodes, Failure};
use crate::terminal::screen::{Screen, Style};
use crate::terminal::{FRAME, Terminal, escape};
use crate::view::dry_run::DryRun;
use crate::view::json::{EventLines, Object};
use crate::view::{self, changes, words};

/// How many of the paths that were left out are named.
const SKIPPED_LIMIT: usize = 5;

pub(super) async fn command(upload: Upload, context: Context<'_>) -> Result<(), Failure> {
    let client = context.client().await?;
    let hide = upload_patterns(&upload.folder, &upload.hide)?;
    let show = upload_patterns(&upload.folder, &upload.show)?;
    let all = union(stored_hide(&client, upload.session.as_deref()).await?, &hide);
    let uploaded = send(&client, &upload.folder, [&all, &show], context.terminal).await?;
    let skipped: Vec<_> = uploaded.skipped.iter().map(|path| path.to_string_lossy()).collect();
    let withheld: Vec<_> = uploaded.withheld.iter().map(|path| path.to_string_lossy()).collect();
    let object = Object::of_type("uploaded")
        .with("tree", &uploaded.tree)
        .with("workdir", &uploaded.workdir)
        .with("files", uploaded.progress.files)
        .with("bytes", uploaded.progress.total)
        .with("sent", uploaded.progress.sent)
        .with("skipped", skipped)
        .with("withheld", withheld)
        .with("hide", hide)
        .with("show", show);
    view::outcome(object, &uploaded.tree, &mut context.terminal.screen);
    Ok(())
}

/// Uploads the workdir of `settings`, and names the tree in them. `session` is the one to fork.
pub(super) async fn send_workdir(
    settings: &mut SessionOptions,
    session: Option<&str>,
    client: &Client,
    terminal: &mut Terminal,
) -> Result<(), Failure> {
    let session = session.filter(|_| settings.reset.iter().all(|name| name != "hide"));
    let folder = PathBuf::from(&settings.workdir);
    resolve(settings, &folder)?;
    let hide = union(stored_hide(client, session).await?, &settings.hide);
    let uploaded = send(client, &folder, [&hide, &settings.show], terminal).await?;
    (settings.upload, settings.workdir) = (uploaded.tree, uploaded.workdir);
    Ok(())
}

fn resolve(settings: &mut SessionOptions, folder: &Path) -> Result<(), Failure> {
    for patterns in [&mut settings.hide, &mut settings.show, &mut settings.no_undo] {
        *patterns = upload_patterns(folder, patterns)?;
    }
    let mut agents = settings.agents.iter_mut().flat_map(|agent| &mut agent.options);
    agents.try_for_each(|options| resolve(options, folder))
}

async fn stored_hide(client: &Client, session: Option<&str>) -> Result<Vec<String>, Failure> {
    let Some(session) = session else { return Ok(Vec::new()) };
    Ok(client.session(session).await?.options.unwrap_or_default().hide)
}

async fn send(
    client: &Client,
    folder: &Path,
    [hide, show]: [&[String]; 2],
    terminal: &mut Terminal,
) -> Result<Uploaded, Failure> {
    let (report, progress) = watch::channel(UploadProgress::default());
    let mut upload = pin!(client.upload_showing(folder, hide, show, |now| _ = report.send(now)));
    let uploaded = loop {
        tokio::select! {
            uploaded = &mut upload => break uploaded,
            () = tokio::time::sleep(FRAME), if terminal.screen.setup.spinner => {}
        }
        let UploadProgress { total, done, .. } = *progress.borrow();
        terminal.spin(&match total {
            0 => "listing files to upload".into(),
            _ => format!("uploading · {} of {}", words::bytes(done), words::bytes(total)),
        });
        terminal.flush().await?;
    };
    terminal.screen.hide_spinner();
    let uploaded = uploaded?;
    summarise(&uploaded, &mut terminal.screen);
    terminal.flush().await?;
    Ok(uploaded)
}

fn summarise(Uploaded { progress, skipped, withheld, .. }: &Uploaded, screen: &mut Screen) {
    if !withheld.is_empty() {
        let named = &withheld[..withheld.len().min(SKIPPED_LIMIT)];
        let more = if named.len() < withheld.len() { " and more" } else { "" };
        view::warn(
            &format!("secrets were not sent: {named:?}{more}; `--show GLOB` sends one"),
            screen,
        );
    }
    for path in skipped.iter().take(SKIPPED_LIMIT) {
        let why = "it is unreadable, no plain file or at too long a path";
        view::warn(&format!("{path:?} was left out, because {why}"), screen);
    }
    changes::more(skipped.len().saturating_sub(SKIPPED_LIMIT), "more path", "  ", screen);
    if screen.setup.err_terminal && !screen.setup.json {
        let files = words::count(progress.files as usize, "file");
        let (total, sent) = (words::bytes(progress.total), words::bytes(progress.sent));
        screen.note(&[(Style::Dim, &format!("Uploaded {files} ({total}, of which {sent} new)."))]);
    }
}

pub(super) async fn apply(
    client: Client,
    session: Session,
    arguments: Apply,
    screen: &mut Screen,
) -> Result<i32, Failure> {
    check_id(&session, &arguments.session.id)?;
    if arguments.all {
        return Err(Failure::invalid(
            "--all is for a staged session: an uploaded one's generated folders stay on its \
             runner; leave it out, and make them again here",
        ));
    }
    let start = arguments.session.workdir.clone();
    let folder = destination(&session, arguments.session)?;
    let paths = paths::from_workdir(&arguments.paths, &folder, start.as_deref())?;
    let apply = client.plan_local_apply_of(&session, &folder, &paths).await?;
    warn_of_gaps(&session, screen);
    run_or_preview(session.id, apply, &arguments.overwrite, screen).await
}

/// The folder of this machine that an uploaded session's changes are for.
pub(super) fn destination(session: &Session, argument: SessionArg) -> Result<PathBuf, Failure> {
    match argument {
        SessionArg { named: Some(_), workdir: Some(folder), .. } => Ok(folder),
        // It was found by that folder.
        SessionArg { named: None, workdir: Some(folder), .. }
            if folder
                .canonicalize()
                .is_ok_and(|real| real == Path::new(latest::workdir(session))) =>
        {
            Ok(folder)
        }
        _ => own_folder(session),
    }
}

/// Takes back an apply on this machine. `None` means that the caller must undo a turn instead.
pub(super) async fn undo(
    session: &str,
    number: Option<u32>,
    no_turn: bool,
    overwrite: &OverwriteArgs,
    context: &mut Context<'_>,
) -> Result<Option<i32>, Failure> {
    let client = context.client().await?;
    let (found, screen) = (client.session(session).await?, &mut context.terminal.screen);
    if found.upload.is_some() {
        check_id(&found, session)?;
    }
    match client.plan_local_undo(&found, number).await? {
        Some(undo) => run_or_preview(found.id, undo, overwrite, screen).await.map(Some),
        None if no_turn => {
            view::outcome(Object::of_type("no_apply"), "There is no apply to undo.", screen);
            Ok(Some(0))
        }
        None => Ok(None),
    }
}

/// Refuses a hub's answer about another session, which would have an apply write to that session's
/// folder.
pub(super) fn check_id(found: &Session, asked: &str) -> Result<(), cavvy::Error> {
    let is_it = found.id.starts_with(&asked.to_ascii_lowercase());
    is_it.then_some(()).ok_or_else(|| cavvy::Error::Protocol("it described another session".into()))
}

async fn run_or_preview(
    session: String,
    apply: LocalApply,
    overwrite: &OverwriteArgs,
    screen: &mut Screen,
) -> Result<i32, Failure> {
    if overwrite.dry_run {
        let mut plan = DryRun::new(overwrite.force);
        apply.changes().for_each(|change| plan.show(&change, screen));
        return Ok(plan.finish(screen));
    }
    Ok(Applied::run(session, apply, overwrite.force).await?.show(screen))
}

/// Says what an apply of the session leaves out.
pub(super) fn warn_of_gaps(session: &Session, screen: &mut Screen) {
    if matches!(session.state(), SessionState::Running | SessionState::Queued) {
        view::warn("a turn has not finished, and its changes are not among these", screen);
    }
    if session.upload.as_ref().is_some_and(|upload| upload.unsaved) {
        view::warn(
            "the last turn's files could not be stored, so these are an earlier turn's",
            screen,
        );
    }
    if let Some(upload) = session.upload.as_ref().filter(|upload| !upload.left_out.is_empty()) {
        let why = "they are generated, hidden, unreadable, or ignored and too large";
        view::warn(&format!("these stay on the runner, as {why}: {:?}", upload.left_out), screen);
    }
}

/// The result of applying an uploaded session's changes here, or of undoing that.
pub(super) struct Applied {
    session: String,
    folder: PathBuf,
    done: Done,
    number: Option<u32>,
}

impl Applied {
    pub(super) async fn run(
        session: String,
        apply: LocalApply,
        force: bool,
    ) -> Result<Applied, cavvy::Error> {
        let folder = apply.folder().to_owned();
        let (done, number) = apply.run_numbered(force).await?;
        Ok(Applied { session, folder, done, number })
    }

    /// Returns the exit code.
    pub(super) fn show(self, screen: &mut Screen) -> i32 {
        let Applied { session, folder, done, number } = self;
        let code = if done.unrestorable.is_empty() { 0 } else { ExitCodes::Usual.failed() };
        if screen.setup.json {
            let time = Some(std::time::SystemTime::now().into());
            let event = Event { session, time, kind: Some(Kind::Done(done)), ..Event::default() };
            EventLines::default().show(&event, screen);
            return code;
        }
        let sentence = format!("{} to {}.", done.text, folder.display());
        screen.note(&[(Style::Plain, &escape::name(&sentence))]);
        changes::list(&done.files, screen);
        changes::caveats(&done, cavvy::v1::Action::Apply, screen);
        if let Some(number) = number {
            let command = format!("  cavvy undo {} --apply {number}", escape::name(&session));
            screen.note(&[(Style::Dim, &command)]);
        }
        code
    }
}

/// The session's workdir, if it is the current folder or this user uploaded it for that session.
pub(super) fn own_folder(session: &Session) -> Result<PathBuf, Failure> {
    let named = PathBuf::from(session.options.as_ref().map_or("", |options| &options.workdir));
    let recorded = record(&session.id).and_then(|record| record.read_link().ok());
    let mut known = [std::env::current_dir().ok(), recorded].into_iter().flatten();
    if known.any(|folder| folder == named)
        && named.canonicalize().is_ok_and(|real| real == named)
        && !cavvy::holds_home(&named)
    {
        return Ok(named);
    }
    Err(Failure::invalid(format!(
        "the hub says that session {} came from {named:?}, of which this machine has no record; \
         name the folder with -C, as in `cavvy apply -C`",
        session.id
    )))
}

/// Notes where a new session's upload came from. Without that an apply only needs `-C`, so a
/// failure is no reason to stop.
pub(super) fn record_folder(session: &str, folder: &str) {
    let Some(record) = record(session) else { return };
    if let Some(records) = record.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(records).ok();
    }
    // If a hub reuses a session's id, the old record must not let it write to the earlier folder.
    std::fs::remove_file(&record).ok();
    std::os::unix::fs::symlink(folder, record).ok();
}

/// The path of the symlink that records a session's uploaded folder. The Python SDK makes these
/// too.
fn record(session: &str) -> Option<PathBuf> {
    let is_plain = !session.is_empty() && session.bytes().all(|byte| byte.is_ascii_alphanumeric());
    Some(cavvy_proto::paths::upload_records().filter(|_| is_plain)?.join(session))
}
