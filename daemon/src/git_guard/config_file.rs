//! Reads one of git's configuration files, without following its includes.

use std::io::ErrorKind;
use std::path::PathBuf;

use super::syntax::{self, Setting};

/// The settings of one file in git's configuration syntax. A missing file has none.
pub struct ConfigFile {
    pub path: PathBuf,
    /// The error holds the settings before the first invalid line.
    pub settings: Result<Vec<Setting>, Vec<Setting>>,
    /// Whether it is the user's or the system's, and not a repository's.
    pub is_users: bool,
}

impl ConfigFile {
    pub fn read(path: PathBuf, is_users: bool) -> Self {
        let settings = match super::read(&path) {
            Ok(text) => syntax::parse(&text),
            Err(error) if error.kind() == ErrorKind::NotFound || path.is_dir() => Ok(Vec::new()),
            Err(_) => Err(Vec::new()),
        };
        Self { path, settings, is_users }
    }

    pub fn settings(&self) -> &[Setting] {
        let (Ok(settings) | Err(settings)) = &self.settings;
        settings
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.settings().iter().rfind(|setting| setting.is(name)).map(Setting::text)
    }
}
