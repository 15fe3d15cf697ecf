//! Prepares a request for the model. A runtime sends its whole history each time, so each time the
//! swapped calls are put back, the withheld results replaced and the owner's messages added.

use std::collections::{HashMap, VecDeque};

use cavvy_policy::{Phase, Subject};
use cavvy_wire::{History, HistoryPart, NativeCall, PartIndex};

use super::{Denial, Enforcer, flattened};
use crate::gateway::{ModelRequest, Purpose};
use crate::history::memory::{JudgedResult, Memo, MemoryState, Said, digest};
use crate::lock::lock;

const MAX_PARTS: usize = 100_000;

/// How a tool result was judged in an earlier request.
enum EarlierVerdict {
    Passed,
    Withheld(String),
    Unjudged,
}

impl Enforcer {
    /// A request is read only if something may have to be done to it.
    pub(super) fn history_of(&self, request: &mut ModelRequest) -> Option<History> {
        let changes = {
            let remembered = self.memory().recall();
            !(remembered.swaps.is_empty()
                && remembered.withheld.is_empty()
                && remembered.says.is_empty())
        };
        // A request for a summary of a flat history has no header that says so.
        let flat = self.context.flat_history.as_ref();
        if !(changes || flat.is_some() || self.gates(Phase::ToolResult)) {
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
        says: Vec<String>,
    ) -> Result<(), String> {
        let _one_at_a_time = self.preparing.lock().await;
        let judges = self.gates(Phase::ToolResult);
        let judged_before = self.memory().recall().judges_results;
        if history.is_some() || !says.is_empty() || judges {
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
            self.add_says(&mut history, &parts, says, request.purpose).await?;
            self.replace_results(&mut history, parts, judged_before).await?;
            if let Some(flat) = &self.context.flat_history
                && let Some(text) = history.last_text(&flat.start)
            {
                self.prepare_flattened(flat, text, judges && judged_before).await?;
            }
            request.body = history.into_body();
        }
        if judges != judged_before && request.purpose == Purpose::Conversation {
            self.keep([Memo::JudgesResults(judges)]).await?;
        }
        Ok(())
    }

    async fn keep(&self, memos: impl Into<Vec<Memo>>) -> Result<(), String> {
        self.memory().keep(memos).await.map_err(|error| error.to_string())
    }

    async fn add_says(
        &self,
        history: &mut History,
        parts: &[(PartIndex, HistoryPart)],
        new: Vec<String>,
        purpose: Purpose,
    ) -> Result<(), String> {
        if purpose == Purpose::SubAgent
            || (new.is_empty() && self.memory().recall().says.is_empty())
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
            // A compaction, or a command's own request, may have taken the place of an earlier one.
            let is_placed = |text: &String| {
                let remembered = self.memory().recall();
                remembered
                    .says
                    .iter()
                    .any(|said| said.text == *text && indexes.contains_key(&said.after))
            };
            let mut due: Vec<_> =
                lock(&self.own_says).iter().filter(|text| !is_placed(text)).cloned().collect();
            lock(&self.own_says).extend(new.iter().cloned());
            due.extend(new);
            if let Some((after, _)) = anchors.last() {
                let said = |text| Memo::Said(Said { after: after.clone(), text });
                self.keep(due.into_iter().map(said).collect::<Vec<_>>()).await?;
            }
        }
        let mut added = Vec::new();
        for Said { after, text } in &self.memory().recall().says {
            if let Some(index) = indexes.get(after) {
                history.add_user(*index, text);
                added.push(text.clone());
            }
        }
        if purpose == Purpose::Conversation {
            *lock(&self.standing_says) = added;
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
        // Ids may be used again, so a result belongs to the first open call that has its own.
        let mut open: HashMap<String, VecDeque<(NativeCall, Option<String>)>> = HashMap::new();
        let mut old = Vec::new();
        for (at, (index, part)) in parts.into_iter().enumerate() {
            match part {
                HistoryPart::Call(call) => {
                    let name = self.native_tools().called_name(&call);
                    let swap = self.memory().recall().swaps.get(&name).cloned();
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
                    let judges = self.gates(Phase::ToolResult);
                    let earlier = recognise(&self.memory().recall(), &judged, is_new && judges);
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
        self.keep(old).await
    }

    /// The marker, if the result is withheld.
    async fn judge_result(
        &self,
        call: &NativeCall,
        output: String,
        judged: JudgedResult,
    ) -> Result<Option<String>, String> {
        let subject = Subject::ToolResult { call: self.map_call(call).call, output };
        let evaluation = self.evaluate(subject).await.map_err(|denial| denial.marker())?;
        let memo = |denial: Option<Denial>| {
            Memo::Result(JudgedResult {
                marker: denial.as_ref().map(Denial::marker),
                ..judged.clone()
            })
        };
        // It stays withheld if the turn or the daemon ends before the answer.
        if let Some(denial) = evaluation.unanswered() {
            self.keep([memo(Some(denial))]).await?;
        }
        let denial = self.settle(evaluation).await.err();
        self.keep([memo(denial.clone())]).await?;
        Ok(denial.as_ref().map(Denial::marker))
    }
}

/// A runtime may shorten an old result, or rewrite its id, so either alone keeps one withheld.
fn recognise(remembered: &MemoryState, result: &JudgedResult, exactly: bool) -> EarlierVerdict {
    let verdict = |judged: &JudgedResult| {
        judged.marker.clone().map_or(EarlierVerdict::Passed, EarlierVerdict::Withheld)
    };
    let namesakes = remembered.results.get(&result.id).map_or(&[][..], Vec::as_slice);
    if let Some(same) = namesakes.iter().rfind(|judged| judged.text == result.text) {
        return verdict(same);
    }
    if exactly {
        return EarlierVerdict::Unjudged;
    }
    match (
        namesakes.iter().find(|judged| judged.marker.is_some()),
        remembered.withheld.get(&result.text),
    ) {
        (Some(withheld), _) => verdict(withheld),
        (None, Some(marker)) => EarlierVerdict::Withheld(marker.clone()),
        (None, None) => EarlierVerdict::Unjudged,
    }
}
