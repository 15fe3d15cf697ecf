//! What goes into a session's record, and what clients see of it. It does no I/O.

use std::time::SystemTime;

use cavvy_link::order::Work;
use cavvy_link::state::{Batch, Binding, Pending, SessionRecord};
use cavvy_link::{Assignment, Order, Origin, SessionRef};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, SessionOptions, SessionState};
use cavvy_snapshot::Name;
use prost::Message;

use crate::request::meta::{self, Meta};
use crate::request::options::api::{self as options, slim};
use crate::request::submission::HANDLE_VERSION;
use crate::request::{CallerId, Options, Refusal};

/// The most that is stored of what a runner says of a session.
const MAX_DESCRIPTION: usize = 256 << 10;

/// A runner's name, and the id of its key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunnerRef {
    pub name: String,
    pub id: String,
}

impl RunnerRef {
    pub fn of(binding: &Binding) -> Self {
        Self { name: binding.runner.clone(), id: binding.runner_id.clone() }
    }
}

pub fn now() -> Option<prost_types::Timestamp> {
    // Times are cut to microseconds, because a page token has no more precision.
    let time = prost_types::Timestamp::from(SystemTime::now());
    Some(prost_types::Timestamp { nanos: time.nanos / 1000 * 1000, ..time })
}

pub fn creator(record: &SessionRecord) -> CallerId {
    record.origin.as_ref().map_or("", |origin| &origin.creator).into()
}

pub fn chunk_namespace(record: &SessionRecord) -> &str {
    record.origin.as_ref().map_or("", |origin| &origin.chunk_namespace)
}

pub fn roots(record: &SessionRecord) -> Vec<Name> {
    let bundle = record.origin.iter().flat_map(|origin| &origin.bundle);
    let names = bundle.flat_map(|bundle| [&record.applied, &bundle.tree, &bundle.export]);
    names.filter_map(|name| name.parse().ok()).collect()
}

pub fn upload(record: &SessionRecord) -> Option<v1::Upload> {
    let bundle = record.origin.as_ref()?.bundle.as_ref()?;
    Some(v1::Upload {
        base: record.applied.clone(),
        tree: bundle.tree.clone(),
        unsaved: record.unsaved,
        left_out: bundle.left_out.clone(),
    })
}

/// The workdir that clients are shown.
pub fn workdir(record: &SessionRecord) -> &str {
    record.origin.as_ref().map_or("", |origin| &origin.workdir)
}

/// The session's tags, with those that its next turn brings.
pub fn meta(record: &SessionRecord) -> Meta {
    let described = record.description.as_ref().and_then(|it| it.options.as_ref());
    let own = described.or(record.origin.as_ref().and_then(|it| it.options.as_ref()));
    let next = record.pending.first().and_then(|next| next.order.as_ref()?.options.as_ref());
    let is_reset = next.is_some_and(|it| it.reset.iter().any(|field| field == "meta"));
    let tags = own.filter(|_| !is_reset).into_iter().chain(next).flat_map(|it| it.meta.clone());
    // A runner may say anything, and the hub keeps these in memory.
    meta::from_api(tags.collect()).unwrap_or_default()
}

/// Binds the session to a runner, unless it is bound to that one.
pub fn bind(record: &mut SessionRecord, RunnerRef { name, id }: &RunnerRef) {
    if record.binding.as_ref().is_none_or(|bound| bound.runner_id != *id) {
        let local = if record.placements == 0 { record.id.clone() } else { crate::random::id() };
        record.placements += 1;
        record.binding = Some(Binding {
            runner: name.clone(),
            runner_id: id.clone(),
            local,
            established: false,
        });
    }
}

/// What a runner is asked to do. `variables` and `user_config` are never stored.
pub fn assignment(
    record: &SessionRecord,
    pending: &Pending,
    variables: &[(String, String)],
    user_config: Option<&v1::UserConfig>,
) -> Assignment {
    let binding = record.binding.clone().unwrap_or_default();
    let mut order = pending.order.clone().unwrap_or_default();
    order.env.extend(variables.iter().cloned());
    order.user_config = user_config.cloned();
    let origin = record.origin.clone().filter(|_| !binding.established).map(|origin| {
        // The order may be what brings the settings under this runner's ceiling.
        let options = (!pending.is_first)
            .then(|| settings_after(origin.options.clone(), &order).ok().or(origin.options));
        Origin { options: options.flatten(), ..origin }
    });
    let session_ref =
        SessionRef { local: binding.local, session: record.id.clone(), turn: pending.turn };
    Assignment { session_ref: Some(session_ref), order: Some(order), origin }
}

