//! An enforcer's limits, each at its value and one past it, and the ids that it makes.

use cavvy_policy::{Call, Origin};
use cavvy_proto::v1::Approval;
use cavvy_wire::{NativeCall, Wire};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::history::memory::{Memo, Memory};
use crate::lock::lock;
use crate::plan::host_tools::HostTools;
use crate::plan::policies::PolicyPlan;
use crate::request::Caller;
use crate::request::{OnAsk, Options, Tool};
use crate::turn::{Input, ProposedCall};

const MIB: usize = 1 << 20;

/// An enforcer with a fake turn, which forwards approvals and answers the tool `echo` with `size`
/// bytes, or else with the request's id.
struct Fixture {
    enforcer: Arc<Enforcer>,
    approvals: mpsc::Receiver<Approval>,
    _folder: TempDir,
}

impl Fixture {
    /// There is a policy that asks about everything for each of the reasons.
    fn new(on_ask: Option<OnAsk>, reasons: &[String]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let journal = crate::journal::Journal::open(&folder.path().join("journal")).unwrap();
        let pending = Arc::<PendingRequests>::default();
        let tools = vec![Tool { name: "echo".into(), ..Tool::default() }];
        let options = Options { on_ask, tools, ..Options::default() };
        let mut policy = PolicyPlan {
            host_tools: HostTools::of(&options, &Default::default()).unwrap(),
            ..PolicyPlan::default()
        };
        for (number, reason) in reasons.iter().enumerate() {
            let text = format!(
                "[[policy]]\nname = 'p{number:02}'\non = ['input', 'tool_call']\naction = 'ask'\nreason = '{reason}'"
            );
            policy.policies.load(Origin::Host, "file", &text).unwrap();
        }
        let (subagent_tasks, mut tasks) = mpsc::channel(8);
        tokio::spawn(async move { while tasks.recv().await.is_some() {} });
        let config = crate::config::Loaded::read(None, Vec::new()).unwrap();
        let ledger =
            crate::budget::Ledger::new(crate::config::CurrentConfig::new(config), journal.clone());
        let (enforcer, signals) = Enforcer::new(EnforcerContext {
            tab: Tab::open(ledger.into(), Caller::default(), &"s".into(), None),
            memory: Memory::blank(&journal, &"s".into()).into(),
            pending: pending.clone(),
            subagent_tasks,
            parent: None,
            session: "s".into(),
            workdir: "/work".into(),
            settings: Settings::unchecked(options).into(),
            caller: Caller::default(),
            flat_history: None,
            unreported_call: None,
            described: None,
            policy,
        });
        let (forward, approvals) = mpsc::channel(100);
        tokio::spawn(turn(pending, signals, forward));
        Self { enforcer, approvals, _folder: folder }
    }

    /// Runs `echo` as a call that the policies have allowed.
    async fn echo(&self, input: Value) -> Result<String, String> {
        let name = "echo".to_owned();
        let allowed =
            ProposedCall { name: name.clone(), input: input.clone(), ..ProposedCall::default() };
        lock(&self.enforcer.allowed_calls).push(allowed);
        self.enforcer.run_host_tool(HostToolCall { name, arguments: input, id: None }).await
    }
}

async fn turn(
    pending: Arc<PendingRequests>,
    mut signals: mpsc::Receiver<Signal>,
    forward: mpsc::Sender<Approval>,
) {
    let _responder = pending.serve("s");
    while let Some(signal) = signals.recv().await {
        match signal {
            Signal::TurnStats(reply) => drop(reply.send(TurnStats::default())),
            Signal::Input(Input::ApprovalRequested(approval)) => {
                forward.try_send(approval).unwrap()
            }
            Signal::Event(Kind::ToolRequest(request)) => {
                let input: Value = serde_json::from_str(&request.input_json).unwrap();
                let size = input["size"].as_u64();
                let result = size.map_or(request.id.clone(), |size| "x".repeat(size as usize));
                pending.reply(&request.id, Ok(result)).unwrap();
            }
            _ => {}
        }
    }
}

/// An object whose JSON has this size.
fn padded(mut object: Value, size: usize) -> Value {
    object["pad"] = "".into();
    object["pad"] = "x".repeat(size - object.to_string().len()).into();
    object
}

#[tokio::test]
async fn the_65th_pending_approval_is_denied() {
    let mut fixture = Fixture::new(None, &["Why.".into()]);
    let ask = || {
        let enforcer = fixture.enforcer.clone();
        tokio::spawn(async move { enforcer.judge(Subject::Input("Hi.".into())).await })
    };
    for _ in 0..64 {
        ask();
        fixture.approvals.recv().await.unwrap();
    }
    tokio::select! {
        judged = ask() => assert!(judged.unwrap().unwrap_err().marker().contains("64 asks")),
        _ = fixture.approvals.recv() => panic!("it was asked about"),
    }
}

