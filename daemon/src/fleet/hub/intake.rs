//! Finds or makes the session that a request means, and adds the request to it once.

use std::collections::BTreeSet;
use std::sync::Arc;

use cavvy_link::order::Work;
use cavvy_link::state::{Binding, Pending, Receipt, SessionRecord};
use cavvy_link::{Bundle, Order, Origin, Path};
use cavvy_proto::v1::{self, SessionOptions};
use prost::Message;
use tokio::sync::oneshot;

use super::driver::{Driver, DriverLock, Reservation, Submitter};
use super::log::TurnLog;
use super::record::{self, RunnerRef};
use super::requirements::Requirements;
use super::state::StoredSession;
use super::{Hub, nats};
use crate::request::submission::{
    Source, Submission, check_command, check_idempotency_key, check_prompt,
};
use crate::request::{
    Account, CallerId, Reason, Refusal, busy, keeps_its_workdir, needs_one_workdir, not_found,
};
use crate::session::registry::run_to_completion;
use crate::session::request::MAX_TITLE;
use crate::text::{self, sample};

/// Older idempotency keys of a session are forgotten.
const MAX_RECEIPTS: usize = 256;
/// It leaves room for what is added to a record while its turns run.
const MAX_RECORD: usize = nats::MAX_PAYLOAD - (1 << 20);

/// A submission that has been checked, with the session that it is for.
pub struct PreparedRequest {
    account: Account,
    pub session: StoredSession,
    /// The session's record, if the request makes it.
    pub new: Option<SessionRecord>,
    pub order: Order,
    /// The names of the variables that the request asks for, and the values that came with it.
    pub names: BTreeSet<String>,
    pub variables: Vec<(String, String)>,
    pub user_config: Option<Arc<cavvy_proto::v1::UserConfig>>,
    pub receipt: Option<Receipt>,
    /// Where a session should go if it has to move.
    runner: String,
}

/// A turn that is stored in its session.
pub struct AcceptedTurn {
    pub session: String,
    pub turn: u32,
    /// Says where the turn has begun. It is dropped if this request did not begin it.
    pub begun: oneshot::Receiver<Binding>,
}

/// The options that are for the hub, and not for a runner.
struct PlacementOptions {
    workdir: String,
    runner: String,
    labels: std::collections::HashMap<String, String>,
    upload: String,
}

impl Hub {
    pub async fn submit(self: &Arc<Self>, submission: Submission) -> Result<AcceptedTurn, Refusal> {
        let hub = self.clone();
        run_to_completion(async move { hub.enqueue(hub.prepare(submission).await?).await }).await
    }

    async fn enqueue(
        self: &Arc<Self>,
        mut request: PreparedRequest,
    ) -> Result<AcceptedTurn, Refusal> {
        let driver_lock = DriverLock::acquire(self, fastrand::u64(..)).ok_or_else(busy)?;
        let (mut session, mut reservation) = (std::mem::take(&mut request.session), None);
        let add = |record: &mut SessionRecord| {
            if let Some(own) = record.pending.iter().find(|turn| turn.ticket == driver_lock.ticket)
            {
                return Ok((own.turn, true));
            }
            reservation = None;
            if let Some(turn) = request.earlier_turn(record)? {
                return Ok((turn, false));
            }
            self.refuse_if_draining()?;
            self.add_turn(record, &request, driver_lock.ticket)?;
            if record.pending.len() == 1 {
                reservation = Reservation::try_new(self, record)?;
            } else {
                Requirements::of(record).candidates(&self.view())?;
            }
            match &reservation {
                Some(reservation) => reservation.apply(record),
                None if self.view().queued >= self.config.limits.max_queued.into() => {
                    let message = "too many turns are waiting; try again later, or raise max_queued under [limits]";
                    return Err(Refusal::new(Reason::QueueFull, message));
                }
                None => {}
            }
            Ok((record.turns, true))
        };
        let (turn, is_new) = self.change(&mut session, add).await.map_err(|mut refusal| {
            if refusal.reason == Reason::Unreachable {
                refusal.message += ". The turn may still have been accepted; `cavvy ls` shows that";
            }
            refusal
        })?;
        drop(reservation);
        let ((acceptance, accepted), (on_begin, begun)) = (oneshot::channel(), oneshot::channel());
        let SessionRecord { id, finished, last_seq, .. } = &session.record;
        let id = id.clone();
        if is_new {
            let log = (finished + 1 == turn).then(|| TurnLog::empty(&id, turn, *last_seq));
            let submitter = Submitter {
                variables: request.variables,
                user_config: request.user_config,
                acceptance: Some(acceptance),
                begun: Some(on_begin),
            };
            tokio::spawn(Driver::new(driver_lock, session, submitter, log).run());
            accepted.await.map_err(|_| Refusal::shutting_down())??;
        }
        Ok(AcceptedTurn { session: id, turn, begun })
    }

