//! The commands that look at file changes and make none.

use std::num::NonZeroU32;

use cavvy::v1::{WatchRequest, preview_request};
use futures_util::TryStreamExt;

use super::Context;
use super::follow::Follower;
use crate::args::Watch;
use crate::exit::{Codes, Failure};
use crate::input;
use crate::view::View;
use crate::view::patch::{Form, Patch};
use crate::view::plan::Plan;

pub(super) async fn diff(
    session: String,
    turn: Option<NonZeroU32>,
    form: Form,
    context: Context<'_>,
) -> Result<(), Failure> {
    let mut changes = context.client().await?.diff(&session, turn.map(NonZeroU32::get)).await?;
    let (terminal, mut patch) = (context.terminal, Patch::new(form));
    while let Some(change) = changes.try_next().await.map_err(Failure::midway)? {
        patch.show(&change, &mut terminal.screen);
        if terminal.screen.is_full() {
            terminal.flush().await?;
        }
    }
    patch.finish(&mut terminal.screen);
    Ok(())
}

/// Shows what an undo or an apply would do, and fails if a conflict would stop it.
pub(super) async fn dry_run(
    request: preview_request::Request,
    context: Context<'_>,
) -> Result<i32, Failure> {
    let forced = match &request {
        preview_request::Request::Undo(undo) => undo.force,
        preview_request::Request::Apply(apply) => apply.force,
    };
    let mut changes = context.client().await?.preview(request).await?;
    let (terminal, mut plan) = (context.terminal, Plan::new(forced));
    while let Some(change) = changes.try_next().await.map_err(Failure::midway)? {
        plan.show(&change, &mut terminal.screen);
        if terminal.screen.is_full() {
            terminal.flush().await?;
        }
    }
    plan.finish(&mut terminal.screen);
    Ok(if plan.would_be_refused() { Codes::Usual.failed() } else { 0 })
}

pub(super) async fn watch(watch: Watch, context: Context<'_>) -> Result<(), Failure> {
    let Watch { folder, include, exclude, track_all, runner } = watch;
    let request = WatchRequest {
        path: input::workdir(Some(&folder))?,
        include,
        exclude,
        track_all,
        runner: runner.unwrap_or_default(),
    };
    let events = context.client().await?.watch(request).await?;
    let view = View::watch(&context.terminal.screen);
    let mut follower = Follower::new(events, view, context.terminal);
    while follower.next().await?.is_some() {}
    Ok(())
}
