//! Finds what toolchains need beside their programs: caches, choices of versions and certificates.

use std::path::Path;

use cavvy_sandbox::HOME;

use super::{MAX_SETTINGS, Surveyor, Why, text};
use crate::toolchains::known::{self, Below, Cache};
use crate::toolchains::view::Route;

const MAX_CERTIFICATES: u64 = 4 << 20;

impl Surveyor<'_> {
    pub(super) fn cache(&mut self, cache: &'static Cache) {
        let root = self.place(cache.variable, cache.default);
        let route = root.as_ref().and_then(|root| self.reach(&root.join(cache.part)));
        let holds_hidden =
            |path: &Path| self.bounds.hidden.iter().any(|hidden| hidden.starts_with(path));
        let route = route.filter(|Route { found, end, .. }| {
            found.is_dir() && !self.bounds.is_closed(end) && !holds_hidden(end)
        });
        let own = route.filter(|route| self.is_allowed(&route.end)).map(|route| {
            self.found.links.extend(route.links);
            route.end
        });
        if cache.lead == known::Lead::CargoHome
            && let Some(route) = root.and_then(|root| self.reach(&root))
            && (own.is_some() || self.is_shown(&route.end.join("bin")))
        {
            self.found.cargo_home = Some(route.end);
        }
        self.found.caches.push((cache, own));
    }

    /// Carries over the user's choices of versions.
    pub(super) fn settings(&mut self) {
        for name in known::CHOICES.into_iter().chain(known::INSTALLATIONS) {
            self.found.env.extend(self.question.env.get(name).map(|value| (name, value.clone())));
        }
        let manages = |variable| self.found.env.contains_key(variable);
        let (asdf, mise) = (manages("ASDF_DATA_DIR"), manages("MISE_DATA_DIR"));
        if let Some(text) =
            (asdf || mise).then(|| self.read(Below::Home(".tool-versions"))).flatten()
        {
            self.found.files.push((Path::new(HOME).join(".tool-versions"), text));
        }
        // The rest of that file may set secret variables.
        let tools = mise.then(|| self.read(Below::Config("mise/config.toml"))).flatten();
        if let Some(mut table) = tools.and_then(|text| text.parse::<toml::Table>().ok()) {
            table.retain(|key, _| key == "tools");
            self.found
                .files
                .push((Path::new(HOME).join(".config/mise/config.toml"), table.to_string()));
        }
        if let Some(base) = self.place("PYTHONUSERBASE", Below::Home(".local"))
            && let Some(route) = self.view.route(&base.join("lib"))
            && self.is_shown(&route.end)
        {
            self.found.env.insert("PYTHONUSERBASE", text(&base));
        }
        // The sandbox has the zone's rules, but some programs take its name from this link.
        let zone = self.view.route("/etc/localtime".as_ref()).and_then(|route| {
            Some(route.links.first()?.1.to_str()?.split_once("zoneinfo/")?.1.to_owned())
        });
        self.found.env.extend(zone.map(|zone| ("TZ", zone)));
    }

    fn read(&mut self, file: Below) -> Option<String> {
        let route = self.reach(&self.place("", file)?)?;
        self.bounds.host.allows_mount(&route.end).then_some(())?;
        self.view.text(&route.end, MAX_SETTINGS)
    }

    pub(super) fn certificates(&mut self) {
        for name in known::CERTIFICATES {
            let Some(value) = self.question.env.get(name) else { continue };
            let Some(Route { end, found, .. }) = self.reach(value.as_ref()) else { continue };
            if self.bounds.is_always_shown(&end) || end.starts_with("/etc/ssl/certs") {
                self.found.env.insert(name, text(&end));
                continue;
            }
            let mut files = vec![end.clone()];
            if found.is_dir() {
                if self.view.is_crowded(&end) {
                    self.found.left_out.insert(end, Why::Crowded);
                    continue;
                }
                let listing = self.view.list(&end);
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
                .all(|file| self.view.text(file, MAX_CERTIFICATES + 1).is_some_and(public))
                && !self.bounds.is_hidden(&end)
                && self.is_allowed(&end)
            {
                self.found.certificates.push((name, end));
            }
        }
    }
}
