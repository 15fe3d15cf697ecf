//! Nothing here opens a socket or looks a name up.

use std::net::SocketAddr;

use cavvy_egress::{Ceiling, HostPattern, NetworkRules, Target, Verdict, is_public};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{allowing, words};

fn target(text: &str) -> Target {
    Target::parse(text, None).unwrap()
}

fn ceiling(hosts: &str, ports: Option<Vec<u16>>) -> Ceiling {
    Ceiling { hosts: Some(words(hosts).iter().map(|text| text.parse().unwrap()).collect()), ports }
}

#[test]
fn a_pattern_allows_its_hosts_in_any_spelling_and_no_others() {
    for (pattern, allowed, refused) in [
        (
            "Example.com.",
            "example.com:443 EXAMPLE.COM.:80",
            "example.com:22 a.example.com:443 notexample.com:443 example.com.example.org:443",
        ),
        (
            "*.example.com:8443",
            "a.example.com:8443 a.b.example.com:8443",
            "example.com:8443 aexample.com:8443 a.example.com:443",
        ),
        ("example.com:*", "example.com:22", "example.org:22"),
        ("bücher.example", "xn--bcher-kva.example:443 BÜCHER.example:443", "bucher.example:443"),
        (
            "10.0.0.1:81",
            "10.0.0.1:81 167772161:81 0xa.1:81 012.0.0.1:81 [::ffff:10.0.0.1]:81",
            "10.0.0.2:81 010.0.0.1:81 10.0.0.1:80",
        ),
        ("[fd00::1]", "[FD00:0::1]:443", "[fd00::2]:443"),
        ("localhost:81", "localhost.:81 127.0.0.1:81 [::1]:81", "127.0.0.2:81 0.0.0.0:81"),
        ("127.0.0.1:81", "localhost:81 127.1:81", "[::1]:81 localhost:82"),
        (
            "*:*",
            "example.com:22 8.8.8.8:53",
            "localhost:80 a.localhost:80 2130706433:80 10.0.0.1:80 [::1]:80 0:80",
        ),
        ("", "", "example.com:443"),
    ] {
        let rules = allowing(pattern);
        for (targets, expected) in [(allowed, true), (refused, false)] {
            for text in words(targets) {
                let verdict = rules.judge(&target(&text));
                assert_eq!(verdict == Verdict::Allow, expected, "{pattern} and {text}");
            }
        }
    }
}

