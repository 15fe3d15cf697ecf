//! Works out where a model is served, and with which key.
//!
//! A key goes only to the URL that it came with: the configuration's key to the configuration's
//! URL, a caller's to the caller's, and the daemon's own variable to the daemon's own.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use cavvy_proto::{USUAL_PROVIDERS, UsualProvider};
use cavvy_wire::{ANTHROPIC_HOST, OPENAI_HOST, Wire};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::Url;
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::request::{ProviderAccess, Reason, Refusal, Secret};
use crate::systemd_credentials;
use crate::text::sample;

/// How long a key's file or command may take.
const KEY_LIMIT: Duration = Duration::from_secs(30);
const MAX_KEY: u64 = 16 << 10;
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
        Provider::new("", self, None).map(drop)
    }

    pub fn key_file(&self) -> Option<PathBuf> {
        self.api_key_file.as_deref().map(crate::home::expand)
    }

    async fn key(
        &self,
        name: &str,
        brought: Option<&ProviderAccess>,
    ) -> Result<Option<Secret>, Refusal> {
        let (source, read) = if let Some(variable) = &self.api_key_env {
            return self.key_from_variable(name, variable, brought).map(Some);
        } else if let Some(credential) = &self.api_key_credential {
            let key = systemd_credentials::read(credential).and_then(|key| Secret::new(&key));
            let remedy = format!(
                "put it in the file {credential} in the unit's folder of keys, or give the unit \
                 LoadCredential={credential}:FILE, and restart it"
            );
            return key.map(Some).ok_or_else(|| missing_key(name, &remedy));
        } else if let Some(path) = self.key_file() {
            let read = async { read_key(tokio::fs::File::open(&path).await?).await };
            (path.display().to_string(), tokio::time::timeout(KEY_LIMIT, read).await)
        } else if let Some(command) = &self.api_key_command {
            (
                "api_key_command".to_owned(),
                tokio::time::timeout(KEY_LIMIT, run_key_command(command)).await,
            )
        } else {
            return Ok(None);
        };
        let key = read.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()));
        key.map(Some)
            .map_err(|error| missing_key(name, &format!("cannot get it from {source}: {error}")))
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
        own_variable(variable).and_then(|key| Secret::new(&key)).or(brought).ok_or_else(|| {
            let pairs =
                [("provider", name), ("base_url", &self.base_url), ("api_key_env", variable)];
            let metadata =
                HashMap::from(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
            Refusal { metadata, ..missing_key(name, &format!("set {variable}")) }
        })
    }
}

/// A model provider, with its URL, key and headers worked out.
#[derive(Debug, Clone)]
pub struct Provider {
    base: Url,
    key: Option<Secret>,
    headers: HeaderMap,
    wire: Wire,
}

impl Provider {
    pub async fn resolve<'a>(
        name: &str,
        configured: impl Iterator<Item = (&'a str, &'a ProviderConfig)>,
        brought: Option<&ProviderAccess>,
    ) -> Result<Self, Refusal> {
        let configured: BTreeMap<_, _> = configured.collect();
        let wrong =
            |why| Refusal::invalid(format!("cannot use the provider {}: {why}", sample(name)));
        if let Some(config) = configured.get(name) {
            return Self::new(name, config, config.key(name, brought).await?).map_err(wrong);
        }
        let Some(usual) = USUAL_PROVIDERS.iter().find(|usual| usual.name == name) else {
            let Some(ProviderAccess { base_url: Some(base_url), key, .. }) = brought else {
                let known: Vec<_> = USUAL_PROVIDERS
                    .iter()
                    .map(|usual| usual.name)
                    .chain(configured.into_keys())
                    .collect();
                let (name, known) = (sample(name), known.join(", "));
                let message = format!(
                    "unknown provider {name}; use one of {known}, or add it to the configuration"
                );
                return Err(Refusal::new(Reason::UnknownProvider, message));
            };
            return Self::new(name, &at(base_url.clone()), key.clone()).map_err(wrong);
        };
        let (base_url, key) = match brought {
            Some(access) => (access.base_url.clone(), access.key.clone()),
            None => (
                own_variable(usual.url_variable),
                own_variable(usual.key_variable).and_then(|key| Secret::new(&key)),
            ),
        };
        let key = key.ok_or_else(|| missing_key(name, &format!("set {}", usual.key_variable)))?;
        Self::new(name, &at(usual_url(usual, base_url)?), Some(key)).map_err(wrong)
    }

    fn new(name: &str, config: &ProviderConfig, key: Option<Secret>) -> Result<Self, String> {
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
        if key.as_ref().is_some_and(|key| !key.expose().bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err("its key has a space, a line break or a character that is not ASCII".into());
        }
        let wire = config.wire.unwrap_or(Wire::usual_for(name, base.host_str()));
        Ok(Self { base, key, headers, wire })
    }

    /// The format to choose for a runtime that speaks several.
    pub fn preferred_wire(&self) -> Wire {
        self.wire
    }

    pub fn base_url(&self) -> &Url {
        &self.base
    }

    /// The scheme, host and port, which unlike the whole URL hold no secret.
    pub fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }

    pub(super) fn url(&self, wire: Wire) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{}", self.base.path().trim_end_matches('/'), wire.format().path));
        url
    }

    pub(super) fn headers(&self, wire: Wire) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let key_headers =
            |key: &Secret| (wire.format().key_headers)(key.expose(), self.base.host_str());
        for (name, value) in self.key.iter().flat_map(key_headers) {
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
        let secrets = self
            .key
            .iter()
            .map(Secret::expose)
            .chain(headers)
            .chain(query.iter().map(AsRef::as_ref));
        secrets
            .chain(self.base.password())
            .filter(|secret| secret.len() >= MIN_SECRET)
            .fold(text.to_owned(), |text, secret| text.replace(secret, "[key]"))
    }
}

