//! Finds what toolchains need beside their programs: caches, choices of versions and certificates.

use std::path::Path;

use cavvy_sandbox::HOME;

use super::{Discoverer, MAX_SETTINGS, OmitReason, text};
use crate::toolchains::host_reader::ResolvedPath;
use crate::toolchains::known::{self, DefaultPath, KnownCache};

const MAX_CERTIFICATES: u64 = 4 << 20;

impl Discoverer<'_> {
    pub(super) fn add_cache(&mut self, cache: &'static KnownCache) {
        let root = self.locate(cache.variable, cache.default);
        let resolved = root.as_ref().and_then(|root| self.resolve_trusted(&root.join(cache.part)));
        let holds_hidden =
            |path: &Path| self.rules.hidden.iter().any(|hidden| hidden.starts_with(path));
        let resolved = resolved.filter(|ResolvedPath { found, end, .. }| {
            found.is_dir() && !self.rules.is_closed(end) && !holds_hidden(end)
        });
        let own = resolved.filter(|resolved| self.is_allowed(&resolved.end)).map(|resolved| {
            self.found.links.extend(resolved.links);
            resolved.end
        });
        if cache.redirect == known::CacheRedirect::CargoHome
            && let Some(resolved) = root.and_then(|root| self.resolve_trusted(&root))
            && (own.is_some() || self.is_shown(&resolved.end.join("bin")))
        {
            self.found.cargo_home = Some(resolved.end);
        }
        self.found.caches.push((cache, own));
    }

    /// Carries over the user's choices of versions.
    pub(super) fn add_settings(&mut self) {
        for name in known::CHOICES.into_iter().chain(known::INSTALLATIONS) {
            self.found.env.extend(self.input.env.get(name).map(|value| (name, value.clone())));
        }
        let manages = |variable| self.found.env.contains_key(variable);
        let (asdf, mise) = (manages("ASDF_DATA_DIR"), manages("MISE_DATA_DIR"));
        if let Some(text) =
            (asdf || mise).then(|| self.read(DefaultPath::Home(".tool-versions"))).flatten()
        {
            self.found.files.push((Path::new(HOME).join(".tool-versions"), text));
        }
        // The rest of that file may set secret variables.
        let tools = mise.then(|| self.read(DefaultPath::Config("mise/config.toml"))).flatten();
        if let Some(mut table) = tools.and_then(|text| text.parse::<toml::Table>().ok()) {
            table.retain(|key, _| key == "tools");
            self.found
                .files
                .push((Path::new(HOME).join(".config/mise/config.toml"), table.to_string()));
        }
        if let Some(base) = self.locate("PYTHONUSERBASE", DefaultPath::Home(".local"))
            && let Some(resolved) = self.reader.resolve(&base.join("lib"))
            && self.is_shown(&resolved.end)
        {
            self.found.env.insert("PYTHONUSERBASE", text(&base));
        }
        // The sandbox has the zone's rules, but some programs take its name from this link.
        let zone = self.reader.resolve("/etc/localtime".as_ref()).and_then(|resolved| {
            Some(resolved.links.first()?.1.to_str()?.split_once("zoneinfo/")?.1.to_owned())
        });
        self.found.env.extend(zone.map(|zone| ("TZ", zone)));
    }

    fn read(&mut self, file: DefaultPath) -> Option<String> {
        let resolved = self.resolve_trusted(&self.locate("", file)?)?;
        self.rules.host.allows_mount(&resolved.end).then_some(())?;
        self.reader.text(&resolved.end, MAX_SETTINGS)
    }

    pub(super) fn add_certificates(&mut self) {
        for name in known::CERTIFICATES {
            let Some(value) = self.input.env.get(name) else { continue };
            let Some(ResolvedPath { end, found, .. }) = self.resolve_trusted(value.as_ref()) else {
                continue;
            };
            if self.rules.is_always_shown(&end) || end.starts_with("/etc/ssl/certs") {
                self.found.env.insert(name, text(&end));
                continue;
            }
            let mut files = vec![end.clone()];
            if found.is_dir() {
                if self.reader.has_too_many_names(&end) {
                    self.found.left_out.insert(end, OmitReason::TooManyNames);
                    continue;
                }
                let listing = self.reader.list(&end);
                let unlinked = listing.iter().filter(|(_, kind)| !kind.is_symlink());
                files = unlinked.map(|(name, _)| end.join(name)).collect();
            }
            // A key could be in the part that is not read.
            let public = |text: String| {
                text.len() as u64 <= MAX_CERTIFICATES
                    && text.contains("-----BEGIN")
                    && !text.contains("PRIVATE KEY")
            };
            if files
                .iter()
                .all(|file| self.reader.text(file, MAX_CERTIFICATES + 1).is_some_and(public))
                && !self.rules.is_hidden(&end)
                && self.is_allowed(&end)
            {
                self.found.certificates.push((name, end));
            }
        }
    }
}
