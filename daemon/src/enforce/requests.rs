//! Rewrites a request before it goes to the model. A runtime sends its whole history each time, so
//! each time the denied calls are restored, the withheld results replaced, and the steering
//! messages (those of `cavvy say`) inserted.

use std::collections::{HashMap, VecDeque};

use cavvy_policy::{Phase, Subject};
use cavvy_wire::{History, HistoryPart, NativeCall, PartIndex};

use super::{Denial, Enforcer, flattened};
use crate::gateway::{ModelRequest, Purpose};
use crate::harness::NativeToolKind;
use crate::history::memory::{JudgedResult, Memo, MemoryState, SteeringMessage, digest};
use crate::lock::lock;

const MAX_PARTS: usize = 100_000;

/// How a tool result was judged in an earlier request.
enum EarlierVerdict {
    Passed,
    Withheld(String),
    Unjudged,
}

impl Enforcer {
    /// Parses the request's history, but only if it may have to be changed or judged.
    pub(super) fn history_of(&self, request: &mut ModelRequest) -> Option<History> {
        let changes = {
            let remembered = self.memory().state();
            !(remembered.swaps.is_empty()
                && remembered.withheld.is_empty()
                && remembered.steering.is_empty())
        };
        // A request for a summary of a flat history has no header that says so.
        let flat = self.context.flat_history.as_ref();
        if !(changes || flat.is_some() || self.has_policy_on(Phase::ToolResult)) {
            return None;
        }
        let mut history = History::parse(request.wire, request.body.clone()).ok()?;
        if flat.is_some_and(|flat| history.last_text(&flat.start).is_some()) {
            request.purpose = Purpose::Compaction;
        }
        Some(history)
    }

    pub(super) async fn prepare(
        &self,
        request: &mut ModelRequest,
        history: Option<History>,
        steering: Vec<String>,
    ) -> Result<(), String> {
        let _one_at_a_time = self.preparing.lock().await;
        let judges = self.has_policy_on(Phase::ToolResult);
        let judged_before = self.memory().state().judges_results;
        if history.is_some() || !steering.is_empty() || judges {
            let parse = || History::parse(request.wire, request.body.clone());
            let mut history = history
                .map_or_else(parse, Ok)
                .map_err(|error| format!("a request cannot be read: {error}"))?;
            let parts = history.parts();
            if parts.len() > MAX_PARTS {
                return Err(format!(
                    "a request has more than {MAX_PARTS} messages, calls and results"
                ));
            }
            self.add_steering(&mut history, &parts, steering, request.purpose).await?;
            self.replace_results(&mut history, parts, judged_before).await?;
            if let Some(flat) = &self.context.flat_history
                && let Some(text) = history.last_text(&flat.start)
            {
                self.prepare_flattened(flat, text, judges && judged_before).await?;
            }
            request.body = history.into_body();
        }
        if judges != judged_before && request.purpose == Purpose::Conversation {
            self.record([Memo::JudgesResults(judges)]).await?;
        }
        Ok(())
    }

    async fn record(&self, memos: impl Into<Vec<Memo>>) -> Result<(), String> {
        self.memory().record(memos).await.map_err(|error| error.to_string())
    }

    async fn add_steering(
        &self,
        history: &mut History,
        parts: &[(PartIndex, HistoryPart)],
        new: Vec<String>,
        purpose: Purpose,
    ) -> Result<(), String> {
        if purpose == Purpose::SubAgent
            || (new.is_empty() && self.memory().state().steering.is_empty())
        {
            return Ok(());
        }
        let mut counts = HashMap::new();
        let anchor = |(index, part): &(PartIndex, HistoryPart)| {
            let key = digest(match part {
                HistoryPart::User(text) => text.as_bytes(),
                HistoryPart::Result { id, .. } => id.as_bytes(),
                HistoryPart::Call(_) | HistoryPart::Reply => return None,
            });
            let count: &mut usize = counts.entry(key.clone()).or_default();
            *count += 1;
            Some(((key, *count - 1), *index))
        };
        let anchors: Vec<_> = parts.iter().filter_map(anchor).collect();
        let indexes: HashMap<_, _> = anchors.iter().cloned().collect();
        if purpose == Purpose::Conversation {
            // A message is inserted again if the entry that it followed is gone, as after a
            // compaction or in a command's own request.
            let is_placed = |text: &String| {
                let steering = &self.memory().state().steering;
                steering.iter().any(|it| it.text == *text && indexes.contains_key(&it.after))
            };
            let mut due: Vec<_> =
                lock(&self.turn_steering).iter().filter(|text| !is_placed(text)).cloned().collect();
            lock(&self.turn_steering).extend(new.iter().cloned());
            due.extend(new);
            if let Some((after, _)) = anchors.last() {
                let message = |text| Memo::Said(SteeringMessage { after: after.clone(), text });
                self.record(due.into_iter().map(message).collect::<Vec<_>>()).await?;
            }
        }
        let mut added = Vec::new();
        for SteeringMessage { after, text } in &self.memory().state().steering {
            if let Some(index) = indexes.get(after) {
                history.add_user(*index, text);
                added.push(text.clone());
            }
        }
        if purpose == Purpose::Conversation {
            *lock(&self.latest_steering) = added;
        }
        Ok(())
    }

