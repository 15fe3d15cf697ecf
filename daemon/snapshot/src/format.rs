//! The stored form of trees and blobs.
//!
//! A root is a chunk with `cavvy`, the format's number and a [`RootChunk`]. A tree's root names pages, and a page is a
//! run of [`TreeEntry`]. Entries are in the order of their paths' components, so a folder comes just before all that it
//! holds. A file is cut into chunks of the largest size. The encoding is postcard.
//!
//! A blob is cut where its content says, so that an insertion leaves the other chunks as they were. Its root names
//! pages, which hold the names of its chunks and nothing else. Such a root has format 2. Format 1 cut blobs like files.

use std::ops::RangeInclusive;

use bytes::Bytes;
use cavvy_beneath::paths::{ancestors, as_path, split};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::store::{Batch, MAX_CHUNK_BYTES};
use crate::{Error, Name, Store};

/// The most files, links and folders in a tree.
pub const MAX_ENTRIES: usize = 1_000_000;
/// The largest file or blob. The names of its chunks fit in a page.
pub const MAX_FILE_BYTES: u64 = 4 << 30;
pub const MAX_TREE_BYTES: u64 = 8 << 30;
const MAX_PAGES_BYTES: usize = 256 << 20;
/// With this, the names of all pages fit in a root.
const MIN_PAGE_BYTES: usize = 32 << 10;
const MAX_PATH_BYTES: usize = 4000;
const MAX_TARGET_BYTES: usize = 4095;
const MAX_DEPTH: usize = 256;
/// Only the last chunk of a blob is smaller.
pub const MIN_BLOB_CHUNK_BYTES: usize = 2 << 10;
/// How many names a blob's page has. With the least, the pages of the largest blob fit in a root.
const BLOB_PAGE_NAMES: RangeInclusive<usize> = 160..=1024;
const MAGIC: &[u8] = b"cavvy";
const FORMAT: u8 = 2;

/// The chunk whose name stands for a whole tree or blob.
#[derive(Serialize, Deserialize)]
pub enum RootChunk {
    Tree {
        pages: Vec<Name>,
    },
    /// It is only read.
    FixedBlob {
        size: u64,
        chunks: Vec<Name>,
    },
    Blob {
        size: u64,
        pages: Vec<Name>,
    },
}

/// One path of a tree, and what is there.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TreeEntry {
    pub path: Vec<u8>,
    pub node: Node,
}

/// A folder, file or link in a tree.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Node {
    Folder,
    /// `whole` is the hash of all its bytes, unless that is the name of its one chunk.
    File {
        executable: bool,
        size: u64,
        chunks: Vec<Name>,
        whole: Option<Name>,
    },
    Link {
        target: Vec<u8>,
    },
}

impl RootChunk {
    pub async fn read(store: &impl Store, name: Name) -> Result<RootChunk, Error> {
        RootChunk::decode(&store.get(name).await?)
    }

    pub fn decode(chunk: &[u8]) -> Result<RootChunk, Error> {
        let root = match chunk.strip_prefix(MAGIC) {
            Some([1..=FORMAT, rest @ ..]) => postcard::from_bytes(rest).ok(),
            Some([format, ..]) if *format > FORMAT => return Err(Error::NewerFormat(*format)),
            Some(_) | None => None,
        };
        let is_sound = |root: &RootChunk| match root {
            RootChunk::Tree { .. } => true,
            RootChunk::FixedBlob { size, chunks } => fits(*size, chunks),
            RootChunk::Blob { size, pages } => {
                *size <= MAX_FILE_BYTES
                    && pages.len() <= most_chunks(*size).div_ceil(*BLOB_PAGE_NAMES.start())
            }
        };
        root.filter(is_sound).ok_or_else(|| Error::malformed("its name is not that of a root"))
    }

    /// Stores the root, after all that it names.
    pub async fn write(&self, store: &impl Store) -> Result<Name, Error> {
        // Clients that know only format 1 can still read every tree.
        let format = match self {
            RootChunk::Tree { .. } | RootChunk::FixedBlob { .. } => 1,
            RootChunk::Blob { .. } => 2,
        };
        let chunk = Bytes::from([MAGIC, &[format], &encode(self)].concat());
        let name = Name::of(&chunk);
        Batch { chunks: vec![(name, chunk)], bytes: 0 }.offer(store).await?;
        Ok(name)
    }

