//! The limits of links, with runners that the tests script.

use std::pin::pin;

use cavvy_link::runner_server::{Runner, RunnerServer};
use cavvy_link::state::{Binding, Pending, SessionRecord};
use cavvy_link::transport::Peer;
use cavvy_link::{EnrolRequest, Invitation, Membership, Path};
use cavvy_proto::v1::{ListApprovalsRequest, PendingApproval};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::net::UnixListener;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

use super::*;
use crate::fleet::hub::fixture::{Nats, SECOND, TestHub, add_runner, silent};
use crate::fleet::hub::view::SessionDigest;
use crate::serve::hub::services;

const DAY: Duration = Duration::from_secs(86_400);

/// A runner that sends a heartbeat at once and then after each pause, and that takes as long to list
/// its 1,025 approvals.
struct HeartbeatRunner {
    report: RunnerReport,
    pause: Duration,
}

#[tonic::async_trait]
impl Runner for HeartbeatRunner {
    async fn heartbeats(
        &self,
        _: Request<Hello>,
    ) -> Result<Response<BoxStream<Heartbeat>>, Status> {
        let beat = Heartbeat { report: Some(self.report.clone()), running: Vec::new() };
        let pauses = stream::iter([Duration::ZERO]).chain(stream::repeat(self.pause));
        Ok(Response::new(Box::pin(pauses.then(sleep).map(move |()| Ok(beat.clone())))))
    }

    async fn list_approvals(
        &self,
        _: Request<ListApprovalsRequest>,
    ) -> Result<Response<BoxStream<PendingApproval>>, Status> {
        sleep(self.pause).await;
        let pending = PendingApproval { session: "s".into(), approval: Some(Default::default()) };
        Ok(Response::new(Box::pin(stream::repeat(pending).take(1025).map(Ok))))
    }