    fn add_turn(
        &self,
        record: &mut SessionRecord,
        request: &PreparedRequest,
        ticket: u64,
    ) -> Result<(), Refusal> {
        let is_first = request.apply(self, record)?;
        if matches!(request.order.work, Some(Work::Undo(_) | Work::Rewind(_) | Work::Rebase(_)))
            && !record.pending.is_empty()
        {
            return Err(busy());
        }
        record.turns += 1;
        let description = record.description.get_or_insert_default();
        if description.title.is_empty() {
            description.title = text::head(record::prompt(&request.order).trim(), MAX_TITLE).into();
        }
        request.add_receipt(record, record.turns);
        record.pending.push(Pending {
            turn: record.turns,
            ticket,
            order: Some(request.order.clone()),
            accepted: record::now(),
            driver: self.id.clone(),
            is_first,
            ..Pending::default()
        });
        check_size(record)
    }

    pub async fn prepare(
        self: &Arc<Self>,
        submission: Submission,
    ) -> Result<PreparedRequest, Refusal> {
        let receipt = self.receipt(&submission).await?;
        let Submission { source, work, images, options, caller, keep, .. } = submission;
        // Keys and the PATH go no further.
        let (user_config, daily_budget) = (caller.user_config, caller.daily_budget);
        let (account, env) = (caller.account, caller.env.into_iter());
        match &work {
            Some(Work::Prompt(prompt)) => check_prompt(prompt)?,
            Some(Work::Command(command)) => check_command(&command.words)?,
            _ => {}
        }
        crate::request::prompt::check_images(&images)?;
        let mut options = options.unwrap_or_default();
        let place = PlacementOptions {
            workdir: std::mem::take(&mut options.workdir),
            runner: std::mem::take(&mut options.runner),
            labels: std::mem::take(&mut options.runner_labels),
            upload: std::mem::take(&mut options.upload),
        };
        let names = variable_names(&options);
        let (locale, mut variables): (Vec<_>, Vec<_>) =
            env.partition(|(name, _)| cavvy_proto::is_locale_variable(name));
        let (env, caller) = (locale.into_iter().collect(), account.id.as_str().into());
        let order =
            Order { work, images, options: Some(options), keep, env, caller, ..Order::default() };
        record::settings_after(None, &order)?;

        let may_fork = !matches!(source, Source::Exactly(_));
        let original = self.original(&account, source).await?;
        let order = self.restrict(order, original.as_ref().map(|it| &it.record)).await?;
        let runner = place.runner.clone();
        let (session, new) = match original {
            Some(original) if !self.names_another_workdir(&original.record, &place).await? => {
                (original, None)
            }
            Some(_) if !may_fork => {
                return Err(keeps_its_workdir());
            }
            original => {
                let (session, id) = self.empty_session(receipt.as_ref()).await?;
                let original = original.map(|original| original.record);
                let record = self.new_record(id, place, &order, original).await?;
                let placements = u32::from(session.revision > 0).max(record.placements);
                (session, Some(SessionRecord { placements, ..record }))
            }
        };
        let known = &new.as_ref().unwrap_or(&session.record).variables;
        variables.retain(|(name, _)| names.contains(name) || known.contains(name));
        let mut request = PreparedRequest {
            account,
            session,
            new,
            order,
            names,
            variables,
            user_config,
            receipt,
            runner,
        };
        // A repeat gets its earlier turn, even if that has spent the budget.
        if request.earlier_turn(&request.session.record)?.is_none() {
            self.admit(&mut request.order, daily_budget).await?;
        }
        Ok(request)
    }

