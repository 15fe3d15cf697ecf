//! A whole patch, from which `git apply` makes the tree. It is written in pieces, as fast as it is read.

use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cavvy_beneath::paths::{as_path, join};
use flate2::Compression;
use flate2::read::ZlibEncoder;
use gix_hash::ObjectId;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::contents::Contents;
use crate::credentials::DiffFilter;
use crate::diff::{self, MAX_SIDE_BYTES};
use crate::net_edits::{Delta, Side};
use crate::store::{Store, TransientLease};
use crate::{ChangeKind, Error, RepositoryLayout, Secrets, Shared};

const PIECE_BYTES: usize = 256 << 10;
/// With this many pieces unread, the writer waits.
const QUEUED_PIECES: usize = 16;
/// A reader that pauses for longer, as a pager does, no longer keeps the store from collecting.
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// How many bytes one line of a binary patch encodes.
const LINE_BYTES: u64 = 52;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A patch that is being written. Dropping it stops that.
pub struct Patch {
    /// `None` marks the end, so that a writer that died is not taken to have finished.
    pieces: mpsc::Receiver<Result<Option<PatchPiece>, Error>>,
}

/// How a [`Patch`] is written.
#[derive(Clone, Debug, Default)]
pub struct PatchOptions {
    pub layout: RepositoryLayout,
    /// Binary and large files get only a line that says that they differ.
    pub text_only: bool,
    /// Each change has its old bytes and then its new ones, in place of a patch.
    pub contents: bool,
}

/// A part of one file's patch. The fields before `bytes` are those of a [`Change`](crate::Change).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PatchPiece {
    pub path: PathBuf,
    pub kind: ChangeKind,
    pub mode: u32,
    pub size: u64,
    /// Under [`PatchOptions::contents`], the mode and the size of the old version.
    pub before: Option<(u32, u64)>,
    /// Empty if only permission bits changed that git does not record.
    pub bytes: Result<Vec<u8>, LeftOut>,
    /// Whether the next piece has more of the same change.
    pub continues: bool,
}

/// Why a file is not in a patch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeftOut {
    Hidden,
    /// One side is neither in the store nor still in its place.
    NotKept,
    /// It is in a `.git`, and git would refuse the whole patch for that.
    InGit,
}

impl LeftOut {
    /// The word that the API uses.
    pub fn as_str(self) -> &'static str {
        match self {
            LeftOut::Hidden => "hidden",
            LeftOut::NotKept => "not_kept",
            LeftOut::InGit => "in_git",
        }
    }
}

impl Patch {
    pub(crate) fn start(
        shared: Arc<Shared>,
        deltas: Vec<Delta>,
        folders: Vec<PathBuf>,
        options: PatchOptions,
    ) -> Result<Patch, Error> {
        let ((sender, pieces), runtime) = (mpsc::channel(QUEUED_PIECES), Handle::current());
        let write = move || {
            let (store, secrets) = (&*shared.store, &shared.hidden.secrets);
            let mut contents = Contents::new(store, &folders);
            contents.follow(&deltas);
            let writer =
                PatchWriter { contents, secrets, credentials: DiffFilter::new(&folders), options };
            let mut queue = Queue { sender, runtime, store, lease: Some(store.transient_lease()) };
            let written = deltas.into_iter().try_for_each(|delta| {
                let path = as_path(&delta.latest().path);
                writer.change(&delta, &mut queue).map_err(Error::io("write the patch of", path))
            });
            // If this fails, nobody is left to tell.
            queue.send(written.map(|()| None)).ok();
        };
        // It waits for a client, so it must not take one of the threads that all blocking work shares.
        let thread = std::thread::Builder::new().name("files-patch".into()).spawn(write);
        thread.map_err(Error::io("start to write a patch of", Path::new(".")))?;
        Ok(Patch { pieces })
    }

    /// The next piece, in the order of the paths. It must not be called after the end or an error.
    pub async fn next(&mut self) -> Result<Option<PatchPiece>, Error> {
        self.pieces.recv().await.ok_or(Error::Stopped)?
    }
}

struct PatchWriter<'a> {
    contents: Contents<'a>,
    secrets: &'a Secrets,
    credentials: DiffFilter,
    options: PatchOptions,
}

/// A side whose contents were found.
struct Version<'a> {
    side: &'a Side,
    /// The side with its path from the repository's top.
    shown: Side,
    body: Body,
}

#[derive(PartialEq)]
enum Body {
    Small(Vec<u8>),
    /// Its blob's name, unless only text is wanted.
    Large(Option<ObjectId>),
}

