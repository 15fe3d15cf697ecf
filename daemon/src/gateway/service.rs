//! The model services that cavvy knows: where each one is, and which formats it serves.
//!
//! Their variables are in `proto/variables.txt`, because the clients read those.

use cavvy_wire::Wire::{self, Chat, Gemini, Messages, Responses};
use reqwest::Url;

/// The port of an `OLLAMA_HOST` that has neither a scheme nor a port.
pub(super) const OLLAMA_PORT: u16 = 11434;

/// A provider that needs no configuration.
#[derive(Debug, PartialEq, Eq)]
pub struct Service {
    pub name: &'static str,
    /// Its public address. Absent if every user has their own.
    origin: Option<&'static str>,
    /// The endings of its other hosts' names.
    domains: &'static [&'static str],
    /// The path of its API.
    path: &'static str,
    /// The formats that it serves in full, the best first. With none, it is sent any.
    ///
    /// Several have further endpoints, which lack tools or fields that the runtimes use.
    wires: &'static [Wire],
    /// The model to use when nothing names one.
    pub default_model: Option<&'static str>,
}

const fn chat(
    name: &'static str,
    origin: &'static str,
    path: &'static str,
    default_model: Option<&'static str>,
) -> Service {
    Service { name, origin: Some(origin), domains: &[], path, wires: &[Chat], default_model }
}

/// In the order in which one is chosen by default.
pub static SERVICES: [Service; 11] = [
    Service {
        domains: &[".api.openai.com"],
        wires: &[Responses, Chat],
        ..chat("openai", "https://api.openai.com", "/v1", Some("gpt-5.5"))
    },
    Service {
        wires: &[Messages],
        ..chat("anthropic", "https://api.anthropic.com", "/v1", Some("claude-sonnet-5-5"))
    },
    chat("openrouter", "https://openrouter.ai", "/api/v1", Some("anthropic/claude-sonnet-5.5")),
    Service {
        wires: &[Chat, Gemini],
        ..chat(
            "gemini",
            "https://generativelanguage.googleapis.com",
            "/v1beta/openai",
            Some("gemini-pro-latest"),
        )
    },
    Service {
        name: "azure",
        origin: None,
        domains: &[".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"],
        path: "/openai/v1",
        wires: &[Responses, Chat],
        default_model: Some("gpt-5.5"),
    },
    chat("deepseek", "https://api.deepseek.com", "/v1", Some("deepseek-v4-pro")),
    chat("xai", "https://api.x.ai", "/v1", Some("grok-4.7")),
    chat("mistral", "https://api.mistral.ai", "/v1", Some("mistral-large-latest")),
    chat("groq", "https://api.groq.com", "/openai/v1", Some("openai/gpt-oss-120b")),
    chat("ollama", "http://127.0.0.1:11434", "/v1", None),
    Service {
        name: "litellm_proxy",
        origin: None,
        domains: &[],
        path: "/v1",
        wires: &[],
        default_model: None,
    },
];

impl Service {
    pub fn named(name: &str) -> Option<&'static Self> {
        SERVICES.iter().find(|service| service.name == name)
    }

    /// The service whose API this URL is. Another path on its host may have another format.
    pub(super) fn at(url: &Url) -> Option<&'static Self> {
        let (origin, host) = (url.origin().ascii_serialization(), url.host_str()?);
        let path = url.path().trim_end_matches('/');
        SERVICES.iter().find(|service| {
            let is_public = url.scheme() == "https" && service.origin == Some(&origin);
            (is_public || service.domains.iter().any(|domain| host.ends_with(domain)))
                && (path == service.path || path.is_empty())
        })
    }

    pub(super) fn needs_key(&self) -> bool {
        self.name != "ollama"
    }

    /// The formats in which it serves this model.
    pub(super) fn wires(&self, model: &str) -> &'static [Wire] {
        // OpenRouter translates too, but only a maker's own format reaches its models unchanged.
        match (self.name, model.split_once('/')) {
            ("openrouter", Some(("anthropic", _))) => &[Chat, Messages],
            ("openrouter", Some(("openai", _))) => &[Chat, Responses],
            ("azure", _) if is_another_makers(model) => &[Chat],
            _ => self.wires,
        }
    }

    /// Its base URL, given the value of its variable, which often lacks the API's path.
    pub(super) fn base_url(&self, given: Option<&str>) -> Option<String> {
        let Some(given) = given.map(str::trim) else {
            return Some(format!("{}{}", self.origin?, self.path));
        };
        let is_ollama = self.name == "ollama";
        let given = if is_ollama { ollama_url(given) } else { given.to_owned() };
        let Ok(mut url) = Url::parse(&given) else { return Some(given) };
        let path = url.path().trim_end_matches('/').to_owned();
        match self.name {
            "openai" => {}
            "anthropic" | "litellm_proxy" | "ollama" => {
                url.set_path(&format!("{}/v1", path.trim_end_matches("/v1")));
            }
            // Azure's portal shows the whole URL of one deployment, with an API version.
            "azure" if let Some((before, _)) = path.split_once("/openai/deployments/") => {
                url.set_path(&format!("{before}{}", self.path));
                url.set_query(None);
            }
            _ if self.path.starts_with(&format!("{path}/")) => url.set_path(self.path),
            _ => {}
        }
        // The same variable tells Ollama's server where to listen.
        if is_ollama && matches!(url.host_str(), Some("0.0.0.0" | "[::]")) {
            url.set_host(Some("127.0.0.1")).ok()?;
        }
        Some(url.into())
    }
}