    pub fn pages(self) -> Result<Vec<Name>, Error> {
        match self {
            RootChunk::Tree { pages } => Ok(pages),
            RootChunk::FixedBlob { .. } | RootChunk::Blob { .. } => {
                Err(Error::malformed("it is a blob"))
            }
        }
    }
}

impl TreeEntry {
    pub fn chunks(&self) -> &[Name] {
        match &self.node {
            Node::File { chunks, .. } => chunks,
            Node::Folder | Node::Link { .. } => &[],
        }
    }
}

/// Decodes a tree's pages in their order, and refuses entries that are unsafe, out of order or past a limit.
#[derive(Default)]
pub struct PageReader {
    last: Vec<u8>,
    /// The folders that the next entry may be in, from the top.
    open: Vec<Vec<u8>>,
    entries: usize,
    bytes: u64,
    pages_bytes: usize,
}

impl PageReader {
    pub fn page(&mut self, mut page: &[u8]) -> Result<Vec<TreeEntry>, Error> {
        self.pages_bytes += page.len();
        let mut entries = Vec::new();
        while !page.is_empty() {
            let entry;
            (entry, page) = postcard::take_from_bytes(page)
                .map_err(|_| Error::malformed("its list of files cannot be read"))?;
            self.admit(&entry)?;
            entries.push(entry);
        }
        Ok(entries)
    }

    /// As [`Self::page`], if the page before it has not been read. The folders that it begins in are taken on trust.
    pub fn later_page(&mut self, page: &[u8]) -> Result<Vec<TreeEntry>, Error> {
        if let Ok((TreeEntry { path, .. }, _)) = postcard::take_from_bytes(page) {
            self.open = ancestors(&path).take(MAX_DEPTH).map(<[u8]>::to_vec).collect();
        }
        self.page(page)
    }

    fn admit(&mut self, TreeEntry { path, node }: &TreeEntry) -> Result<(), Error> {
        let refuse = |why: &str| {
            let shown = as_path(&path[..path.len().min(200)]);
            Err(Error::malformed(format!("{shown:?} {why}")))
        };
        if !is_allowed(path) {
            return refuse("is not an allowed path");
        }
        if as_path(path) <= as_path(&self.last) {
            return refuse("is repeated or out of order");
        }
        let parent = split(path).0;
        while self.open.pop_if(|folder| folder != parent).is_some() {}
        if self.open.is_empty() && !parent.is_empty() {
            return refuse("is not in a folder");
        }
        match node {
            Node::Folder => self.open.push(path.clone()),
            Node::File { size, chunks, whole, .. } => {
                if !fits(*size, chunks) || whole.is_some() == (chunks.len() == 1) {
                    return refuse("has the wrong chunks for its size");
                }
                self.bytes += size;
            }
            Node::Link { target } => {
                if !(1..=MAX_TARGET_BYTES).contains(&target.len()) || target.contains(&0) {
                    return refuse("has no valid target");
                }
            }
        }
        self.last.clone_from(path);
        self.entries += 1;
        let is_within = self.entries <= MAX_ENTRIES
            && self.bytes <= MAX_TREE_BYTES
            && self.pages_bytes <= MAX_PAGES_BYTES;
        if is_within { Ok(()) } else { Err(too_large()) }
    }
}

pub async fn read_tree(store: &impl Store, tree: Name) -> Result<Vec<TreeEntry>, Error> {
    let mut pages = store.get_all(RootChunk::read(store, tree).await?.pages()?);
    let (mut reader, mut entries) = (PageReader::default(), Vec::new());
    while let Some(page) = pages.try_next().await? {
        entries.extend(reader.page(&page)?);
    }
    Ok(entries)
}

