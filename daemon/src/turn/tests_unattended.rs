//! The rules of approvals, continuation, steering, goals and the loop guards.

use serde_json::json;

use super::tests::{CALL_REQUESTED, Case, SECOND, costing, ending};
use super::*;
use crate::request::Options;

fn goal(options: Options) -> TurnRules {
    let options = Options { goal: Some(true), ..options };
    let goal = Some(Goal::new(GoalRules::of(&options), Vec::new()));
    TurnRules { goal, loop_guards: LoopGuardRules::of(&options), ..TurnRules::default() }
}

fn user_messages(effects: &[Effect]) -> Vec<(UserSource, &str)> {
    let user_messages = effects.iter().map(|effect| match effect {
        Effect::Emit(Kind::User(user)) => Some((user.source(), &*user.text)),
        _ => None,
    });
    user_messages.flatten().collect()
}

fn prompt(effects: &[Effect]) -> Option<&str> {
    if let Some(Effect::Prompt(text)) = effects.last() { Some(text) } else { None }
}

impl Case {
    fn decision(&mut self) -> CallDecision {
        let mut effects = self.feed(CALL_REQUESTED);
        if effects.is_empty() {
            effects = self.wait().expect("a call waits only for a time");
        }
        let Some(Effect::Admit(decision)) = effects.pop() else { panic!("{effects:?}") };
        decision
    }

    /// Proposes one call, and runs it unless it is refused.
    fn tool(&mut self, name: &str, activity: u64, output: &str, failed: bool) -> bool {
        let (id, native_name) = ("c".to_owned(), String::new());
        let call = ProposedCall {
            id: id.clone(),
            name: name.into(),
            repeatable: name == "poll",
            reported: true,
            ..ProposedCall::default()
        };
        let runs = self.turn.propose(&[call], Purpose::Conversation, activity) == [None];
        self.turn.take_effects();
        if runs {
            self.report(Report::ToolCall {
                id: id.clone(),
                name: name.into(),
                native_name,
                input: json!({}),
            });
            self.report(Report::ToolResult { id, output: output.into(), is_error: true, failed });
        }
        runs
    }

    fn goal_tool(&mut self, tool: GoalTool, input: Value) {
        self.turn.goal_tool(tool, &input).unwrap();
        self.turn.take_effects();
    }

    /// How many further model calls are admitted.
    fn calls_left(&mut self) -> usize {
        std::iter::repeat_with(|| self.call(costing(0.0))).take_while(|left| *left).count()
    }
}

#[test]
fn no_clock_runs_while_an_approval_is_pending() {
    let mut case = Case::new(TurnRules {
        timeout: Some(10 * SECOND),
        stall: Some(60 * SECOND),
        ..TurnRules::default()
    });
    let began = case.now;
    case.now += SECOND;
    for id in ["a", "b"] {
        case.feed(Input::ApprovalRequested(Approval { id: id.into(), ..Approval::default() }));
    }
    case.now += 3600 * SECOND;
    case.feed(Input::ApprovalResolved(ApprovalResolved { id: "a".into(), ..Default::default() }));
    assert_eq!((case.turn.deadline(), case.turn.open_approvals().len()), (None, 1));
    case.feed(Input::ApprovalResolved(ApprovalResolved { id: "b".into(), ..Default::default() }));
    assert_eq!(case.turn.deadline(), Some(began + 3610 * SECOND));
}

#[test]
fn the_clock_runs_again_if_the_agent_works_beside_a_connection_that_waits() {
    let mut case = Case::new(TurnRules { timeout: Some(SECOND), ..TurnRules::default() });
    case.feed(Input::ApprovalRequested(Approval {
        phase: cavvy_proto::v1::Phase::Network.into(),
        ..Approval::default()
    }));
    assert_eq!(case.turn.deadline(), None);
    case.decision();
    assert_eq!(ending(case.wait().unwrap()).reason, StopReason::Timeout);
}

#[test]
fn a_denial_stops_all_calls_and_never_becomes_a_summary() {
    let mut case = Case::new(TurnRules::default());
    case.feed(Input::Halt(Ending::new(StopReason::Denied, "no")));
    assert_eq!(case.decision(), CallDecision::Answer("no".into()));
    let summary = Input::CallRequested { purpose: Purpose::Compaction, parent_limit: None };
    assert_eq!(case.feed(summary), [Effect::Admit(CallDecision::Stop)]);
    assert!(case.turn.say("more").is_err() && case.turn.subagent_limit().is_some());
    assert_eq!(ending(case.answer("no")).reason, StopReason::Denied);
}

