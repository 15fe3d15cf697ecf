//! Reads this user's own instructions, skills and preferences, which a daemon never reads itself.
//!
//! Only listed names are read, and a link is followed only to a file of the same kind, so that no
//! login is sent. The Python SDK's `_user_config.py` must do the same.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cavvy_proto::paths::lexical;
use cavvy_proto::user_config::{Settings, is_document, is_settings, personal_folders};
use serde_json::Value;

use crate::v1::{UserConfig, UserFile};

/// The contents and paths of all files, which have to fit into one request.
const MAX_BYTES: usize = 2 << 20;
/// What those and a prompt's pictures may have together.
const MAX_WITH_PICTURES: usize = 7 << 19;
const MAX_SETTINGS: u64 = 16 << 20;
/// How many names are looked at, and how deep in a folder.
const MAX_NAMES: usize = 4096;
const MAX_DEPTH: usize = 8;
/// How many of the words that look like a path in instructions are tried.
const MAX_REFERENCES: usize = 4096;
const SKILL: &str = "SKILL.md";
const NEVER_ENTERED: [&str; 3] = ["node_modules", "__pycache__", "venv"];
const TOO_LARGE: &str = "your instructions and skills pass 2 MiB, or less beside pictures; name a large skill under [skills]";
const WRONG_LINK: &str = "it is a link to a file of another kind";

/// A file's path in the request, and on this machine.
#[derive(Clone)]
struct Place {
    usual: PathBuf,
    actual: PathBuf,
}

impl Place {
    fn join(&self, path: impl AsRef<Path>) -> Self {
        Self { usual: lexical(&self.usual.join(&path)), actual: self.actual.join(path) }
    }
}

#[derive(Default)]
struct Collector {
    files: BTreeMap<PathBuf, UserFile>,
    /// What instructions refer to, and the other files of skills. They get the room that is left.
    references: Vec<Place>,
    skill_files: Vec<Place>,
    bytes: usize,
    room: usize,
    names: usize,
}

/// `pictures` is the size of those that go into the same request. It may block.
pub(crate) fn collect(pictures: usize) -> UserConfig {
    let room = MAX_WITH_PICTURES - pictures.min(cavvy_proto::image::MAX_BYTES);
    let mut it = Collector { room: room.min(MAX_BYTES), ..Collector::default() };
    for folder in personal_folders() {
        let place = Place { usual: folder.usual, actual: folder.actual };
        folder.members.iter().for_each(|member| it.add_member(&place, member));
    }
    for next in 0..MAX_REFERENCES {
        let Some(place) = it.references.get(next).cloned() else { break };
        it.add_matching(&place);
    }
    let mut rest = std::mem::take(&mut it.skill_files);
    rest.sort_by_cached_key(|place| place.actual.metadata().map_or(0, |found| found.len()));
    rest.iter().for_each(|place| it.add(place, read(&place.actual, MAX_BYTES as u64)));
    UserConfig { is_cut: it.names >= MAX_NAMES, files: it.files.into_values().collect() }
}

impl Collector {
    fn add_member(&mut self, folder: &Place, member: &str) {
        if let Some(place) = member.strip_prefix('?').map(|name| folder.join(name)) {
            if place.actual.is_file() || !self.list(&place).is_empty() {
                self.add(&place, Ok(Vec::new()));
            }
        } else if let Some(name) = member.strip_suffix('/') {
            self.add_folder(&folder.join(name), name, None, 0);
        } else if is_settings(member.as_ref()) {
            self.add_settings(&folder.join(member));
        } else {
            self.add_matching(&folder.join(member));
        }
    }

    /// `skill` has the real folders of the skill that this folder lies in.
    fn add_folder(&mut self, folder: &Place, kind: &str, skill: Option<&[PathBuf]>, depth: usize) {
        let definition = folder.actual.join(SKILL).canonicalize().ok();
        // A dotfile manager links either the folder or each file in it.
        let own = definition.filter(|_| kind.starts_with("skill")).map(|real| {
            let beside = real.parent().filter(|_| real.ends_with(SKILL)).map(Path::to_owned);
            Vec::from_iter(beside.into_iter().chain(folder.actual.canonicalize()))
        });
        let skill = skill.or(own.as_deref());
        for place in self.list(folder) {
            let is_defined = match kind {
                "skill" | "skills" => place.usual.ends_with(SKILL),
                "themes" => place.usual.extension().is_some_and(|it| it == "json"),
                _ => is_document(&place.usual),
            };
            let Ok(real) = place.actual.canonicalize() else { continue };
            if real.is_dir() && depth < MAX_DEPTH {
                self.add_folder(&place, kind, skill, depth + 1);
            } else if is_defined {
                self.add_text(&place);
            } else if let Some(folders) = skill.filter(|_| real.is_file()) {
                if is_document(&real) || folders.iter().any(|it| real.starts_with(it)) {
                    self.skill_files.push(place);
                } else {
                    self.add(&place, Err(io::Error::other("it is a link out of its skill")));
                }
            }
        }
    }

