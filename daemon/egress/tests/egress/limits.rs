//! The limits on lists and names, each at its value and one past it.

use cavvy_egress::{Ceiling, Host, NetworkRules, TunnelPreface};

#[track_caller]
fn check(limit: usize, is_taken: impl Fn(usize) -> bool) {
    assert_eq!([limit, limit + 1].map(is_taken), [true, false]);
}

#[test]
fn of_forwarded_ports() {
    let ports = |count| (1..=count).map(|port: usize| port.to_string()).collect::<Vec<_>>();
    check(32, |count| NetworkRules::new(&[], &ports(count), &[], Ceiling::default()).is_ok());
    check(32, |count| NetworkRules::new(&[], &[], &ports(count), Ceiling::default()).is_ok());
}

#[test]
fn of_a_name() {
    check(63, |size| Host::parse(&"a".repeat(size)).is_some());
    check(253, |size| Host::parse(&format!("{:a<size$}", "a.".repeat(120))).is_some());
}

#[test]
fn of_a_preface() {
    let unfinished = |size| [&b"GET /"[..], &vec![b'a'; size - 5]].concat();
    check((64 << 10) - 1, |size| TunnelPreface::read(&unfinished(size)) == TunnelPreface::Partial);
    check(64 << 10, |size| {
        let head = format!("GET / HTTP/1.1\r\nA: {}\r\n\r\n", "b".repeat(size - 23));
        TunnelPreface::read(head.as_bytes()) != TunnelPreface::Unreadable
    });
    check(100, |count| {
        let head = format!("GET / HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(count));
        TunnelPreface::read(head.as_bytes()) != TunnelPreface::Unreadable
    });
}