fn at(base_url: String) -> ProviderConfig {
    ProviderConfig { base_url, ..ProviderConfig::default() }
}

fn usual_url(usual: &UsualProvider, given: Option<String>) -> Result<String, Refusal> {
    match (usual.name, given) {
        ("openai", Some(url)) => Ok(url),
        ("openai", None) => Ok(format!("https://{OPENAI_HOST}/v1")),
        ("anthropic", None) => Ok(format!("https://{ANTHROPIC_HOST}/v1")),
        // These two variables are usually set without the version.
        (_, Some(url)) => {
            Ok(format!("{}/v1", url.trim().trim_end_matches('/').trim_end_matches("/v1")))
        }
        (name, None) => Err(Refusal::new(
            Reason::UnknownProvider,
            format!("the provider {name} has no URL; set {}", usual.url_variable),
        )),
    }
}

fn missing_key(provider: &str, remedy: &str) -> Refusal {
    let message = format!(
        "no API key for the provider {provider}: {remedy}. A ChatGPT or Claude subscription login does not serve, \
         because the key is added outside the sandbox"
    );
    Refusal::new(Reason::MissingKey, message)
}

/// A credential of the same name stands in for a variable that is not set.
fn own_variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .filter(|value| !value.is_empty())
        .or_else(|| systemd_credentials::read(name))
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

async fn read_key(source: impl AsyncRead + Unpin) -> std::io::Result<Secret> {
    let mut bytes = Vec::new();
    source.take(MAX_KEY).read_to_end(&mut bytes).await?;
    let text = cavvy_proto::text::decode(&bytes)?;
    Secret::new(&text).ok_or_else(|| std::io::Error::other("it gave nothing"))
}

async fn run_key_command(command: &str) -> std::io::Result<Secret> {
    let mut child = tokio::process::Command::new("/bin/sh")
        .args(["-c", command])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut output = child.stdout.take().expect("its output is piped");
    let key = read_key(&mut output).await;
    // A closed pipe would kill a command that prints more.
    tokio::io::copy(&mut output, &mut tokio::io::sink()).await?;
    let status = child.wait().await?;
    if status.success() {
        key
    } else {
        Err(std::io::Error::other(format!("it ended with {status}")))
    }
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
        };
        let configured = config.iter().map(|(name, config)| (name.as_str(), config));
        let provider = Provider::resolve(name, configured, Some(&brought))
            .await
            .map_err(|refusal| refusal.reason)?;
        Ok((provider.url(Wire::Chat).to_string(), provider.key))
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

    #[tokio::test]
    async fn a_key_of_8_bytes_is_taken_out_of_an_error() {
        for (key, shown) in [("1234567", "1234567"), ("12345678", "[key]")] {
            let access =
                ProviderAccess { provider: "openai".into(), base_url: None, key: Secret::new(key) };
            let provider = Provider::resolve("openai", [].into_iter(), Some(&access)).await;
            assert_eq!(provider.unwrap().redact(key), shown);
        }
    }

    #[tokio::test]
    async fn a_key_is_read_up_to_16_kib() {
        // The last is more than a pipe holds.
        for size in [16 << 10, (16 << 10) + 1, 1 << 20] {
            let command = format!("head -c {size} /dev/zero | tr '\\0' k");
            let key = run_key_command(&command).await.unwrap();
            assert_eq!(key.expose().len(), 16 << 10);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_keys_command_may_take_30_seconds() {
        let api_key_command = Some("exec sleep 600".into());
        let config = ProviderConfig { api_key_command, ..ProviderConfig::default() };
        let key = crate::testing::given_up_at(Duration::from_secs(30), config.key("p", None));
        assert!(key.await.unwrap_err().message.contains("timed out"));
    }
}
