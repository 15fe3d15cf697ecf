//! Writes a turn's log: from its runner's journal, or the end of a turn that no runner will end.

use cavvy_link::order::Work;
use cavvy_link::state::{Batch, Pending, SessionRecord};
use cavvy_link::{EventBatch, EventsRequest, SessionRef};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Action, Done, Started, StopReason, Usage, User, UserSource};
use futures_util::FutureExt;
use prost::Message;

use super::channel::Channel;
use super::log::{TurnLog, event};
use super::{Hub, bundles, record};
use crate::request::Refusal;

/// What arrives while a batch is stored goes into the next, up to this much and one more message.
const BATCH_BYTES: usize = 512 << 10;
const MAX_TURN_BYTES: u64 = 1 << 30;

/// Copies the turn's events up to its `done`, from where the log ends. They are stored for this
/// turn of this session, whatever the runner has put in them.
pub async fn relay(
    hub: &Hub,
    channel: &Channel,
    record: &SessionRecord,
    log: &mut TurnLog,
    failed_saves: &mut u32,
) -> Result<(), Refusal> {
    let local = record.binding.as_ref().map(|binding| binding.local.clone()).unwrap_or_default();
    let session_ref =
        SessionRef { local: local.clone(), session: record.id.clone(), turn: log.turn };
    let request =
        EventsRequest { session_ref: Some(session_ref), after: log.last.batch.runner_seq };
    let mut stream = channel.call(channel.api().events(request)).await?;
    while !log.is_done() {
        let (mut batch, mut bytes) = (log.next_batch(), 0);
        let mut next = stream.message().await;
        let is_done = loop {
            let more = next.map_err(|status| channel.refusal(status))?.ok_or_else(|| {
                Refusal::storage(format!(
                    "the journal of the runner {} lacks the end of the turn",
                    channel.name
                ))
            })?;
            bytes += more.encoded_len();
            if take(record, &mut batch, more)? {
                break true;
            }
            match (bytes < BATCH_BYTES).then(|| stream.message().now_or_never()).flatten() {
                Some(ready) => next = ready,
                None => break false,
            }
        };
        // A turn has not finished until another runner could go on from it.
        if let Some(upload) = record::upload(record).filter(|_| is_done) {
            let namespace = record::chunk_namespace(record);
            let notice =
                bundles::save(hub, channel, &local, namespace, upload, &mut batch, failed_saves)
                    .await?;
            let last = batch.events.len() - 1;
            batch.events.splice(last..last, notice.map(event));
        }
        log.append(hub, batch).await?;
    }
    Ok(())
}

/// Adds a runner's events to a batch, and says whether the last is the turn's `done`.
fn take(record: &SessionRecord, batch: &mut Batch, more: EventBatch) -> Result<bool, Refusal> {
    if more.events.is_empty() {
        return Err(Refusal::storage("the runner sent an empty batch of events"));
    }
    batch.bytes += more.encoded_len() as u64;
    if batch.bytes > MAX_TURN_BYTES {
        return Err(Refusal::storage("the turn has more than 1 GiB of events"));
    }
    for mut event in more.events {
        let is_next = batch.runner_seq == 0 || Some(event.seq) == batch.runner_seq.checked_add(1);
        if !is_next || event.seq == 0 || event.encoded_len() > crate::grpc::MAX_MESSAGE - 1024 {
            return Err(Refusal::storage(
                "the runner sent an event that is out of order, or too large",
            ));
        }
        batch.runner_seq = event.seq;
        let id = match &mut event.kind {
            Some(Kind::Approval(ask)) => Some(&mut ask.id),
            Some(Kind::ApprovalResolved(end)) => Some(&mut end.id),
            Some(Kind::ToolRequest(request)) => Some(&mut request.id),
            Some(Kind::ContinuationRequest(request)) => Some(&mut request.id),
            Some(Kind::Started(started)) if record::upload(record).is_some() => {
                started.workdir = record::workdir(record).into();
                None
            }
            _ => None,
        };
        if let Some(id) = id {
            *id = record::public_id(&record.id, id);
        }
        let is_done = matches!(event.kind, Some(Kind::Done(_)));
        batch.events.push(event);
        if is_done {
            batch.description = more.session.map(record::storable);
            return Ok(true);
        }
    }
    Ok(false)
}

