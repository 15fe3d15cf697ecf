//! The hosts that are found in a tunnel's first bytes.

use std::sync::Arc;

use cavvy_egress::{Host, TunnelPreface};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

#[allow(deprecated, reason = "the daemon is built with ring")]
pub fn client_hello(name: &'static str) -> Vec<u8> {
    let config =
        ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty())
            .with_no_client_auth();
    let mut client = ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    hello
}

fn names(hosts: &[&str]) -> TunnelPreface {
    TunnelPreface::Names(hosts.iter().map(|host| Host::parse(host).unwrap()).collect())
}

#[test]
fn a_name_is_found_however_the_bytes_are_split() {
    let hello = client_hello("example.com");
    let record = |part: &[u8]| [&[22, 3, 1, 0, part.len() as u8], part].concat();
    let in_many_records = hello[5..].chunks(7).flat_map(record).collect();
    let request = b"GET / HTTP/1.1\r\nhOsT: Example.com:80\r\n\r\n".to_vec();
    for bytes in [hello, in_many_records, request] {
        for length in 0..bytes.len() {
            assert_eq!(TunnelPreface::read(&bytes[..length]), TunnelPreface::Partial, "{length}");
        }
        assert_eq!(TunnelPreface::read(&bytes), names(&["example.com"]));
    }
}

#[test]
fn other_protocols_pass_and_broken_prefaces_do_not() {
    let endless = [&b"GET /"[..], &[b'a'; 64 << 10]].concat();
    for (bytes, expected) in [
        (&b"SSH-2.0-client\r\n"[..], names(&[])),
        (b"GET key\r\n", names(&[])),
        (&client_hello("10.0.0.1"), names(&[])),
        (b"GET http://c/ HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", names(&["a", "b", "c"])),
        (b"GET / HTTP/1.1\r\nHost : a\r\n\r\n", TunnelPreface::Unreadable),
        (&[22, 3, 1, 0, 5, 1, 0, 0, 1, 0], TunnelPreface::Unreadable),
        (&endless, TunnelPreface::Unreadable),
    ] {
        assert_eq!(TunnelPreface::read(bytes), expected);
    }
}

#[test]
fn a_broken_request_does_not_pass_for_another_protocol_by_being_split() {
    let request = b"GET /a b HTTP/1.1\r\nHost: example.com\r\n\r\n";
    let mut verdicts = (0..request.len()).map(|length| TunnelPreface::read(&request[..length]));
    assert_eq!(verdicts.find(|it| *it != TunnelPreface::Partial), Some(TunnelPreface::Unreadable));
}
