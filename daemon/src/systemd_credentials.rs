//! The files that systemd's `LoadCredential=` gives the daemon.

use std::io::Read;
use std::path::{Path, PathBuf};

/// The shipped units load a whole folder as `keys`, and systemd puts this before each file's name.
const FOLDER_PREFIX: &str = "keys_";
const MAX_VALUE: u64 = 16 << 10;

pub fn folder() -> Option<PathBuf> {
    std::env::var_os("CREDENTIALS_DIRECTORY").map(PathBuf::from).filter(|path| path.is_absolute())
}

/// Whether this names a file in the folder, and none elsewhere.
pub fn is_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
}

/// A credential's text, without the blanks around it. The folder is in memory, so this does not
/// block.
pub fn read(name: &str) -> Option<String> {
    read_in(&folder().filter(|_| is_name(name))?, name)
}

fn read_in(folder: &Path, name: &str) -> Option<String> {
    let open = |prefix: &&str| std::fs::File::open(folder.join(format!("{prefix}{name}"))).ok();
    let mut bytes = Vec::new();
    ["", FOLDER_PREFIX].iter().find_map(open)?.take(MAX_VALUE).read_to_end(&mut bytes).ok()?;
    let text = cavvy_proto::text::decode(&bytes).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_is_read_up_to_16_kib() {
        let folder = tempfile::tempdir().unwrap();
        for size in [16 << 10, (16 << 10) + 1] {
            std::fs::write(folder.path().join("keys_a"), "k".repeat(size)).unwrap();
            assert_eq!(read_in(folder.path(), "a").unwrap().len(), 16 << 10);
        }
    }
}
