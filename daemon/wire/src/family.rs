//! Tells from a model's name which fields and values of a request it accepts.

/// A major and a minor version.
pub(crate) type Version = (u32, u32);

/// A name without a version is an alias of a recent model.
const RECENT: Version = (u32::MAX, 0);
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// The models that have rules of their own, whoever serves them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Claude(Version),
    /// OpenAI's models that reason. The `o` series counts as version 4.
    Gpt(Version),
    /// OpenAI's models that do not, and refuse a request for their reasoning.
    PlainGpt,
    GptOss,
    Gemini(Version),
    Mistral,
    DeepSeek,
    Other,
}

impl Family {
    pub fn of(model: &str) -> Self {
        let name = model.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let begins = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        if let Some((_, rest)) = name.split_once("claude") {
            Self::Claude(version(rest))
        } else if begins(&["gpt-oss"]) {
            Self::GptOss
        } else if begins(&["gpt-3", "gpt-4", "chatgpt-"])
            || (begins(&["gpt-"]) && name.contains("-chat"))
        {
            Self::PlainGpt
        } else if begins(&["gpt-"]) {
            Self::Gpt(version(&name))
        } else if begins(&["o1", "o3", "o4"]) {
            Self::Gpt((4, 0))
        } else if begins(&["gemini"]) {
            Self::Gemini(version(&name))
        } else if name.contains("stral") || name.contains("xtral") {
            Self::Mistral
        } else if begins(&["deepseek"]) {
            Self::DeepSeek
        } else {
            Self::Other
        }
    }

    pub fn is_openai(self) -> bool {
        matches!(self, Self::Gpt(_) | Self::PlainGpt)
    }

    pub fn is_claude_since(self, first: Version) -> bool {
        matches!(self, Self::Claude(version) if version >= first)
    }

    /// The effort nearest to `asked` that the model takes. Nothing, if it is not known to take any:
    /// many servers refuse the field.
    pub fn effort(self, asked: &str) -> Option<&'static str> {
        let (least, most) = match self {
            Self::Claude(version) if version >= (4, 7) => ("low", "max"),
            Self::Claude(version) if version >= (3, 7) => ("low", "high"),
            Self::Gpt((6.., _)) => ("low", "max"),
            Self::Gpt((5, 2..)) => ("none", "xhigh"),
            Self::Gpt((5, 1)) => ("none", "high"),
            Self::Gemini(version) if version >= (2, 5) => ("low", "high"),
            Self::Gpt(_) | Self::GptOss => ("low", "high"),
            _ => return None,
        };
        let rank = |effort: &str| EFFORTS.iter().position(|known| *known == effort);
        // Hardly any model takes `minimal`.
        let asked = rank(if asked == "minimal" { "low" } else { asked })?;
        Some(EFFORTS[asked.clamp(rank(least)?, rank(most)?)])
    }

    /// Whether it takes `temperature` and `top_p`.
    pub fn takes_sampling(self) -> bool {
        !matches!(self, Self::Gpt(_)) && !self.is_claude_since((4, 7))
    }
}

/// The version in `-sonnet-4-5-20250929`, `-3-7-sonnet` or `gpt-5.5`.
fn version(name: &str) -> Version {
    let number = |word: &str| word.parse().ok().filter(|_| word.len() <= 2);
    let mut words = name.split(['-', '.', '@', ':', '[']).map(number).skip_while(Option::is_none);
    words.next().flatten().map_or(RECENT, |major| (major, words.next().flatten().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_and_its_version_are_read_from_any_spelling() {
        for (model, family) in [
            ("claude-sonnet-4-5-20250929", Family::Claude((4, 5))),
            ("claude-sonnet-4-20250514", Family::Claude((4, 0))),
            ("claude-3-7-sonnet-latest", Family::Claude((3, 7))),
            ("anthropic/claude-sonnet-5.5", Family::Claude((5, 5))),
            ("us.anthropic.claude-opus-5-v1:0", Family::Claude((5, 0))),
            ("claude-mythos-preview", Family::Claude(RECENT)),
            ("gpt-5-2025-08-07", Family::Gpt((5, 0))),
            ("openai/gpt-6.3-astra", Family::Gpt((6, 3))),
            ("o4-mini", Family::Gpt((4, 0))),
            ("gpt-4o", Family::PlainGpt),
            ("gpt-5.2-chat-latest", Family::PlainGpt),
            ("gpt-oss:20b", Family::GptOss),
            ("gemini-2.5-pro", Family::Gemini((2, 5))),
            ("devstral-2", Family::Mistral),
            ("qwen3-coder", Family::Other),
        ] {
            assert_eq!(Family::of(model), family, "{model}");
        }
    }

    #[test]
    fn an_effort_becomes_the_nearest_that_the_model_takes() {
        for (model, asked, taken) in [
            ("gpt-5.5", "max", Some("xhigh")),
            ("gpt-5.5", "none", Some("none")),
            ("gpt-5.5", "minimal", Some("low")),
            ("gpt-6.3-astra", "none", Some("low")),
            ("o3", "xhigh", Some("high")),
            ("claude-sonnet-4-6", "xhigh", Some("high")),
            ("claude-opus-5-5", "max", Some("max")),
            ("gpt-4o", "high", None),
            ("llama3", "high", None),
            ("gpt-5.5", "utmost", None),
        ] {
            assert_eq!(Family::of(model).effort(asked), taken, "{model} {asked}");
        }
    }
}
