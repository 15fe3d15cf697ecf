//! Works out where a model is served, and with which key.
//!
//! A key goes only to the URL that it came with: the configuration's key to the configuration's
//! URL, a caller's to the caller's, and the daemon's own variable to the daemon's own.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use cavvy_proto::UsualProvider;
use cavvy_wire::gemini::Method;
use cavvy_wire::{ChatDialect, Wire};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::Url;
use serde::Deserialize;

use super::key::{KeySource, SharedKey};
use super::price::Price;
use super::price_table::REGIONAL;
use super::provider_variables::{self, ProviderVariables};
use super::service::{OLLAMA_PORT, SERVICES, Service, is_another_makers};
use crate::request::{ProviderAccess, Reason, Refusal, Secret};
use crate::systemd_credentials;
use crate::text::sample;

/// A shorter key is a placeholder, and hiding it would only garble messages.
const MIN_SECRET: usize = 8;

/// A `[providers.NAME]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    base_url: String,
    api_key_env: Option<String>,
    api_key_file: Option<PathBuf>,
    api_key_command: Option<String>,
    api_key_credential: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(default)]
    query: BTreeMap<String, String>,
    wire: Option<Wire>,
}

impl ProviderConfig {
    pub fn check(&self) -> Result<(), String> {
        let sources = [
            self.api_key_env.is_some(),
            self.api_key_file.is_some(),
            self.api_key_command.is_some(),
            self.api_key_credential.is_some(),
        ];
        if sources.into_iter().filter(|given| *given).count() > 1 {
            let keys = "api_key_env, api_key_file, api_key_command and api_key_credential";
            return Err(format!("give only one of {keys}"));
        }
        if self
            .api_key_credential
            .as_deref()
            .is_some_and(|name| !systemd_credentials::is_name(name))
        {
            return Err("api_key_credential takes a credential's name, not a path".into());
        }
        if self.key_file().is_some_and(|path| path.is_relative()) {
            return Err("api_key_file must be an absolute path, or begin with ~/".into());
        }
        Provider::new(self, None).map(drop)
    }

    pub fn key_file(&self) -> Option<PathBuf> {
        self.api_key_file.as_deref().map(crate::home::expand)
    }

    async fn key(
        &self,
        name: &str,
        brought: Option<&ProviderAccess>,
    ) -> Result<SharedKey, Refusal> {
        let command = self.api_key_command.clone().map(KeySource::Command);
        let source = self.key_file().map(KeySource::File).or(command);
        let key = if let Some(variable) = &self.api_key_env {
            Some(self.key_from_variable(name, variable, brought)?)
        } else if let Some(credential) = &self.api_key_credential {
            let key = systemd_credentials::read(credential).and_then(|key| Secret::new(&key));
            let remedy = format!(
                "put it in the file {credential} in the unit's folder of keys, or give the unit \
                 LoadCredential={credential}:FILE, and restart it"
            );
            Some(key.ok_or_else(|| missing_key(name, &remedy))?)
        } else if let Some(source) = &source {
            Some(source.read().await.map_err(|why| missing_key(name, &why))?)
        } else {
            None
        };
        SharedKey::new(key, source).map_err(|why| unusable(name, &why))
    }

    fn key_from_variable(
        &self,
        name: &str,
        variable: &str,
        brought: Option<&ProviderAccess>,
    ) -> Result<Secret, Refusal> {
        let for_this_url =
            |access: &&ProviderAccess| access.base_url.as_deref() == Some(&self.base_url);
        let brought = brought.filter(for_this_url).and_then(|access| access.key.clone());
        let own = provider_variables::own(variable).and_then(|key| Secret::new(&key));
        own.or(brought).ok_or_else(|| {
            let pairs =
                [("provider", name), ("base_url", &self.base_url), ("api_key_env", variable)];
            let metadata =
                HashMap::from(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
            Refusal { metadata, ..missing_key(name, &format!("set {variable}")) }
        })
    }
}

/// A model provider, with its URL, key and headers worked out. Its clones share the key.
#[derive(Debug, Clone)]
pub struct Provider {
    base: Url,
    key: Arc<SharedKey>,
    headers: HeaderMap,
    /// What it is known to be, by its URL or its name.
    service: Option<&'static Service>,
    /// The format that the configuration or its name gives, which is then its only one.
    wire: Option<Wire>,
    /// The model's name there, on which the formats can depend.
    model: String,
    /// Whether no variable and no table names it, as for a local Ollama.
    pub is_implied: bool,
}

impl Provider {
    pub async fn resolve<'a>(
        name: &str,
        configured: impl Iterator<Item = (&'a str, &'a ProviderConfig)>,
        brought: Option<&ProviderAccess>,
    ) -> Result<Self, Refusal> {
        let configured: BTreeMap<_, _> = configured.collect();
        let mut provider = Self::find(name, configured.iter().map(|(n, c)| (*n, *c)), brought)?;
        if let Some(config) = configured.get(name) {
            provider.key = config.key(name, brought).await?.into();
        }
        Ok(provider)
    }

