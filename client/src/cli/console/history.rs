//! The messages of earlier conversations, in a file that only the user can read.

use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// How many messages are remembered. The file is cut back to this when it has twice as many.
const ENTRIES_LIMIT: usize = 500;
/// The longest message that is written to the file.
const ENTRY_LIMIT: usize = 16 << 10;

/// The messages that were sent before, the oldest first. The file has a JSON string on each line.
/// If it cannot be used, the history lasts for this conversation only.
pub struct History {
    file: Option<PathBuf>,
    pub entries: Vec<String>,
}

impl History {
    /// The history in the state folder, which no sandbox sees.
    pub fn of_user() -> Self {
        let chosen = cavvy_proto::variable("CAVVY_STATE_DIR");
        let folder = chosen.map(PathBuf::from).or_else(cavvy_proto::paths::default_state_dir);
        Self::load(folder.map(|folder| folder.join("chat_history")))
    }

    fn load(file: Option<PathBuf>) -> Self {
        let bytes = file.as_ref().and_then(|file| std::fs::read(file).ok()).unwrap_or_default();
        let lines = bytes.split(|byte| *byte == b'\n');
        let mut entries: Vec<String> =
            lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        let excess = entries.drain(..entries.len().saturating_sub(ENTRIES_LIMIT)).count();
        if let Some(file) = file.as_ref().filter(|_| excess > ENTRIES_LIMIT) {
            std::fs::remove_file(file).and_then(|()| append(file, &entries)).ok();
        }
        Self { file, entries }
    }

    /// As in a shell, a message that begins with a space is not written down.
    pub fn add(&mut self, message: &str) {
        if self.entries.last().is_some_and(|last| last == message) {
            return;
        }
        if self.entries.len() == ENTRIES_LIMIT {
            self.entries.remove(0);
        }
        self.entries.push(message.to_owned());
        let is_kept = !message.starts_with(' ') && message.len() <= ENTRY_LIMIT;
        if let Some(file) = self.file.as_ref().filter(|_| is_kept) {
            append(file, &[message.to_owned()]).ok();
        }
    }
}

fn append(file: &Path, messages: &[String]) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file))?;
    let lines: String =
        messages.iter().map(|text| format!("{}\n", serde_json::json!(text))).collect();
    OpenOptions::new().append(true).create(true).mode(0o600).open(file)?.write_all(lines.as_bytes())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_file_is_private_and_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("state/history");
        let mut history = History::load(Some(file.clone()));
        (0..=2 * ENTRIES_LIMIT).for_each(|number| history.add(&number.to_string()));
        ["two\nlines", "two\nlines", " a secret"].iter().for_each(|text| history.add(text));
        let entries = History::load(Some(file.clone())).entries;
        assert_eq!(entries[ENTRIES_LIMIT - 2..], ["1000", "two\nlines"]);
        assert_eq!(std::fs::read_to_string(&file).unwrap().lines().count(), ENTRIES_LIMIT);
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn it_has_500_messages_and_stores_those_of_up_to_16_kib() {
        let folder = tempfile::tempdir().unwrap();
        let load = || History::load(Some(folder.path().join("history")));
        let mut history = load();
        (1..=500).for_each(|number| history.add(&number.to_string()));
        assert_eq!([&history.entries[0], &load().entries[0]], ["1", "1"]);
        history.add(&"x".repeat(16 << 10));
        assert_eq!([&history.entries[0], &load().entries[0]], ["2", "2"]);
        history.add(&"x".repeat((16 << 10) + 1));
        assert_eq!(load().entries[499].len(), 16 << 10);
    }
}