/// Sorts entries into pages. Where a page ends depends on a path, so one change leaves the other pages as they were.
pub fn paginate(mut entries: Vec<TreeEntry>) -> Result<Vec<Bytes>, Error> {
    entries.sort_unstable_by(|a, b| as_path(&a.path).cmp(as_path(&b.path)));
    let (mut reader, mut pages, mut page) = (PageReader::default(), Vec::new(), Vec::new());
    for entry in &entries {
        let bytes = encode(entry);
        reader.pages_bytes += bytes.len();
        reader.admit(entry)?;
        if page.len() + bytes.len() > MAX_CHUNK_BYTES
            || (page.len() >= MIN_PAGE_BYTES && Name::of(&entry.path).0[0] == 0)
        {
            pages.push(std::mem::take(&mut page).into());
        }
        page.extend(bytes);
    }
    pages.extend((!page.is_empty()).then(|| page.into()));
    Ok(pages)
}

/// Sorts a blob's chunks into pages. Where a page ends depends on a name, so one change leaves most as they were.
pub fn paginate_blob(chunks: &[Name]) -> Vec<Bytes> {
    let (mut pages, mut page) = (Vec::new(), Vec::new());
    for name in chunks {
        page.extend(name.0);
        let count = page.len() / size_of::<Name>();
        if count == *BLOB_PAGE_NAMES.end() || (BLOB_PAGE_NAMES.contains(&count) && name.0[0] < 4) {
            pages.push(std::mem::take(&mut page).into());
        }
    }
    pages.extend((!page.is_empty()).then(|| page.into()));
    pages
}

/// The chunks that the pages of a blob of this size name.
pub async fn blob_chunks(
    store: &impl Store,
    size: u64,
    pages: Vec<Name>,
) -> Result<Vec<Name>, Error> {
    let (mut pages, mut chunks) = (store.get_all(pages), Vec::new());
    while let Some(page) = pages.try_next().await? {
        let (names, rest) = page.as_chunks();
        chunks.extend(names.iter().copied().map(Name));
        if !rest.is_empty() || chunks.len() > most_chunks(size) {
            return Err(Error::malformed("its list of chunks does not fit its size"));
        }
    }
    Ok(chunks)
}

fn most_chunks(size: u64) -> usize {
    size.div_ceil(MIN_BLOB_CHUNK_BYTES as u64) as usize
}

/// Whether a path stays inside its folder and outside `.git`, as any file system may spell that.
pub fn is_allowed(path: &[u8]) -> bool {
    let is_plain = |name: &[u8]| {
        let end = name.iter().rposition(|byte| !b". ".contains(byte)).map_or(0, |last| last + 1);
        let is_git = [&b".git"[..], b"git~1"].iter().any(|it| name[..end].eq_ignore_ascii_case(it));
        !matches!(name, b"" | b"." | b"..") && name.len() <= 255 && !name.contains(&0) && !is_git
    };
    let mut names = path.split(|&byte| byte == b'/');
    path.len() <= MAX_PATH_BYTES && names.clone().count() <= MAX_DEPTH && names.all(is_plain)
}

/// Refuses a chunk that is not as long as one at this place in `size` bytes has to be.
pub fn check_length(chunk: &[u8], size: u64, index: usize) -> Result<(), Error> {
    let left = size.saturating_sub((index * MAX_CHUNK_BYTES) as u64);
    if chunk.len() as u64 == left.min(MAX_CHUNK_BYTES as u64) {
        return Ok(());
    }
    Err(Error::malformed("a chunk does not have the size that its file needs"))
}

pub fn too_large() -> Error {
    Error::TooLarge(format!(
        "an upload holds at most {MAX_ENTRIES} files and {} GiB, {} GiB in one file and {} MiB of \
         names; use a smaller folder, or list more in .gitignore",
        MAX_TREE_BYTES >> 30,
        MAX_FILE_BYTES >> 30,
        MAX_PAGES_BYTES >> 20
    ))
}