    /// The same, but a configured provider's key is not fetched.
    pub fn find<'a>(
        name: &str,
        configured: impl Iterator<Item = (&'a str, &'a ProviderConfig)>,
        brought: Option<&ProviderAccess>,
    ) -> Result<Self, Refusal> {
        let configured: BTreeMap<_, _> = configured.collect();
        let wrong = |why: String| unusable(name, &why);
        if let Some(config) = configured.get(name) {
            // A table with another service's name may be for a proxy in front of it.
            let named = Service::named(name).filter(|it| matches!(it.name, "openai" | "anthropic"));
            return Self::new(config, named).map_err(wrong);
        }
        if let Some((service, usual)) = Service::named(name).zip(UsualProvider::named(name)) {
            return Self::usual(service, usual, ProviderVariables::of(usual, brought));
        }
        let Some(ProviderAccess { base_url: Some(base_url), key, .. }) = brought else {
            let known: Vec<_> =
                SERVICES.iter().map(|service| service.name).chain(configured.into_keys()).collect();
            let (name, known) = (sample(name), known.join(", "));
            let message = format!(
                "unknown provider {name}; use one of {known}, or add it to the configuration"
            );
            return Err(Refusal::new(Reason::UnknownProvider, message));
        };
        let key = SharedKey::new(key.clone(), None).map_err(wrong)?.into();
        Ok(Self { key, ..Self::new(&at(base_url.clone()), None).map_err(wrong)? })
    }

    fn usual(
        service: &'static Service,
        usual: &UsualProvider,
        variables: ProviderVariables,
    ) -> Result<Self, Refusal> {
        let name = service.name;
        let wrong = |why: String| unusable(name, &why);
        if variables.key.is_none() && service.needs_key() {
            return Err(missing_key(name, &format!("set {}", usual.key_variable)));
        }
        let base_url = service.base_url(variables.base_url.as_deref()).ok_or_else(|| {
            let message = format!("the provider {name} has no URL; set {}", usual.url_variable);
            Refusal::new(Reason::UnknownProvider, message)
        })?;
        let (key, headers) = variables.key_and_headers(name).map_err(wrong)?;
        Ok(Self {
            key: SharedKey::new(key, None).map_err(wrong)?.into(),
            is_implied: variables.key.is_none() && variables.base_url.is_none(),
            ..Self::new(&ProviderConfig { headers, ..at(base_url) }, Some(service))
                .map_err(wrong)?
        })
    }

    fn new(config: &ProviderConfig, named: Option<&'static Service>) -> Result<Self, String> {
        let mut base = Url::parse(config.base_url.trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or("the base URL must begin with http:// or https://")?;
        if !config.query.is_empty() {
            base.query_pairs_mut().extend_pairs(&config.query);
        }
        let mut headers = HeaderMap::new();
        for (header, value) in &config.headers {
            let pair = HeaderName::try_from(header).ok().zip(sensitive(value));
            let (header, value) = pair.ok_or_else(|| {
                format!("the header {header:?} has a character that HTTP forbids")
            })?;
            headers.insert(header, value);
        }
        // Under Anthropic's name, another service such as OpenRouter is used for its Messages.
        let is_anthropic = named.is_some_and(|named| named.name == "anthropic");
        let wire = config.wire.or(is_anthropic.then_some(Wire::Messages));
        let service = Service::at(&base).or(named);
        let (key, model) = Default::default();
        Ok(Self { base, key, headers, service, wire, model, is_implied: false })
    }

    /// The provider as it serves the model with this name.
    pub fn serving(self, model: &str) -> Self {
        Self { model: model.into(), ..self }
    }

    /// The name of the service that it is known to be.
    pub fn service(&self) -> Option<&'static str> {
        self.service.map(|service| service.name)
    }

    /// Whether its name, its host or its port says that it is an Ollama server.
    pub fn is_ollama(&self, name: &str) -> bool {
        name == "ollama" || self.is_hosted_ollama() || self.base.port() == Some(OLLAMA_PORT)
    }

    pub(super) fn is_hosted_ollama(&self) -> bool {
        self.base.host_str() == Some("ollama.com")
    }

    /// The shipped price of its model. `name` is the provider's own, for one of no known kind.
    pub fn price(&self, name: &str) -> Option<Price> {
        let host = self.base.host_str().unwrap_or_default();
        // Only a local Ollama is free.
        let seller = if self.is_hosted_ollama() { "" } else { self.service().unwrap_or(name) };
        let factor = if host.ends_with(".api.openai.com") { REGIONAL } else { 1.0 };
        Price::shipped(seller, &self.model).map(|price| price.times(factor))
    }

    /// Its formats, the best first. With none, it is sent whatever the runtime speaks, but Gemini's.
    fn wires(&self) -> &[Wire] {
        match (&self.wire, self.service) {
            (Some(wire), _) => std::slice::from_ref(wire),
            // Many servers imitate OpenAI, and all of those have Chat Completions.
            (None, Some(Service { name: "openai", .. })) if Service::at(&self.base).is_none() => {
                &[Wire::Chat, Wire::Responses]
            }
            // Google's own API is known to be only beside its imitation of OpenAI's.
            (None, Some(Service { name: "gemini", .. })) if self.google_path().is_none() => {
                &[Wire::Chat]
            }
            (None, service) => service.map_or(&[], |service| service.wires(&self.model)),
        }
    }

    /// The format to choose for a runtime that speaks several.
    pub fn preferred_wire(&self) -> Wire {
        self.wires().first().copied().unwrap_or_default()
    }

    /// The format in which to send a request that a runtime made in `runtime`.
    pub fn wire_for(&self, runtime: Wire) -> Wire {
        match self.wires() {
            [best, others @ ..] if !others.contains(&runtime) => *best,
            // Few servers have Gemini's format, and nearly all have this one.
            [] if runtime == Wire::Gemini => Wire::Chat,
            _ => runtime,
        }
    }

    pub(super) fn key(&self) -> &SharedKey {
        &self.key
    }

    /// A request in this format, with the fields that this server needs in place of their twins.
    pub(super) fn adapt(&self, wire: Wire, body: &Bytes) -> Bytes {
        let is_azure =
            self.service() == Some("azure") || self.base.path().contains("/openai/deployments/");
        let is_openai = matches!(Service::at(&self.base), Some(Service { name: "openai", .. }))
            || (is_azure && !is_another_makers(&self.model));
        let dialect = ChatDialect {
            max_completion_tokens: is_openai || ChatDialect::refuses_max_tokens(&self.model),
            stream_options: match self.service() {
                // It always reports its usage, and refuses fields that it does not know.
                Some("mistral") => Some(false),
                // opencode's clients for these two do not ask.
                Some("groq" | "openrouter") => Some(true),
                _ => None,
            },
        };
        let adapted = (wire == Wire::Chat).then(|| dialect.adapt(body)).flatten();
        adapted.map_or_else(|| body.clone(), Bytes::from)
    }

    pub fn base_url(&self) -> &Url {
        &self.base
    }

    /// The scheme, host and port, which unlike the whole URL hold no secret.
    pub fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }

    /// The path of Google's own API, if the base URL is its imitation of OpenAI's.
    fn google_path(&self) -> Option<&str> {
        let path = self.base.path().trim_end_matches('/').strip_suffix("/openai");
        path.filter(|_| self.service() == Some("gemini"))
    }

    pub(super) fn url(&self, wire: Wire, streams: bool) -> Url {
        let (mut url, is_gemini) = (self.base.clone(), wire == Wire::Gemini);
        let base = self.google_path().filter(|_| is_gemini).unwrap_or(self.base.path());
        url.set_path(&format!("{}/{}", base.trim_end_matches('/'), wire.format().path));
        // As one encoded segment, a model's name cannot lead to another path.
        if is_gemini && let Ok(mut segments) = url.path_segments_mut() {
            let method = if streams { Method::Stream } else { Method::Generate };
            segments.push(&method.segment(&self.model));
        }
        if is_gemini && streams {
            url.query_pairs_mut().append_pair("alt", "sse");
        }
        url
    }

    pub(super) fn headers(&self, wire: Wire) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let key_headers =
            |key: Secret| (wire.format().key_headers)(key.expose(), self.base.host_str());
        for (name, value) in self.key.current().into_iter().flat_map(key_headers) {
            headers.extend(sensitive(&value).map(|value| (HeaderName::from_static(name), value)));
        }
        headers.extend(self.headers.clone());
        headers
    }

    /// Takes the key, and whatever else may be one, out of an error that quotes the request.
    pub(super) fn redact(&self, text: &str) -> String {
        let headers =
            self.headers.values().filter_map(|value| value.to_str().ok()?.rsplit(' ').next());
        let query: Vec<_> = self.base.query_pairs().map(|(_, value)| value).collect();
        let keys = self.key.all();
        let secrets =
            keys.iter().map(Secret::expose).chain(headers).chain(query.iter().map(AsRef::as_ref));
        secrets
            .chain(self.base.password())
            .filter(|secret| secret.len() >= MIN_SECRET)
            .fold(text.to_owned(), |text, secret| text.replace(secret, "[key]"))
    }
}