#[test]
fn wrong_lists_are_explained() {
    let many = (1..=33).map(|port| format!("{port} ")).collect::<String>();
    for (hosts, inward, outward, expected) in [
        ("https://example.com", "", "", "no scheme"),
        ("10.0.0.0/8", "", "", "network mask"),
        ("example.com:0", "", "", "1 to 65535"),
        ("example.com:", "", "", "1 to 65535"),
        ("::1", "", "", "as [::1]"),
        ("a*.example.com", "", "", "`*` stands alone"),
        ("*.10.0.0.1", "", "", "`*` stands alone"),
        (".example.com", "", "", "*.NAME"),
        ("a..example.com", "", "", "a name or an address"),
        ("me@example.com", "", "", "a name or an address"),
        ("010.0.0.1", "", "", "if you mean 8.0.0.1"),
        ("localhost:*", "", "", "name each port"),
        ("localhost:47801", "", "", "cavvy's own"),
        ("", "80:47803", "", "cavvy's own"),
        ("", "", "80:47802", "cavvy's own"),
        ("", "http", "", "write PORT"),
        ("", "1:80 2:80", "", "both 1 and 2"),
        ("", "80", "81:80", "both in and out"),
        ("", "", "80:1 80:2", "out twice"),
        ("", &many, "", "at most 32"),
    ] {
        let rules =
            NetworkRules::new(&words(hosts), &words(inward), &words(outward), Ceiling::default());
        let error = rules.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn only_the_internets_addresses_are_public() {
    let special = "0.0.0.0 0.1.2.3 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.9.9.9 \
        168.63.129.16 169.254.169.254 172.16.0.0 172.31.255.255 192.0.0.192 192.168.1.1 198.19.0.1 \
        224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 \
        ::ffff:0:a00:1 64:ff9b::7f00:1 64:ff9b::a9fe:a9fe 64:ff9b:1::808:808 2002:c0a8:101:: \
        2001::1 2001:db8::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
    let public = "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 128.0.0.0 169.253.0.1 \
        172.15.255.255 172.32.0.0 192.169.0.0 223.255.255.255 ::ffff:8.8.8.8 64:ff9b::808:808 \
        2002:808:808:: 2001:4860::1 2606:4700::1";
    for (addresses, expected) in [(special, false), (public, true)] {
        for address in words(addresses) {
            assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
        }
    }
}

#[test]
fn a_name_leads_to_a_private_address_only_if_that_is_allowed_too() {
    let addresses =
        |text| words(text).iter().map(|text| text.parse().unwrap()).collect::<Vec<SocketAddr>>();
    let usable_addresses = |hosts, found| {
        allowing(hosts).usable_addresses(&target("example.com:443"), &addresses(found))
    };
    let refusal = "example.com resolves to 10.0.0.1, which is not a public address; \
                   --allow-host 10.0.0.1 would allow it";
    for hosts in ["example.com", "*:*", "example.com 10.0.0.2 10.0.0.1:80", "example.com ask"] {
        assert_eq!(usable_addresses(hosts, "10.0.0.1:443 [::1]:443"), Err(refusal.into()));
    }
    assert_eq!(usable_addresses("example.com", "[::ffff:10.0.0.1]:443"), Err(refusal.into()));
    assert_eq!(
        usable_addresses("example.com 10.0.0.1", "[::1]:443 10.0.0.1:443"),
        Ok(addresses("10.0.0.1:443"))
    );
    assert_eq!(
        usable_addresses("example.com", "127.0.0.1:443 8.8.8.8:443"),
        Ok(addresses("8.8.8.8:443"))
    );
}

#[test]
fn the_ceiling_binds_lists_and_questions() {
    let most = ceiling("*.example.com example.org:443 localhost:*", Some(vec![81]));
    for (hosts, ports, key) in [
        ("a.example.com *.example.com *.a.example.com:443 example.org:443 ask", "81:82", None),
        ("127.0.0.1:81", "", None),
        ("example.com", "", Some("allow_hosts")),
        ("*.com", "", Some("allow_hosts")),
        ("*", "", Some("allow_hosts")),
        ("a.example.com:*", "", Some("allow_hosts")),
        ("example.org", "", Some("allow_hosts")),
        ("localhost:82", "", Some("forward_ports")),
        ("", "82:81", Some("forward_ports")),
    ] {
        for (inward, outward) in [(ports, ""), ("", ports)] {
            let rules =
                NetworkRules::new(&words(hosts), &words(inward), &words(outward), most.clone());
            assert_eq!(rules.unwrap().excess().map(|(_, key)| key), key, "{hosts} {ports}");
        }
    }
    let asking = NetworkRules::new(&words("ask"), &[], &[], most).unwrap();
    for (text, key) in [
        ("a.example.com:443", None),
        ("localhost:81", None),
        ("example.net:443", Some("`allow_hosts`")),
        ("[::1]:82", Some("`forward_ports`")),
    ] {
        match (asking.judge(&target(text)), key) {
            (Verdict::Ask, None) => {}
            (Verdict::Refuse(reason), Some(key)) if reason.contains(key) => {}
            other => panic!("{text}: {other:?}"),
        }
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, cases: 2000, ..Config::default() })]

    #[test]
    fn a_pattern_reads_back_as_it_is_shown(text in r"(\*\.?)?[ab0-9xXü.\[\]:%*-]{0,8}") {
        if let Ok(pattern) = text.parse::<HostPattern>() {
            prop_assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
    }

    #[test]
    fn what_fits_a_ceiling_matches_nothing_outside_it(
        [most, asked] in [r"(\*|(\*\.)?([ab]\.){0,2}[ab])(:80|:22|:\*)?"; 2],
        wanted in r"([ab]\.){0,3}[ab]:(80|443|22)",
    ) {
        let rules = NetworkRules::new(&words(&asked), &[], &[], ceiling(&most, None)).unwrap();
        if rules.excess().is_none() && rules.judge(&target(&wanted)) == Verdict::Allow {
            prop_assert_eq!(allowing(&most).judge(&target(&wanted)), Verdict::Allow);
        }
    }
}
