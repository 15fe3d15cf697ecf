//! Brings a program that is written for Node.js into a sandbox, with its packages and Node itself.

use std::path::{Path, PathBuf};

use cavvy_sandbox::OWN;

/// The folder of packages that a script belongs to, its place in a sandbox, and the script's path
/// there. Only Node's way of finding packages says what a script needs, so all of it is shown.
pub(super) fn packages_of(script: &Path, name: &str) -> Option<[PathBuf; 3]> {
    let is_top = |folder: &&Path| folder.ends_with("node_modules") || folder.ends_with(".pnpm");
    let folder = script.ancestors().filter(is_top).last()?;
    let place = Path::new(OWN).join("runtime").join(name).join(folder.file_name()?);
    let inside = place.join(script.strip_prefix(folder).ok()?);
    Some([folder.into(), place, inside])
}

/// The libraries of a Node that is linked to those of its prefix, as conda's is.
pub(super) fn libraries(node: &Path) -> Option<PathBuf> {
    let folder = node.parent()?.parent()?.join("lib");
    let mut names = std::fs::read_dir(&folder).ok()?.flatten().map(|entry| entry.file_name());
    names.any(|name| name.as_encoded_bytes().starts_with(b"libnode.so")).then_some(folder)
}

/// Its major and minor version, if its headers are installed. Running it would take too long.
pub(super) fn version(node: &Path) -> Option<(u32, u32)> {
    let header = node.parent()?.parent()?.join("include/node/node_version.h");
    let text = std::fs::read_to_string(header).ok()?;
    let number = |name: &str| {
        let (_, rest) = text.split_once(&format!("#define NODE_{name}_VERSION "))?;
        rest.lines().next()?.trim().parse().ok()
    };
    number("MAJOR").zip(number("MINOR"))
}
