//! What the variables of a usual provider say. All are the caller's, or all the daemon's, so that
//! a key or a header goes only to the URL that it came with.

use std::collections::BTreeMap;

use cavvy_proto::UsualProvider;

use super::key::fits_a_header;
use crate::request::{ProviderAccess, Secret};
use crate::systemd_credentials;
use crate::text::sample;

const CUSTOM_HEADERS: &str = "ANTHROPIC_CUSTOM_HEADERS";
const MAX_CUSTOM_HEADERS: usize = 16 << 10;
/// These would send a request elsewhere, or break its framing or the reading of its reply.
const REFUSED_HEADERS: [&str; 6] =
    ["host", "content-length", "transfer-encoding", "connection", "upgrade", "accept-encoding"];
/// The variables that hold one header's value. Of two for the same header, the later wins.
const HEADERS: [(&str, &str); 6] = [
    ("OPENAI_ORGANIZATION", "openai-organization"),
    ("OPENAI_ORG_ID", "openai-organization"),
    ("OPENAI_PROJECT", "openai-project"),
    ("OPENAI_PROJECT_ID", "openai-project"),
    ("OR_SITE_URL", "http-referer"),
    ("OR_APP_NAME", "x-title"),
];
/// The variables whose value is sent only as `Authorization: Bearer`.
const TOKENS: [&str; 3] = ["ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN"];
const MODELS: [&str; 2] = ["ANTHROPIC_MODEL", "AZURE_OPENAI_DEPLOYMENT"];
const ALIASES: [(&str, &str); 3] = [
    ("ANTHROPIC_DEFAULT_OPUS_MODEL", "opus"),
    ("ANTHROPIC_DEFAULT_SONNET_MODEL", "sonnet"),
    ("ANTHROPIC_DEFAULT_HAIKU_MODEL", "haiku"),
];

/// The values of one provider's variables.
pub struct ProviderVariables {
    pub key: Option<Secret>,
    pub base_url: Option<String>,
    further: BTreeMap<&'static str, Secret>,
}

impl ProviderVariables {
    pub fn of(usual: &UsualProvider, brought: Option<&ProviderAccess>) -> Self {
        let secret = |name: &str| match brought {
            Some(access) => access.variables.get(name).cloned(),
            None => Secret::new(&own(name)?),
        };
        let (key, base_url) = match brought {
            Some(access) => (access.key.clone(), access.base_url.clone()),
            None => (usual.key_variables().find_map(secret), usual.url_variables().find_map(own)),
        };
        let further = usual.further_variables.iter().filter_map(|it| Some((*it, secret(it)?)));
        Self { key, base_url, further: further.collect() }
    }

    /// The name of the model to use if no request names one. A variable wins over `preferred`.
    pub fn model<'a>(&'a self, preferred: Option<&'a str>) -> Option<&'a str> {
        let model = MODELS.iter().find_map(|name| self.further.get(name)).map(Secret::expose);
        let model = model.or(preferred);
        self.alias(model.unwrap_or("sonnet")).or(model)
    }

    /// The model that a variable makes one of Claude Code's aliases stand for.
    pub fn alias(&self, alias: &str) -> Option<&str> {
        let (variable, _) = ALIASES.iter().find(|(_, known)| *known == alias)?;
        self.further.get(variable).map(Secret::expose)
    }

    /// The key to send in the format's usual way, and the headers to add.
    pub(super) fn key_and_headers(
        &self,
        provider: &str,
    ) -> Result<(Option<Secret>, BTreeMap<String, String>), String> {
        let (mut key, mut headers) = (self.key.clone(), BTreeMap::new());
        // Beside a key, a token is for a gateway at the caller's own URL, which may want both.
        let is_gateway = provider == "anthropic" && self.base_url.is_some();
        let token = TOKENS.iter().find_map(|name| self.further.get(name));
        if let Some(token) = token.filter(|token| is_gateway || key.as_ref() == Some(token)) {
            if !fits_a_header(token) {
                return Err("its token has a space or a character that is not ASCII".into());
            }
            headers.insert("authorization".into(), format!("Bearer {}", token.expose()));
            key.take_if(|key| key == token);
        }
        if let Some(key) = key.as_ref().filter(|key| provider == "azure" && fits_a_header(key)) {
            headers.insert("api-key".into(), key.expose().into());
        }
        for (variable, header) in HEADERS {
            headers
                .extend(self.further.get(variable).map(|it| (header.into(), it.expose().into())));
        }
        if let Some(lines) = self.further.get(CUSTOM_HEADERS) {
            headers.extend(custom_headers(lines.expose())?);
        }
        Ok((key, headers))
    }
}

/// Reads `Name: Value` lines. An error quotes none of them, since any part may be a key.
fn custom_headers(text: &str) -> Result<Vec<(String, String)>, String> {
    if text.len() > MAX_CUSTOM_HEADERS {
        return Err(format!("{CUSTOM_HEADERS} may have {} KiB", MAX_CUSTOM_HEADERS >> 10));
    }
    let header = |line: &str| {
        let pair = line.split_once(':').map(|(name, value)| (name.trim(), value.trim()));
        let (name, value) = pair
            .filter(|(name, _)| hyper::header::HeaderName::try_from(*name).is_ok())
            .ok_or(format!("each line of {CUSTOM_HEADERS} must be `Name: Value`"))?;
        let name = name.to_ascii_lowercase();
        if REFUSED_HEADERS.contains(&name.as_str()) {
            return Err(format!("{CUSTOM_HEADERS} cannot set {}", sample(&name)));
        }
        Ok((name, value.to_owned()))
    };
    text.lines().filter(|line| !line.trim().is_empty()).map(header).collect()
}

/// One of the daemon's variables. A credential of the same name stands in for one that is not set.
pub(super) fn own(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.is_empty())
        .or_else(|| systemd_credentials::read(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_send_exactly_the_variables_that_have_a_meaning() {
        let sent = cavvy_proto::USUAL_PROVIDERS.iter().flat_map(|usual| usual.further_variables);
        let read = HEADERS
            .into_iter()
            .chain(ALIASES)
            .map(|(variable, _)| variable)
            .chain(TOKENS)
            .chain(MODELS);
        assert_eq!(
            std::collections::BTreeSet::from_iter(sent.copied()),
            read.chain([CUSTOM_HEADERS]).collect()
        );
    }

    #[test]
    fn custom_headers_may_have_16_kib() {
        for (size, fits) in [(16 << 10, true), ((16 << 10) + 1, false)] {
            assert_eq!(custom_headers(&format!("a:{}", "b".repeat(size - 2))).is_ok(), fits);
        }
    }
}
