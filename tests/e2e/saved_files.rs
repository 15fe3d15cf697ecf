//! Configuration, policy, agent and schema files, as editors save them and as people paste them.

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use serde_json::json;

const CONFIG: &str = "[defaults]\ninstructions = '''\nOne.\nTwo.'''\n";
const POLICY: &str = "[[policy]]\nname = 'cafe\u{301}'\non = ['input']\nmatches = 'Stop'\n\
                      action = 'deny'\nreason = '''\nOne.\nTwo.'''\n";
const AGENT: &str = "name = 'a'\ninstructions = '''\nThree.\nFour.'''\n";
const SCHEMA: &str = "{\n\"required\": [\"n\"]\n}\n";

fn from_windows(text: &str) -> String {
    format!("\u{feff}\n  \n{text}\n\n").replace('\n', "\r\n")
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

const ENCODINGS: [fn(&str) -> Vec<u8>; 3] =
    [|text| text.into(), utf16, |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect()];

#[test]
fn a_byte_order_mark_crlf_and_blank_lines_change_nothing() {
    for encode in ENCODINGS {
        let mut world = World::new(User::Unprivileged);
        world.configure(&from_windows(CONFIG));
        let config = world.config();
        std::fs::write(&config, encode(&std::fs::read_to_string(&config).unwrap())).unwrap();
        world.start();
        world.model.respond(|_| Reply::text(r#"{"n":1}"#));
        let run = |prompt, option, text| {
            let file = world.write("file", encode(&from_windows(text)));
            world.run(Runtime::Builtin, prompt).option(option, file).turn()
        };
        let answered = run("Go.", "--output-schema", SCHEMA).succeeded();
        assert_eq!(answered.done()["output"], json!({"n": 1}));
        assert!(world.model.last_request().mentions("One.\nTwo."));
        run("Go.", "--agent", AGENT).succeeded();
        assert!(world.model.last_request().mentions("Three.\nFour."));
        let denied = run("Stop.", "--policy", POLICY).ended("denied", 1);
        assert_mentions(denied.done()["text"].as_str().unwrap(), &["One.\nTwo."]);
    }
}

on_every_runtime!(instructions_reach_the_model_as_text_in_each_encoding);
fn instructions_reach_the_model_as_text_in_each_encoding(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.respond(|_| Reply::text("Yes."));
    for (number, encode) in ENCODINGS.iter().enumerate() {
        let rule = format!("Serve {number} cafés.");
        world.write("AGENTS.md", encode(&from_windows(&rule)));
        world.run(runtime, "Go.").turn().succeeded();
        assert!(world.model.last_request().mentions(&rule));
    }
}

#[test]
fn a_file_that_cannot_be_read_is_refused_with_the_cause() {
    let world = World::started(User::Unprivileged);
    for (option, text) in [
        ("--config", CONFIG),
        ("--policy", POLICY),
        ("--agent", AGENT),
        ("--output-schema", SCHEMA),
    ] {
        let latin1 = [text.as_bytes(), b"# caf\xe9\n"].concat();
        let mut cases = vec![(latin1, "UTF-8"), (utf16(text), "UTF-8")];
        if text != SCHEMA {
            cases.extend([
                (format!("```toml\n{text}```\n").into(), "Markdown fence"),
                (text.replacen(" = ", "\u{a0}= ", 1).into(), "U+00A0"),
                (format!("{text}more = “a”\n").into(), "curly quotes"),
            ]);
        }
        for (bytes, cause) in cases {
            let cli = match option {
                "--config" => Cli::new(world.command(world.binary("cavvyd"))).args(["--check"]),
                _ => world.run(Runtime::Builtin, "Go."),
            };
            let output = cli.option(option, world.write("saved", bytes)).output().exited(2);
            assert_mentions(&output.err(), &["saved", cause]);
        }
    }
}
