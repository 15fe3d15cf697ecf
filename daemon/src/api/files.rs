//! The calls that list and watch files.

use crate::request::options::api::ApiValue;
use std::path::PathBuf;

use cavvy_files::{Scope, Step};
use cavvy_proto::v1::preview_request::Request;
use cavvy_proto::v1::{ApplyRequest, PlannedChange, PreviewRequest, UndoRequest, WatchRequest};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::Status;

use super::service::Events;
use crate::events::change_kind;
use crate::execute::restore::FileRequest;
use crate::request::refusal::Refusal;
use crate::session::Sessions;
use crate::session::watch::Watch;

pub type Planned = BoxStream<'static, Result<PlannedChange, Status>>;

pub fn undo(UndoRequest { session, turn, force }: UndoRequest) -> (String, FileRequest) {
    (session, FileRequest::Undo { turn: (turn > 0).then_some(turn), force })
}

pub fn apply(request: ApplyRequest) -> Result<(String, FileRequest), Refusal> {
    let ApplyRequest { session, force, on_ask, all } = request;
    Ok((session, FileRequest::Apply { force, all, on_ask: ApiValue::from_api(on_ask)? }))
}

/// The session that a preview is about.
pub fn previewed(request: &mut PreviewRequest) -> Result<&mut String, Refusal> {
    match &mut request.request {
        Some(Request::Undo(undo)) => Ok(&mut undo.session),
        Some(Request::Apply(apply)) => Ok(&mut apply.session),
        None => Err(no_wish()),
    }
}

fn no_wish() -> Refusal {
    Refusal::invalid("Preview needs an `undo` or an `apply`")
}

pub async fn preview(sessions: &Sessions, request: PreviewRequest) -> Result<Planned, Refusal> {
    let (session, wish) = match request.request {
        Some(Request::Undo(request)) => undo(request),
        Some(Request::Apply(request)) => apply(request)?,
        None => return Err(no_wish()),
    };
    let planned = |step: Step| PlannedChange {
        path: step.path.to_string_lossy().into(),
        kind: change_kind(&step.kind).into(),
        conflict: step.conflict.unwrap_or_default(),
        unrestorable: step.unrestorable,
        left_out: false,
    };
    let left_out = |folder: PathBuf| PlannedChange {
        path: folder.to_string_lossy().into(),
        left_out: true,
        ..PlannedChange::default()
    };
    let preview = sessions.preview(&session, wish).await?;
    let changes = preview.steps.into_iter().map(planned);
    Ok(stream::iter(changes.chain(preview.withheld.into_iter().map(left_out))).map(Ok).boxed())
}

pub async fn watch(sessions: &Sessions, request: WatchRequest) -> Result<Events, Refusal> {
    let WatchRequest { path, include, exclude, track_all, runner } = request;
    crate::request::options::api::no_fleet(runner.is_empty())?;
    let scope = if track_all { Scope::All } else { Scope::Default };
    let watch = Watch::start(sessions, path, [include, exclude], scope).await?;
    Ok(stream::try_unfold(watch, |mut watch| async { Ok(Some((watch.next().await?, watch))) })
        .boxed())
}