impl PatchWriter<'_> {
    fn change(&self, delta: &Delta, queue: &mut Queue) -> io::Result<()> {
        let latest = delta.latest();
        let piece = PatchPiece {
            path: as_path(&latest.path).into(),
            kind: delta.kind(),
            mode: latest.entry.mode,
            size: latest.entry.size,
            before: (delta.before.as_ref().filter(|_| self.options.contents))
                .map(|side| (side.entry.mode, side.entry.size)),
            bytes: Ok(Vec::new()),
            continues: false,
        };
        let mut out = Output { queue, piece, bytes: Vec::new() };
        let is_in_git = |side: &Side| {
            side.path.split(|&byte| byte == b'/').any(|name| name.eq_ignore_ascii_case(b".git"))
        };
        if delta.is_secret(self.secrets) || self.credentials.withholds(&self.contents, delta) {
            return out.leave_out(LeftOut::Hidden);
        } else if delta.sides().any(is_in_git) {
            return out.leave_out(LeftOut::InGit);
        } else if self.options.contents {
            return self.both_sides(delta, out);
        }
        let both = delta.before.as_ref().zip(delta.after.as_ref());
        let one_type = both.filter(|(a, b)| a.entry.file_type() == b.entry.file_type());
        if let Some((a, b)) = one_type.filter(|(a, b)| a.entry.same_content(&b.entry)) {
            out.write_all(diff::without_edit(&self.shown(a), &self.shown(b)).as_bytes())?;
            return out.finish();
        }
        let [Ok(old), Ok(new)] = [&delta.before, &delta.after]
            .map(|side| side.as_ref().map(|side| self.find(side).ok_or(())).transpose())
        else {
            return out.leave_out(LeftOut::NotKept);
        };
        match (old.as_ref(), new.as_ref()) {
            (old @ Some(_), new @ Some(_)) if one_type.is_none() => {
                self.edit(old, None, &mut out)?;
                self.edit(None, new, &mut out)?;
            }
            // Without a hash, a file that was only moved or touched looks changed until it is read.
            (Some(a), Some(b)) if a.body == b.body && a.body != Body::Large(None) => {
                if (&a.side.path, a.side.entry.mode) == (&b.side.path, b.side.entry.mode) {
                    return Ok(());
                }
                out.write_all(diff::without_edit(&a.shown, &b.shown).as_bytes())?;
            }
            (old, new) => self.edit(old, new, &mut out)?,
        }
        out.finish()
    }

    fn both_sides(&self, delta: &Delta, mut out: Output) -> io::Result<()> {
        if self.credentials.has_secret(&self.contents, delta) {
            return out.leave_out(LeftOut::Hidden);
        }
        // Of a file that was only moved or given a new mode, one side may be all that can be found.
        let open = |side: &Side| {
            let alike = delta.sides().filter(|other| other.entry.same_content(&side.entry));
            [side].into_iter().chain(alike).find_map(|it| self.contents.open(&it.path, &it.entry))
        };
        let Some(sources) = delta.sides().map(open).collect::<Option<Vec<_>>>() else {
            return out.leave_out(LeftOut::NotKept);
        };
        for mut source in sources {
            io::copy(&mut source, &mut out)?;
        }
        out.finish()
    }

    fn shown(&self, side: &Side) -> Side {
        Side { path: join(&self.options.layout.prefix, &side.path), entry: side.entry }
    }

    fn find<'a>(&self, side: &'a Side) -> Option<Version<'a>> {
        let Side { path, entry } = side;
        let body = if entry.size <= MAX_SIDE_BYTES {
            Body::Small(self.contents.read(path, entry)?)
        } else {
            let source = self.contents.open(path, entry)?;
            let name = (!self.options.text_only).then(|| self.blob_name(source, entry.size));
            Body::Large(name.transpose().ok()?)
        };
        Some(Version { side, shown: self.shown(side), body })
    }

    fn edit(
        &self,
        old: Option<&Version>,
        new: Option<&Version>,
        out: &mut Output,
    ) -> io::Result<()> {
        let (before, after) = (old.map(|it| &it.shown), new.map(|it| &it.shown));
        if let Some((old, new)) = text(old).zip(text(new)) {
            return out.write_all(&diff::of_text(before, after, old, new));
        }
        out.write_all(diff::header(before, after).as_bytes())?;
        if self.options.text_only {
            let (a, b) = (diff::name("a/", before), diff::name("b/", after));
            return writeln!(out, "Binary files {a} and {b} differ");
        }
        writeln!(out, "index {}..{}\nGIT binary patch", self.name(old)?, self.name(new)?)?;
        self.literal(new, out)?;
        // Only `git apply -R` needs the old contents, so large ones are not worth their room.
        if old.is_none_or(|old| matches!(old.body, Body::Small(_))) {
            self.literal(old, out)?;
        }
        Ok(())
    }

    fn name(&self, version: Option<&Version>) -> io::Result<ObjectId> {
        match version.map(|version| &version.body) {
            Some(Body::Small(bytes)) => self.blob_name(&bytes[..], bytes.len() as u64),
            Some(&Body::Large(Some(name))) => Ok(name),
            Some(Body::Large(None)) | None => Ok(ObjectId::null(self.hash())),
        }
    }

    fn hash(&self) -> gix_hash::Kind {
        if self.options.layout.sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 }
    }

    fn blob_name(&self, mut source: impl Read, size: u64) -> io::Result<ObjectId> {
        let mut hashed = gix_hash::io::Write::new(io::sink(), self.hash());
        write!(hashed, "blob {size}\0")?;
        io::copy(&mut source, &mut hashed)?;
        hashed.hash.try_finalize().map_err(|error| io::Error::other(error.to_string()))
    }

    /// Writes contents as git's binary hunk: deflated, in lines of base 85 that begin with their length.
    fn literal(&self, version: Option<&Version>, out: &mut Output) -> io::Result<()> {
        let source: Box<dyn Read> = match version {
            None => Box::new(io::empty()),
            Some(Version { body: Body::Small(bytes), .. }) => Box::new(&bytes[..]),
            Some(Version { body: Body::Large(_), side, .. }) => self
                .contents
                .open(&side.path, &side.entry)
                .ok_or_else(|| io::Error::other("it changed while it was being read"))?,
        };
        writeln!(out, "literal {}", version.map_or(0, |version| version.side.entry.size))?;
        let mut deflated = BufReader::new(ZlibEncoder::new(source, Compression::fast()));
        let mut bytes = Vec::new();
        loop {
            bytes.clear();
            let count = deflated.by_ref().take(LINE_BYTES).read_to_end(&mut bytes)? as u8;
            match count {
                0 => return out.write_all(b"\n"),
                1..=26 => out.write_all(&[b'A' + count - 1])?,
                _ => out.write_all(&[b'a' + count - 27])?,
            }
            bytes.resize(bytes.len().next_multiple_of(4), 0);
            for &group in bytes.as_chunks().0 {
                let number = u32::from_be_bytes(group);
                let digit = |power| BASE_85[(number / 85_u32.pow(power) % 85) as usize];
                out.write_all(&[4, 3, 2, 1, 0].map(digit))?;
            }
            out.write_all(b"\n")?;
        }
    }
}

