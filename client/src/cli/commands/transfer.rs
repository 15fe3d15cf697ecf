//! Moves a session into a file, and out of one.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use tempfile::NamedTempFile;

use super::Context;
use crate::exit::Failure;
use crate::input;
use crate::terminal::escape;
use crate::terminal::screen::{Stream, Style};
use crate::view::json::{self, Object};
use crate::view::{self, words};

pub(super) async fn export(
    session: String,
    file: PathBuf,
    context: Context<'_>,
) -> Result<(), Failure> {
    if input::is_dash(&file) {
        return export_to_stdout(&session, context).await;
    }
    let cannot = |error: io::Error| format!("cannot write {}: {error}", file.display());
    let failed = |error| Failure::failed("WRITE_FAILED", cannot(error));
    let mut draft = AtomicFile::beside(&file).map_err(|error| Failure::invalid(cannot(error)))?;
    let client = context.client().await?;
    let session = client.session(&session).await?.id;
    let mut chunks = client.export(&session).await?;
    let mut size = 0;
    while let Some(chunk) = chunks.try_next().await.map_err(Failure::after_start)? {
        draft.file.write_all(&chunk).map_err(failed)?;
        size += chunk.len() as u64;
    }
    draft.commit().map_err(failed)?;
    let name = file.to_string_lossy();
    let object = Object::of_type("exported")
        .with("session", &session)
        .with("file", &name)
        .with("bytes", size);
    let sentence = format!("Exported session {session} to {name} ({}).", words::bytes(size));
    view::outcome(object, &sentence, &mut context.terminal.screen);
    Ok(())
}

async fn export_to_stdout(session: &str, context: Context<'_>) -> Result<(), Failure> {
    let setup = context.terminal.screen.setup;
    if setup.out_terminal || setup.json {
        return Err(Failure::invalid(
            "an export is binary, so it cannot go to a terminal or into --json output; name a file",
        ));
    }
    let mut chunks = context.client().await?.export(session).await?;
    while let Some(chunk) = chunks.try_next().await.map_err(Failure::after_start)? {
        context.terminal.screen.raw(Stream::Out, &chunk);
        context.terminal.flush().await?;
    }
    Ok(())
}

pub(super) async fn import(
    file: PathBuf,
    workdir: Option<PathBuf>,
    runner: Option<String>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let workdir = input::workdir(workdir.as_deref())?;
    let file = input::open(&file).await?;
    let session =
        context.client().await?.import_on(&runner.unwrap_or_default(), &workdir, file).await?;
    let screen = &mut context.terminal.screen;
    if !screen.setup.json {
        let turns = words::count(session.turns as usize, "turn");
        let line = format!("Imported {turns}. The session goes on in {workdir}.");
        screen.note(&[(Style::Dim, &escape::name(&line))]);
    }
    view::outcome(json::session(&session), &session.id, screen);
    Ok(())
}

/// A private file that takes another's place once it is whole, and is removed otherwise.
pub(super) struct AtomicFile {
    pub file: NamedTempFile,
    target: PathBuf,
}

impl AtomicFile {
    pub fn beside(path: &Path) -> io::Result<Self> {
        // A rename would replace a link or a device itself, such as `/dev/stdout`.
        let target = match path.metadata() {
            Ok(metadata) if metadata.is_file() => path.canonicalize()?,
            Ok(_) => {
                return Err(io::Error::other("it is not a regular file; name one, or use `-`"));
            }
            Err(_) => std::path::absolute(path)?,
        };
        let folder = target.parent().unwrap_or(&target);
        let file = tempfile::Builder::new().prefix(".cavvy-export-").tempfile_in(folder);
        // The temporary name in tempfile's message would confuse the user.
        Ok(Self { file: file.map_err(|error| error.kind())?, target })
    }

    pub fn commit(self) -> io::Result<()> {
        self.file.as_file().sync_all()?;
        self.file.persist(&self.target)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn an_export_replaces_its_target_only_when_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("session.cavvy");
        fs::write(&path, "old").unwrap();
        let draft = || {
            let mut draft = AtomicFile::beside(&path).unwrap();
            draft.file.write_all(b"new").unwrap();
            draft
        };
        drop(draft());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        draft().commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert!(AtomicFile::beside(folder.path()).is_err());
    }
}
