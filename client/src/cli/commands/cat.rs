//! `cavvy cat`.

use std::path::PathBuf;

use futures_util::TryStreamExt;

use super::Context;
use crate::exit::Failure;
use crate::terminal::escape::{self, Decoder};
use crate::terminal::screen::{Stream, Style};

pub(super) async fn run(
    session: String,
    path: PathBuf,
    context: Context<'_>,
) -> Result<(), Failure> {
    let setup = context.terminal.screen.setup;
    if setup.json {
        return Err(Failure::invalid("cat prints a file's own bytes; leave out --json"));
    }
    let mut pieces = context.client().await?.read_file(&session, &path).await?;
    let (terminal, mut decoder) = (context.terminal, Decoder::default());
    while let Some(piece) = pieces.try_next().await.map_err(Failure::after_start)? {
        // An agent may have written the file, so a terminal gets none of its control characters.
        if setup.out_terminal {
            terminal.screen.write(Stream::Out, Style::Plain, &escape::text(&decoder.push(&piece)));
        } else {
            terminal.screen.raw(Stream::Out, &piece);
        }
        terminal.flush().await?;
    }
    if setup.out_terminal {
        terminal.screen.write(Stream::Out, Style::Plain, decoder.finish());
    }
    Ok(())
}
