//! What a model's name says about who serves it, and so about its rules and its replies.

use serde_json::Value;

/// The service behind a Chat Completions endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Vendor {
    /// Also stands for every name that is not known.
    OpenAi,
    Gemini,
    DeepSeek,
    /// Its names have the form `MAKER/MODEL`.
    OpenRouter,
}

/// The model that a request names.
#[derive(Clone, Copy)]
pub(super) struct Name<'a>(&'a str);

impl<'a> Name<'a> {
    pub fn of(body: &'a Value) -> Self {
        Self(body["model"].as_str().unwrap_or_default())
    }

    /// The model in the path of a request to Gemini.
    pub fn in_path(path: &'a str) -> Self {
        Self(path.rsplit('/').next().unwrap_or_default())
    }

    pub fn vendor(self) -> Vendor {
        match self.0 {
            name if name.contains('/') => Vendor::OpenRouter,
            name if name.starts_with("gemini") => Vendor::Gemini,
            name if name.starts_with("deepseek") => Vendor::DeepSeek,
            _ => Vendor::OpenAi,
        }
    }

    /// Whether it is one of OpenAI's reasoning models, served by OpenAI.
    pub fn reasons(self) -> bool {
        let version = |prefix| self.0.strip_prefix(prefix).and_then(leading_number);
        version("o").is_some() || version("gpt-").is_some_and(|major| (5..35).contains(&major))
    }

    pub fn is_mistral(self) -> bool {
        self.0.contains("mistral")
    }

    /// Whether it is Gemini 3 or later, which signs its calls.
    pub fn signs_calls(self) -> bool {
        let version = self.0.split_once("gemini-").map(|(_, version)| version);
        version.is_some_and(|version| leading_number(version).is_none_or(|major| major >= 3))
    }

    /// The version in a name such as `claude-sonnet-4-5-20250929`.
    pub fn claude(self) -> Option<(u32, u32)> {
        let parts = self.0.split_once("claude-")?.1.split(['-', '.']);
        let mut numbers = parts.filter(|part| part.len() <= 2).filter_map(|part| part.parse().ok());
        Some((numbers.next()?, numbers.next().unwrap_or(0)))
    }

    /// Whether its thinking is valid only after the conversation that led to it.
    pub fn binds_thinking(self) -> bool {
        self.claude() >= Some(if self.0.contains("fable") { (5, 1) } else { (5, 5) })
    }
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
