//! Where git may convert a file on its way into a blob. Attributes that switch a conversion off are not counted.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::split;
use gix_glob::Pattern;
use rustix::io::Errno;

use crate::rules;

const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_PATTERNS: usize = 2_000;

/// How git may change a file's bytes when it stores them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conversion {
    None,
    LineEnds,
    Any,
}

/// The patterns in a repository's attribute files that turn a conversion on.
pub struct ConversionRules {
    everywhere: Conversion,
    folders: HashMap<Vec<u8>, Vec<(Pattern, Conversion)>>,
    patterns: usize,
}

impl ConversionRules {
    pub fn new(everywhere: Conversion) -> ConversionRules {
        ConversionRules { everywhere, folders: HashMap::new(), patterns: 0 }
    }

    pub fn add(&mut self, folder: BorrowedFd, path: &[u8], file: &[u8]) {
        let text = match beneath::read(folder, file, MAX_FILE_BYTES) {
            Ok(text) => text,
            Err(Errno::NOENT) => return,
            Err(_) => return self.everywhere = Conversion::Any,
        };
        for line in
            text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).split(|&byte| byte == b'\n')
        {
            let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
            let Some(glob) = words.next().filter(|glob| !glob.starts_with(b"#")) else { continue };
            let conversion = words.map(conversion_of).max().unwrap_or(Conversion::None);
            // A macro can be named anywhere, and a quoted pattern is not worth decoding.
            if glob.starts_with(b"[attr]")
                || glob.starts_with(b"\"")
                || self.patterns >= MAX_PATTERNS
            {
                self.everywhere = self.everywhere.max(conversion);
            } else if conversion != Conversion::None
                && let Some(pattern) = Pattern::from_bytes_without_negation(glob)
            {
                self.patterns += 1;
                self.folders.entry(path.to_vec()).or_default().push((pattern, conversion));
            }
        }
    }

    pub fn conversion(&self, path: &[u8]) -> Conversion {
        let mut found = self.everywhere;
        let mut folder = path;
        while !folder.is_empty() && self.patterns > 0 {
            folder = split(folder).0;
            for (pattern, conversion) in self.folders.get(folder).into_iter().flatten() {
                if *conversion > found && rules::matches(pattern, folder, path, false) {
                    found = *conversion;
                }
            }
        }
        found
    }
}

fn conversion_of(attribute: &[u8]) -> Conversion {
    match attribute.split(|&byte| byte == b'=').next().unwrap_or_default() {
        b"filter" | b"ident" | b"working-tree-encoding" => Conversion::Any,
        b"text" | b"eol" | b"crlf" => Conversion::LineEnds,
        _ => Conversion::None,
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    /// Whether a file that no pattern of this text names counts as converted.
    fn doubts_others(text: String) -> bool {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(".gitattributes"), text).unwrap();
        let root = beneath::open_root(&folder.path().canonicalize().unwrap()).unwrap();
        let mut attributes = ConversionRules::new(Conversion::None);
        attributes.add(root.as_fd(), b"", b".gitattributes");
        attributes.conversion(b"other") != Conversion::None
    }

    #[test]
    fn a_file_may_have_256_kib_and_all_2000_patterns() {
        for past in [0, 1] {
            assert_eq!(doubts_others("#".repeat((256 << 10) + past)), past == 1);
            assert_eq!(doubts_others("a ident\n".repeat(2000 + past)), past == 1);
        }
    }
}
