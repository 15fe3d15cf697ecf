use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use cavvy::v1::{self, Reason};
use cavvy_tests::fixture::{Cli, assert_mentions, eventually};
use cavvy_tests::{DEADLINE, block_on};
use futures_util::TryStreamExt;

use super::Server;

fn silent(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(server.address()).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream
}

#[test]
fn handshakes_connections_streams_and_messages_are_bounded() {
    let server =
        Server::start("max_handshakes = 2\nmax_connections = 1\nmax_streams = 1\nhandshake = '1h'");
    let token = server.token("ci");
    let mut strangers = [(); 3].map(|()| silent(&server));
    assert_eq!(strangers[0].read(&mut [0]).unwrap(), 0, "the oldest makes room");
    strangers[1].set_nonblocking(true).unwrap();
    assert_eq!(strangers[1].read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    // Strangers who take all pending connections do not keep a client out.
    let client = server.client(&token);
    let list = || block_on(client.sessions(None).try_collect::<Vec<_>>());
    list().unwrap();
    server.cavvy(&token, "ls").refused("QUEUE_FULL").mentions(&["max_connections"]);

    // The field's tag and length take 5 bytes of the message.
    let get = |bytes: usize| block_on(client.session(&"a".repeat(bytes - 5))).unwrap_err();
    assert!(matches!(
        get(4 << 20).reason(),
        Some(Reason::SessionNotFound | Reason::InvalidRequest)
    ));
    assert_mentions(&get((4 << 20) + 1).to_string(), &["too large"]);

    let path = server.world.workdir().display().to_string();
    let watch = block_on(client.api().watch(v1::WatchRequest { path, ..Default::default() }));
    let mut second = client.sessions(None).try_collect::<Vec<_>>();
    let early = block_on(async { tokio::time::timeout(Duration::from_secs(1), &mut second).await });
    assert!(early.is_err(), "a second stream was served");
    drop(watch.unwrap());
    block_on(second).unwrap();

    drop(client);
    eventually("its connection no longer counts", || {
        server.cavvy(&token, "ls --json").output().json().is_empty()
    });
}

#[test]
fn a_stranger_is_dropped_before_or_after_its_handshake() {
    let server = Server::start("handshake = '2s'");
    let mut before = silent(&server);
    // It shakes hands, opens HTTP/2, makes no call, and stays until the server leaves.
    let after = Cli::new(server.world.command("openssl"))
        .args(["s_client", "-ign_eof", "-alpn", "h2", "-connect", server.address()])
        .input(*b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")
        .output();
    assert!(after.report().contains("ALPN protocol: h2"), "{}", after.report());
    assert_eq!(before.read(&mut [0]).unwrap(), 0);
}
