//! A hub's login and TLS to a NATS server that demands them.

use cavvy_tests::fixture::{Cli, assert_mentions};
use rustix::process::Signal;

use super::*;
use crate::remote::certificates::AUTHORITIES;

#[test]
fn a_hub_logs_in_over_tls_and_says_why_it_cannot() {
    let mut fleet = Fleet::with(1, 1, "");
    let (address, home) = (fleet.nats_address(0), fleet.world.home());
    fleet.hubs[0].stop(Signal::TERM).exited(0);
    fleet.nats.clear();
    fleet.world.shell(&format!(
        "mkdir ../pki; cd ../pki
         {AUTHORITIES}
         leaf nats ca subjectAltName=IP:{}
         leaf hub ca extendedKeyUsage=clientAuth",
        address.ip()
    ));
    fleet.world.write("../pki/right", "\u{feff}open-sesame\r\n");
    fleet.world.write("../pki/wrong", "guess");
    let file = |name: &str| home.join("pki").join(name);
    fleet.nats_config = format!(
        "authorization {{ user: cavvy, password: open-sesame }}
         tls {{ cert_file: {:?}, key_file: {:?}, ca_file: {:?}, verify: true }}",
        file("nats.pem"),
        file("nats.key"),
        file("ca.pem"),
    );
    fleet.nats.push(fleet.nats_server(0, 1));

    let configure = |fleet: &Fleet, password: &str, ca: &str, name: &str| {
        fleet.hubs[0].configure(&format!(
            "[hub]\nnats = ['{address}']\nnats_user = 'cavvy'\nnats_password_file = {:?}\n\
             nats_ca = {:?}\nnats_cert = {:?}\nnats_key = {:?}",
            file(password),
            file(ca),
            file(&format!("{name}.pem")),
            file(&format!("{name}.key")),
        ));
    };
    for (password, ca, name, words) in [
        ("wrong", "ca.pem", "hub", ["authorization violation", "nats_password_file"]),
        ("right", "other.pem", "hub", ["certificate", "nats_ca"]),
        ("right", "ca.pem", "other", ["cannot connect to NATS", "nats_cert"]),
        ("right", "absent.pem", "hub", ["cannot read", "absent.pem"]),
    ] {
        configure(&fleet, password, ca, name);
        let (hub, listen) = (&fleet.hubs[0], fleet.hub_address(0).to_string());
        let start = Cli::new(hub.command(hub.binary("cavvyd"))).args(["hub", "--listen", &listen]);
        assert_mentions(&start.output().exited(2).err(), &words);
    }

    configure(&fleet, "right", "ca.pem", "hub");
    fleet.start_hub(0);
    fleet.add("a", Runtime::Builtin, "");
    assert_eq!(fleet.at(0, fleet.exec("echo hello")).output().exited(0).out(), "hello\n");
}
