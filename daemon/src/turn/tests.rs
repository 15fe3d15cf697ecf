//! The basic rules of a turn, and the fixture that its other tests share.

use cavvy_proto::v1::OutputStream;

use super::calls::MAX_FAILED_CALLS;
use super::clock::TOOL_REPORT_GRACE;
use super::reports::KEPT_OUTPUT;
use super::*;
use crate::gateway::CallEnd;

pub const CALL_REQUESTED: Input =
    Input::CallRequested { purpose: Purpose::Conversation, parent_limit: None };

pub const SECOND: Duration = Duration::from_secs(1);

/// A turn under test, with a clock that the test moves.
pub struct Case {
    pub turn: Turn,
    pub now: Instant,
}

impl Case {
    pub fn new(rules: TurnRules) -> Self {
        let now = Instant::now();
        let mut case = Self {
            turn: Turn::new(TurnRules { runtime: "codex".into(), priced: true, ..rules }, now),
            now,
        };
        case.feed(Input::Began);
        case
    }

    pub fn feed(&mut self, input: Input) -> Vec<Effect> {
        self.turn.apply(input, self.now)
    }

    pub fn report(&mut self, report: Report) -> Vec<Effect> {
        self.feed(Input::Report(report))
    }

    /// Makes a whole model call, and returns whether it was admitted.
    pub fn call(&mut self, end: CallEnd) -> bool {
        let admitted = self
            .feed(CALL_REQUESTED)
            .iter()
            .any(|effect| matches!(effect, Effect::Admit(CallDecision::Go(_))));
        if admitted {
            if end.accepted {
                self.feed(Input::Call(CallEvent::Accepted { guess: end.guess }));
            }
            self.feed(Input::Call(CallEvent::Ended(end)));
        }
        admitted
    }

    pub fn answer(&mut self, text: &str) -> Vec<Effect> {
        self.report(Report::NewMessage);
        self.report(Report::Text(text.into()));
        self.report(Report::Finished(Ok(())))
    }

    pub fn fail(&mut self) -> Ending {
        ending(self.report(Report::Finished(Err("call ended".into()))))
    }

    pub fn wait(&mut self) -> Option<Vec<Effect>> {
        self.now = self.turn.deadline()?;
        Some(self.feed(Input::Deadline))
    }
}

pub fn costing(cost: f64) -> CallEnd {
    CallEnd {
        accepted: true,
        cost: Some(cost),
        tokens: Some(TokenUsage::default()),
        ..CallEnd::default()
    }
}

fn rejected() -> CallEnd {
    CallEnd { failure: Some("the provider answered 401".into()), ..CallEnd::default() }
}

pub fn ending(mut effects: Vec<Effect>) -> Ending {
    match effects.pop() {
        Some(Effect::End(ending)) => ending,
        other => panic!("the turn did not end: {other:?}"),
    }
}

#[test]
fn the_text_is_the_last_message() {
    let mut case = Case::new(TurnRules::default());
    case.report(Report::Text("Let me look.".into()));
    assert_eq!(ending(case.answer("Fixed.")), Ending::new(StopReason::Done, "Fixed."));
}

#[test]
fn only_calls_that_the_provider_took_count_as_iterations() {
    let mut case = Case::new(TurnRules { max_iterations: Some(2), ..TurnRules::default() });
    assert_eq!(
        [rejected(), costing(0.0), costing(0.0), costing(0.0)].map(|end| case.call(end)),
        [true, true, true, false]
    );
    assert_eq!((case.fail().reason, case.turn.tally().calls), (StopReason::MaxIterations, 2));
}

#[test]
fn no_call_is_admitted_once_a_cost_limit_is_met() {
    let turn = TurnRules { max_cost: Some(0.8), spent: 5.0, ..TurnRules::default() };
    let session = TurnRules { max_session_cost: Some(5.8), spent: 5.0, ..TurnRules::default() };
    for rules in [turn, session] {
        let mut case = Case::new(rules);
        assert_eq!([0.1, 0.7, 0.1].map(|cost| case.call(costing(cost))), [true, true, false]);
        assert_eq!(case.fail().reason, StopReason::Budget);
    }
}

