use cavvy_tests::fixture::{Cli, User, World, assert_mentions};
use cavvy_tests::model::Reply;

use super::Server;

/// Makes two CAs. `leaf` then issues a certificate as an organisation's own tools would.
pub const AUTHORITIES: &str = r#"
new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
    -keyout "$name.key" -out "$name.pem" -subj "/O=Example/CN=$name" "$@" 2>&1; }
leaf() { new "$1" -CA "$2.pem" -CAkey "$2.key" -addext basicConstraints=CA:FALSE -addext "$3"; }
new ca
new other
"#;

const ISSUE: &str = "
leaf server ca subjectAltName=IP:127.0.0.1
leaf alice ca extendedKeyUsage=clientAuth
leaf bob ca extendedKeyUsage=clientAuth
leaf carol ca extendedKeyUsage=clientAuth
leaf mallory other extendedKeyUsage=clientAuth
mv server.key project
";

#[test]
fn a_client_certificate_runs_a_turn_and_only_the_right_cas_are_trusted() {
    let world = World::new(User::Unprivileged);
    world.shell(&format!("cd ..{AUTHORITIES}{ISSUE}"));
    let server = Server::start_in(
        world,
        "cert = '~/server.pem'\nkey = '~/project/server.key'\nclient_ca = '~/ca.pem'\n\
         client_names = ['alice', 'carol', 'mallory']",
    );
    let (world, home) = (&server.world, server.world.home());
    let of = |name: &str, cli: Cli| {
        let cli = cli.env("CAVVY_CLIENT_CERT", home.join(format!("{name}.pem")));
        cli.env("CAVVY_CLIENT_KEY", home.join(format!("{name}.key")))
    };
    let alice = |words: &str| of("alice", server.cavvy("", words));

    world.model.script([Reply::shell("cat server.key; echo looked"), Reply::text("Done.")]);
    let mut live = server.asking(alice("run Go.")).live();
    alice(&format!("approve {}", live.next("approval")["id"].as_str().unwrap())).output().exited(0);
    let turn = live.finish().succeeded();
    assert_eq!(turn.all("approval_resolved")[0]["by"], "cert:alice");
    assert_mentions(&turn.tool_output(), &["looked"]);
    assert!(!turn.tool_output().contains("PRIVATE KEY"), "the listener's key can be read");

    assert_eq!(alice("ls --json").output().json()[0]["creator"], "cert:alice");
    let show = format!("show {}", turn.session());
    of("carol", server.cavvy("", &show)).refused("SESSION_NOT_FOUND");
    server.cavvy(&server.token("alice"), &show).refused("SESSION_NOT_FOUND");

    alice("shutdown").refused("NOT_OWNER");
    of("bob", server.cavvy("", "ls")).refused("UNAUTHENTICATED").mentions(&["client_names"]);
    // A server that is slow to judge the certificate refuses it during the call.
    let foreign = of("mallory", server.cavvy("", "ls --json")).output().json();
    assert!(["TLS_FAILED", "CONNECTION_LOST"].contains(&foreign[0]["reason"].as_str().unwrap()));
    server.cavvy("", "ls").refused("UNAUTHENTICATED");
    server.cavvy(&server.token("ci"), "ls").output().exited(0);
    alice("ls").env("CAVVY_TOKEN", "wrong").refused("UNAUTHENTICATED");
    alice("ls").without_env("CAVVY_CLIENT_KEY").refused("INVALID_REQUEST");

    for untrusting in [
        alice("ls").env("CAVVY_CA_CERT", home.join("other.pem")),
        alice("ls").env("CAVVY_CA_CERT", ""),
    ] {
        untrusting.refused("TLS_FAILED").mentions(&["CAVVY_CA_CERT"]);
    }
    let by_name = alice("ls").env("CAVVY_SERVER", server.url.replace("127.0.0.1", "localhost"));
    by_name.refused("TLS_FAILED").mentions(&["not valid for name"]);
}
