//! The commands that look at file changes and make none.

use std::num::NonZeroU32;
use std::path::Path;

use cavvy::Client;
use cavvy::v1::{DiffRequest, FileChange, PatchOptions, preview_request};
use futures_util::TryStreamExt;

use super::{Context, latest, paths, uploads};
use crate::args::Diff;
use crate::exit::Failure;
use crate::terminal::screen::Screen;
use crate::view::dry_run::DryRun;
use crate::view::patch::{Patch, PatchFormat};
use crate::view::warn;

pub(super) async fn diff(diff: Diff, context: Context<'_>) -> Result<(), Failure> {
    let Diff { session, turn, stat, all, paths: typed } = diff;
    let form = if stat { PatchFormat::Stat } else { PatchFormat::Whole };
    let (client, terminal) = (context.client().await?, context.terminal);
    let turn = turn.map_or(0, NonZeroU32::get);
    let mut paths = Vec::new();
    if !typed.is_empty() {
        let found = client.session(&session.id).await?;
        paths = paths::from_workdir(
            &typed,
            latest::workdir(&found).as_ref(),
            session.workdir.as_deref(),
        )?;
    }
    let mut unmatched: Vec<_> =
        paths.iter().cloned().zip(typed).filter(|(it, _)| it != b".").collect();
    let mut request = DiffRequest { session: session.id, turn, all, patch: None, paths };
    if form == PatchFormat::Whole && !terminal.screen.setup.json {
        request.patch = Some(patch_options(&client, &request.session, &mut terminal.screen).await?);
    }
    let (mut changes, mut patch) = (client.diff_with(request.clone()).await?, Patch::new(form));
    while let Some(change) = changes.try_next().await.map_err(Failure::after_start)? {
        unmatched.retain(|(path, _)| !is_under(&change, path));
        patch.show(&change, &mut terminal.screen);
        terminal.flush_if_full().await?;
    }
    if patch.is_empty() && !all && !terminal.screen.setup.json {
        // A patch is written as it is read, so its first piece costs little.
        let patch = Some(PatchOptions { text_only: true, ..Default::default() });
        let mut others = client.diff_with(DiffRequest { all: true, patch, ..request }).await?;
        if others.try_next().await.map_err(Failure::after_start)?.is_some() {
            warn(
                "only ignored or generated folders changed; --all shows them",
                &mut terminal.screen,
            );
            return Ok(());
        }
    }
    for (_, path) in unmatched {
        warn(&format!("{path:?} has no change"), &mut terminal.screen);
    }
    patch.finish(&mut terminal.screen);
    patch.shortfall().map_or(Ok(()), |why| Err(Failure::failed("CHANGES_UNAVAILABLE", why)))
}

fn is_under(change: &FileChange, path: &[u8]) -> bool {
    let path = String::from_utf8_lossy(path);
    change.from.iter().chain([&change.path]).any(|it| Path::new(it).starts_with(&*path))
}

async fn patch_options(
    client: &Client,
    session: &str,
    screen: &mut Screen,
) -> Result<PatchOptions, Failure> {
    let mut options = PatchOptions { text_only: screen.setup.out_terminal, ..Default::default() };
    let session = client.session(session).await?;
    if session.upload.is_some() {
        match uploads::own_folder(&session) {
            Ok(folder) => options.repository = Some(cavvy::repository_of(&folder)),
            Err(_) => warn(
                "this machine has no record of the uploaded folder, so paths are from that folder \
                 and not from its repository's top",
                screen,
            ),
        }
    }
    Ok(options)
}

/// Shows what an undo or an apply would do, and fails if that would.
pub(super) async fn dry_run(
    request: preview_request::Request,
    context: Context<'_>,
) -> Result<i32, Failure> {
    let forced = match &request {
        preview_request::Request::Undo(undo) => undo.force,
        preview_request::Request::Apply(apply) => apply.force,
        preview_request::Request::Rewind(rewind) => rewind.force,
    };
    let mut changes = context.client().await?.preview(request).await?;
    let (terminal, mut plan) = (context.terminal, DryRun::new(forced));
    while let Some(change) = changes.try_next().await.map_err(Failure::after_start)? {
        plan.show(&change, &mut terminal.screen);
        terminal.flush_if_full().await?;
    }
    Ok(plan.finish(&mut terminal.screen))
}
