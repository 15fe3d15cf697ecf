//! The runtime of the built-in harness: an agent loop that runs inside a sandbox.
//!
//! It is trusted no more than any other runtime. It reads [`Settings`] from a file, takes an
//! [`Order`] from each line of its standard input, and prints an [`Event`] on each line of its
//! standard output. A program that holds it must call [`serve_if_agent`] early in `main`.

mod agent;
mod compaction;
mod gateway;
mod model;
mod protocol;
mod tools;
mod transcript;

use std::ffi::OsString;
use std::io::Write;

use tokio::io::{AsyncBufReadExt, BufReader};

use self::agent::Agent;
pub use self::protocol::{Event, Order, Server, Settings, VERSION};
pub use self::tools::TOOLS;
use self::transcript::Transcript;
pub use self::transcript::file_name;

/// The first argument that selects the agent. The second is the file with its settings.
pub const ROLE: &str = "--as-agent";

/// If this process was started as the agent, acts as it and never returns.
pub fn serve_if_agent() {
    let mut arguments = std::env::args_os().skip(1);
    if arguments.next().is_some_and(|first| first == ROLE) {
        if let Err(error) = start(arguments.next().unwrap_or_default()) {
            eprintln!("{error}");
            std::process::exit(1);
        }
        std::process::exit(0);
    }
}

fn start(settings: OsString) -> Result<(), String> {
    let text = std::fs::read(&settings)
        .map_err(|error| format!("cannot read {}: {error}", settings.display()))?;
    let settings = Settings::parse(&text)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| format!("cannot start: {error}"))?;
    let outcome = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    outcome
}

async fn serve(settings: Settings) -> Result<(), String> {
    let transcript = match &settings.conversation {
        Some(id) => Transcript::open(&settings.folder, id)?,
        None => Some(Transcript::create(&settings.folder)?),
    };
    let Some(transcript) = transcript else {
        print(Event::MissingConversation);
        return Ok(());
    };
    print(Event::Conversation { id: transcript.id().into() });
    let mut agent = Agent::start(settings, transcript).await?;
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        let order = serde_json::from_str(&line);
        let outcome = match order.map_err(|error| format!("that is no order: {error}"))? {
            Order::Prompt { text, images } => agent.answer(text, images, &mut print).await,
            Order::Compact => agent.compact(&mut print).await,
        };
        print(Event::Finished { error: outcome.err() });
    }
    Ok(())
}

/// Blocks while the daemon is behind, which holds the model's stream back too.
fn print(event: Event) {
    let mut line = serde_json::to_vec(&event).expect("an event is plain data");
    line.push(b'\n');
    if std::io::stdout().write_all(&line).is_err() {
        // The daemon no longer listens, so nothing more may be done.
        std::process::exit(1);
    }
}