    /// The request's receipt. A repeat of a request from before callers were recorded gets the
    /// receipt of that time, which has no caller.
    async fn receipt(&self, submission: &Submission) -> Result<Option<Receipt>, Refusal> {
        let (account, source) = (&submission.caller.account, &submission.source);
        if account.inherits
            && let Some(shared) = receipt(submission, &CallerId::default())?
        {
            let named = match source {
                Source::Session(name) | Source::Exactly(name) => Some(name.clone()),
                Source::New | Source::NativeHandle(_) => None,
            };
            for name in named.into_iter().chain([session_id(&shared)]) {
                match self.session_for(account, &name).await {
                    Ok(found) if found.record.receipts.iter().any(|it| it.key == shared.key) => {
                        return Ok(Some(shared));
                    }
                    Err(refusal) if refusal.reason == Reason::Unreachable => return Err(refusal),
                    Ok(_) | Err(_) => {}
                }
            }
        }
        receipt(submission, &account.id)
    }

    async fn original(
        &self,
        account: &Account,
        source: Source,
    ) -> Result<Option<StoredSession>, Refusal> {
        let native = match source {
            Source::New => return Ok(None),
            Source::Session(name) | Source::Exactly(name) => {
                return self.session_for(account, &name).await.map(Some);
            }
            Source::NativeHandle(native) => native,
        };
        let ids: Vec<_> = {
            let view = self.view();
            let latest = view.by_use.iter().rev().map(|(_, id)| id);
            let has_it = |id: &&String| {
                let session = &view.sessions[*id];
                !native.conversation.is_empty()
                    && session.native_id == native.conversation
                    && account.sees(&session.creator)
            };
            latest.filter(has_it).take(64).cloned().collect()
        };
        for id in ids {
            let session = self.session_for(account, &id).await?;
            if record::workdir(&session.record) == native.workdir {
                return Ok(Some(session));
            }
        }
        let message =
            format!("no session of this hub has the conversation {}", sample(&native.conversation));
        Err(Refusal::new(Reason::SessionNotFound, message))
    }

    /// Whether a request names another folder than the session's.
    async fn names_another_workdir(
        self: &Arc<Self>,
        record: &SessionRecord,
        place: &PlacementOptions,
    ) -> Result<bool, Refusal> {
        let own = record::workdir(record);
        if !place.upload.is_empty() || place.workdir.is_empty() || place.workdir == own {
            return Ok(!place.upload.is_empty());
        }
        let channel = self.wait_for_channel(&RunnerRef::of(established(record)?)).await?;
        let real =
            channel.call(channel.api().resolve(Path { path: place.workdir.clone() })).await?;
        Ok(real.path != own || record::upload(record).is_some())
    }

    /// The empty record for a new session, and its id. The id is derived from the idempotency key
    /// if there is one, so a repeat finds the session.
    async fn empty_session(
        &self,
        receipt: Option<&Receipt>,
    ) -> Result<(StoredSession, String), Refusal> {
        let Some(receipt) = receipt else {
            let id = crate::random::id();
            return Ok((StoredSession::blank(&id), id));
        };
        let id = session_id(receipt);
        let session: StoredSession = self.read(format!("session.{id}")).await?;
        if !session.exists() && session.revision > 0 {
            self.purge_events(&id).await?;
        }
        Ok((session, id))
    }