/// The same for a dry run. The prompt, the command and the variables' values are left out.
pub fn dry_run_assignment(
    record: &SessionRecord,
    pending: &Pending,
    variables: &[(String, String)],
) -> Assignment {
    // The stand-in is long enough to pass for a secret's value.
    let blanks: Vec<_> = variables.iter().map(|(name, _)| (name.clone(), "x".repeat(8))).collect();
    let mut assignment = assignment(record, pending, &blanks, None);
    assignment.order.iter_mut().for_each(|order| order.images.clear());
    match assignment.order.as_mut().and_then(|order| order.work.as_mut()) {
        Some(Work::Prompt(prompt)) => *prompt = "x".into(),
        Some(Work::Command(command)) => command.words = vec!["x".into()],
        _ => {}
    }
    assignment
}

/// Whether a turn is an undo, an apply or a discard, which only the session's runner can do.
pub fn is_on_files(pending: &Pending) -> bool {
    let work = pending.order.as_ref().and_then(|order| order.work.as_ref());
    matches!(
        work,
        Some(Work::Undo(_) | Work::Apply(_) | Work::Discard(_) | Work::Rewind(_) | Work::Rebase(_))
    )
}

/// Whether the session's next turn has been sent to a runner.
pub fn is_running(record: &SessionRecord) -> bool {
    record.pending.first().is_some_and(|next| next.sent)
}

/// Whether its runner kept the session open after its last turn.
pub fn is_open(session: &v1::Session) -> bool {
    matches!(session.state(), SessionState::Warm | SessionState::Idle)
}

/// Whether an order is a command in an agent's session, whose options hold for its turn only.
fn is_beside_agent(settings: &SessionOptions, order: &Order) -> bool {
    matches!(order.work, Some(Work::Command(_))) && settings.harness != crate::harness::COMMAND
}

/// The settings that an order leaves a session with. They are worked out here, and not taken from
/// the runner, so that one runner cannot choose what another is told.
pub fn settings_after(
    earlier: Option<SessionOptions>,
    order: &Order,
) -> Result<SessionOptions, Refusal> {
    if let Some(earlier) = earlier.as_ref().filter(|it| is_beside_agent(it, order)) {
        return Ok(earlier.clone());
    }
    let mut all = options::changes(earlier.unwrap_or_default())?;
    let changes = options::changes(order.options.clone().unwrap_or_default())?;
    for field in &changes.reset {
        all.options.reset(field)?;
    }
    let mut settings = Options::into_api(all.options.with(changes.options));
    let joined = |mut names: Vec<String>, more: Vec<String>| {
        names.retain(|name| !more.contains(name));
        [names, more].concat()
    };
    (settings.reset, settings.profiles) =
        (joined(all.reset, changes.reset), joined(all.profiles, changes.profiles));
    if matches!(order.work, Some(Work::Command(_))) {
        settings.harness = crate::harness::COMMAND.into();
    }
    Ok(SessionOptions { continuation: None, attempt_group: String::new(), ..settings })
}

/// Notes that the runner has taken an order, and what it says of the session.
pub fn confirm(record: &mut SessionRecord, order: &Order, theirs: Option<v1::Session>) {
    let origin = record.origin.get_or_insert_default();
    if let Ok(settings) = settings_after(origin.options.clone(), order) {
        origin.options = Some(settings);
    }
    if !origin.options.as_ref().is_some_and(|it| is_beside_agent(it, order)) {
        origin.resets = order.resets.clone().or(origin.resets.take());
    }
    origin.fork_of.clear();
    record.wanted_runner.clear();
    record.binding.iter_mut().for_each(|binding| binding.established = true);
    let Some(theirs) = theirs.map(storable) else { return };
    if let Some(origin) = record.origin.as_mut().filter(|origin| origin.bundle.is_none())
        && let Some(options) = &theirs.options
    {
        origin.workdir.clone_from(&options.workdir);
    }
    let own = record.description.take().unwrap_or_default();
    record.description = Some(merged(own, theirs));
}

pub fn storable(mut session: v1::Session) -> v1::Session {
    session.options.iter_mut().for_each(slim);
    if session.encoded_len() > MAX_DESCRIPTION {
        (session.labels, session.tasks, session.goal) = Default::default();
    }
    if session.encoded_len() > MAX_DESCRIPTION { v1::Session::default() } else { session }
}

fn merged(own: v1::Session, theirs: v1::Session) -> v1::Session {
    let v1::Session { state, options, cost, cost_estimated, handle, labels, tasks, goal, .. } =
        theirs;
    v1::Session { state, options, cost, cost_estimated, handle, labels, tasks, goal, ..own }
}

