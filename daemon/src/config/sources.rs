//! Reads the configuration's files, and tells when one has been edited.
//!
//! Contents are compared, not times: two quick saves can leave the same time and size.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::{Config, Error, Presence, explain};
use crate::request::{Options, PolicyFile};

/// The files that a configuration was read from, with a hash of each.
#[derive(Default)]
pub struct Sources {
    /// Each file with the hash of what was read. A missing one has none, and a pipe is not listed.
    files: Vec<(PathBuf, Option<blake3::Hash>)>,
    /// Those of the files that hold policies.
    pub policies: Vec<PathBuf>,
}

impl Sources {
    pub fn config(&mut self, path: &Path, presence: Presence) -> Result<Config, Error> {
        match self.read(path) {
            Ok(bytes) => Config::parse(path, &bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => match presence {
                Presence::Optional => Ok(Config::default()),
                Presence::Required => Err(Error::Missing(path.into())),
            },
            Err(cause) => Err(Error::Read { path: path.into(), cause }),
        }
    }

    /// Reads a policy file that `key` names.
    pub fn policy(&mut self, path: &Path, key: &str) -> anyhow::Result<PolicyFile> {
        let name = path.display().to_string();
        anyhow::ensure!(
            path.is_absolute(),
            "{name} under {key} must be an absolute path, or begin with ~/"
        );
        let bytes =
            self.read(path).with_context(|| format!("cannot read {name}, which {key} names"))?;
        self.policies.push(path.into());
        Ok(PolicyFile { name, text: explain::decode(path, &bytes)? })
    }

    /// Reads the policies that these settings give by their paths.
    pub fn fill(&mut self, options: &mut Options, key: &str) -> anyhow::Result<()> {
        for file in options.policies.iter_mut().filter(|file| file.text.is_empty()) {
            *file = self.policy(&crate::home::expand(file.name.as_ref()), key)?;
        }
        options.agents.iter_mut().try_for_each(|agent| self.fill(&mut agent.options, key))
    }

    pub fn have_changed(&self) -> bool {
        self.files.iter().any(|(path, hash)| match std::fs::read(path) {
            Ok(bytes) => Some(blake3::hash(&bytes)) != *hash,
            Err(error) => error.kind() != io::ErrorKind::NotFound || hash.is_some(),
        })
    }

    fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let bytes = std::fs::read(path);
        if bytes.is_err() || path.is_file() {
            self.files.push((path.into(), bytes.as_deref().ok().map(blake3::hash)));
        }
        bytes
    }
}
