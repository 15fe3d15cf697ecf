//! Finds the instructions, skills, commands and preferences that a runtime would load without cavvy.
//!
//! A runtime loads by itself whatever it can load without obeying a repository's configuration. The
//! rest is read here: instruction files become text, and definitions become copies without the parts
//! that would run a program. Each runtime's file says which is which. Everything here may block.

pub(super) mod acp;
pub(super) mod builtin;
pub(super) mod claude;
pub(super) mod codex;
mod front_matter;
mod imports;
mod library;
pub(super) mod opencode;
mod reader;
mod sources;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use cavvy_proto::user_config::Settings;
use cavvy_proto::v1::UserConfig;
use serde_json::{Map, Value};

use self::imports::{imports, looks_like_a_file};
use self::library::Library;
pub use self::library::configured_skills;
pub use self::reader::Scope;
use self::reader::{PERSONAL, Reader, TextFile};
pub use self::sources::{Entry, Sources};

/// The key that names the model, in each runtime's settings.
const MODEL: &str = "model";
/// The limits on imports: their depth, how many are looked at, and the bytes of all of them.
const MAX_HOPS: usize = 5;
const MAX_IMPORTS: usize = 1024;
const MAX_IMPORTED: usize = 1 << 20;
const MAX_WARNINGS: usize = 16;

/// What was found for one turn.
#[derive(Debug, Default)]
pub struct Gathered {
    /// The text that the model gets beside the prompt.
    pub parts: Vec<String>,
    /// Why files were skipped.
    pub warnings: Vec<String>,
    pub sources: Sources,
}

/// Gathers one turn's instructions, as a harness's `gather` directs.
pub struct Instructions<'a> {
    reader: Reader<'a>,
    found: Gathered,
    library: Library,
    /// The files that have been added, how many imports were looked at, and the bytes imported.
    seen: HashSet<PathBuf>,
    imports: usize,
    imported: usize,
    /// The imports that the runtime may follow by itself.
    followed: Vec<PathBuf>,
    /// The files that it must not load, because they were refused or are in the text.
    excluded: Vec<PathBuf>,
}

/// Who reads a file's imports.
#[derive(Clone, Copy, PartialEq)]
enum Importer {
    Daemon,
    /// The runtime loads the file, and follows those of its imports that it can see.
    Runtime,
}

impl<'a> Instructions<'a> {
    pub fn new(scope: Scope<'a>) -> Self {
        let (found, library, seen, followed, excluded) = Default::default();
        let reader = Reader::new(scope);
        Self { reader, found, library, seen, imports: 0, imported: 0, followed, excluded }
    }

    pub fn finish(mut self) -> Gathered {
        if self.reader.is_cut() {
            self.warn(
                "the folders of skills and commands have too many names, so some were not read"
                    .into(),
            );
        }
        self.warn_of_skipped_files();
        self.found
    }

    /// The user's home, and then the repository's folders from its top to the workdir.
    fn personal_and_repository(&self) -> Vec<PathBuf> {
        [PERSONAL.into()].into_iter().chain(self.reader.scope.folders.clone()).collect()
    }

    /// A file's text. One that exists and cannot be read gets a warning.
    fn read(&mut self, folder: &Path, name: impl AsRef<Path>) -> Option<TextFile> {
        let path = folder.join(&name);
        match self.reader.text(folder, name.as_ref()) {
            Ok(file) => return Some(file),
            Err(error) if is_absent(&error) => {}
            Err(error) => {
                self.warn(format!("{} was not read: {error}", path.display()));
                self.excluded.push(path);
            }
        }
        None
    }

    /// The same, unless the file has been added under some name.
    fn read_once(&mut self, folder: &Path, name: impl AsRef<Path>) -> Option<TextFile> {
        self.read(folder, name).filter(|file| self.seen.insert(file.real.clone()))
    }

    /// Adds the first of these files that each folder has, and what a `CLAUDE.md` imports.
    fn add_first(&mut self, folders: &[PathBuf], names: &[impl AsRef<str>]) {
        for folder in folders {
            let mut names = names.iter().map(AsRef::as_ref);
            if let Some(name) = names.find(|name| self.reader.has(folder, name))
                && let Some(file) = self.read_once(folder, name)
            {
                self.add_file(folder, name.as_ref(), &file);
                if name.ends_with("CLAUDE.md") {
                    self.add_imports(&file, Importer::Daemon);
                }
            }
        }
    }

    fn add_file(&mut self, folder: &Path, name: &Path, file: &TextFile) {
        let name = name.display();
        let title = match folder {
            _ if folder == Path::new(PERSONAL) => format!("The user's own instructions: ~/{name}"),
            _ if folder == self.reader.scope.workdir => {
                format!("The repository's instructions: {name} in the working directory")
            }
            _ => format!("The repository's instructions: {name} in a folder above it"),
        };
        self.found.parts.push(format!("# {title}\n\n{}", file.text));
    }