    async fn new_record(
        &self,
        id: String,
        PlacementOptions { workdir, runner, labels, upload }: PlacementOptions,
        order: &Order,
        original: Option<SessionRecord>,
    ) -> Result<SessionRecord, Refusal> {
        if workdir.len() >= 4096 {
            return Err(Refusal::invalid("a workdir's path may have 4095 bytes"));
        }
        let clones =
            original.is_none() && order.options.as_ref().is_some_and(|it| !it.repo.is_empty());
        let has_folder = std::path::Path::new(&workdir).is_absolute();
        if if clones { !workdir.is_empty() || !upload.is_empty() } else { !has_folder } {
            return Err(needs_one_workdir());
        }
        let earlier = original.as_ref().and_then(|original| original.origin.clone()?.options);
        let settings = record::settings_after(earlier, order)?;
        if !upload.is_empty() {
            if settings.staged == Some(true) {
                return Err(Refusal::invalid(
                    "an upload is a copy already, and is not staged; leave out --staged",
                ));
            }
            let tree = upload
                .parse()
                .map_err(|_| Refusal::invalid("`upload` must be 64 hexadecimal digits"))?;
            if let Err(error) =
                cavvy_snapshot::check(tree, &self.chunks.in_namespace(&order.caller)).await
            {
                let status = tonic::Status::from(error);
                let (reason, _) = cavvy_proto::status::reason(&status).unwrap_or_default();
                return Err(Refusal::new(reason, status.message()));
            }
        }
        let bundle =
            (!upload.is_empty()).then(|| Bundle { tree: upload.clone(), ..Bundle::default() });
        let mut origin = Origin {
            workdir,
            options: Some(settings),
            bundle,
            creator: order.caller.clone(),
            chunk_namespace: order.caller.clone(),
            ..Origin::default()
        };
        let mut description =
            v1::Session { created: record::now(), cost: Some(0.0), ..Default::default() };
        let mut new = SessionRecord {
            id,
            wanted_runner: runner,
            wanted_labels: labels,
            applied: upload,
            ..Default::default()
        };
        if let Some(original) = original {
            let bound = established(&original)?;
            if !new.wanted_runner.is_empty() && new.wanted_runner != bound.runner {
                return Err(already_bound(bound));
            }
            record::bind(&mut new, &RunnerRef::of(bound));
            (origin.fork_of, description.forked_from) = (bound.local.clone(), original.id);
            new.variables = original.variables;
            if new.wanted_labels.is_empty() {
                new.wanted_labels = original.wanted_labels;
            }
        }
        Ok(SessionRecord { origin: Some(origin), description: Some(description), ..new })
    }
}

impl PreparedRequest {
    /// The turn of an earlier request with the same key.
    pub fn earlier_turn(&self, record: &SessionRecord) -> Result<Option<u32>, Refusal> {
        let Some(own) = &self.receipt else { return Ok(None) };
        match record.receipts.iter().find(|receipt| receipt.key == own.key) {
            Some(earlier) if earlier.fingerprint == own.fingerprint => Ok(Some(earlier.turn)),
            None if self.new.is_none() || record.id.is_empty() => Ok(None),
            _ => Err(Refusal::new(
                Reason::IdempotencyConflict,
                "the idempotency key was used for a different request; use a new key",
            )),
        }
    }

    pub fn add_receipt(&self, record: &mut SessionRecord, turn: u32) {
        record.receipts.extend(self.receipt.clone().map(|receipt| Receipt { turn, ..receipt }));
        // The first stays, because the session's id may be derived from it.
        if record.receipts.len() > MAX_RECEIPTS {
            record.receipts.remove(1);
        }
    }