/// Whether a deployment on Azure is named after a model that is not OpenAI's own.
pub(super) fn is_another_makers(deployment: &str) -> bool {
    let families = ["deepseek", "grok", "kimi", "llama", "stral", "phi-", "qwen", "glm", "gpt-oss"];
    let deployment = deployment.to_ascii_lowercase();
    families.iter().any(|family| deployment.contains(family))
}

/// `OLLAMA_HOST` may lack the scheme, the host or the port.
fn ollama_url(given: &str) -> String {
    if given.contains("://") {
        return given.into();
    }
    if given == "ollama.com" {
        return format!("https://{given}");
    }
    let (address, path) = given.split_once('/').unwrap_or((given, ""));
    let (host, port) = match address.rsplit_once(':') {
        _ if address.parse::<std::net::Ipv6Addr>().is_ok() => (format!("[{address}]"), None),
        Some((host, port)) if !address.ends_with(']') => (host.into(), Some(port.to_owned())),
        _ => (address.into(), None),
    };
    let host = if host.is_empty() { "127.0.0.1" } else { &host };
    format!("http://{host}:{}/{path}", port.unwrap_or(OLLAMA_PORT.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variables_url_is_completed() {
        for (name, given, expected) in [
            ("openai", None, "https://api.openai.com/v1"),
            ("openai", Some("http://a.example/x"), "http://a.example/x"),
            ("anthropic", None, "https://api.anthropic.com/v1"),
            ("anthropic", Some("http://a.example/x/"), "http://a.example/x/v1"),
            ("anthropic", Some("http://a.example/v1"), "http://a.example/v1"),
            ("openrouter", None, "https://openrouter.ai/api/v1"),
            ("openrouter", Some("https://openrouter.ai/api"), "https://openrouter.ai/api/v1"),
            ("gemini", None, "https://generativelanguage.googleapis.com/v1beta/openai"),
            ("gemini", Some("http://a.example/v1beta"), "http://a.example/v1beta/openai"),
            ("gemini", Some("http://a.example/v1"), "http://a.example/v1"),
            ("azure", Some("https://r.openai.azure.com/"), "https://r.openai.azure.com/openai/v1"),
            ("azure", Some("https://a.example/openai"), "https://a.example/openai/v1"),
            (
                "azure",
                Some("https://a.example/openai/deployments/d/chat/completions?api-version=1"),
                "https://a.example/openai/v1",
            ),
            ("deepseek", None, "https://api.deepseek.com/v1"),
            ("xai", None, "https://api.x.ai/v1"),
            ("groq", None, "https://api.groq.com/openai/v1"),
            ("mistral", None, "https://api.mistral.ai/v1"),
            ("ollama", None, "http://127.0.0.1:11434/v1"),
            ("ollama", Some("0.0.0.0"), "http://127.0.0.1:11434/v1"),
            ("ollama", Some(":8080"), "http://127.0.0.1:8080/v1"),
            ("ollama", Some("a.example:1/x"), "http://a.example:1/x/v1"),
            ("ollama", Some("::1"), "http://[::1]:11434/v1"),
            ("ollama", Some("[::1]"), "http://[::1]:11434/v1"),
            ("ollama", Some("https://a.example"), "https://a.example/v1"),
        ] {
            let url = Service::named(name).unwrap().base_url(given);
            assert_eq!(url.as_deref(), Some(expected), "{name} {given:?}");
        }
        assert_eq!(Service::named("azure").unwrap().base_url(None), None);
    }

    #[test]
    fn the_clients_know_the_same_providers() {
        let theirs = cavvy_proto::USUAL_PROVIDERS.iter().map(|usual| usual.name);
        assert_eq!(Vec::from_iter(theirs), Vec::from_iter(SERVICES.iter().map(|it| it.name)));
    }
}