    async fn resolve(&self, request: Request<Path>) -> Result<Response<Path>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

async fn heartbeat_runner(pause: Duration) -> Channel {
    let (near, far) = tokio::io::duplex(64 << 10);
    let runner = RunnerServer::new(HeartbeatRunner { report: RunnerReport::default(), pause });
    let runner = runner.max_decoding_message_size(usize::MAX);
    tokio::spawn(transport::serve(far, runner, Peer::Hub { silence: DAY }));
    let (route, connection) = transport::call(near, DAY).await.unwrap();
    tokio::spawn(connection);
    Channel { name: "a".into(), route }
}

fn link(hub: &Hub, Channel { name, route }: Channel) {
    lock(&hub.links.open).insert(name.clone(), Link { name, route, close: Default::default() });
}

/// A hub that listens, and runners that have joined it and have yet to dial.
async fn joined(config: &str, names: &[&str]) -> (Arc<Hub>, Vec<Membership>, Nats) {
    let TestHub { hub, acceptor, listeners, nats } = TestHub::start(config).await;
    let mut invitations = Vec::new();
    for _ in names {
        invitations
            .push(Invitation::from_token(&acceptor.invite(DAY).await.unwrap().token).unwrap());
    }
    hub.view().set_healthy(true);
    let socket = UnixListener::bind(nats.folder.path().join("socket")).unwrap();
    let services = services(&hub, acceptor, &listeners, String::new()).await;
    tokio::spawn(crate::api::serve(socket, listeners, services, hub.stop.clone()));
    let mut members = Vec::new();
    for (name, invitation) in names.iter().zip(invitations) {
        let mut member = Membership::new(&invitation, name.to_string()).unwrap();
        let (name, secret) = (member.name.clone(), invitation.secret);
        let request = EnrolRequest { secret, name, name_may_vary: false };
        member.enrol(&invitation.url, request).await.unwrap();
        members.push(member);
    }
    (hub, members, nats)
}

async fn until<T>(mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let found = async {
        loop {
            match look().await {
                Some(found) => return found,
                None => sleep(Duration::from_millis(10)).await,
            }
        }
    };
    timeout(120 * SECOND, found).await.expect("it comes to pass")
}

#[tokio::test]
async fn runners_that_dial_at_once_get_no_more_than_max_links() {
    let (hub, members, nats) = joined("max_links = 2", &["a", "b", "c"]).await;
    let url = &hub.listener.url;
    let mut dialled = join_all(members.iter().map(|member| member.link(url))).await;
    assert_eq!(dialled.iter().flatten().count(), 2);
    let late = dialled.iter().position(Result::is_err).unwrap();
    // Unlike a refusal, this has the runner dial again soon.
    assert!(matches!(dialled.remove(late), Err(cavvy_link::Error::Unreachable { .. })));
    dialled.pop();
    until(async || members[late].link(url).await.ok()).await;
    nats.stop().await;
}

#[tokio::test]
async fn a_report_of_over_16_kib_counts_as_empty() {
    let (hub, members, nats) = joined("", &["a", "b"]).await;
    for (member, past) in members.iter().zip([0, 1]) {
        let report =
            RunnerReport { version: "1".repeat((16 << 10) - 3 + past), ..Default::default() };
        assert_eq!(report.encoded_len(), (16 << 10) + past);
        let runner = RunnerServer::new(HeartbeatRunner { report: report.clone(), pause: SECOND });
        let stream = member.link(&hub.listener.url).await.unwrap();
        tokio::spawn(transport::serve(stream, runner, Peer::Hub { silence: DAY }));
        let stored = until(async || hub.view().runners[&member.name].record.report.clone()).await;
        assert!(stored == if past == 0 { report } else { RunnerReport::default() });
    }
    nats.stop().await;
}

#[tokio::test]
async fn a_link_is_dropped_when_jetstream_has_been_silent_for_20_seconds() {
    let hub = TestHub::start("").await.cut_off().await;
    add_runner(&hub);
    let channel = heartbeat_runner(SECOND / 4).await;
    let mut listening = pin!(hub.read_heartbeats(&channel, "a", SECOND / 4));
    for (is_healthy, seconds) in [(false, 19), (true, 30), (false, 19)] {
        hub.view().set_healthy(is_healthy);
        assert!(timeout(seconds * SECOND, &mut listening).await.is_err());
    }
    let refusal = timeout(2 * SECOND, listening).await.unwrap().unwrap_err();
    assert!(refusal.message.contains("JetStream is down"), "{refusal}");
}

#[tokio::test]
async fn a_link_is_dropped_when_4_heartbeats_are_missing() {
    let hub = TestHub::start("").await.cut_off().await;
    add_runner(&hub);
    hub.view().set_healthy(true);
    for (pause, is_dropped) in [(39_900, false), (40_100, true)] {
        let channel = heartbeat_runner(Duration::from_millis(pause)).await;
        let listening =
            timeout(100 * SECOND, hub.read_heartbeats(&channel, "a", LONGEST_INTERVAL)).await;
        let has_stopped = listening.map(|end| end.unwrap_err().message.contains("stopped"));
        assert_eq!(has_stopped.ok(), is_dropped.then_some(true));
    }
}

#[tokio::test]
async fn a_call_waits_10_seconds_for_a_runner_to_dial_again() {
    let hub = TestHub::start("").await.cut_off().await;
    add_runner(&hub);
    hub.view().runner_seen(&hub.id, PresenceReport { runner_id: "a".into(), foreign: 0 });
    let binding = Binding { runner: "a".into(), runner_id: "a".into(), ..Binding::default() };
    for (pause, expected) in [(9_900, None), (10_100, Some(Reason::Unreachable))] {
        lock(&hub.links.open).clear();
        let dial = async {
            sleep(Duration::from_millis(pause)).await;
            link(&hub, silent());
        };
        let runner = crate::fleet::hub::record::RunnerRef::of(&binding);
        let (channel, ()) = tokio::join!(hub.wait_for_channel(&runner), dial);
        assert_eq!(channel.err().map(|refusal| refusal.reason), expected);
    }
}

#[tokio::test]
async fn a_runner_has_3_seconds_to_list_up_to_1024_approvals() {
    let hub = TestHub::start("").await.cut_off().await;
    add_runner(&hub);
    hub.view().runner_seen(&hub.id, PresenceReport { runner_id: "a".into(), foreign: 0 });
    let [runner, runner_id, local] = ["a", "a", "s"].map(String::from);
    let binding = Some(Binding { runner, runner_id, local, established: true });
    let record = SessionRecord { binding, pending: vec![Pending::default()], ..Default::default() };
    hub.view().set_session("s", 1, Some(SessionDigest::of(&record, 1)));
    for (pause, count) in [(2_990, 1024), (3_010, 0)] {
        link(&hub, heartbeat_runner(Duration::from_millis(pause)).await);
        assert_eq!(
            hub.approvals(&crate::request::Account::owner(), "").await.unwrap().len(),
            count
        );
    }
}

#[tokio::test]
async fn a_runner_s_message_may_have_5_mib() {
    let channel = heartbeat_runner(DAY).await;
    for past in [0, 1] {
        let echoed = Path { path: "/".repeat((5 << 20) - 5 + past) };
        assert_eq!(echoed.encoded_len(), (5 << 20) + past);
        let code = channel.api().resolve(echoed).await.err().map(|status| status.code());
        assert_eq!(code, (past == 1).then_some(tonic::Code::OutOfRange));
    }
}

#[tokio::test]
async fn a_request_to_join_may_have_1_kib() {
    let (hub, mut members, nats) = joined("", &["a"]).await;
    for (size, words) in [(1024, "does not know the join token"), (1025, "too large")] {
        let request = EnrolRequest { secret: vec![0; size - 3], ..EnrolRequest::default() };
        assert_eq!(request.encoded_len(), size);
        let error = members[0].enrol(&hub.listener.url, request).await.unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    nats.stop().await;
}