/// The last events of a turn that its runner will not end.
pub fn final_batch(
    record: &SessionRecord,
    pending: &Pending,
    log: &TurnLog,
    reason: StopReason,
    text: String,
) -> Batch {
    let (mut batch, order) = (log.next_batch(), pending.order.clone().unwrap_or_default());
    let session = record::describe(record, None);
    let mut kinds = Vec::new();
    if !batch.started {
        let options = session.options.unwrap_or_default();
        let action = match &order.work {
            Some(Work::Compact(_)) => Action::Compact,
            Some(Work::Rewind(rewind)) if !rewind.files_only => Action::Rewind,
            Some(Work::Undo(_) | Work::Rewind(_)) => Action::Undo,
            Some(Work::Rebase(_)) => Action::Rebase,
            Some(Work::Apply(_)) => Action::Apply,
            Some(Work::Discard(_)) => Action::Discard,
            Some(Work::Prompt(_) | Work::Command(_)) | None => Action::Run,
        };
        kinds.push(Kind::Started(Started {
            harness: options.harness,
            model: options.model,
            workdir: options.workdir,
            permissions: options.permissions,
            action: action.into(),
            name: options.name,
            ..Started::default()
        }));
        kinds.push(Kind::User(User {
            text: record::prompt(&order),
            source: UserSource::Prompt.into(),
            images: crate::request::prompt::image_names(&order.images),
        }));
    }
    kinds.extend(batch.open.iter().cloned().map(Kind::ApprovalResolved));
    // Only its runner knows what a turn that may have run has cost.
    let cost = (!pending.sent).then_some(0.0);
    kinds.push(Kind::Done(Done {
        stop_reason: reason.into(),
        text,
        usage: Some(Usage::default()),
        cost,
        session_cost: cost.and(session.cost),
        session_cost_estimated: cost.is_some() && session.cost_estimated,
        ..Done::default()
    }));
    batch.events = kinds.into_iter().map(event).collect();
    batch
}

#[cfg(test)]
mod tests {
    use cavvy_proto::v1::{Approval, Event};

    use super::*;

    fn taken(after: u64, events: Vec<(u64, Kind)>) -> Result<(bool, Vec<Kind>), Refusal> {
        let events = events.into_iter().map(|(seq, kind)| Event { seq, ..event(kind) }).collect();
        let record = SessionRecord { id: "own".into(), ..Default::default() };
        let mut batch = Batch { runner_seq: after, ..Batch::default() };
        let is_done = take(&record, &mut batch, EventBatch { events, session: None })?;
        Ok((is_done, batch.events.into_iter().filter_map(|event| event.kind).collect()))
    }

    #[test]
    fn a_runner_cannot_skip_repeat_outlast_done_or_name_another_session_s_ask() {
        let ask = |id: &str| Kind::Approval(Approval { id: id.into(), ..Approval::default() });
        let done = || Kind::Done(Done::default());
        let events = vec![(5, ask("other-1")), (6, done()), (7, done())];
        assert_eq!(taken(4, events), Ok((true, vec![ask("own-other-1"), done()])));
        assert!([4, 6].iter().all(|seq| taken(4, vec![(*seq, done())]).is_err()));
    }

    #[test]
    fn a_turn_may_have_1_gib_of_events() {
        let events = vec![Event { seq: 1, ..Event::default() }];
        let more = EventBatch { events, session: None };
        let is_taken = |total: u64| {
            let mut batch = Batch { bytes: total - more.encoded_len() as u64, ..Batch::default() };
            take(&SessionRecord::default(), &mut batch, more.clone()).is_ok()
        };
        assert_eq!([1 << 30, (1 << 30) + 1].map(is_taken), [true, false]);
    }

    #[test]
    fn an_event_may_have_4_mib_less_1_kib() {
        let is_taken = |size: usize| {
            let events = vec![Event { seq: 1, session: "x".repeat(size - 7), ..Event::default() }];
            assert_eq!(events[0].encoded_len(), size);
            let more = EventBatch { events, session: None };
            take(&SessionRecord::default(), &mut Batch::default(), more).is_ok()
        };
        assert_eq!([4095 << 10, (4095 << 10) + 1].map(is_taken), [true, false]);
    }
}
