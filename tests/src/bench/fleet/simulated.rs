//! A runner that joins and links as a real one does, and answers every turn with paced text.

use std::time::{Duration, SystemTime};

use cavvy::v1::event::Kind;
use cavvy::v1::{self, Event};
use cavvy_link::runner_server::{Runner, RunnerServer};
use cavvy_link::transport::{self, Peer};
use cavvy_link::{self as link, EnrolRequest, Invitation, Membership};
use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status};

const SILENCE: Duration = Duration::from_secs(5);

type Streamed<T> = Result<Response<BoxStream<T>>, Status>;

struct Simulated {
    pace: Duration,
    events: u32,
}

/// The runner serves until the result is dropped.
pub async fn join(token: &str, number: usize, pace: Duration, events: u32) -> JoinSet<()> {
    let (invitation, name) =
        (Invitation::from_token(token).expect("it is whole"), format!("r{number}"));
    let mut member = Membership::new(&invitation, name.clone()).expect("a key can be made");
    let request = EnrolRequest { secret: invitation.secret, name, name_may_vary: false };
    member.enrol(&invitation.url, request).await.expect("the token works");
    let stream = member.link(&invitation.url).await.expect("the certificate works");
    let service = RunnerServer::new(Simulated { pace, events });
    let mut task = JoinSet::new();
    task.spawn(async {
        drop(transport::serve(stream, service, Peer::Hub { silence: SILENCE }).await)
    });
    task
}

#[tonic::async_trait]
impl Runner for Simulated {
    async fn heartbeats(&self, request: Request<link::Hello>) -> Streamed<link::Heartbeat> {
        let interval = request.get_ref().interval.and_then(|span| span.try_into().ok());
        let report =
            v1::RunnerReport { capacity: 1, isolation: vec!["none".into()], ..Default::default() };
        let beat = link::Heartbeat { report: Some(report), running: Vec::new() };
        let pauses = stream::iter([Duration::ZERO])
            .chain(stream::repeat(interval.expect("the hub names one")));
        Ok(Response::new(Box::pin(pauses.then(sleep).map(move |()| Ok(beat.clone())))))
    }

    async fn begin(&self, _: Request<link::Assignment>) -> Result<Response<v1::Session>, Status> {
        Ok(Response::new(v1::Session::default()))
    }

    async fn events(&self, request: Request<link::EventsRequest>) -> Streamed<link::EventBatch> {
        let (start, pace, last) = (Instant::now(), self.pace, self.events + 2);
        let batch = move |seq: u32| async move {
            sleep_until(start + pace * (seq - 1)).await;
            let kind = match seq {
                1 => Kind::Started(v1::Started::default()),
                _ if seq == last => Kind::Done(v1::Done::default()),
                _ => Kind::Text(v1::Delta { delta: "some words of a reply ".into() }),
            };
            let time = Some(SystemTime::now().into());
            let event = Event { seq: seq.into(), time, kind: Some(kind), ..Event::default() };
            Ok(link::EventBatch { events: vec![event], session: None })
        };
        let first = request.get_ref().after as u32 + 1;
        Ok(Response::new(Box::pin(stream::iter(first..=last).then(batch))))
    }
}
