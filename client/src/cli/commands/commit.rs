//! `cavvy commit`.

use std::io::Write;
use std::path::Path;

use cavvy::Client;
use cavvy::v1::{CommitRequest, Committed, Session, SessionState};
use futures_util::TryStreamExt;

use super::transfer::AtomicFile;
use super::{Context, latest, paths, uploads};
use crate::args::Commit;
use crate::exit::Failure;
use crate::input;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};
use crate::view::json::Object;
use crate::view::{self, changes};

/// How many of the files that were left out are named.
const LEFT_OUT_LIMIT: usize = 20;

pub(super) async fn run(arguments: Commit, context: Context<'_>) -> Result<(), Failure> {
    let Commit {
        session: named,
        branch,
        message,
        author,
        base,
        force,
        approve,
        push,
        secret,
        bundle,
        paths,
    } = arguments;
    let client = context.client().await?;
    let session = client.session(&named.id).await?;
    let start = named.workdir.clone();
    let folder = match &session.upload {
        Some(_) if matches!(session.state(), SessionState::Running | SessionState::Queued) => {
            return Err(Failure::invalid(
                "the session has a turn that has not ended; wait for it, or cancel it",
            ));
        }
        Some(_) => {
            uploads::check_id(&session, &named.id)?;
            input::workdir(Some(&uploads::destination(&session, named)?))?
        }
        None if start.is_some() && named.named.is_some() => {
            return Err(Failure::invalid(
                "-C is for a session whose workdir was uploaded; leave it out",
            ));
        }
        None => latest::workdir(&session).into(),
    };
    let request = CommitRequest {
        session: session.id.clone(),
        branch,
        message: message.join("\n\n"),
        author: author.unwrap_or_default(),
        base: base.unwrap_or_default(),
        force,
        approve,
        push,
        secrets: secret,
        bundle: bundle.is_some(),
        caller: None,
        paths: paths::from_workdir(&paths, folder.as_ref(), start.as_deref())?,
    };
    let Context { connector, terminal } = context;
    let commit = async {
        if session.upload.is_none() {
            return at_the_daemon(&client, request, bundle.as_deref()).await;
        }
        let local = connector.local().connect().await?;
        Ok(client.commit_upload(&local, folder.as_ref(), request).await?)
    };
    let committed = terminal.spin_while(Some("committing"), commit).await??;
    show(&committed, &session, bundle.as_deref(), &mut terminal.screen);
    Ok(())
}

async fn at_the_daemon(
    client: &Client,
    request: CommitRequest,
    bundle: Option<&Path>,
) -> Result<Committed, Failure> {
    let Some(file) = bundle else { return Ok(client.commit(request).await?.committed) };
    let cannot = |error| format!("cannot write {}: {error}", file.display());
    let failed = |error| Failure::failed("WRITE_FAILED", cannot(error));
    let mut draft = AtomicFile::beside(file).map_err(|error| Failure::invalid(cannot(error)))?;
    let mut commit = client.commit(request).await?;
    while let Some(bytes) = commit.bundle.try_next().await.map_err(Failure::after_start)? {
        draft.file.write_all(&bytes).map_err(failed)?;
    }
    draft.commit().map_err(failed)?;
    Ok(commit.committed)
}

fn show(committed: &Committed, session: &Session, bundle: Option<&Path>, screen: &mut Screen) {
    let Committed { branch, commit, base, files, left_out, pushed, notices } = committed;
    let file = |it: &cavvy::v1::UncommittedFile| {
        Object::default().with("path", &it.path).with("reason", &it.reason)
    };
    let notice = |it: &cavvy::v1::Notice| {
        Object::default().with("code", &it.code).with("message", &it.message)
    };
    let object = Object::of_type("committed")
        .with("session", &session.id)
        .with("branch", branch)
        .with("commit", commit)
        .with("base", base)
        .with("files", files)
        .with("pushed", pushed)
        .with_list("left_out", left_out.iter().map(file))
        .with_list("notices", notices.iter().map(notice));
    let short = String::from_iter(commit.chars().take(12));
    let pushed_it = if *pushed { ", and pushed it" } else { "" };
    view::outcome(object, &format!("Committed {short} on the branch {branch}{pushed_it}."), screen);
    if screen.setup.json {
        return;
    }
    for file in left_out.iter().take(LEFT_OUT_LIMIT) {
        view::warn(&format!("left out {} ({})", file.path, file.reason.replace('_', " ")), screen);
    }
    changes::more(left_out.len().saturating_sub(LEFT_OUT_LIMIT), "more file", "  ", screen);
    notices.iter().for_each(|notice| view::warn(&notice.message, screen));
    let is_clone = session.options.as_ref().is_some_and(|options| !options.repo.is_empty());
    if let Some(file) = bundle {
        let hint = format!("  git fetch {} {branch}:{branch}", file.display());
        screen.note(&[(Style::Dim, &escape::name(&hint))]);
    } else if is_clone && !pushed {
        view::warn(
            "the branch is only in the session's clone; add --push or --bundle FILE",
            screen,
        );
    }
}
