//! A session's conversation as it was after each of its turns, for a rewind.
//!
//! `N.json` describes the end of turn N, and names the blocks of each file. A block is stored once,
//! under its digest. Runtimes append to their files or change pages of a database in place, so
//! blocks of a fixed size are enough for a turn to add little more than what it changed.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};

use super::checkpoint;
use super::memory::digest;
use crate::dir_tree;
use crate::journal::Conversation;
use crate::state::{empty_folder, private_folder};

const BLOCK_BYTES: u64 = 32 << 10;
/// The oldest turns go when a session has more. The latest always stays.
const MAX_TURNS: usize = 200;
/// They take up to 256 MiB.
const MAX_BLOCKS: usize = 8192;

/// The folder of one session's earlier conversations. Its methods may block.
pub struct Earlier(pub PathBuf);

/// A conversation between two turns. The default is that of a new session.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved {
    pub conversation: Option<Conversation>,
    /// What the next turn was to be told.
    pub note: String,
    /// How many memos the session had.
    pub memos: usize,
    /// Each file's path and blocks.
    files: Vec<(OsString, Vec<String>)>,
}

impl Saved {
    pub fn new(conversation: Option<Conversation>, note: String, memos: usize) -> Self {
        Self { conversation, note, memos, files: Vec::new() }
    }
}

impl Earlier {
    /// Keeps the end of a turn. `files` is a copy of the conversation's folder that no agent can write.
    pub fn save(&self, turn: u32, mut saved: Saved, files: Option<&Path>) -> io::Result<()> {
        private_folder(&self.blocks())?;
        if let Some(folder) = files {
            for file in dir_tree::files(folder) {
                let (name, size) = file?;
                let file = File::open(folder.join(&name))?;
                let blocks = (0..size.div_ceil(BLOCK_BYTES)).map(|_| self.add_block(&file));
                saved.files.push((name.into(), blocks.collect::<Result<_, _>>()?));
            }
        }
        self.write(&self.description(turn), &serde_json::to_vec(&saved)?)
    }

    /// Gives nothing if that turn's conversation is not kept.
    pub fn read(&self, turn: u32) -> Option<Saved> {
        serde_json::from_slice(&fs::read(self.description(turn)).ok()?).ok()
    }

    /// Puts a saved conversation's files together beside the blocks, and checks them.
    pub fn assemble(&self, saved: &Saved) -> io::Result<()> {
        empty_folder(&self.assembled())?;
        for (name, blocks) in &saved.files {
            let mut file = checkpoint::create(&self.assembled(), name.as_ref())?;
            for block in blocks {
                let bytes = fs::read(self.blocks().join(block))?;
                if digest(&bytes) != *block {
                    return Err(io::Error::other("its copy is damaged"));
                }
                file.write_all(&bytes)?;
            }
        }
        Ok(())
    }

    /// Puts what was assembled in the place of `live`, in one step. The runtime must be gone.
    pub fn install(&self, live: &Path) -> io::Result<()> {
        private_folder(live)?;
        // From here on, the blocks are the only copy of what `live` holds.
        rustix::fs::syncfs(File::open(&self.0)?)?;
        rustix::fs::renameat_with(CWD, self.assembled(), CWD, live, RenameFlags::EXCHANGE)?;
        self.drop_assembled()
    }

    pub fn drop_assembled(&self) -> io::Result<()> {
        dir_tree::remove(&self.assembled())
    }

    /// Removes the oldest turns that are past a limit, and the blocks that only they have.
    pub fn trim(&self) -> io::Result<()> {
        // A rewind that failed may have left this.
        self.drop_assembled()?;
        self.trim_to(MAX_TURNS, MAX_BLOCKS)
    }

    fn trim_to(&self, max_turns: usize, max_blocks: usize) -> io::Result<()> {
        let names = |folder: &Path| -> io::Result<Vec<_>> {
            fs::read_dir(folder)?
                .map(|it| Ok(it?.file_name().to_string_lossy().into_owned()))
                .collect()
        };
        let number = |name: &String| name.strip_suffix(".json")?.parse::<u32>().ok();
        let mut turns: Vec<_> = names(&self.0)?.iter().filter_map(number).collect();
        let blocks = names(&self.blocks())?;
        if turns.len() <= max_turns && blocks.len() <= max_blocks {
            return Ok(());
        }
        turns.sort_unstable();
        let (mut needed, mut is_full) = (HashSet::new(), false);
        for (later, turn) in turns.into_iter().rev().enumerate() {
            let files = self.read(turn).unwrap_or_default().files.into_iter();
            let new: HashSet<_> =
                files.flat_map(|it| it.1).filter(|it| !needed.contains(it)).collect();
            is_full |= later > 0 && (later >= max_turns || needed.len() + new.len() > max_blocks);
            if is_full {
                fs::remove_file(self.description(turn))?;
            } else {
                needed.extend(new);
            }
        }
        let mut unused = blocks.iter().filter(|block| !needed.contains(*block));
        unused.try_for_each(|block| fs::remove_file(self.blocks().join(block)))
    }

    /// Stores the next block of a file, unless it is known, and returns its name.
    fn add_block(&self, file: &File) -> io::Result<String> {
        let bytes = beneath::read_up_to(file, BLOCK_BYTES)?;
        let name = digest(&bytes);
        let path = self.blocks().join(&name);
        // A power cut can leave an empty file.
        if !path.metadata().is_ok_and(|it| it.len() == bytes.len() as u64) {
            self.write(&path, &bytes)?;
        }
        Ok(name)
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let draft = self.0.join("draft");
        fs::write(&draft, bytes).and_then(|()| fs::rename(draft, path))
    }

    fn description(&self, turn: u32) -> PathBuf {
        self.0.join(format!("{turn}.json"))
    }

    fn blocks(&self) -> PathBuf {
        self.0.join("blocks")
    }

    fn assembled(&self) -> PathBuf {
        self.0.join("assembled")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_adds_only_its_blocks_and_the_oldest_turns_go_first() {
        let folder = tempfile::tempdir().unwrap();
        let (earlier, live) = (Earlier(folder.path().join("earlier")), folder.path().join("live"));
        private_folder(&live).unwrap();
        let text = |turn: u8| Vec::from_iter((0..=turn).flat_map(|it| vec![it; 32 << 10]));
        for turn in 0..4 {
            fs::write(live.join("log"), text(turn)).unwrap();
            fs::write(live.join("state"), [turn]).unwrap();
            earlier.save(turn.into(), Saved::default(), Some(&live)).unwrap();
        }
        let kept = |max_turns, max_blocks| {
            earlier.trim_to(max_turns, max_blocks).unwrap();
            let turns = (0..4).filter(|turn| earlier.read(*turn).is_some());
            (Vec::from_iter(turns), fs::read_dir(earlier.blocks()).unwrap().count())
        };
        assert_eq!([kept(4, 8), kept(3, 8)], [(vec![0, 1, 2, 3], 8), (vec![1, 2, 3], 7)]);
        earlier.assemble(&earlier.read(1).unwrap()).unwrap();
        earlier.install(&live).unwrap();
        assert!(fs::read(live.join("log")).unwrap() == text(1));
        assert_eq!([kept(3, 6), kept(3, 1)], [(vec![2, 3], 6), (vec![3], 5)]);

        fs::write(earlier.blocks().join(digest(&[3])), [4]).unwrap();
        assert!(earlier.assemble(&earlier.read(3).unwrap()).is_err());
    }
}