/// Takes the next turn off the queue, given the batch that holds its `done`.
pub fn finish(record: &mut SessionRecord, turn: u32, last: &Batch) {
    let Some(event) = last.events.last().filter(|_| record.finished + 1 == turn) else { return };
    // A runner has files of a turn that the hub ends without it.
    let has_upload = record.origin.as_ref().is_some_and(|origin| origin.bundle.is_some());
    let may_have_files = has_upload && record.pending.first().is_some_and(|turn| turn.sent);
    let order = (!record.pending.is_empty()).then(|| record.pending.remove(0).order).flatten();
    if last.runner_seq > 0 {
        confirm(record, &order.unwrap_or_default(), last.description.clone());
    }
    if let Some((origin, bundle)) = record.origin.as_mut().zip(last.bundle.clone()) {
        origin.bundle = Some(bundle);
    }
    if last.description.is_some() || may_have_files {
        record.unsaved = last.bundle.is_none();
    }
    (record.finished, record.last_seq) = (turn, event.seq);
    let description = record.description.get_or_insert_default();
    description.updated = now();
    if let Some(Kind::Done(done)) = &event.kind {
        (description.last_stop_reason, description.cost) = (done.stop_reason, done.session_cost);
        description.cost_estimated = done.session_cost_estimated;
    }
    if last.description.is_none() && last.runner_seq > 0 {
        description.set_state(SessionState::Closed);
    }
}

/// A session for a client. `live` is what its runner says of it now.
pub fn describe(record: &SessionRecord, live: Option<v1::Session>) -> v1::Session {
    let mut session = record.description.clone().unwrap_or_default();
    if let Some(live) = live {
        session.waiting_approvals = live.waiting_approvals;
        session = merged(session, live);
    }
    let asked = || {
        record.origin.as_ref()?.options.clone().map(|mut options| {
            slim(&mut options);
            options
        })
    };
    let mut options = SessionOptions {
        workdir: workdir(record).into(),
        ..session.options.take().or_else(asked).unwrap_or_default()
    };
    // A client leaves these out of its next upload, so a runner must not take one back.
    let hide =
        record.origin.iter().flat_map(|origin| &origin.options).flat_map(|own| own.hide.clone());
    let hide: Vec<_> = hide.collect();
    options.hide = cavvy_files::patterns::union(options.hide, &hide);
    let state = match (record.pending.first(), session.state()) {
        (Some(next), _) if next.sent => SessionState::Running,
        (Some(_), _) => SessionState::Queued,
        (None, state @ (SessionState::Warm | SessionState::Idle)) => state,
        (None, _) => SessionState::Closed,
    };
    let handle = v1::Handle {
        version: HANDLE_VERSION,
        harness: options.harness.clone(),
        session: record.id.clone(),
        workdir: options.workdir.clone(),
        model: options.model.clone(),
        ..session.handle.take().unwrap_or_default()
    };
    v1::Session {
        id: record.id.clone(),
        creator: creator(record).to_string(),
        state: state.into(),
        options: Some(options),
        turns: record.turns,
        last_seq: record.last_seq,
        handle: Some(handle),
        runner: record.binding.as_ref().map(|binding| binding.runner.clone()).unwrap_or_default(),
        upload: upload(record),
        ..session
    }
}

/// The text of a turn's first `user` event.
pub fn prompt(order: &Order) -> String {
    match &order.work {
        Some(Work::Prompt(prompt)) => prompt.clone(),
        Some(Work::Command(command)) => {
            let line =
                shlex::try_join(command.words.iter().map(String::as_str)).unwrap_or_default();
            crate::text::head(&line, 1 << 20).into()
        }
        Some(Work::Compact(_)) => "compact the conversation".into(),
        Some(Work::Undo(_)) => "undo a turn".into(),
        Some(Work::Rewind(rewind)) => format!("go back to the end of turn {}", rewind.to),
        Some(Work::Rebase(_)) => "merge in the user's changes".into(),
        Some(Work::Apply(_)) => "apply the staged changes".into(),
        Some(Work::Discard(_)) => "discard the staged changes".into(),
        None => String::new(),
    }
}

/// The id under which clients know a runner's ask or request. It leads back to the session, so
/// hubs keep no list of them, and no runner can claim another's.
pub fn public_id(session: &str, id: &str) -> String {
    format!("{session}-{}", crate::text::head(id, 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upload_is_unsaved_once_the_hub_ends_a_turn_that_a_runner_had() {
        for sent in [false, true] {
            let mut record = SessionRecord::default();
            record.origin.get_or_insert_default().bundle = Some(Default::default());
            record.pending.push(Pending { sent, ..Pending::default() });
            finish(&mut record, 1, &Batch { events: vec![Default::default()], ..Batch::default() });
            assert_eq!((record.finished, record.unsaved), (1, sent));
        }
    }

    #[test]
    fn a_description_of_over_256_kib_loses_its_tasks_and_then_the_rest() {
        let described = |size: usize, tasks| {
            let mut session = v1::Session { tasks, ..v1::Session::default() };
            session.id = "x".repeat(size - session.encoded_len() - 4);
            assert_eq!(session.encoded_len(), size);
            let stored = storable(session);
            (!stored.id.is_empty(), stored.tasks.len())
        };
        assert_eq!(described(256 << 10, vec![v1::Task::default()]), (true, 1));
        assert_eq!(described((256 << 10) + 1, vec![v1::Task::default()]), (true, 0));
        assert_eq!(described(256 << 10, Vec::new()), (true, 0));
        assert_eq!(described((256 << 10) + 1, Vec::new()), (false, 0));
    }
}