#[test]
fn a_caller_that_always_continues_is_asked_after_the_last_call_too() {
    let mut case = Case::new(TurnRules {
        continuation: true,
        max_iterations: Some(2),
        ..TurnRules::default()
    });
    for last in [false, true] {
        assert!(case.call(costing(0.0)));
        assert_eq!(case.answer("there"), [Effect::Consult("there".into())]);
        let effects = case.feed(Input::Continued(Some("again".into())));
        assert_eq!(user_messages(&effects), [(UserSource::Continuation, "again")]);
        if last {
            assert_eq!(ending(effects).reason, StopReason::MaxIterations);
        } else {
            assert_eq!(prompt(&effects), Some("again"));
        }
    }
}

#[test]
fn no_text_ends_the_turn_and_an_error_is_never_continued() {
    let rules = || TurnRules { continuation: true, until: true, ..TurnRules::default() };
    let mut case = Case::new(rules());
    assert_eq!(case.answer("first"), [Effect::Check]);
    assert_eq!(prompt(&case.feed(Input::Checked(Some("it failed".into())))), Some("it failed"));
    assert_eq!(case.answer("second"), [Effect::Check]);
    assert_eq!(case.feed(Input::Checked(None)).pop(), Some(Effect::Consult("second".into())));
    assert_eq!(ending(case.feed(Input::Continued(None))), Ending::new(StopReason::Done, "second"));
    assert_eq!(Case::new(rules()).fail().reason, StopReason::RuntimeError);
}

#[test]
fn a_message_goes_with_the_next_call_or_else_as_a_prompt() {
    let mut case = Case::new(TurnRules { max_iterations: Some(3), ..TurnRules::default() });
    case.turn.say("left").unwrap();
    assert_eq!(user_messages(&case.turn.take_effects()), [(UserSource::Say, "left")]);
    let aside = Input::CallRequested { purpose: Purpose::SubAgent, parent_limit: None };
    assert_eq!(case.feed(aside), [Effect::Admit(CallDecision::Go(Vec::new()))]);
    assert_eq!(case.decision(), CallDecision::Go(vec!["The owner says: left".into()]));
    assert_eq!(case.turn.undelivered_steering().len(), 1, "until the provider has it");
    for _ in 0..2 {
        case.feed(Input::Call(CallEvent::Accepted { guess: 0.0 }));
        case.feed(Input::Call(CallEvent::Ended(costing(0.0))));
    }
    case.turn.say("right").unwrap();
    case.turn.take_effects();
    assert_eq!(prompt(&case.report(Report::Finished(Ok(())))), Some("The owner says: right"));
    case.call(costing(0.0));
    case.turn.say("late").unwrap();
    assert_eq!(ending(case.answer("done")).reason, StopReason::Done);
    assert_eq!(case.turn.undelivered_steering(), ["The owner says: late"]);
}