#[test]
fn a_call_without_usage_makes_the_cost_unknown_and_stops_a_limited_turn() {
    for (max_cost, goes_on) in [(None, true), (Some(100.0), false)] {
        let mut case = Case::new(TurnRules { max_cost, ..TurnRules::default() });
        case.call(CallEnd { accepted: true, ..CallEnd::default() });
        assert_eq!((case.call(costing(1.0)), case.turn.tally().cost.total()), (goes_on, None));
    }
}

#[test]
fn the_providers_failure_is_the_cause_unless_a_later_call_worked() {
    let mut case = Case::new(TurnRules::default());
    case.call(rejected());
    assert_eq!(case.fail(), Ending::error("the provider answered 401"));
    case.call(rejected());
    case.call(costing(0.0));
    assert_eq!(case.fail(), Ending::error("codex failed: call ended"));
}

#[test]
fn a_runtime_that_retries_for_ever_is_stopped() {
    let mut case = Case::new(TurnRules::default());
    for _ in 1..MAX_FAILED_CALLS {
        case.call(rejected());
    }
    case.feed(CALL_REQUESTED);
    assert_eq!(
        ending(case.feed(Input::Call(CallEvent::Ended(rejected())))),
        Ending::error("the provider answered 401")
    );
}

#[test]
fn silence_is_a_hang_only_while_nothing_is_awaited() {
    let mut case = Case::new(TurnRules { stall: Some(SECOND), ..TurnRules::default() });
    case.feed(CALL_REQUESTED);
    assert_eq!(case.wait(), None);
    case.feed(Input::Call(CallEvent::Ended(CallEnd { tool_calls: true, ..costing(0.0) })));
    assert_eq!(case.wait(), None);
    case.report(Report::ToolCall {
        id: "1".into(),
        name: "agent".into(),
        native_name: "task".into(),
        input: ().into(),
    });
    case.call(costing(0.0));
    assert_eq!(case.wait(), None);
    case.report(Report::ToolResult {
        id: "1".into(),
        output: String::new(),
        is_error: false,
        failed: false,
    });
    case.report(Report::Text("Done.".into()));
    assert_eq!(
        ending(case.wait().unwrap()),
        Ending::error("codex hung after it answered: it did nothing for 1s")
    );
}

#[test]
fn a_tool_has_a_longer_limit_on_silence() {
    let mut case = Case::new(TurnRules {
        stall: Some(SECOND),
        tool_stall: Some(SECOND * 60),
        ..TurnRules::default()
    });
    case.call(CallEnd { tool_calls: true, ..costing(0.0) });
    assert_eq!(ending(case.wait().unwrap()), Ending::error("codex hung: it did nothing for 1m"));
}

#[test]
fn a_call_that_was_cut_counts_against_the_limit_with_a_guess() {
    let cut = CallEnd { accepted: true, estimate: 1.0, ..rejected() };
    for (end, goes_on) in [(costing(0.1), true), (cut, false)] {
        let mut case = Case::new(TurnRules { max_cost: Some(1.0), ..TurnRules::default() });
        case.call(CallEnd { guess: 1.0, ..end });
        assert_eq!(case.call(costing(0.0)), goes_on);
    }
}

#[test]
fn a_whole_reply_without_usage_is_estimated_but_keeps_no_cost_limit() {
    let end = CallEnd { accepted: true, guess: 0.25, estimate: 0.5, ..CallEnd::default() };
    for max_cost in [None, Some(9.0)] {
        let mut case = Case::new(TurnRules { max_cost, priced: true, ..TurnRules::default() });
        case.call(end.clone());
        let cost = case.turn.tally().cost;
        assert_eq!((cost.total(), cost.is_estimate()), (Some(0.5), true));
        assert_eq!(case.call(costing(0.0)), max_cost.is_none());
    }
}