    /// Makes the record if the request is the first, and says whether it is.
    pub fn apply(&self, hub: &Hub, record: &mut SessionRecord) -> Result<bool, Refusal> {
        match (&self.new, record.id.is_empty()) {
            (Some(new), true) => *record = new.clone(),
            (None, false) => {}
            (Some(_), false) => return Err(busy()),
            (None, true) => return Err(not_found("")),
        }
        // Another caller may have taken an inherited session since this one found it.
        if !self.account.sees(&record::creator(record)) {
            return Err(not_found(&record.id));
        }
        if let Some(origin) = record.origin.as_mut().filter(|origin| origin.creator.is_empty()) {
            origin.creator.clone_from(&self.order.caller);
        }
        if !self.runner.is_empty() && self.new.is_none() {
            match Requirements::of(record).fixed_binding(&hub.view()) {
                Some(bound) if bound.runner != self.runner => return Err(already_bound(bound)),
                _ => record.wanted_runner.clone_from(&self.runner),
            }
        }
        let names: BTreeSet<_> = record.variables.iter().chain(&self.names).cloned().collect();
        record.variables = names.into_iter().collect();
        record.description.get_or_insert_default().updated = record::now();
        Ok(self.new.is_some())
    }
}

/// A turn's settings count twice, because they become the session's when it begins.
fn check_size(record: &SessionRecord) -> Result<(), Refusal> {
    let settings =
        record.pending.iter().flat_map(|turn| &turn.order).flat_map(|order| &order.options);
    if record.encoded_len() + settings.map(Message::encoded_len).sum::<usize>() > MAX_RECORD {
        let message =
            "the session's settings and waiting prompts would be too large; wait for a turn to end";
        return Err(Refusal::new(Reason::QueueFull, message));
    }
    Ok(())
}

fn already_bound(bound: &Binding) -> Refusal {
    Refusal::invalid(format!(
        "the session is bound to the runner {}; leave out --runner",
        bound.runner
    ))
}

/// The binding of a session that a runner is known to have.
pub fn established(record: &SessionRecord) -> Result<&Binding, Refusal> {
    record.binding.as_ref().filter(|binding| binding.established).ok_or_else(|| {
        Refusal::new(
            Reason::SessionBusy,
            "no runner has the session yet; try again once a turn of it has begun",
        )
    })
}

/// The variables whose values the caller is to bring.
fn variable_names(options: &SessionOptions) -> BTreeSet<String> {
    let agents = options.agents.iter().flat_map(|agent| &agent.options).flat_map(variable_names);
    let secrets = options.secrets.iter().map(|entry| cavvy_proto::secret_name(entry).into());
    let named = options.env.iter().filter(|entry| !entry.contains('=')).cloned();
    named.chain(secrets).chain(agents).collect()
}

/// The id of the session that a request with this receipt makes.
fn session_id(receipt: &Receipt) -> String {
    blake3::hash(&receipt.key).to_hex()[..16].to_owned()
}

