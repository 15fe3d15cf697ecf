//! The texts of a descriptor, whose `${NAME}` stand for what is known only at a start.

use serde::Deserialize;

use crate::text;

/// What a `${NAME}` stands for.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Placeholder {
    Gateway,
    Model,
    Home,
    Workdir,
    /// These two have the factor, as in `${CONTEXT_WINDOW*0.5}`.
    ContextWindow(f64),
    MaxOutputTokens(f64),
    EnabledTools,
    DisabledTools,
    McpServers,
    HasPty,
    /// The path of another program, as in `${PROGRAM:pi}`.
    Program(String),
}

const NAMED: [(&str, Placeholder); 10] = [
    ("GATEWAY", Placeholder::Gateway),
    ("MODEL", Placeholder::Model),
    ("HOME", Placeholder::Home),
    ("WORKDIR", Placeholder::Workdir),
    ("CONTEXT_WINDOW", Placeholder::ContextWindow(1.0)),
    ("MAX_OUTPUT_TOKENS", Placeholder::MaxOutputTokens(1.0)),
    ("ENABLED_TOOLS", Placeholder::EnabledTools),
    ("DISABLED_TOOLS", Placeholder::DisabledTools),
    ("MCP_SERVERS", Placeholder::McpServers),
    ("HAS_PTY", Placeholder::HasPty),
];

impl Placeholder {
    fn parse(name: &str) -> Result<Self, String> {
        let (plain, factor) = name.split_once('*').unwrap_or((name, "1"));
        let factor = factor.parse::<f64>().ok().filter(|it| *it > 0.0 && *it <= 1.0);
        let program = name.strip_prefix("PROGRAM:").filter(|it| text::is_word(it));
        let named = match NAMED.into_iter().find(|(known, _)| *known == plain) {
            Some((_, Self::ContextWindow(_))) => factor.map(Self::ContextWindow),
            Some((_, Self::MaxOutputTokens(_))) => factor.map(Self::MaxOutputTokens),
            found => found.map(|(_, it)| it).filter(|_| plain == name),
        };
        named.or(program.map(|it| Self::Program(it.into()))).ok_or_else(|| {
            let known = NAMED.map(|(name, _)| name);
            format!(
                "unknown placeholder {}; did you mean ${{{}}}? The known ones are {}, and `$${{` \
                 stands for `${{` itself",
                text::sample(&format!("${{{name}}}")),
                text::nearest(name, known).unwrap_or_default(),
                known.join(", ")
            )
        })
    }
}

/// A text, as pieces that are each followed by a placeholder or by nothing.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Template(Vec<(String, Option<Placeholder>)>);

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.contains('\0') {
            return Err("a text may have no zero byte".into());
        }
        let (mut pieces, mut rest) = (Vec::new(), text.as_str());
        while let Some((before, after)) = rest.split_once("${") {
            if before.ends_with('$') {
                pieces.push((format!("{before}{{"), None));
                rest = after;
                continue;
            }
            let (name, after) = after.split_once('}').ok_or("a `${` lacks its `}`")?;
            pieces.push((before.into(), Some(Placeholder::parse(name)?)));
            rest = after;
        }
        pieces.push((rest.into(), None));
        Ok(Self(pieces))
    }
}

impl Template {
    pub(super) fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.0.iter().flat_map(|(_, placeholder)| placeholder)
    }

    pub(super) fn fill(&self, value: impl Fn(&Placeholder) -> String) -> String {
        let piece = |(text, after): &(String, Option<Placeholder>)| {
            format!("{text}{}", after.as_ref().map(&value).unwrap_or_default())
        };
        self.0.iter().map(piece).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_not_searched_for_placeholders_and_a_doubled_dollar_is_plain() {
        let template = Template::try_from("$A ${MODEL}/$${MODEL}/${HOME}".to_owned()).unwrap();
        assert_eq!(template.fill(|_| "${HOME}".into()), "$A ${HOME}/${MODEL}/${HOME}");
    }
}
