//! The real proxy, with one server allowed: it answers or closes, it lets nothing else through,
//! and the server gets no request for another host and none of the proxy's headers.

#![no_main]

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use cavvy_egress::{Ceiling, Egress, NetworkRules, Report, Reporter, Upstream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

const PROXY: &str = "127.0.0.1:3128";
const SERVER: &str = "127.0.0.1:8080";
const PATIENCE: Duration = Duration::from_secs(5);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let devices = std::fs::read_to_string("/proc/net/dev").unwrap();
    let routes = std::fs::read_to_string("/proc/net/route").unwrap();
    let is_alone = devices.contains("lo:") && routes.lines().count() <= 1;
    assert!(is_alone, "run this in a network namespace of its own, as `make fuzz` does");
    Builder::new_current_thread().enable_all().build().unwrap()
});

libfuzzer_sys::fuzz_target!(|request: &[u8]| {
    // A server waits on through blank lines.
    if !request.trim_ascii().is_empty() {
        RUNTIME.block_on(check(request));
    }
});

async fn check(request: &[u8]) {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let seen = reports.clone();
    let reporter: Reporter = Box::new(move |report| {
        seen.lock().unwrap().push(report);
        Box::pin(async {})
    });
    let rules = NetworkRules::new(&[SERVER.into()], &[], &[], Ceiling::default()).unwrap();
    let (door, server) = (TcpListener::bind(PROXY).await, TcpListener::bind(SERVER).await);
    let mut egress = Egress::proxy(door.unwrap(), rules, Upstream::none(), reporter).unwrap();
    egress.begin_turn();

    let is_tunnel = request.windows(7).any(|word| word == b"CONNECT");
    tokio::select! {
        () = ask(request) => {}
        () = serve(server.unwrap(), is_tunnel) => {}
        () = tokio::time::sleep(PATIENCE) => panic!("the proxy neither answered nor closed"),
    }
    egress.shut().await;
    for report in reports.lock().unwrap().iter() {
        if let Report::Attempt(attempt) = report {
            assert!(!attempt.allowed || attempt.target.to_string() == SERVER, "{attempt:?}");
        }
    }
}

async fn ask(request: &[u8]) {
    let mut client = TcpStream::connect(PROXY).await.unwrap();
    let _ = client.write_all(&[request, b"\r\n\r\n"].concat()).await;
    let head = head(&mut client).await;
    let mut headers = [httparse::EMPTY_HEADER; 16];
    assert!(httparse::Response::new(&mut headers).parse(&head).is_ok(), "it is no response");
}

async fn serve(server: TcpListener, is_tunnel: bool) {
    loop {
        let (mut stream, _) = server.accept().await.unwrap();
        let head = head(&mut stream).await;
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut request = httparse::Request::new(&mut headers);
        if !is_tunnel && !head.is_empty() {
            assert!(request.parse(&head).unwrap().is_complete());
            assert!(request.path.is_some_and(|path| path.starts_with('/')), "{request:?}");
            let values = |name: &str| -> Vec<_> {
                let named = request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
                named.map(|header| header.value).collect()
            };
            assert_eq!(values("host"), [SERVER.as_bytes()]);
            assert!(values("proxy-authorization").is_empty() && values("upgrade").is_empty());
        }
        let _ = stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await;
    }
}

/// Reads up to the first blank line, or to the end.
async fn head(stream: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(8192);
    while !bytes.windows(4).any(|end| end == b"\r\n\r\n")
        && matches!(stream.read_buf(&mut bytes).await, Ok(1..))
    {}
    bytes
}