/// The contents, if they can be compared line by line. They need not be UTF-8.
fn text<'a>(version: Option<&'a Version>) -> Option<&'a [u8]> {
    match version.map(|version| &version.body) {
        None => Some(b""),
        Some(Body::Small(bytes)) if !bytes.contains(&0) => Some(bytes),
        Some(Body::Small(_) | Body::Large(_)) => None,
    }
}

/// Cuts one file's patch into pieces.
struct Output<'a, 's> {
    queue: &'a mut Queue<'s>,
    piece: PatchPiece,
    bytes: Vec<u8>,
}

impl Output<'_, '_> {
    fn finish(self) -> io::Result<()> {
        self.queue.send(Ok(Some(PatchPiece { bytes: Ok(self.bytes), ..self.piece })))
    }

    fn leave_out(self, why: LeftOut) -> io::Result<()> {
        self.queue.send(Ok(Some(PatchPiece { bytes: Err(why), ..self.piece })))
    }
}

impl Write for Output<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() == PIECE_BYTES {
            let bytes = Ok(std::mem::take(&mut self.bytes));
            let piece = PatchPiece { bytes, continues: true, ..self.piece.clone() };
            self.queue.send(Ok(Some(piece)))?;
        }
        let count = bytes.len().min(PIECE_BYTES - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Queue<'a> {
    sender: mpsc::Sender<Result<Option<PatchPiece>, Error>>,
    runtime: Handle,
    store: &'a Store,
    lease: Option<TransientLease<'a>>,
}

impl Queue<'_> {
    fn send(&mut self, item: Result<Option<PatchPiece>, Error>) -> io::Result<()> {
        let room = async { tokio::time::timeout(MAX_PAUSE, self.sender.reserve()).await.is_ok() };
        if self.sender.capacity() == 0 && !self.runtime.block_on(room) {
            self.lease = None;
        }
        self.sender.blocking_send(item).map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.lease.get_or_insert_with(|| self.store.transient_lease());
        Ok(())
    }
}
