//! Serves a script from a file, for clients that are not written in Rust.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cavvy_tests::model::{Model, Reply};
use clap::Parser;

/// Serves OpenAI Responses, Chat Completions and Anthropic Messages on loopback until it is
/// killed. The first line of output is the base URL.
#[derive(Parser)]
struct Arguments {
    /// A JSON list of replies, such as [{"items": [{"shell": "ls"}]}, {"items": [{"text": "ok"}]}]
    script: PathBuf,
    /// Write each model call to this file as a line of JSON, before it is answered
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Start the script again when it ends
    #[arg(long)]
    repeat: bool,
}

fn main() -> Result<()> {
    let Arguments { script, record, repeat } = Arguments::parse();
    let replies = std::fs::read(&script)
        .map_err(anyhow::Error::from)
        .and_then(|bytes| Ok(serde_json::from_slice::<Vec<Reply>>(&bytes)?))
        .with_context(|| format!("cannot read the script {}", script.display()))?;
    let mut record = record.map(File::create).transpose().context("cannot create the record")?;
    let limit = if repeat { usize::MAX } else { replies.len() };
    let mut replies = replies.into_iter().cycle().take(limit);

    let model = Model::start();
    model.respond(move |request| {
        let line = format!("{}\n", serde_json::json!(request));
        match record.as_mut().map(|file| file.write_all(line.as_bytes())) {
            Some(Err(error)) => Reply::error(500, format!("cannot record the request: {error}")),
            _ => replies.next().unwrap_or_else(Reply::exhausted),
        }
    });
    println!("{}", model.url());
    loop {
        std::thread::park();
    }
}