#[tokio::test]
async fn an_approval_may_show_1_mib_and_have_2_mib_of_arguments() {
    let mut fixture = Fixture::new(Some(OnAsk::Deny), &["Why.".into()]);
    for past in [0, 1] {
        // JSON has six bytes for each of these characters.
        let command = "\u{1}".repeat(300_000);
        let input = padded(json!({"command": command}), 2 * MIB + past);
        let call = Call { names: vec!["bash".into()], input, ..Call::default() };
        for subject in [Subject::Input("x".repeat(MIB + past)), Subject::ToolCall(call)] {
            let denial = fixture.enforcer.judge(subject).await.unwrap_err();
            assert_eq!(denial.marker().contains("larger than"), past == 1);
            assert_eq!(denial.refused, past == 0);
        }
    }
    let first = fixture.approvals.recv().await.unwrap();
    assert_eq!(first.preview.len(), MIB);
}

#[tokio::test]
async fn reasons_are_cut_at_16_kib() {
    for past in [0, 1] {
        let mut reasons: Vec<_> = (0..16).map(|number| format!("{number:01000}")).collect();
        reasons.push("x".repeat((16 << 10) - 16 * 1001 + past));
        let mut fixture = Fixture::new(Some(OnAsk::Deny), &reasons);
        let denial = fixture.enforcer.judge(Subject::Input("Hi.".into())).await.unwrap_err();
        assert_eq!(fixture.approvals.recv().await.unwrap().reason, reasons.join("\n")[..16 << 10]);
        assert_eq!(denial.marker().contains(&reasons.join(" ")), past == 0);
    }
}

#[test]
fn a_call_that_did_not_run_keeps_256_kib_of_arguments() {
    let kept = |size| {
        let mut call = NativeCall { arguments: "x".repeat(size), ..NativeCall::default() };
        let Memo::Swap { call, .. } = replies::swap(&mut call, String::new()) else { panic!() };
        call.arguments.len()
    };
    assert_eq!([256 << 10, (256 << 10) + 1].map(kept), [256 << 10, "{}".len()]);
}

#[tokio::test]
async fn a_request_that_is_changed_may_have_100_000_entries() {
    let fixture = Fixture::new(None, &[]);
    for count in [100_000, 100_001] {
        // Each block is an entry.
        let blocks = "0,".repeat(count - 1);
        let body = format!(r#"{{"messages":[{{"role":"assistant","content":[{blocks}0]}}]}}"#);
        let mut request = ModelRequest {
            wire: Wire::Messages,
            streams: true,
            purpose: Purpose::Conversation,
            headers: Default::default(),
            body: body.into(),
            translation: None,
        };
        let prepared = fixture.enforcer.prepare(&mut request, None, vec!["More.".into()]).await;
        assert_eq!(
            prepared.err().map(|why| why.contains("100000")),
            (count > 100_000).then_some(true)
        );
    }
}

#[tokio::test]
async fn a_host_tools_arguments_and_result_may_have_1_mib() {
    let fixture = Fixture::new(None, &[]);
    let run = |input| fixture.echo(input);
    assert_eq!(run(padded(json!({"size": 1}), MIB)).await, Ok("x".into()));
    assert!(run(padded(json!({"size": 1}), MIB + 1)).await.unwrap_err().contains("1 MiB"));
    assert!(run(json!({"size": MIB})).await == Ok("x".repeat(MIB)));
    let cut = run(json!({"size": MIB + 1})).await.unwrap();
    assert!(cut.len() <= MIB && cut.contains('…'));
}

#[tokio::test]
async fn eight_sub_agents_run_at_once_and_100_in_all() {
    let (fixture, task) = (Fixture::new(None, &[]), json!({"agent": "a", "task": "Work."}));
    let delegate = || Box::pin(fixture.enforcer.delegate(&task));
    // Until this task yields, no child runs, and so none ends.
    let mut running: Vec<_> = (0..8).map(|_| delegate()).collect();
    assert!(running.iter_mut().all(|child| child.now_or_never().is_none()));
    assert!(delegate().now_or_never().unwrap().unwrap_err().contains("8 sub-agents are running"));

    // The fixture drops the tasks of sub-agents, which a child learns once it has started.
    let started = Err("the sub-agent failed without an answer".to_owned());
    for child in running.into_iter().chain((8..100).map(|_| delegate())) {
        assert_eq!(child.await, started);
    }
    assert!(delegate().await.unwrap_err().contains("has started 100 sub-agents"));
}

/// An agent sees ids of tool calls that come from `fastrand`, and could work out its state from them.
#[tokio::test]
async fn ids_do_not_follow_from_the_state_of_the_fast_generator() {
    let mut fixture = Fixture::new(Some(OnAsk::Deny), &["Why.".into()]);
    let mut ids = async || {
        fastrand::seed(7);
        fixture.enforcer.judge(Subject::Input("Hi.".into())).await.unwrap_err();
        let approval = fixture.approvals.recv().await.unwrap().id;

        fastrand::seed(7);
        let request = fixture.echo(json!({})).await.unwrap();

        fastrand::seed(7);
        let swapped = replies::swap(&mut NativeCall::default(), String::new());
        let Memo::Swap { stand_in, .. } = swapped else { panic!() };
        [approval, request, stand_in]
    };
    let (first, second) = (ids().await, ids().await);
    let repeated: Vec<_> = first.iter().filter(|id| second.contains(id)).collect();
    assert!(repeated.is_empty(), "{repeated:?}");
}