fn receipt(submission: &Submission, caller: &CallerId) -> Result<Option<Receipt>, Refusal> {
    if submission.idempotency_key.is_empty() {
        return Ok(None);
    }
    check_idempotency_key(&submission.idempotency_key)?;
    let mut options = submission.options.clone().unwrap_or_default();
    // A map has no fixed encoding, and a client chooses `on_ask` by whether it has a terminal.
    let labels: BTreeSet<_> = options.runner_labels.drain().collect();
    let place =
        [&mut options.workdir, &mut options.runner, &mut options.upload].map(std::mem::take);
    let changes = crate::request::options::api::changes(SessionOptions { on_ask: 0, ..options })?;
    let source = match &submission.source {
        Source::New => "",
        Source::Session(id) | Source::Exactly(id) => id,
        Source::NativeHandle(native) => &native.conversation,
    };
    let (work, images) = (submission.work.clone(), submission.images.clone());
    let work = Order { work, images, keep: submission.keep, ..Order::default() }.encode_to_vec();
    let settings = serde_json::json!([
        source,
        place,
        labels,
        changes.options,
        changes.reset,
        changes.profiles
    ]);
    let fingerprint = blake3::hash(&[settings.to_string().into_bytes(), work].concat());
    let key = submission.idempotency_key.as_bytes();
    let key = if caller.is_unknown() {
        blake3::hash(key)
    } else {
        blake3::keyed_hash(blake3::hash(caller.as_str().as_bytes()).as_bytes(), key)
    };
    Ok(Some(Receipt {
        key: key.as_bytes()[..16].into(),
        fingerprint: fingerprint.as_bytes()[..16].into(),
        turn: 0,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::hub::fixture::TestHub;
    use crate::request::Caller;

    #[test]
    fn a_record_may_have_6_951_424_bytes_with_its_next_settings() {
        let options = SessionOptions { name: "n".repeat(100), ..SessionOptions::default() };
        let record = |size| {
            let (work, options) = (Some(Work::Prompt("x".repeat(size))), Some(options.clone()));
            let order = Some(Order { work, options, ..Order::default() });
            let pending = vec![Pending { order, ..Pending::default() }];
            SessionRecord { pending, ..SessionRecord::default() }
        };
        let rest = record(6_000_000).encoded_len() - 6_000_000 + options.encoded_len();
        let check = |size: usize| check_size(&record(size - rest)).map_err(|it| it.reason);
        assert_eq!([6_951_424, 6_951_425].map(check), [Ok(()), Err(Reason::QueueFull)]);
    }

    fn submission(workdir: String, key: usize) -> Submission {
        Submission {
            call: "Run",
            source: Source::New,
            work: Some(Work::Prompt("Hello.".into())),
            images: Vec::new(),
            options: Some(SessionOptions { workdir, ..SessionOptions::default() }),
            caller: Caller { account: Account::owner(), ..Caller::default() },
            keep: false,
            idempotency_key: key.to_string(),
        }
    }

    #[tokio::test]
    async fn a_workdir_s_path_may_have_4095_bytes() {
        let TestHub { hub, nats, .. } = TestHub::start("").await;
        for (size, expected) in [(4095, None), (4096, Some(Reason::InvalidRequest))] {
            let prepared = hub.prepare(submission("/".repeat(size), 0)).await;
            assert_eq!(prepared.err().map(|refusal| refusal.reason), expected);
        }
        nats.stop().await;
    }

    #[tokio::test]
    async fn a_key_from_before_callers_were_recorded_serves_only_those_who_inherit() {
        let TestHub { hub, nats, .. } = TestHub::start("").await;
        let earlier = receipt(&submission("/w".into(), 1), &CallerId::default()).unwrap().unwrap();
        let id = session_id(&earlier);
        let receipts = vec![Receipt { turn: 1, ..earlier }];
        let record = SessionRecord { id: id.clone(), receipts, ..SessionRecord::default() };
        hub.write(&format!("session.{id}"), 0, record.encode_to_vec()).await.unwrap();
        for (inherits, turn) in [(true, Some(1)), (false, None)] {
            let account = Account { id: "token:a#1".into(), sees_all: false, inherits };
            let caller = Caller { account, ..Caller::default() };
            let request =
                hub.prepare(Submission { caller, ..submission("/w".into(), 1) }).await.unwrap();
            assert_eq!(request.earlier_turn(&request.session.record), Ok(turn));
        }
        nats.stop().await;
    }

    #[test]
    fn a_session_remembers_its_first_key_and_255_more() {
        let request = |key| PreparedRequest {
            account: Account::owner(),
            session: StoredSession::default(),
            new: None,
            order: Order::default(),
            names: BTreeSet::new(),
            variables: Vec::new(),
            user_config: None,
            receipt: receipt(&submission(String::new(), key), &Account::owner().id).unwrap(),
            runner: String::new(),
        };
        let mut record = SessionRecord::default();
        let known = |record: &_| [1, 2, 3].map(|key| request(key).earlier_turn(record).unwrap());
        (1..=256).for_each(|turn| request(turn).add_receipt(&mut record, turn as u32));
        assert_eq!(known(&record), [Some(1), Some(2), Some(3)]);
        request(257).add_receipt(&mut record, 257);
        assert_eq!(known(&record), [Some(1), None, Some(3)]);
    }
}
