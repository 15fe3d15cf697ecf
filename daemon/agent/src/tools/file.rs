//! Opening, reading and saving files, and the `write` tool.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::io::Errno;
use serde::Deserialize;

/// A file with a zero byte in this much of its beginning is taken for binary.
const SNIFFED: usize = 64 << 10;
/// The most of one line that is held in memory, and so searched.
const MAX_HELD_LINE: u64 = 16 << 20;
/// The most names of a folder that are compared with one that does not exist.
const MAX_COMPARED: usize = 2000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    path: String,
    content: String,
}

pub(super) fn write(Input { path, content }: Input, workdir: &Path) -> Result<String, String> {
    let full = workdir.join(&path);
    let existed = full.exists();
    let saved = full
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| save(&full, content.as_bytes()));
    saved.map_err(|error| format!("Cannot write {path}: {error}."))?;
    Ok(format!(
        "{} {path}, with {} bytes.",
        if existed { "Replaced" } else { "Created" },
        content.len()
    ))
}

/// Opens a regular file. A FIFO would wait for its other end, and a device may have no end.
pub(super) fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let irregular = || io::Error::other("it is not a regular file");
    let file = match options
        .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed())
        .open(path)
    {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) => return Err(irregular()),
        file => file?,
    };
    if file.metadata()?.is_file() { Ok(file) } else { Err(irregular()) }
}

/// Writes in place, which keeps the file's mode and its links, and puts no other name beside it.
pub(super) fn save(path: &Path, content: &[u8]) -> io::Result<()> {
    let file = open(path, OpenOptions::new().write(true).create(true).truncate(false))?;
    // A full disk must show before any of the old content is lost.
    if let Err(full @ (Errno::NOSPC | Errno::DQUOT)) =
        fallocate(&file, FallocateFlags::KEEP_SIZE, 0, content.len() as u64)
    {
        return Err(full.into());
    }
    file.write_all_at(content, 0)?;
    file.set_len(content.len() as u64)
}

/// Says why a file cannot be used, with a similar name if it does not exist.
pub(super) fn explain(verb: &str, path: &str, workdir: &Path, error: &io::Error) -> String {
    let similar = || {
        let wanted = Path::new(path).file_name()?.to_str()?;
        let entries =
            std::fs::read_dir(workdir.join(path).parent()?).ok()?.flatten().take(MAX_COMPARED);
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let distance =
            |name: &str| strsim::damerau_levenshtein(&wanted.to_lowercase(), &name.to_lowercase());
        let (distance, name) =
            names.filter(|name| name != wanted).map(|name| (distance(&name), name)).min()?;
        (distance <= wanted.len() / 3)
            .then(|| format!(" Did you mean {}?", Path::new(path).with_file_name(name).display()))
    };
    let hint = (error.kind() == io::ErrorKind::NotFound).then(similar).flatten();
    format!("Cannot {verb} {path}: {error}.{}", hint.unwrap_or_default())
}

/// The lines of a text file of any size.
pub(super) struct Lines {
    reader: BufReader<File>,
    line: Vec<u8>,
}

impl Lines {
    /// Nothing, if the file is binary.
    pub(super) fn open(path: &Path) -> io::Result<Option<Self>> {
        let mut reader =
            BufReader::with_capacity(SNIFFED, open(path, OpenOptions::new().read(true))?);
        let is_text = memchr::memchr(0, reader.fill_buf()?).is_none();
        Ok(is_text.then_some(Self { reader, line: Vec::new() }))
    }

    /// The next line, without its end.
    pub(super) fn next(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        let length = (&mut self.reader).take(MAX_HELD_LINE).read_until(b'\n', &mut self.line)?;
        if self.line.pop_if(|byte| *byte == b'\n').is_some() {
            self.line.pop_if(|byte| *byte == b'\r');
        } else {
            self.reader.skip_until(b'\n')?;
        }
        Ok((length > 0).then_some(&self.line))
    }
}
