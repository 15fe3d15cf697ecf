//! Sums up each attempt from its events. It keeps nothing, so it can be asked again at any time.

use std::time::SystemTime;

use cavvy_proto::v1::attempt_update::Kind as Update;
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, UserSource};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::check_count;
use crate::request::backend::{Backend, Items, Result};
use crate::request::{Account, Refusal};

/// One attempt's events, and what they have shown so far.
struct Followed<B> {
    backend: B,
    account: Account,
    /// Absent after the end.
    events: Option<Items<v1::Event>>,
    attempt: v1::Attempt,
    began: Option<SystemTime>,
}

pub async fn follow(
    backend: &impl Backend,
    account: &Account,
    sessions: Vec<String>,
) -> Result<Items<v1::AttemptUpdate>> {
    check_count(sessions.len())?;
    let mut streams = Vec::new();
    for (number, name) in (1..).zip(sessions) {
        let request = v1::AttachRequest { turn: 1, ..Default::default() };
        let followed = Followed {
            events: Some(backend.attach(backend.find(account, &name).await?, request).await?),
            backend: backend.clone(),
            account: account.clone(),
            attempt: v1::Attempt { number, ..Default::default() },
            began: None,
        };
        let updates = stream::try_unfold(followed, |mut followed| async {
            let kind = followed.next().await?;
            Ok(kind.is_some().then_some((v1::AttemptUpdate { kind }, followed)))
        });
        streams.push(updates.boxed());
    }
    Ok(stream::select_all(streams).boxed())
}

impl<B: Backend> Followed<B> {
    async fn next(&mut self) -> Result<Option<Update>> {
        while let Some(events) = &mut self.events {
            let event = events.try_next().await?.ok_or_else(Refusal::shutting_down)?;
            let time = event.time.and_then(|time| SystemTime::try_from(time).ok());
            match event.kind {
                Some(Kind::Approval(_) | Kind::ApprovalResolved(_)) => {
                    return Ok(Some(Update::Event(event)));
                }
                Some(Kind::Started(started)) => {
                    (self.attempt.model, self.began) = (started.model, time)
                }
                // With no continuation, only a check that has failed sends this.
                Some(Kind::User(user)) if user.source() == UserSource::Continuation => {
                    self.attempt.check_passed = Some(false);
                }
                Some(Kind::Notice(notice)) if notice.code == "check_passed" => {
                    self.attempt.check_passed = Some(true);
                }
                Some(Kind::Done(done)) => {
                    (self.events, self.attempt.session) = (None, event.session);
                    return Ok(Some(Update::Ended(self.end(done, time).await?)));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    async fn end(&mut self, done: v1::Done, time: Option<SystemTime>) -> Result<v1::Attempt> {
        let v1::Done { stop_reason, text, cost, cost_estimated, files, next_files_page, .. } = done;
        let ran = time.zip(self.began).and_then(|(end, began)| end.duration_since(began).ok());
        let duration = ran.and_then(|ran| ran.try_into().ok());
        let so_far = std::mem::take(&mut self.attempt);
        let mut attempt =
            v1::Attempt { stop_reason, text, cost, cost_estimated, duration, ..so_far };
        let mut listed = v1::ListFilesResponse { files, next_page: next_files_page };
        loop {
            listed.files.iter().for_each(|change| count(change, &mut attempt));
            if listed.next_page.is_empty() {
                return Ok(attempt);
            }
            let page = listed.next_page;
            let request =
                v1::ListFilesRequest { turn: 1, page: page.clone(), ..Default::default() };
            let session = self.backend.find(&self.account, &attempt.session).await?;
            listed = self.backend.list_files(session, request).await?;
            if listed.next_page == page {
                return Err(Refusal::storage("a page of files leads to itself".to_owned()));
            }
        }
    }
}

fn count(change: &v1::FileChange, attempt: &mut v1::Attempt) {
    attempt.files += 1;
    attempt.lines_incomplete |= change.diff.is_none() && change.diff_omitted() != "binary";
    let mut in_hunks = false;
    for line in change.diff().split('\n') {
        // A file that became a link has two headers.
        in_hunks = (in_hunks || line.starts_with("@@")) && !line.starts_with("diff --git ");
        attempt.lines_added += u64::from(in_hunks && line.starts_with('+'));
        attempt.lines_removed += u64::from(in_hunks && line.starts_with('-'));
    }
}
