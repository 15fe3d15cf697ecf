//! The limits on a sandbox's calls and connections, and what the other modules' tests build on.

use bytes::Bytes;
use cavvy_wire::{HeldReply, Wire};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::StreamBody;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::*;
use crate::request::ProviderAccess;

/// Long enough for something that should wait to show, as a rule, that it does not.
const MOMENT: Duration = Duration::from_millis(100);

/// Holds each call until the sender that it hands over is dropped, and then stops it.
struct Blocker(mpsc::Sender<oneshot::Sender<()>>);

impl Interceptor for Blocker {
    fn report(&self, _: CallEvent) -> BoxFuture<'_, ()> {
        async {}.boxed()
    }

    fn admit<'a>(&'a self, _: &'a mut ModelRequest) -> BoxFuture<'a, Admission> {
        let (release, released) = oneshot::channel();
        self.0.try_send(release).unwrap();
        released.map(|_| Admission::Stop).boxed()
    }

    fn begin_try(&self, _: Option<f64>) -> BoxFuture<'_, Result<oneshot::Sender<CallEnd>, String>> {
        async { Ok(oneshot::channel().0) }.boxed()
    }

    fn review<'a>(&'a self, _: Purpose, _: &'a mut HeldReply) -> BoxFuture<'a, Result<(), String>> {
        async { Ok(()) }.boxed()
    }

    fn run_tool(&self, _: HostToolCall) -> BoxFuture<'_, Result<String, String>> {
        async { Err("there is none".into()) }.boxed()
    }

    fn take_allowed(&self, _: &HostToolCall) -> Result<serde_json::Value, String> {
        Err("there is none".into())
    }
}

/// Its client uses no proxy and trusts no certificate.
pub(super) async fn route(url: &str) -> Route {
    let access = ProviderAccess { base_url: Some(url.into()), ..ProviderAccess::default() };
    let minute = Duration::from_secs(60);
    Route {
        provider: Provider::resolve("p", [].into_iter(), Some(&access)).await.unwrap(),
        model: "m".into(),
        price: None,
        conventions: Arc::default(),
        provider_tools: Vec::new(),
        retry_policy: RetryPolicy { retries: Some(0), retry_wait: minute, silence: 10 * minute },
        one_at_a_time: false,
        client: HttpClients::default().for_url(&"http://localhost".parse().unwrap()).unwrap(),
    }
}

pub(super) async fn turn(url: &str) -> TurnContext {
    TurnContext {
        route: route(url).await,
        interceptor: Arc::new(Blocker(mpsc::channel(1).0)),
        tools_may_run: watch::channel(true).1,
        calls: Semaphore::new(1).into(),
        inherited_retries: Mutex::default(),
        repairs: Mutex::default(),
        over: CancellationToken::new(),
    }
}

pub(super) fn call() -> ModelRequest {
    let (wire, purpose) = (Wire::Chat, Purpose::Conversation);
    ModelRequest {
        wire,
        streams: true,
        purpose,
        headers: Default::default(),
        body: "{}".into(),
        translation: None,
    }
}

/// A provider's response in memory. Each piece comes after its pause.
pub(super) fn response<const N: usize>(
    status: u16,
    pieces: [(Duration, Vec<u8>); N],
) -> reqwest::Response {
    let frames = stream::iter(pieces).then(|(pause, piece)| async move {
        sleep(pause).await;
        Ok::<_, Infallible>(hyper::body::Frame::data(Bytes::from(piece)))
    });
    let body = reqwest::Body::wrap(StreamBody::new(frames));
    hyper::Response::builder().status(status).body(body).unwrap().into()
}

/// A gateway, and a way to post a body to a path of it on a new connection.
async fn serve() -> (Gateway, impl AsyncFn(&str, &str) -> TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let post = async move |path: &str, body: &str| {
        let mut client = TcpStream::connect(address).await.unwrap();
        let request =
            format!("POST {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        client.write_all(request.as_bytes()).await.unwrap();
        client
    };
    (Gateway::serve(listener, [].into(), Default::default()), post)
}

#[tokio::test]
async fn the_65th_connection_waits() {
    let ((_gateway, post), mut open) = (serve().await, Vec::new());
    for _ in 0..64 {
        let mut client = post(tools::PATH, "{}").await;
        client.read_u8().await.unwrap();
        open.push(client);
    }
    let mut late = post(tools::PATH, "{}").await;
    assert!(timeout(MOMENT, late.read_u8()).await.is_err());
    open.pop();
    late.read_u8().await.unwrap();
}

#[tokio::test]
async fn the_ninth_call_waits() {
    let ((gateway, post), (blocker, mut calls)) = (serve().await, mpsc::channel(9));
    let route = route("http://example.com").await;
    let _guard = gateway.open(route, Arc::new(Blocker(blocker)), watch::channel(true).1);
    let call = || post("/v1/chat/completions", r#"{"model":"m","messages":[]}"#);
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push((call().await, calls.recv().await.unwrap()));
    }
    let _late = call().await;
    assert!(timeout(MOMENT, calls.recv()).await.is_err());
    held.pop();
    calls.recv().await.unwrap();
}