    fn list(&mut self, folder: &Place) -> Vec<Place> {
        let entries = folder.actual.read_dir().into_iter().flatten().flatten();
        let names = entries.take(MAX_NAMES - self.names).map(|entry| entry.file_name());
        let mut names: Vec<_> = names.filter_map(|name| name.into_string().ok()).collect();
        self.names += names.len();
        names.retain(|name| !name.starts_with('.') && !NEVER_ENTERED.contains(&&**name));
        names.sort();
        names.iter().map(|name| folder.join(name)).collect()
    }

    /// Adds a text, or all those that match one `*` in its name.
    fn add_matching(&mut self, place: &Place) {
        let name = |place: &Place| Some(place.usual.file_name()?.to_str()?.to_owned());
        let pattern = name(place).unwrap_or_default();
        let Some((start, end)) = pattern.split_once('*') else { return self.add_text(place) };
        let parent = |path: &Path| path.parent().unwrap_or(path).to_owned();
        let folder = Place { usual: parent(&place.usual), actual: parent(&place.actual) };
        for place in self.list(&folder) {
            if name(&place).is_some_and(|it| it.starts_with(start) && it.ends_with(end)) {
                self.add_text(&place);
            }
        }
    }

    fn add_text(&mut self, place: &Place) {
        let real = place.actual.canonicalize().ok().filter(|real| real.is_file());
        let Some(real) = real.filter(|_| !self.files.contains_key(&place.usual)) else { return };
        let name = place.usual.file_name().unwrap_or_default().to_string_lossy();
        if !is_document(&real) && !real.to_string_lossy().ends_with(&*name) {
            return self.add(place, Err(io::Error::other(WRONG_LINK)));
        }
        let content = read(&real, MAX_BYTES as u64);
        let text = content.as_deref().map(String::from_utf8_lossy).unwrap_or_default();
        // The daemon decides which of these are imports.
        for word in text.replace("\\ ", "\0").split_whitespace() {
            if let Some(import) = word.trim_start_matches(['*', '_', '(']).strip_prefix('@') {
                let import = import.split('#').next().unwrap_or_default();
                let import = import.trim_end_matches(['.', ',', ';', ':', '!', '?', ')', '*']);
                self.refer(place, &import.replace('\0', " "));
            }
        }
        self.add(place, content);
    }

    fn add_settings(&mut self, place: &Place) {
        if !place.actual.is_file() {
            return;
        }
        let bytes = read(&place.actual, MAX_SETTINGS);
        let settings = bytes.and_then(|bytes| Settings::parse(&place.usual, &bytes));
        let mut values: Vec<_> = settings.iter().flat_map(|it| it.kept.values()).collect();
        while let Some(value) = values.pop() {
            match value {
                Value::Array(items) => values.extend(items),
                Value::Object(fields) => values.extend(fields.values()),
                Value::String(text) => {
                    let inner = text.split("{file:").skip(1).filter_map(|it| it.split_once('}'));
                    let paths = inner.map(|(path, _)| path).chain([&**text]);
                    paths.for_each(|path| self.refer(place, path));
                }
                _ => {}
            }
        }
        self.add(place, settings.map(|it| it.into_json().into()));
    }

    /// Notes a document that `from` names. A relative path starts beside it, or beside the file that
    /// it is a link to.
    fn refer(&mut self, from: &Place, path: &str) {
        if !is_document(path.as_ref()) || self.references.len() >= MAX_REFERENCES {
            return;
        }
        let usual = match path.starts_with("~/") {
            true => lexical(path.as_ref()),
            false => lexical(&from.usual.with_file_name(path)),
        };
        let actual = match (path.strip_prefix("~/"), cavvy_proto::paths::home()) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => {
                let linked = from.actual.canonicalize().map(|real| real.with_file_name(path));
                linked.ok().filter(|it| it.exists()).unwrap_or(from.actual.with_file_name(path))
            }
        };
        self.references.push(Place { usual, actual });
    }

    fn add(&mut self, place: &Place, content: io::Result<Vec<u8>>) {
        if self.files.contains_key(&place.usual) {
            return;
        }
        let path = place.usual.to_string_lossy().into_owned();
        self.bytes += path.len();
        let mode = place.actual.metadata().map_or(0, |found| found.permissions().mode());
        let mut file = UserFile { path, executable: mode & 0o100 != 0, ..UserFile::default() };
        match content {
            Ok(content) if self.bytes + content.len() <= self.room => file.content = content,
            Ok(_) => file.problem = TOO_LARGE.into(),
            Err(error) => file.problem = error.to_string(),
        }
        self.bytes += file.content.len();
        self.files.insert(place.usual.clone(), file);
    }
}

fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
    if file.metadata()?.len() > limit {
        return Err(io::Error::other(TOO_LARGE));
    }
    file.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}
