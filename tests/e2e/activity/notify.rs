//! `[[notify]]` on a daemon.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;

use super::*;

/// A webhook's receiver, which the test serves by hand.
struct Receiver(TcpListener);

struct Posted {
    connection: TcpStream,
    headers: HashMap<String, String>,
    body: String,
}

impl Receiver {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    fn url(&self) -> String {
        format!("http://{}/private-path", self.0.local_addr().unwrap())
    }

    fn next(&self) -> Posted {
        let mut accepted = None;
        eventually("a webhook arrives", || {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        let mut reader = BufReader::new(accepted.unwrap().0);
        let head = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let headers: HashMap<String, String> = head
            .filter_map(|line| line.split_once(": ").map(|(name, it)| (name.into(), it.into())))
            .collect();
        let mut body = vec![0; headers["content-length"].parse().unwrap()];
        reader.read_exact(&mut body).unwrap();
        Posted { connection: reader.into_inner(), headers, body: String::from_utf8(body).unwrap() }
    }

    /// Answers the next request with this status line, and any headers after it.
    fn answer(&self, head: &str) -> Posted {
        let mut posted = self.next();
        let response = format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        posted.connection.write_all(response.as_bytes()).unwrap();
        posted
    }
}

fn await_log(world: &World, words: &str) {
    eventually(words, || world.daemon().report().contains(words));
}

#[test]
fn webhooks_are_signed_retried_and_not_redirected_and_a_silent_one_delays_nothing() {
    let mut world = World::new(User::Unprivileged);
    let [silent, signed, chat, elsewhere] = [(); 4].map(|()| Receiver::new());
    let (key, encoded) =
        (b"a key of thirty-two bytes, or so", STANDARD.encode(b"a key of thirty-two bytes, or so"));
    let secret = world.write("hook-signing", format!("whsec_{encoded}\n"));
    world.configure(&format!(
        "[[notify]]\non = 'started'\nurl = '{}'\ntimeout = '1h'\n\
         [[notify]]\non = 'done'\nurl = '{}'\nsecret_file = {secret:?}\n\
         [[notify]]\non = 'failed'\nurl = '{}'\nformat = 'text'\nmeta = {{ team = 'a' }}",
        silent.url(),
        signed.url(),
        chat.url()
    ));
    world.start();
    let mut events = follow(world.cavvy(["events"]));
    let turn = world.exec("cat hook-signing; exit 3 # <b>").args(["--meta", "team=a"]).turn();
    assert!(!turn.joined("output", "data").contains(&encoded));
    let _held = silent.next();

    let done = read(&mut events, 2).remove(1);
    let tries = [signed.answer("503 Busy"), signed.answer("204 No Content")];
    for Posted { headers, body, .. } in &tries {
        assert_eq!(serde_json::from_str::<Value>(body).unwrap(), done);
        assert_eq!(headers["webhook-id"], format!("msg_{}_{}", turn.session(), done["seq"]));
        let text = format!("{}.{}.{body}", headers["webhook-id"], headers["webhook-timestamp"]);
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
        assert_eq!(headers["webhook-signature"], format!("v1,{}", STANDARD.encode(tag)));
    }
    let summary = chat.answer(&format!("307 Moved\r\nlocation: {}", elsewhere.url())).body;
    assert_mentions(&summary, &[r#"{"text":"Session "#, "exit code 3", "&lt;b&gt;"]);
    await_log(&world, "answered 307");

    world.exec("exit 3").turn();
    world.exec("true").args(["--meta", "team=a"]).turn().succeeded();
    for code in [3, 0] {
        assert_mentions(&signed.answer("200 OK").body, &[&format!("\"exit_code\":{code}")]);
    }
    let log = world.stop(Signal::TERM).exited(0).err();
    assert!([&signed, &chat, &elsewhere].iter().all(|it| it.0.accept().is_err()));
    assert!(!log.contains("private-path") && !log.contains(&encoded), "{log}");
    assert_mentions(&log, &["3 notifications were not delivered"]);
}

#[test]
fn a_command_gets_the_event_and_no_key_and_is_not_run_from_a_workdir() {
    let mut world = World::new(User::Unprivileged);
    let own = world.write_script("../own", "env > ~/variables; cat >> ~/heard");
    world.write_script("planted", "touch ~/ran");
    world.shell("ln -s project/planted ../link");
    let mut daemon = world.command(world.binary("cavvyd"));
    daemon.env("OPENAI_API_KEY", "the-daemon-s-key");
    world.start_as(daemon);
    let commands = [
        format!("[{own:?}]"),
        "['~/project/planted']".into(),
        "'true;sh $HOME/project/planted'".into(),
        "'~/link'".into(),
        "'PATH=/bin:${HOME}/project; planted'".into(),
        "'sleep 600; touch ~/ran'\ntimeout = '100ms'".into(),
    ];
    // The next request takes the edit in.
    world.configure(
        &commands.map(|it| format!("[[notify]]\non = 'done'\ncommand = {it}\n")).concat(),
    );
    world.exec("true # $(touch ~/ran)").turn().succeeded();
    for place in 2..=5 {
        await_log(&world, &format!("{place} (a command) failed: it was not run, because an agent"));
    }
    await_log(&world, "it was killed after 100ms");
    eventually("the command has run", || recorded(&world, "heard").len() == 1);
    assert_mentions(recorded(&world, "heard")[0]["title"].as_str().unwrap(), &["$(touch ~/ran)"]);
    let variables = world.read("../variables").unwrap();
    assert!(variables.contains("HOME=") && !variables.contains("the-daemon-s-key"), "{variables}");

    // The ends that a stop and a crash cause are notified too.
    for signal in [Signal::INT, Signal::KILL] {
        let mut live = world.exec("sleep 600").live();
        live.session();
        world.stop(signal);
        world.start();
    }
    world.stop(Signal::TERM).exited(0);
    let reasons = recorded(&world, "heard").into_iter().map(|it| it["stop_reason"].clone());
    assert_eq!(reasons.collect::<Vec<_>>(), ["done", "interrupted", "interrupted"]);
    assert_eq!(world.read("../ran"), None);
}

#[test]
fn a_wrong_entry_is_refused_with_its_remedy() {
    let world = World::new(User::Unprivileged);
    for (entry, expected) in [
        ("on = 'end'\ncommand = 'true'", "use started, approval, approval_resolved, done, failed"),
        ("on = []\ncommand = 'true'", "`on` is empty"),
        ("on = 'done'", "either `command` or `url`"),
        ("on = 'done'\ncommand = 7", "a list of strings"),
        ("on = 'done'\ncommand = ['no-such-program']", "cannot find the program"),
        ("on = 'done'\nurl = 'example.com/private-path'", "begins with https://"),
        (
            "on = 'done'\nurl = 'https://example.com/private-path'\nsecret_file = '~/none'",
            "make one with",
        ),
    ] {
        world.configure(&format!("[[notify]]\n{entry}"));
        let check = Cli::new(world.command(world.binary("cavvyd"))).args(["--check"]).output();
        assert!(check.code != 0 && !check.err().contains("private-path"), "{}", check.report());
        assert_mentions(&check.err(), &[expected]);
    }
}
