//! `cavvy cat`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use futures_util::TryStreamExt;

use super::{Context, latest, paths};
use crate::args::SessionArg;
use crate::exit::Failure;
use crate::terminal::escape::{self, Decoder};
use crate::terminal::screen::{Stream, Style};

pub(super) async fn run(
    session: SessionArg,
    path: PathBuf,
    context: Context<'_>,
) -> Result<(), Failure> {
    let setup = context.terminal.screen.setup;
    if setup.json {
        return Err(Failure::invalid("cat prints a file's own bytes; leave out --json"));
    }
    let client = context.client().await?;
    let found = client.session(&session.id).await?;
    let path =
        paths::from_workdir(&[path], latest::workdir(&found).as_ref(), session.workdir.as_deref())?
            .concat();
    let mut pieces = client.read_file(&found.id, OsStr::from_bytes(&path).as_ref()).await?;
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