    fn add_imports(&mut self, from: &TextFile, importer: Importer) {
        let mut parts = self.imported_by(from, importer, 1);
        self.found.parts.append(&mut parts);
    }

    /// The texts that a file imports, but for those that the runtime reads by itself.
    fn imported_by(&mut self, from: &TextFile, importer: Importer, hops: usize) -> Vec<String> {
        let mut parts = Vec::new();
        for import in imports(&from.text) {
            self.imports += 1;
            let skipped = |why: &dyn std::fmt::Display| {
                let import = crate::text::head(&import, 256);
                format!("@{import} in {} was not imported: {why}", from.real.display())
            };
            if self.imports > MAX_IMPORTS {
                self.warn(skipped(&format!("there are more than {MAX_IMPORTS} imports")));
                break;
            }
            let path = self.reader.resolve(&from.real, &import);
            let why = match self.reader.imported(&path) {
                Ok(file) if self.seen.contains(&file.real) => continue,
                Ok(_) if hops > MAX_HOPS => format!("it is more than {MAX_HOPS} imports deep"),
                Ok(file) if file.text.contains('\0') => "it is not text".into(),
                Ok(file) if self.imported + file.text.len() > MAX_IMPORTED => {
                    format!("the imports pass {} MiB", MAX_IMPORTED >> 20)
                }
                Ok(file) => {
                    self.imported += file.text.len();
                    self.seen.insert(file.real.clone());
                    let is_followed = importer == Importer::Runtime
                        && file.is_utf8
                        && self.reader.is_shown(&path)
                        && path.starts_with(PERSONAL) == from.real.starts_with(PERSONAL);
                    let next = if is_followed { Importer::Runtime } else { Importer::Daemon };
                    let list = if is_followed { &mut self.followed } else { &mut self.excluded };
                    list.extend([path, file.real.clone()]);
                    let text =
                        (!is_followed).then(|| format!("# Imported as @{import}\n\n{}", file.text));
                    parts.extend(text.into_iter().chain(self.imported_by(&file, next, hops + 1)));
                    continue;
                }
                Err(error) if is_absent(&error) && !looks_like_a_file(&import) => continue,
                Err(error) => {
                    self.excluded.extend((!is_absent(&error)).then_some(path));
                    error.to_string()
                }
            };
            self.warn(skipped(&why));
        }
        parts
    }

    /// The text of a file that a setting names. It is read as an import is.
    fn referred_text(&mut self, settings: &Path, name: &str) -> Option<String> {
        self.imports += 1;
        let has_room = self.imports <= MAX_IMPORTS && self.imported < MAX_IMPORTED;
        let path = has_room.then(|| self.reader.resolve(settings, name));
        let path = path.ok_or_else(|| io::Error::other("there are too many imports"));
        match path.and_then(|path| self.reader.imported(&path)) {
            Ok(file) => {
                self.imported += file.text.len();
                Some(file.text)
            }
            Err(error) => {
                let name = crate::text::head(name, 256);
                self.warn(format!("{name} in {} was not read: {error}", settings.display()));
                None
            }
        }
    }

    /// What may pass of a file of settings. The notice names the rest.
    fn settings(&mut self, folder: &Path, name: &str) -> Map<String, Value> {
        match self.reader.settings(folder, name.as_ref()) {
            Ok(mut settings) => {
                self.leave_out(&folder.join(name), &settings.left_out);
                // The session has its model by now.
                settings.kept.remove(MODEL);
                return settings.kept;
            }
            Err(error) if is_absent(&error) => {}
            Err(error) => {
                self.warn(format!("{} was not read: {error}", folder.join(name).display()))
            }
        }
        Map::new()
    }

    /// Has the notice name these parts of a file.
    fn leave_out(&mut self, file: &Path, parts: &[&str]) {
        if !parts.is_empty() {
            let entry = format!("{} ({})", self.reader.shown(file), parts.join(", "));
            self.found.sources.left_out.push(entry);
        }
    }

    /// Has the notice name those of these files and folders that exist.
    fn leave_out_whole(&mut self, folder: &Path, names: &[&str]) {
        for name in names.iter().filter(|name| self.reader.has(folder, name)) {
            self.found.sources.left_out.push(self.reader.shown(&folder.join(name)));
        }
    }

    fn warn(&mut self, warning: String) {
        let warnings = &mut self.found.warnings;
        if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
}

/// One of the user's own files of settings.
fn own_settings(config: &UserConfig, name: &str) -> Option<Settings> {
    let path = Path::new(PERSONAL).join(name);
    let file = config.files.iter().find(|file| Path::new(&file.path) == path)?;
    Some(Settings::select(&path, serde_json::from_slice(&file.content).ok()?))
}

fn model_in(settings: &Settings) -> Option<&str> {
    settings.kept.get(MODEL)?.as_str()
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}
