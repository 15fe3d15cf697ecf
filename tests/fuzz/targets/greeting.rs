//! A tunnel's verdict does not depend on where its first bytes are split, and a host has one
//! spelling.

#![no_main]

use cavvy_egress::{Host, TunnelPreface};

const TLS_HANDSHAKE: u8 = 22;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let whole = TunnelPreface::read(bytes);
    let mut starts = (1..bytes.len().min(400)).map(|length| TunnelPreface::read(&bytes[..length]));
    // The tunnel acts on the first verdict.
    if let Some(first) = starts.find(|greeting| *greeting != TunnelPreface::Partial) {
        // rustls also looks at the records that follow a ClientHello.
        let spoilt_later = bytes[0] == TLS_HANDSHAKE && whole == TunnelPreface::Unreadable;
        assert!(first == whole || spoilt_later, "{first:?} at first, and then {whole:?}");
    }
    let names = if let TunnelPreface::Names(names) = whole { names } else { Vec::new() };
    for host in names.into_iter().chain(str::from_utf8(bytes).ok().and_then(Host::parse)) {
        assert_eq!(Host::parse(&host.to_string()), Some(host));
    }
});
