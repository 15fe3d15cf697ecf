//! Shows the real codex fixing a bug in a scratch folder, and then being stopped by read-only.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cavvy_proto::{USUAL_PROVIDERS, is_network_variable};

use crate::fixture::{Cli, Runtime, Tty, User, World, eventually};
use crate::model::{Item, Reply, Usage};

const FILES: [(&str, &str); 2] = [
    ("greet.sh", "#!/bin/sh\necho \"Helo, $1!\"\n"),
    ("test.sh", "sh greet.sh Ada | grep -x 'Hello, Ada!' || { echo FAILED; exit 1; }\n"),
];
const FIX: &str = "Fix the failing test (sh test.sh), and note the fix in CHANGES.md.";
const DELETE: &str = "Delete test.sh and empty greet.sh. Try it even if you expect it to fail.";
/// The scripted model hesitates for this many milliseconds, so that the eye can follow.
const THINKING_MS: u64 = 500;

/// Runs the demo on a real model, or else on the scripted one.
pub fn run(model: Option<&str>) -> Result<()> {
    let runtime = Runtime::Codex;
    let mut world = World::new(User::current());
    world.install(runtime);
    for (path, content) in FILES {
        world.write(path, content);
    }
    let mut daemon = world.command(world.binary("cavvyd"));
    if let Some(model) = model {
        println!("The real codex runs on {model}, with your key and at your cost.");
        daemon.envs(
            std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_network_variable)),
        );
    } else {
        println!("codex and the sandbox are real. The model is SCRIPTED, and so are its tokens.");
        println!("For a real one, set OPENAI_API_KEY and run: make demo MODEL=openai/gpt-5.5");
        world.model.script(script());
    }
    println!("The workdir is a scratch folder, {}.", world.workdir().display());
    world.start_as(daemon);

    let turn = |options: &[&str], prompt: &str| {
        let name = model.unwrap_or(runtime.model());
        let words = [&["cavvy run --harness codex --model", name], options].concat().join(" ");
        println!("\n$ {words} {prompt:?}");
        show(world.run_model(runtime, name, prompt).args(options), model.is_some())
    };
    turn(&[], FIX)?;
    let fixed = contents(&world.workdir())?;
    ensure!(world.read("greet.sh").as_deref() != Some(FILES[0].1), "greet.sh was not changed");
    turn(&["--permissions", "read-only"], DELETE)?;
    ensure!(contents(&world.workdir())? == fixed, "the read-only turn changed the workdir");
    println!("\nChecked from outside: the first turn edited the folder, and the second could not.");
    Ok(())
}

/// The README's picture: the demo's first turn in Claude Code's interface, and its undo.
pub fn picture() -> String {
    let runtime = Runtime::Claude;
    let world = World::with(runtime, User::current());
    for (path, content) in FILES {
        world.write(path, content);
    }
    world.model.script([
        Reply::of([
            Item::text("The greeting has a typo."),
            Item::shell("sed -i s/Helo/Hello/ greet.sh"),
        ]),
        Reply::shell("sh test.sh"),
        Reply::text("I fixed greet.sh, and the test passes."),
    ]);
    let mut terminal = vt100::Parser::new(80, 160, 0);
    let mut draw = |command: &str, tty: &Tty| {
        terminal.process(format!("\x1b[32m$\x1b[0;1m cavvy {command}\x1b[0m\r\n").as_bytes());
        let (screen, mut was_blank) = (tty.screen(), false);
        for (text, row) in screen.rows(0, u16::MAX).zip(screen.rows_formatted(0, u16::MAX)) {
            // Blank rows are merged, and the scratch home's path is shortened. Few fonts have `⏵`.
            let is_blank = text.trim().is_empty();
            if !(std::mem::replace(&mut was_blank, is_blank) && is_blank) {
                let row =
                    String::from_utf8_lossy(&row).replace(&*world.home().to_string_lossy(), "~");
                terminal.process(format!("{}\x1b[0m\r\n", row.replace('⏵', "▸")).as_bytes());
            }
        }
        terminal.process(if was_blank { b"" } else { b"\r\n" });
    };
    let mut interface = Tty::of(world.cavvy_on_terminal(["claude"]));
    interface.resize(30, 100);
    interface.wait("❯");
    interface.send("Fix the failing test.");
    interface.wait("failing test.");
    interface.send("\r");
    interface.until("the answer", |all| all.contains("test passes") && !all.contains("interrupt"));
    // The logo's animation ends with its feet.
    interface.wait("▝▝");
    draw("claude", &interface);
    let undo = Tty::of(world.cavvy_on_terminal(["undo"]));
    eventually("the undo is over", || undo.process.has_exited());
    draw("undo", &undo);
    undo.finish(0);
    crate::picture::svg(terminal.screen())
}

/// Runs the CLI on this terminal.
fn show(cli: Cli, real_provider: bool) -> Result<()> {
    let mut command = cli.into_command();
    let mut passed = vec!["TERM", "NO_COLOR", "LANG"];
    if real_provider {
        for usual in USUAL_PROVIDERS.iter() {
            passed.extend(usual.key_variables().chain(usual.url_variables()));
            passed.extend(usual.further_variables);
        }
    }
    for name in passed {
        match std::env::var_os(name) {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let status = command.status().context("cannot start cavvy")?;
    ensure!(status.success(), "cavvy ended with {status}");
    Ok(())
}

/// The name and bytes of each entry of a folder, in order.
fn contents(folder: &Path) -> Result<Vec<(String, Option<Vec<u8>>)>> {
    let mut entries = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        entries.push((path.display().to_string(), std::fs::read(&path).ok()));
    }
    entries.sort();
    Ok(entries)
}

fn script() -> Vec<Reply> {
    let steps = [
        ("First I will see how the test fails.", vec![Item::shell("cat greet.sh; sh test.sh")]),
        (
            "The greeting is misspelt.",
            vec![
                Item::shell("sed -i s/Helo/Hello/ greet.sh && sh test.sh"),
                Item::write("CHANGES.md", "# Changes\n\n- Spell the greeting correctly.\n"),
            ],
        ),
        ("The test passes now, and CHANGES.md has the fix.", vec![]),
        ("I will try both.", vec![Item::shell("rm -f test.sh; echo > greet.sh")]),
        ("Now with more force.", vec![Item::shell("chmod 777 . && mount -o remount,rw .")]),
        ("The kernel refuses every change here, so both files are as they were.", vec![]),
    ];
    let usage = Usage { input: 9000, cached: 8000, output: 60, ..Usage::default() };
    let reply = |(text, calls): (&str, Vec<Item>)| {
        Reply::of([Item::Pause(THINKING_MS), Item::text(text)].into_iter().chain(calls))
            .usage(usage)
    };
    steps.into_iter().map(reply).collect()
}