#[test]
fn changes_wait_only_for_a_tool_call_that_is_due() {
    let mut case = Case::new(TurnRules::default());
    assert_eq!(case.turn.changes_wait(), None);
    case.call(CallEnd { tool_calls: true, ..costing(0.0) });
    assert_eq!(case.turn.changes_wait(), Some(case.now + TOOL_REPORT_GRACE));
    let (id, name, native_name) = Default::default();
    case.report(Report::ToolCall { id, name, native_name, input: ().into() });
    assert_eq!(case.turn.changes_wait(), None);
}

#[test]
fn every_call_gets_one_result_in_its_own_turn() {
    let mut case = Case::new(TurnRules::default());
    let result = |id: &str| Report::ToolResult {
        id: id.into(),
        output: String::new(),
        is_error: false,
        failed: false,
    };
    assert_eq!(case.report(result("from an earlier turn")), []);
    for id in ["ended", "left"] {
        let (name, native_name) = Default::default();
        case.report(Report::ToolCall { id: id.into(), name, native_name, input: ().into() });
    }
    assert_eq!(case.report(result("ended")).len(), 1);
    let mut ending = ending(case.answer("It is running."));
    assert!(
        matches!(&case.turn.close(&mut ending)[..], [Kind::ToolResult(only)] if only.id == "left" && !only.is_error)
    );
}

#[test]
fn the_timeout_holds_during_a_call() {
    let mut case = Case::new(TurnRules { timeout: Some(SECOND), ..TurnRules::default() });
    case.feed(CALL_REQUESTED);
    assert_eq!(ending(case.wait().unwrap()).reason, StopReason::Timeout);
}

#[test]
fn an_answer_waits_a_little_for_the_last_calls_usage() {
    for usage_comes in [true, false] {
        let mut case = Case::new(TurnRules::default());
        case.feed(CALL_REQUESTED);
        assert_eq!(case.answer("Hi."), []);
        let effects = if usage_comes {
            case.feed(Input::Call(CallEvent::Ended(costing(2.0))))
        } else {
            case.wait().unwrap()
        };
        assert_eq!(ending(effects).reason, StopReason::Done);
        assert_eq!(case.turn.tally().cost.known > 0.0, usage_comes);
    }
}

#[test]
fn a_wrong_answer_is_corrected_a_bounded_number_of_times() {
    let rules = || TurnRules {
        schema: Some(Schema::compile(r#"{"type":"array"}"#).unwrap()),
        corrections: 1,
        ..TurnRules::default()
    };
    let mut case = Case::new(rules());
    assert!(matches!(case.answer("{}")[..], [Effect::Emit(Kind::User(_)), Effect::Prompt(_)]));
    assert_eq!(ending(case.answer("[1]")).output_json.as_deref(), Some("[1]"));

    let mut case = Case::new(rules());
    case.answer("{}");
    let failed = ending(case.answer("still prose"));
    assert!(
        failed.reason == StopReason::RuntimeError && failed.text.ends_with("still prose"),
        "{failed:?}"
    );
}

#[test]
fn output_past_the_journals_share_is_omitted_and_the_cut_is_marked_once() {
    let mut case = Case::new(TurnRules::default());
    let mut print =
        |length| case.report(Report::Output(OutputStream::Stdout, vec![0; length].into()));
    assert!(
        matches!(&print(KEPT_OUTPUT)[..], [Effect::Emit(Kind::Output(kept))] if kept.data.len() == KEPT_OUTPUT)
    );
    assert!(
        matches!(&print(1)[..], [Effect::Emit(Kind::Notice(_)), Effect::Emit(Kind::Output(cut))] if cut.omitted)
    );
    assert!(matches!(&print(1)[..], [Effect::Emit(Kind::Output(cut))] if cut.omitted));
}
