//! Changes a request that a provider has refused into one that it may take.
//!
//! A runtime sends its whole history with each call and knows nothing of these changes. So
//! [`Repairs`] remembers them, and makes the same in each later request, which also keeps the
//! provider's cache valid.

mod body;
mod output;
mod pictures;
mod reasoning;
mod refusal;
mod rules;
mod shorten;
mod summary;
#[cfg(test)]
mod tests;

use bytes::Bytes;

use self::body::Body;
use self::output::{OutputLimit, Sent};
use self::pictures::DroppedPictures;
pub use self::pictures::{empty_oldest_pictures, estimate_tokens, without_empty_pictures};
use self::reasoning::StaleReasoning;
use self::refusal::Refusal;
use self::rules::Rule;
use self::shorten::CutTexts;
use self::summary::SummaryRetries;
pub use self::summary::{Flaw, SUMMARY_TRIES};
use crate::Wire;

/// The most repairs of one call.
const MAX_REPAIRS: u32 = 16;
/// With more parts than this remembered, all are forgotten, and found again if they still matter.
const MAX_REMEMBERED: usize = 100_000;

/// The changes that the provider's refusals have called for.
#[derive(Default)]
pub struct Repairs {
    reasoning: StaleReasoning,
    pictures: DroppedPictures,
    output: OutputLimit,
    texts: CutTexts,
    rules: Vec<Rule>,
}

/// Where a request stands in relation to a compaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Ordinary,
    /// It asks for the summary.
    Summary,
    /// No compaction would make it smaller: it is the first with the summary, or none can be ordered.
    AfterSummary,
}

/// One call's request as it was made, and the repairs that it has had.
pub struct Attempt {
    wire: Wire,
    original: Bytes,
    stage: Stage,
    repairs: u32,
    had_reasoning_repair: bool,
    had_output_repair: bool,
    /// The size to which a request for a summary has its conversation cut.
    summary_size: Option<usize>,
    summary_retries: SummaryRetries,
}

/// What follows from a refusal.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request is worth sending again. This says what is different in it.
    Repaired(String),
    /// The runtime has to compact.
    Overflow,
    /// The request does not fit, and nothing can be left out of it.
    TooLarge,
    /// It is no fault that can be repaired.
    Other,
}

impl Attempt {
    pub fn new(wire: Wire, original: Bytes, stage: Stage) -> Self {
        let (had_reasoning_repair, had_output_repair) = (false, false);
        Self {
            wire,
            original,
            stage,
            repairs: 0,
            had_reasoning_repair,
            had_output_repair,
            summary_size: None,
            summary_retries: SummaryRetries::default(),
        }
    }

    /// Takes in that the reply to a request for a summary was none.
    pub fn learn(&mut self, flaw: Flaw) -> Outcome {
        self.summary_retries.learn(flaw).map_or(Outcome::Other, Outcome::Repaired)
    }
}

/// Whether a refusal of a request in Chat Completions says that Responses would take it.
pub fn wants_responses(status: Option<u16>, error: &str) -> bool {
    Refusal::read(status, error).is_some_and(|refusal| refusal.wants_responses())
}

impl Repairs {
    /// The request to send. With nothing to repair it is the original, byte for byte.
    pub fn apply(&self, attempt: &Attempt) -> Bytes {
        let is_needless = self.reasoning.is_empty()
            && self.pictures.is_empty()
            && self.output.is_empty()
            && self.texts.is_empty()
            && self.rules.is_empty()
            && attempt.summary_retries.is_empty()
            && attempt.summary_size.is_none();
        let repaired = if is_needless { None } else { self.repaired(attempt) };
        repaired.map_or_else(|| attempt.original.clone(), |(body, _)| body.write())
    }

