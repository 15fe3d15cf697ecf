//! A turn's limits, each at its value and one past it.

use std::iter::repeat;

use serde_json::json;

use super::tests::{CALL_REQUESTED, Case, SECOND, costing, ending};
use super::*;
use crate::gateway::CallEnd;
use crate::request::Options;

#[test]
fn a_runtime_may_have_1024_tool_calls_open() {
    let mut case = Case::new(TurnRules::default());
    let mut begin = |id: usize| {
        let (name, native_name) = Default::default();
        case.report(Report::ToolCall { id: id.to_string(), name, native_name, input: json!({}) })
    };
    for id in 0..1024 {
        assert!(!begin(id).iter().any(|effect| matches!(effect, Effect::End(_))));
    }
    assert_eq!(ending(begin(1024)).reason, StopReason::RuntimeError);
}

#[test]
fn twelve_messages_may_wait() {
    let mut case = Case::new(TurnRules::default());
    assert_eq!((0..20).position(|_| case.turn.say("More.").is_err()), Some(12));
}

#[test]
fn an_answer_is_cut_at_1_mib() {
    for size in [1 << 20, (1 << 20) + 1] {
        let ending = ending(Case::new(TurnRules::default()).answer(&"x".repeat(size)));
        let (tally, cost, changes) = Default::default();
        assert_eq!(
            crate::history::done::build(1, ending, tally, cost, changes).0.text.len(),
            1 << 20
        );
    }
}

#[test]
fn an_answer_that_was_cut_matches_no_schema() {
    let [whole, cut] = [1 << 20, (1 << 20) + 1].map(|size| {
        let rules = TurnRules { schema: Schema::compile("{}").ok(), ..TurnRules::default() };
        ending(
            Case::new(rules)
                .answer(&"0.".chars().chain(repeat('1')).take(size).collect::<String>()),
        )
    });
    assert_eq!(whole.output_json.map(|json| json.len()), Some(1 << 20));
    assert!(cut.output_json.is_none() && cut.text.contains("it is longer than 1 MiB"));
}

#[test]
fn a_goals_tasks_and_report_are_bounded() {
    let takes = |tool: GoalTool, input: Value| {
        let mut goal = Goal::new(GoalRules::of(&Options::default()), vec![Task::default()]);
        let schema = Schema::compile(&tool.describe().2.to_string()).unwrap();
        schema.validate(&input).is_ok() && goal.run(tool, &input).is_ok()
    };
    for past in [0, 1] {
        let (text, report) = ("é".repeat(500 + past), "x".repeat((256 << 10) - 8 + past));
        let taken = [
            takes(
                GoalTool::SaveTaskList,
                json!({"tasks": vec![json!({"title": "t"}); 200 + past]}),
            ),
            takes(GoalTool::SaveTaskList, json!({"tasks": [{"title": text}]})),
            takes(GoalTool::UpdateTask, json!({"index": 0, "note": text})),
            takes(
                GoalTool::Finish,
                json!({"status": "done", "summary": "", "report": {"a": report}}),
            ),
        ];
        assert_eq!(taken, [past == 0; 4]);
    }
}

fn ends(effects: &[Effect]) -> bool {
    effects.iter().any(|effect| matches!(effect, Effect::End(_)))
}

#[test]
fn the_16th_failed_call_in_a_row_ends_a_turn() {
    let mut case = Case::new(TurnRules::default());
    let fail = |case: &mut Case| {
        case.feed(CALL_REQUESTED);
        let end = CallEnd { failure: Some("no".into()), ..CallEnd::default() };
        ends(&case.feed(Input::Call(CallEvent::Ended(end))))
    };
    assert!((0..15).all(|_| !fail(&mut case)));
    case.call(costing(0.0));
    assert_eq!((1..20).find(|_| fail(&mut case)), Some(16));
}

#[test]
fn ten_refused_requests_get_a_notice() {
    let mut case = Case::new(TurnRules::default());
    let is_silent = |_: &u32| case.feed(Input::Call(CallEvent::Refused("no".into()))).is_empty();
    assert_eq!((1..20).find(is_silent), Some(11));
}

#[test]
fn sixteen_kinds_of_loss_in_translation_get_a_notice_each() {
    let mut case = Case::new(TurnRules::default());
    let mut is_silent =
        |kind: &u32| case.feed(Input::Call(CallEvent::Untranslated(kind.to_string()))).is_empty();
    assert_eq!([1, 1].map(|kind| is_silent(&kind)), [false, true]);
    assert_eq!((2..20).find(is_silent), Some(17));
}

#[test]
fn silence_is_a_hang_only_once_it_has_lasted() {
    let (stall, tool_stall) = (60 * SECOND, 7200 * SECOND);
    for (tool_calls, limit) in [(false, stall), (true, tool_stall)] {
        let rules =
            TurnRules { stall: Some(stall), tool_stall: Some(tool_stall), ..TurnRules::default() };
        let mut case = Case::new(rules);
        case.call(CallEnd { tool_calls, ..costing(0.0) });
        let hung = [limit - Duration::from_nanos(1), limit]
            .map(|silence| ends(&case.turn.apply(Input::Deadline, case.now + silence)));
        assert_eq!(hung, [false, true]);
    }
}

#[test]
fn the_repeat_guard_forgets_at_10_000_calls() {
    for (count, is_forgotten) in [(9_999, false), (10_000, true)] {
        let loop_guards = LoopGuardRules { repeats: Some(4), ..LoopGuardRules::default() };
        let mut case = Case::new(TurnRules { loop_guards, ..TurnRules::default() });
        let call = |number: usize| ProposedCall { input: number.into(), ..ProposedCall::default() };
        case.turn.propose(&Vec::from_iter((0..count).map(call)), Purpose::Conversation, 0);
        assert_eq!(case.turn.propose(&[call(0)], Purpose::Conversation, 0) == [None], is_forgotten);
    }
}