#[test]
fn finish_ends_a_goal_with_no_further_call() {
    for (status, reason, text) in
        [("done", StopReason::Done, "DONE: so"), ("blocked", StopReason::Blocked, "BLOCKED: so")]
    {
        let mut case = Case::new(goal(Options { start_iterations: Some(1), ..Options::default() }));
        case.call(costing(0.0));
        case.goal_tool(GoalTool::SaveTaskList, json!({"tasks": [{"title": "a"}]}));
        case.goal_tool(
            GoalTool::Finish,
            json!({"status": status, "summary": "so", "report": {"n": 1}}),
        );
        assert_eq!(case.decision(), CallDecision::Answer(text.into()));
        let mut end = ending(case.answer(text));
        case.turn.close(&mut end);
        assert_eq!(
            (end.reason, &*end.text, end.report_json.as_deref(), end.tasks.len()),
            (reason, text, Some(r#"{"n":1}"#), 1)
        );
    }
}

#[test]
fn a_finish_stands_only_if_the_check_passes() {
    let mut case = Case::new(TurnRules { until: true, ..goal(Options::default()) });
    case.goal_tool(GoalTool::Finish, json!({"status": "done", "summary": "so"}));
    assert_eq!(case.answer("DONE: so"), [Effect::Check]);
    case.feed(Input::Checked(Some("it failed".into())));
    assert_eq!(case.decision(), CallDecision::Go(Vec::new()));
}

#[test]
fn the_fourth_prose_in_a_row_ends_a_goal() {
    let mut case = Case::new(goal(Options::default()));
    for round in 0..2 {
        for _ in 0..3 {
            assert_eq!(user_messages(&case.answer("I will"))[0].0, UserSource::Nudge);
        }
        assert!(round == 1 || case.tool("read", 0, "", false));
    }
    assert_eq!(ending(case.answer("I will")), Ending::blocked("stopped without finishing"));
    let done = ending(Case::new(goal(Options::default())).answer("DONE:  as it stands"));
    assert_eq!(done, Ending::new(StopReason::Done, "DONE:  as it stands"));
}

#[test]
fn the_budget_grows_once_for_each_task_up_to_its_maximum() {
    for (start, most, marks, calls) in [(5, None, 0, 5), (3, Some(10), 1, 10), (3, None, 3, 43)] {
        let options =
            Options { start_iterations: Some(start), max_iterations: most, ..Options::default() };
        let mut case = Case::new(goal(options));
        for _ in 0..marks {
            case.goal_tool(GoalTool::SaveTaskList, json!({"tasks": [{"title": "a"}]}));
            case.goal_tool(GoalTool::UpdateTask, json!({"index": 0, "done": true}));
            case.goal_tool(GoalTool::UpdateTask, json!({"index": 0, "done": false}));
        }
        assert!(case.turn.goal_tool(GoalTool::UpdateTask, &json!({"index": 1})).is_err());
        assert_eq!(case.calls_left(), calls);
        assert_eq!(ending(case.answer("")), Ending::blocked("budget spent"));
    }
}

#[test]
fn a_repeat_is_refused_until_a_file_changes_or_a_compaction() {
    let mut case = Case::new(goal(Options::default()));
    assert_eq!(
        [0, 0, 1, 1].map(|activity| case.tool("read", activity, "", false)),
        [true, false, true, false]
    );
    case.report(Report::Compacted);
    assert_eq!(
        ["read", "poll", "poll", "poll"].map(|name| case.tool(name, 1, "", false)),
        [true; 4]
    );
    assert_eq!(
        ["1", "2", "2", "2"].map(|output| case.tool("bash", 1, output, false)),
        [true, true, true, false]
    );
    assert_eq!(case.decision(), CallDecision::Go(Vec::new()));
    assert!(!case.tool("read", 1, "", false));
    assert_eq!(case.decision(), CallDecision::Answer("BLOCKED: stuck repeating read".into()));
}

#[test]
fn a_read_after_a_write_in_the_same_reply_is_no_repeat() {
    let mut case = Case::new(goal(Options::default()));
    case.tool("read", 0, "", false);
    let calls =
        ["write", "read"].map(|name| ProposedCall { name: name.into(), ..ProposedCall::default() });
    assert_eq!(case.turn.propose(&calls, Purpose::Conversation, 0), [None, None]);
}

#[test]
fn eight_failures_in_a_row_end_the_turn_and_an_exit_code_is_none() {
    let options = Options { failure_guard: Some(true), ..Options::default() };
    let mut case =
        Case::new(TurnRules { loop_guards: LoopGuardRules::of(&options), ..TurnRules::default() });
    for failed in [[true; 7], [false; 7], [true; 7]].concat() {
        assert!(case.tool("read", 0, "", failed));
    }
    assert_eq!(case.decision(), CallDecision::Go(Vec::new()));
    let unreported = ProposedCall { reported: true, ..ProposedCall::default() };
    case.turn.propose(&[unreported], Purpose::Conversation, 0);
    assert_eq!(
        case.decision(),
        CallDecision::Answer("BLOCKED: eight tool calls in a row failed".into())
    );
}

#[test]
fn a_sub_agents_cost_counts_and_its_calls_are_no_iterations() {
    let mut case = Case::new(TurnRules { max_cost: Some(1.0), ..TurnRules::default() });
    case.feed(Input::ChildCall(CallEvent::Accepted { guess: 0.0 }));
    case.feed(Input::ChildCall(CallEvent::Ended(costing(1.0))));
    let Tally { calls, iterations, .. } = case.turn.tally();
    assert_eq!((calls, iterations, case.decision()), (1, 0, CallDecision::Stop));

    let mut child = Case::new(TurnRules::default());
    child.feed(Input::CallRequested {
        purpose: Purpose::Conversation,
        parent_limit: case.turn.subagent_limit(),
    });
    assert_eq!(child.fail().reason, StopReason::Budget);
}