fn at(base_url: String) -> ProviderConfig {
    ProviderConfig { base_url, ..ProviderConfig::default() }
}

fn unusable(provider: &str, why: &str) -> Refusal {
    Refusal::invalid(format!("cannot use the provider {}: {why}", sample(provider)))
}

fn missing_key(provider: &str, remedy: &str) -> Refusal {
    let mut message = format!("no API key for the provider {provider}: {remedy}");
    if matches!(provider, "openai" | "anthropic") {
        message += ". A ChatGPT or Claude subscription login does not serve, because the key is \
                    added outside the sandbox. For another provider, set its key or give --model PROVIDER/NAME";
    }
    Refusal::new(Reason::MissingKey, message)
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn resolve(
        name: &str,
        config: &str,
        url: Option<&str>,
    ) -> Result<(String, Option<Secret>), Reason> {
        let config: BTreeMap<String, ProviderConfig> = toml::from_str(config).unwrap();
        let brought = ProviderAccess {
            provider: name.into(),
            base_url: url.map(Into::into),
            key: Secret::new("callers"),
            ..ProviderAccess::default()
        };
        let configured = config.iter().map(|(name, config)| (name.as_str(), config));
        let provider = Provider::resolve(name, configured, Some(&brought))
            .await
            .map_err(|refusal| refusal.reason)?;
        Ok((provider.url(Wire::Chat, true).to_string(), provider.key.current()))
    }

    #[tokio::test]
    async fn a_key_goes_only_to_the_url_that_it_came_with() {
        let (ours, theirs) = ("http://a.example.com/v1", "http://b.example.com");
        let url = format!("{ours}/chat/completions");
        let keyless = format!("openai = {{ base_url = '{ours}' }}");
        assert_eq!(resolve("openai", &keyless, None).await, Ok((url.clone(), None)));

        let command = format!("p = {{ base_url = '{ours}', api_key_command = 'echo configured' }}");
        assert_eq!(
            resolve("p", &command, Some(theirs)).await,
            Ok((url.clone(), Secret::new("configured")))
        );

        let variable =
            format!("p = {{ base_url = '{ours}', api_key_env = 'CAVVY_TEST_NEVER_SET' }}");
        assert_eq!(resolve("p", &variable, Some(theirs)).await, Err(Reason::MissingKey));
        assert_eq!(resolve("p", &variable, Some(ours)).await, Ok((url, Secret::new("callers"))));

        let proxy = (format!("{theirs}/v1/chat/completions"), Secret::new("callers"));
        assert_eq!(resolve("litellm_proxy", "", Some(theirs)).await, Ok(proxy));
        assert_eq!(resolve("p", "", None).await, Err(Reason::UnknownProvider));
    }

    #[tokio::test]
    async fn a_query_is_encoded_and_follows_the_path() {
        let config = "p = { base_url = 'http://example.com/v1/', query = { v = 'a&b' } }";
        assert_eq!(
            resolve("p", config, None).await.unwrap().0,
            "http://example.com/v1/chat/completions?v=a%26b"
        );
    }

    #[test]
    fn geminis_format_goes_only_where_it_is_known_to_be_served() {
        let google = "https://generativelanguage.googleapis.com/v1beta/models";
        let own = "p = { base_url = 'http://a.example/x/', query = { v = '1' }, wire = 'gemini' }";
        for (model, config, url, expected) in [
            ("gemini/models/m", "", None, format!("{google}/m:streamGenerateContent?alt=sse")),
            ("gemini/../m?", "", None, format!("{google}/..%2Fm%3F:streamGenerateContent?alt=sse")),
            (
                "gemini/m",
                "",
                Some("http://a.example/v1"),
                "http://a.example/v1/chat/completions".into(),
            ),
            ("p/m", "", Some("http://a.example/v1"), "http://a.example/v1/chat/completions".into()),
            (
                "p/m",
                own,
                None,
                "http://a.example/x/models/m:streamGenerateContent?v=1&alt=sse".into(),
            ),
        ] {
            let (name, model) = model.split_once('/').unwrap();
            let config: BTreeMap<String, ProviderConfig> = toml::from_str(config).unwrap();
            let (base_url, key) = (url.map(Into::into), Secret::new("key"));
            let brought = ProviderAccess { base_url, key, ..ProviderAccess::default() };
            let configured = config.iter().map(|(name, config)| (name.as_str(), config));
            let provider = Provider::find(name, configured, Some(&brought)).unwrap().serving(model);
            assert_eq!(provider.url(provider.wire_for(Wire::Gemini), true).as_str(), expected);
        }
    }

    #[tokio::test]
    async fn a_key_of_8_bytes_is_taken_out_of_an_error() {
        for (key, shown) in [("1234567", "1234567"), ("12345678", "[key]")] {
            let access = ProviderAccess { key: Secret::new(key), ..ProviderAccess::default() };
            let provider = Provider::resolve("openai", [].into_iter(), Some(&access)).await;
            assert_eq!(provider.unwrap().redact(key), shown);
        }
    }

    #[tokio::test]
    async fn a_new_key_reaches_every_clone_and_the_old_one_stays_hidden() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |key: &str| std::fs::write(&file, key).unwrap();
        let api_key_file = Some(file.path().into());
        let config = ProviderConfig { api_key_file, ..at("http://a.example".into()) };
        write("the-first-key");
        let provider = Provider::resolve("p", [("p", &config)].into_iter(), None).await.unwrap();
        let clone = provider.clone();
        for (key, changes) in [("the-first-key", false), ("the-second-key", true), ("", false)] {
            write(key);
            assert_eq!(provider.key().refresh(provider.key().current()).await, changes);
        }
        assert!(clone.key().refresh(Secret::new("the-first-key")).await);
        assert_eq!(clone.headers(Wire::Chat)["authorization"], "Bearer the-second-key");
        assert_eq!(clone.redact("the-first-key the-second-key"), "[key] [key]");
    }

    #[test]
    fn a_request_keeps_its_format_unless_the_provider_is_known_to_lack_it() {
        use Wire::{Chat as C, Messages as M, Responses as R};
        let table = |name: &str, url: &str| format!("{name} = {{ base_url = '{url}' }}");
        let (none, other) = (String::new, Some("http://a.example/v1"));
        // What a runtime with a choice speaks, and what Responses, Chat and Messages become.
        for (model, config, url, expected) in [
            ("openai/m", none(), None, [R, R, C, R]),
            ("openai/m", none(), other, [C, R, C, C]),
            ("openai/m", none(), Some("https://r.openai.azure.com/openai/v1/"), [R, R, C, R]),
            ("openai/m", none(), Some("https://eu.api.openai.com/v1"), [R, R, C, R]),
            ("anthropic/m", none(), None, [M, M, M, M]),
            ("anthropic/m", none(), Some("https://api.deepseek.com/anthropic"), [M, M, M, M]),
            ("anthropic/m", none(), Some("https://openrouter.ai/api"), [M, M, M, M]),
            ("anthropic/m", table("anthropic", "https://api.x.ai/v1"), None, [M, M, M, M]),
            ("azure/m", none(), other, [R, R, C, R]),
            ("azure/DeepSeek-V4", none(), other, [C, C, C, C]),
            ("gemini/m", none(), None, [C, C, C, C]),
            ("openrouter/google/m", none(), None, [C, C, C, C]),
            ("openrouter/openai/m", none(), None, [C, R, C, C]),
            ("openrouter/anthropic/m", none(), None, [C, C, C, M]),
            ("litellm_proxy/m", none(), other, [C, R, C, M]),
            ("p/m", none(), other, [C, R, C, M]),
            ("p/m", table("p", "https://api.groq.com/openai/v1"), None, [C, C, C, C]),
            ("p/m", table("p", "https://api.deepseek.com/anthropic/v1"), None, [C, R, C, M]),
            ("gemini/m", table("gemini", "http://a.example"), None, [C, R, C, M]),
            (
                "p/m",
                "p = { base_url = 'http://a.example', wire = 'messages' }".into(),
                None,
                [M; 4],
            ),
        ] {
            let (name, model) = model.split_once('/').unwrap();
            let config: BTreeMap<String, ProviderConfig> = toml::from_str(&config).unwrap();
            let (base_url, key) = (url.map(Into::into), Secret::new("key"));
            let brought = ProviderAccess { base_url, key, ..ProviderAccess::default() };
            let configured = config.iter().map(|(name, config)| (name.as_str(), config));
            let provider = Provider::find(name, configured, Some(&brought)).unwrap().serving(model);
            let [responses, chat, messages] = [R, C, M].map(|wire| provider.wire_for(wire));
            let found = [provider.preferred_wire(), responses, chat, messages];
            assert_eq!(found, expected, "{name}/{model} at {}", provider.base);
        }
    }
}
