//! Copies skills, commands and sub-agent definitions to where a runtime looks for the user's own.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};

use cavvy_proto::user_config::is_document;
use cavvy_sandbox::{HOME, Mount, OWN};

use super::Instructions;
use super::front_matter::{self, Dialect};
use super::reader::{self, File, MAX_DEPTH, MAX_FILE, PERSONAL};
use super::sources::Entry;
use crate::request::Refusal;

const SKILL: &str = "SKILL.md";
/// The bytes of all copies.
const MAX_COPIED: usize = 16 << 20;

/// What has been copied so far.
#[derive(Default)]
pub(super) struct Library {
    skills: HashSet<String>,
    /// A line for each skill that the model may choose.
    list: String,
    bytes: usize,
    /// The first file of a skill that was not copied with the cause, and how many there are.
    skipped: Option<(String, usize)>,
}

impl Instructions<'_> {
    /// Adds the skills in a folder's `from`, unless one of the same name has come before.
    pub(super) fn add_skills(
        &mut self,
        folder: &Path,
        from: impl AsRef<Path>,
        to: &str,
        dialect: Dialect,
    ) {
        let (from, to) = (from.as_ref(), Path::new(to));
        let files = self.reader.list(folder, from, MAX_DEPTH);
        let skills = files.iter().filter(|file| file.ends_with(SKILL)).filter_map(|it| it.parent());
        let skills: HashSet<_> = skills.filter(|skill| skill.file_name().is_some()).collect();
        let skill_of = |file: &'_ Path| {
            file.ancestors().filter(|it| skills.contains(it)).last().map(PathBuf::from)
        };
        let mut added = HashSet::new();
        for skill in
            files.iter().filter_map(|file| skill_of(file).filter(|it| it.join(SKILL) == *file))
        {
            let name = skill.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let (source, target) = (from.join(&skill).join(SKILL), to.join(&skill).join(SKILL));
            if !self.library.skills.contains(&name)
                && let Some(text) = self.add_definition(folder, &source, &target, dialect)
            {
                if front_matter::value(&text, "disable-model-invocation")
                    .is_none_or(|it| it != ["true"])
                {
                    self.library.list += &list_entry(&name, &Path::new(HOME).join(target), &text);
                }
                self.found.sources.has_skills = true;
                self.found.sources.commands.insert(name.clone());
                self.library.skills.insert(name);
                added.insert(skill);
            }
        }
        for file in &files {
            let (source, target) = (from.join(file), to.join(file));
            match skill_of(file) {
                Some(skill) if !added.contains(&skill) => {}
                None if folder != Path::new(PERSONAL) => {}
                _ if file.ends_with(SKILL) => {
                    _ = self.add_definition(folder, &source, &target, dialect)
                }
                skill => self.add_skill_file(
                    folder,
                    &from.join(skill.unwrap_or_default()),
                    &source,
                    target,
                ),
            }
        }
    }

    /// Adds the Markdown files in a folder's `from`, and returns their paths from there.
    pub(super) fn add_definitions(
        &mut self,
        folder: &Path,
        from: &str,
        to: &str,
        dialect: Dialect,
    ) -> Vec<PathBuf> {
        let mut files = self.reader.list(folder, from.as_ref(), MAX_DEPTH);
        files.retain(|file| {
            let (source, target) = (Path::new(from).join(file), Path::new(to).join(file));
            is_document(file) && self.add_definition(folder, &source, &target, dialect).is_some()
        });
        files
    }

    fn add_definition(
        &mut self,
        folder: &Path,
        name: &Path,
        target: &Path,
        dialect: Dialect,
    ) -> Option<String> {
        if self.found.sources.read_only.contains_key(target) {
            return None;
        }
        let (text, left_out) = front_matter::clean(&self.read(folder, name)?.text, dialect);
        let has_rules = self.reader.scope.rules_on_calls || self.reader.scope.rules_on_results;
        let text = match dialect == Dialect::Claude && has_rules {
            true => front_matter::without_mentions(&text),
            false => text,
        };
        self.leave_out(&folder.join(name), &left_out);
        self.add_copy(&folder.join(name), target.into(), Entry::text(text.clone())).then_some(text)
    }

    /// A file that the sandbox has anyway is linked, so that a script runs from its own place.
    fn add_skill_file(&mut self, folder: &Path, skill: &Path, name: &Path, target: PathBuf) {
        let (path, scope) = (folder.join(name), &self.reader.scope);
        let entry = if folder == scope.workdir && !name.starts_with(".opencode") {
            Ok(Entry::Link(scope.cwd.join(name)))
        } else {
            let room = (MAX_COPIED - self.library.bytes) as u64;
            let home =
                folder.join(skill).canonicalize().ok().filter(|_| folder != Path::new(PERSONAL));
            self.reader.file(folder, name, room).and_then(|file| copy_of(file, home.as_deref()))
        };
        match entry {
            Ok(entry) => _ = self.add_copy(&path, target, entry),
            Err(error) => self.skip(&path, &error),
        }
    }

    /// Copies a file in which a runtime would find nothing to run.
    pub(super) fn add_text_copy(&mut self, folder: &Path, name: &Path, target: PathBuf) {
        if let Some(file) = self.read(folder, name) {
            self.add_copy(&file.real, target, Entry::text(file.text));
        }
    }

    pub(super) fn add_copy(&mut self, source: &Path, target: PathBuf, entry: Entry) -> bool {
        let size = if let Entry::File { bytes, .. } = &entry { bytes.len() } else { 0 };
        if self.library.bytes + size > MAX_COPIED {
            self.skip(source, &format!("the copies pass {} MiB", MAX_COPIED >> 20));
            return false;
        }
        self.library.bytes += size;
        self.found.sources.read_only.entry(target).or_insert(entry);
        true
    }

    fn skip(&mut self, path: &Path, why: &dyn std::fmt::Display) {
        let first = || (format!("{} was left out: {why}", path.display()), 0);
        self.library.skipped.get_or_insert_with(first).1 += 1;
    }

    pub(super) fn warn_of_skipped_files(&mut self) {
        match self.library.skipped.take() {
            Some((first, 1)) => self.warn(first),
            Some((first, count)) => {
                self.warn(format!("{first}. In all, {count} files of skills were"))
            }
            None => {}
        }
    }

    /// Lists the skills in the text, for a runtime that will not offer them by itself.
    pub(super) fn list_skills(&mut self) {
        self.found.parts.extend(listed(&self.library.list));
        self.found.sources.has_skills = false;
    }
}