    async fn replace_results(
        &self,
        history: &mut History,
        parts: Vec<(PartIndex, HistoryPart)>,
        judged_before: bool,
    ) -> Result<(), String> {
        let last_reply = parts
            .iter()
            .rposition(|(_, part)| matches!(part, HistoryPart::Reply | HistoryPart::Call(_)));
        // Ids may be reused, so a result belongs to the oldest unanswered call with its id.
        let mut open: HashMap<String, VecDeque<(NativeCall, Option<String>)>> = HashMap::new();
        let mut old = Vec::new();
        for (at, (index, part)) in parts.into_iter().enumerate() {
            match part {
                HistoryPart::Call(call) => {
                    let name = self.native_tools().called_name(&call);
                    let swap = self.memory().state().swaps.get(&name).cloned();
                    swap.iter().for_each(|(original, _)| history.set_call(index, original));
                    open.entry(call.id.clone())
                        .or_default()
                        .push_back((call, swap.map(|(_, told)| told)));
                }
                HistoryPart::Result { id, text } => {
                    let made = open.get_mut(&id).and_then(VecDeque::pop_front);
                    let (call, mut instead) = made.unwrap_or_default();
                    let is_new = last_reply.is_none_or(|last| at > last);
                    let flat = self.context.flat_history.as_ref();
                    let judged = JudgedResult {
                        id: digest(id.as_bytes()),
                        text: digest(text.as_bytes()),
                        head: flat.map(|flat| flattened::head(flat, &text)).unwrap_or_default(),
                        marker: None,
                    };
                    let judges = self.has_policy_on(Phase::ToolResult);
                    let earlier =
                        earlier_verdict(&self.memory().state(), &judged, is_new && judges);
                    match earlier {
                        _ if instead.is_some() => {}
                        EarlierVerdict::Withheld(marker) => instead = Some(marker),
                        EarlierVerdict::Unjudged if judges && (is_new || judged_before) => {
                            instead = self.judge_result(&call, text, judged).await?
                        }
                        EarlierVerdict::Unjudged if judges => old.push(Memo::Result(judged)),
                        EarlierVerdict::Unjudged | EarlierVerdict::Passed => {}
                    }
                    instead.iter().for_each(|text| history.set_result(index, text));
                }
                HistoryPart::User(_) | HistoryPart::Reply => {}
            }
        }
        self.record(old).await
    }

    /// Applies the policies to a tool result. Returns the text to show instead, if it is withheld.
    async fn judge_result(
        &self,
        call: &NativeCall,
        output: String,
        judged: JudgedResult,
    ) -> Result<Option<String>, String> {
        let mut mapped = self.map_call(call).call;
        // A poll types nothing, but its result is what a command has printed.
        if let Some(NativeToolKind::Stdin) = self.native_tools().kind(&call.name) {
            mapped.names = vec!["bash".into()];
        }
        let subject = Subject::ToolResult { call: mapped, output };
        let evaluation = self.evaluate(subject).await.map_err(|denial| denial.marker())?;
        let memo = |denial: Option<Denial>| {
            Memo::Result(JudgedResult {
                marker: denial.as_ref().map(Denial::marker),
                ..judged.clone()
            })
        };
        // The result is stored as withheld first, in case the turn or the daemon ends before the
        // approval is answered.
        if let Some(denial) = evaluation.unanswered() {
            self.record([memo(Some(denial))]).await?;
        }
        let denial = self.apply_decision(evaluation, &[]).await.err();
        self.record([memo(denial.clone())]).await?;
        Ok(denial.as_ref().map(Denial::marker))
    }
}

/// Looks up how a result was judged before. A runtime may shorten an old result or rewrite its id,
/// so unless `exactly` is set, a match of either keeps it withheld.
fn earlier_verdict(
    remembered: &MemoryState,
    result: &JudgedResult,
    exactly: bool,
) -> EarlierVerdict {
    let same_id = remembered.results.get(&result.id).map_or(&[][..], Vec::as_slice);
    if let Some(same) = same_id.iter().rfind(|judged| judged.text == result.text) {
        return same.marker.clone().map_or(EarlierVerdict::Passed, EarlierVerdict::Withheld);
    }
    if exactly {
        return EarlierVerdict::Unjudged;
    }
    let by_id = same_id.iter().find_map(|judged| judged.marker.as_ref());
    let marker = by_id.or_else(|| remembered.withheld.get(&result.text));
    marker.cloned().map_or(EarlierVerdict::Unjudged, EarlierVerdict::Withheld)
}