    fn repaired<'a>(&self, attempt: &'a Attempt) -> Option<(Body<'a>, Option<Sent>)> {
        let mut body = Body::parse(attempt.wire, &attempt.original)?;
        self.reasoning.apply(&mut body);
        self.pictures.apply(&mut body);
        self.texts.apply(&mut body);
        let whole = attempt.summary_retries.drops_tools.then_some(usize::MAX);
        if let Some(size) = attempt.summary_size.or(whole) {
            shorten::flatten(&mut body, size);
        }
        attempt.summary_retries.apply(&mut body);
        for rule in Rule::ALL.iter().filter(|rule| self.rules.contains(rule)) {
            rule.apply(&mut body);
        }
        let size = body.size().saturating_sub(pictures::total_size(&mut body));
        let sent = self.output.apply(&mut body, size);
        Some((body, sent))
    }

    /// Takes in the refusal of what [`Self::apply`] gave. An error inside a reply has no status.
    pub fn learn(&mut self, attempt: &mut Attempt, status: Option<u16>, error: &str) -> Outcome {
        let Some(refusal) = Refusal::read(status, error) else { return Outcome::Other };
        if self.reasoning.len() + self.pictures.len() + self.texts.len() > MAX_REMEMBERED {
            *self = Self::default();
        }
        attempt.repairs += 1;
        let outcome = self.repair(attempt, &refusal).unwrap_or(Outcome::Other);
        match outcome {
            Outcome::Repaired(_) if attempt.repairs <= MAX_REPAIRS => outcome,
            Outcome::Repaired(_) if refusal.is_overflow() => Outcome::TooLarge,
            Outcome::Repaired(_) => Outcome::Other,
            outcome => outcome,
        }
    }

    fn repair(&mut self, attempt: &mut Attempt, refusal: &Refusal) -> Option<Outcome> {
        let (mut refused, sent) = self.repaired(attempt)?;
        let size = refused.size();
        let is_new = |rule: &Rule| !self.rules.contains(rule) && rule.is_named_in(refusal);
        if let Some(rule) = Rule::ALL.into_iter().filter(is_new).find(|it| it.apply(&mut refused)) {
            self.rules.push(rule);
            return Some(Outcome::Repaired(rule.change().into()));
        }
        drop(refused);
        let original = attempt.original.clone();
        let mut body = Body::parse(attempt.wire, &original)?;
        if let Some(change) = self.reasoning.learn(&body, refusal, attempt.had_reasoning_repair) {
            attempt.had_reasoning_repair = true;
            return Some(Outcome::Repaired(change));
        }
        if attempt.summary_size.is_none()
            && let Some(change) = self.pictures.learn(&mut body, refusal)
        {
            return Some(Outcome::Repaired(change));
        }
        let is_repeat = attempt.had_output_repair;
        if let Some(change) = sent.and_then(|sent| self.output.learn(sent, refusal, is_repeat)) {
            attempt.had_output_repair = true;
            return Some(Outcome::Repaired(change));
        }
        if !refusal.is_overflow() {
            return None;
        }
        let change = match attempt.stage {
            Stage::Ordinary if body.last_reply().is_some() => return Some(Outcome::Overflow),
            Stage::Summary => shorten_summary(attempt, &mut body),
            Stage::Ordinary | Stage::AfterSummary => {
                self.texts.learn(&mut body, size).or_else(|| self.pictures.drop_oldest(&mut body))
            }
        };
        Some(change.map_or(Outcome::TooLarge, Outcome::Repaired))
    }
}

/// The first step is small, because a conversation mostly passes the window by little.
fn shorten_summary(attempt: &mut Attempt, body: &mut Body<'_>) -> Option<String> {
    let now = shorten::flatten(body, attempt.summary_size.unwrap_or(usize::MAX));
    let size = match attempt.summary_size {
        None => now / 3 * 2,
        Some(0) => return None,
        Some(_) if now < 256 => 0,
        Some(_) => now / 5 * 2,
    };
    attempt.summary_size = Some(size);
    Some(format!("the conversation to summarise is cut to at most {size} bytes"))
}