/// `skill` is the real folder that it has to lie in, unless the client has seen to that.
fn copy_of(file: File, skill: Option<&Path>) -> io::Result<Entry> {
    if skill.is_some_and(|skill| !file.real.starts_with(skill) && !is_document(&file.real)) {
        return Err(io::Error::other("it is a link out of its skill"));
    }
    let File { bytes, is_executable, .. } = file.unless_secret()?;
    Ok(Entry::File { bytes, is_executable })
}

/// The list of the configuration's skills, and the mounts that show their folders. `follow` makes a
/// path canonical.
pub fn configured_skills<'a>(
    skills: impl Iterator<Item = (&'a str, PathBuf)>,
    follow: impl Fn(&Path) -> io::Result<PathBuf>,
) -> Result<(Option<String>, Vec<Mount>), Refusal> {
    let (mut list, mut mounts) = (String::new(), Vec::new());
    for (name, path) in skills {
        let load = || -> io::Result<_> {
            let folder = follow(&path)?;
            Ok((
                reader::open(&folder, SKILL.as_ref(), MAX_FILE, &|_| false)?.into_text().text,
                folder,
            ))
        };
        let (text, folder) = load().map_err(|error| {
            let file = path.join(SKILL);
            Refusal::invalid(format!(
                "cannot read {}: {error}; correct `path` under [skills.{name}]",
                file.display()
            ))
        })?;
        let inside = Path::new(OWN).join("skills").join(name);
        list += &list_entry(name, &inside.join(SKILL), &text);
        mounts.push(Mount::read_only(folder, inside));
    }
    Ok((listed(&list), mounts))
}

fn list_entry(name: &str, file: &Path, text: &str) -> String {
    let description = front_matter::description(text);
    format!("\n- {name} ({}): {}", file.display(), crate::text::head(&description, 2048))
}

fn listed(list: &str) -> Option<String> {
    (!list.is_empty()).then(|| {
        format!(
            "# Skills\n\nWhen a task fits one of these, read its file first and follow it.\n{list}"
        )
    })
}
