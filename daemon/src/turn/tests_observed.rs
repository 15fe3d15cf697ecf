//! The turn of an agent whose calls and failures the gateway tells of.

use super::tests::{CALL_REQUESTED, Case, costing, ending};
use super::*;
use crate::gateway::CallEnd;

fn observed() -> Case {
    Case::new(TurnRules { observes_calls: true, ..TurnRules::default() })
}

fn read(id: impl ToString) -> ProposedCall {
    ProposedCall { id: id.to_string(), name: "read".into(), ..ProposedCall::default() }
}

/// Each result's id, output and whether it is an error.
fn results(effects: &[Effect]) -> Vec<(&str, &str, bool)> {
    let kinds =
        effects.iter().filter_map(|it| if let Effect::Emit(it) = it { Some(it) } else { None });
    let found = kinds.filter_map(|it| if let Kind::ToolResult(it) = it { Some(it) } else { None });
    found.map(|it| (&*it.id, &*it.output, it.is_error)).collect()
}

#[test]
fn a_request_waits_for_the_status_of_calls_whose_ids_the_agent_made_up() {
    let mut case = observed();
    case.call(CallEnd { tool_calls: true, ..costing(0.0) });
    case.feed(Input::Passed(vec![read("a"), read("b")]));
    ["x", "y"].into_iter().for_each(|id| drop(case.report(Report::ToolBegan(id.into()))));
    let ended =
        |id: &str, failed| Report::ToolEnded { id: id.into(), output: "own".into(), failed };
    assert_eq!(case.report(ended("y", true)), []);
    let sent = case.feed(Input::Results(vec![(read("a"), "A".into()), (read("b"), "B".into())]));
    assert_eq!(results(&sent), [("b", "B", true)]);
    // A request for a title may overtake the one with the results.
    let title = case.feed(Input::CallRequested { purpose: Purpose::Auxiliary, parent_limit: None });
    assert_eq!(title, [Effect::Admit(CallDecision::Go(Vec::new()))]);
    assert_eq!(case.feed(CALL_REQUESTED), []);
    let last = case.report(ended("x", false));
    assert_eq!(results(&last), [("a", "A", false)]);
    assert_eq!(last.last(), Some(&Effect::Admit(CallDecision::Go(Vec::new()))));
}

#[test]
fn a_request_for_a_title_neither_hides_a_failure_nor_causes_one() {
    let failed = CallEnd { failure: Some("402".into()), ..CallEnd::default() };
    for (own, title, text) in [(failed.clone(), costing(0.0), "402"), (costing(0.0), failed, "Hi.")]
    {
        let mut case = observed();
        case.call(own);
        case.feed(Input::CallRequested { purpose: Purpose::Auxiliary, parent_limit: None });
        case.feed(Input::Call(CallEvent::Ended(CallEnd { is_auxiliary: true, ..title })));
        assert_eq!(ending(case.answer("Hi.")).text, text);
    }
}

#[test]
fn up_to_512_calls_may_wait_for_their_results() {
    let mut case = observed();
    assert_eq!(case.feed(Input::Passed((0..511).map(read).collect())), []);
    assert_eq!(case.feed(Input::Passed(vec![read(511)])), []);
    assert_eq!(results(&case.feed(Input::Passed(vec![read(512)]))).len(), 512);
}