fn fits(size: u64, chunks: &[Name]) -> bool {
    size <= MAX_FILE_BYTES && size.div_ceil(MAX_CHUNK_BYTES as u64) == chunks.len() as u64
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types have an encoding")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(size: u64, chunks: usize) -> Node {
        let whole = (chunks != 1).then(|| Name::of(b""));
        Node::File { executable: false, size, chunks: vec![Name::of(b"x"); chunks], whole }
    }

    fn read(entries: &[(&str, Node)]) -> Result<usize, String> {
        let entry = |(path, node): &(&str, Node)| {
            encode(&TreeEntry { path: path.as_bytes().to_vec(), node: node.clone() })
        };
        let page: Vec<_> = entries.iter().flat_map(entry).collect();
        PageReader::default().page(&page).map(|all| all.len()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_tree_holds_only_plain_paths_in_real_folders() {
        let link = |target: &str| Node::Link { target: target.into() };
        let sound =
            [("a", Node::Folder), ("a/b", file(1, 1)), ("a.b", link("/")), ("z.git", file(0, 0))];
        assert_eq!(read(&sound), Ok(4));
        let refused = |entries: &[(&str, Node)], why: &str| {
            let error = read(entries).unwrap_err();
            assert!(error.contains(why), "{error}");
        };
        let long = "x".repeat(256);
        let deep = ["d"; MAX_DEPTH + 1].join("/");
        for path in ["", "..", "/a", "a/", "./a", "a/../b", "a\0", &long, &deep] {
            refused(&[(path, file(1, 1))], "not an allowed path");
        }
        for path in [".git", ".GiT", "a/.git", ".git. ", "GIT~1"] {
            refused(&[(path, Node::Folder)], "not an allowed path");
        }
        refused(&[("a", file(1, 1)), ("a", link("b"))], "repeated");
        refused(&[("b", file(1, 1)), ("a", file(1, 1))], "out of order");
        refused(&[("a", link("b")), ("a/b", file(1, 1))], "not in a folder");
        refused(&[("a", Node::Folder), ("b/c", file(1, 1))], "not in a folder");
        refused(&[("a", file(1, 2))], "wrong chunks");
        refused(&[("a", link(""))], "no valid target");
        let huge = || file(MAX_FILE_BYTES, 8192);
        assert_eq!(read(&[("a", huge()), ("b", huge())]), Ok(2));
        refused(&[("a", huge()), ("b", huge()), ("c", file(1, 1))], "at most");
    }

    #[test]
    fn each_limit_of_a_tree_may_be_reached_but_not_passed() {
        for past in [0, 1] {
            let takes = |mut reader: PageReader, name: &str, node| {
                reader.page(&encode(&TreeEntry { path: name.into(), node })).is_ok()
            };
            let (new, link) = (PageReader::default, Node::Link { target: vec![b'x'; 4095 + past] });
            // The entry of the folder `a` takes 3 bytes.
            let taken = [
                takes(PageReader { entries: 999_999 + past, ..new() }, "a", Node::Folder),
                takes(
                    PageReader { pages_bytes: (256 << 20) - 3 + past, ..new() },
                    "a",
                    Node::Folder,
                ),
                takes(PageReader { bytes: (8 << 30) - 1 + past as u64, ..new() }, "a", file(1, 1)),
                takes(new(), "a", file((4 << 30) + past as u64, 8192 + past)),
                takes(new(), "a", link),
                takes(new(), &"a".repeat(255 + past), Node::Folder),
            ];
            assert_eq!(taken, [past == 0; 6]);
        }
    }

    #[test]
    fn one_more_file_changes_few_pages() {
        let entry = |n: u32| TreeEntry { path: format!("file-{n:06}").into(), node: file(1, 1) };
        let before = paginate((1..20_000).map(entry).collect()).unwrap();
        let after = paginate((0..20_000).map(entry).collect()).unwrap();
        assert!(before.len() > 10);
        assert!(after.iter().filter(|page| !before.contains(page)).count() <= 2);
    }

    #[test]
    fn a_newer_format_is_named() {
        assert!(matches!(RootChunk::decode(b"cavvy\x01\0\0"), Ok(RootChunk::Tree { .. })));
        assert!(matches!(RootChunk::decode(b"cavvy\x03\0\0"), Err(Error::NewerFormat(3))));
        assert!(matches!(RootChunk::decode(b"other"), Err(Error::Malformed(_))));
    }
}
