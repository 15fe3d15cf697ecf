//! The turns of a codex session, and the provider that fails them as their prompts say.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use cavvy_proto::v1::StopReason::{Cancelled, Done, RuntimeError};

use super::client::{Client, FOREVER, Step};
use crate::model::{HttpError, Item, Model, Reply, Request};

const MARK: &str = "soak:";

#[derive(Debug, Clone, Copy)]
enum Fault {
    None,
    Tool,
    FailOnce,
    CutOnce,
    Refuse,
    Overload,
    Cut,
    FailInMidReply,
    CancelAtOnce,
    CancelInMidReply,
    CancelInATool,
    HangUp,
    KillInMidReply,
    KillInATool,
    KillBetweenTurns,
}

const FAULTS: [Fault; 15] = [
    Fault::None,
    Fault::Tool,
    Fault::FailOnce,
    Fault::CutOnce,
    Fault::Refuse,
    Fault::Overload,
    Fault::Cut,
    Fault::FailInMidReply,
    Fault::CancelAtOnce,
    Fault::CancelInMidReply,
    Fault::CancelInATool,
    Fault::HangUp,
    Fault::KillInMidReply,
    Fault::KillInATool,
    Fault::KillBetweenTurns,
];

/// A prompt at which the model says the word.
pub fn saying(word: &str) -> String {
    prompt(Fault::None, word)
}

/// A prompt at which the model runs a shell line, and then says the word.
pub fn running(line: &str, word: &str) -> String {
    format!("{} {line}", prompt(Fault::Tool, word))
}

fn prompt(fault: Fault, word: &str) -> String {
    format!("{MARK}{fault:?} {word}")
}

pub fn script(model: &Model) {
    let mut asked = HashSet::new();
    model.respond(move |request| {
        let Some((fault, word, line)) = order(request) else { return Reply::exhausted() };
        let is_first = asked.insert(word.to_owned());
        let failure = HttpError { status: 529, message: "Overloaded".into() };
        match fault {
            Fault::Tool if is_first => Reply::shell(line),
            Fault::FailOnce if is_first => Reply::error(503, "Try again").retry_after(0),
            Fault::CutOnce if is_first => Reply::of([Item::Cut]),
            Fault::Refuse => Reply::error(401, "Incorrect API key provided"),
            Fault::Overload => Reply::error(429, "Rate limit reached").retry_after(0),
            Fault::Cut => Reply::of([Item::text(word), Item::Cut]),
            Fault::FailInMidReply => Reply::of([Item::text(word), Item::Fail(failure)]),
            Fault::CancelAtOnce | Fault::CancelInMidReply | Fault::KillInMidReply => {
                Reply::of([Item::text(word), Item::Stall])
            }
            Fault::CancelInATool | Fault::KillInATool if is_first => Reply::shell(FOREVER),
            // codex comes back while its command is still running.
            Fault::CancelInATool | Fault::KillInATool => Reply::of([Item::Stall]),
            _ => Reply::text(word),
        }
    });
}

/// The fault, the word and the shell line in a request's latest prompt.
fn order(request: &Request) -> Option<(Fault, &str, &str)> {
    let items = request.body["input"].as_array()?.iter().rev();
    let mut texts = items.filter_map(|item| item["content"][0]["text"].as_str());
    let mut parts = texts.find_map(|text| text.strip_prefix(MARK))?.splitn(3, ' ');
    let name = parts.next()?;
    let fault = FAULTS.into_iter().find(|fault| format!("{fault:?}") == name)?;
    Some((fault, parts.next()?, parts.next().unwrap_or_default()))
}

pub fn turn<'a>(client: &'a mut Client<'_>) -> Step<'a> {
    Box::pin(async move {
        let fault = FAULTS[client.dice.usize(..FAULTS.len())];
        client.keep = client.dice.u8(..8) != 0;
        client.doing = format!("{fault:?}");
        play(client, fault).await
    })
}

async fn play(client: &mut Client<'_>, fault: Fault) -> Result<()> {
    let word = format!("{:x}", client.dice.u64(..));
    let whole_sandbox = client.dice.bool();
    let text = match fault {
        Fault::Tool => running(&format!("echo {word} > file"), &word),
        _ => prompt(fault, &word),
    };
    if let Fault::KillBetweenTurns = fault {
        // It need not be warm.
        let _ = client.kill("codex", whole_sandbox);
    }
    let mut turn = client.prompt(&text).await?;
    match fault {
        Fault::CancelInMidReply | Fault::KillInMidReply => turn.until_it_says(&word).await?,
        Fault::CancelInATool | Fault::KillInATool => {
            while client.process("sleep").is_none() {
                client.dawdle(200).await;
            }
        }
        Fault::CancelAtOnce => client.dawdle(3).await,
        _ => {}
    }
    let ending = match fault {
        Fault::None | Fault::Tool | Fault::FailOnce | Fault::CutOnce => Done,
        Fault::KillBetweenTurns => {
            // The turn may have begun before the daemon heard of the kill.
            let done = client.finish(&mut turn, &[Done, RuntimeError]).await?;
            ensure!(done.text == word || done.text.starts_with("codex"), "{}", done.text);
            return Ok(());
        }
        Fault::Refuse | Fault::Overload | Fault::Cut | Fault::FailInMidReply => RuntimeError,
        Fault::CancelAtOnce | Fault::CancelInMidReply | Fault::CancelInATool => {
            client.cancel(&turn).await.map(|()| Cancelled)?
        }
        Fault::KillInMidReply | Fault::KillInATool => {
            client.kill("codex", whole_sandbox).map(|()| RuntimeError)?
        }
        Fault::HangUp => {
            client.hang_up();
            turn = client.reattach(turn).await?;
            Done
        }
    };
    let done = client.finish(&mut turn, &[ending]).await?;
    let expected = match fault {
        Fault::Refuse => "401",
        Fault::Overload => "429",
        Fault::Cut => "stream",
        Fault::FailInMidReply => "Overloaded",
        Fault::KillInMidReply | Fault::KillInATool => "codex",
        Fault::CancelAtOnce | Fault::CancelInMidReply | Fault::CancelInATool => "cancel",
        _ => &word,
    };
    ensure!(done.text.contains(expected), "{expected:?} is not in {:?}", done.text);
    let changed = usize::from(matches!(fault, Fault::Tool));
    ensure!(done.files.len() == changed, "it changed {:?}", done.files);
    Ok(())
}
