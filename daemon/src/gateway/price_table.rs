//! Finds a model in the shipped table, under any of the spellings of its name.
//!
//! `make prices` writes the table. A line has `PROVIDER/NAME`, in lower case and with `-` for `.`,
//! and then numbers. It is searched as text, so nothing is parsed at the start or kept in memory.

static TABLE: &str = include_str!("prices.tsv");

/// The providers that make their own models, whose prices stand in for those of a reseller.
const MAKERS: [&str; 6] = ["openai", "anthropic", "gemini", "xai", "deepseek", "mistral"];
/// What the makers and the clouds multiply a price by, to keep a call in one region.
pub(super) const REGIONAL: f64 = 1.1;

/// The numbers of one line, and what to multiply its prices by.
pub(super) struct Row {
    pub columns: [Option<f64>; 11],
    pub factor: f64,
}

pub(super) fn find(provider: &str, name: &str) -> Option<Row> {
    let name = name.to_ascii_lowercase();
    let last = name.rsplit('/').next().unwrap_or_default();
    // Bedrock writes `us.anthropic.NAME`.
    let cloud = MAKERS.iter().find_map(|maker| last.split_once(&format!("{maker}.")));
    let (region, bare) = cloud.unwrap_or(("", last));
    let factor = if matches!(region, "" | "global.") { 1.0 } else { REGIONAL };
    // A proxy's name for a model may begin with the provider behind it.
    let sold = [format!("{provider}/{name}"), name.clone()].map(|key| (key, 1.0));
    let made = MAKERS.map(|maker| (format!("{maker}/{bare}"), factor));
    sold.into_iter().chain(made).find_map(|(key, factor)| {
        let columns = spellings(&key.replace('.', "-")).iter().find_map(|key| columns(key))?;
        Some(Row { columns, factor })
    })
}

/// Whether the table has this `PROVIDER/NAME`.
pub fn is_listed(model: &str) -> bool {
    model.split_once('/').is_some_and(|(provider, name)| find(provider, name).is_some())
}

/// A key, and then the keys without each ending that does not change the model's price.
fn spellings(key: &str) -> Vec<String> {
    let plain = key.split([':', '@']).next().unwrap_or(key);
    let is_date = |date: &str| {
        let digits = date.replace('-', "");
        digits.len() == 6 && digits.bytes().all(|byte| byte.is_ascii_digit())
    };
    let base = plain.trim_end_matches("-v1").trim_end_matches("-latest");
    let undated = base.rsplit_once("-20").filter(|(_, date)| is_date(date)).map_or(base, |it| it.0);
    let mut all = Vec::from([key, plain, base, undated].map(String::from));
    all.push(format!("{undated}-latest"));
    all.dedup();
    all
}

fn columns(key: &str) -> Option<[Option<f64>; 11]> {
    let needle = format!("\n{key}\t");
    // `contains` is many times faster than `split_once`, and most spellings are absent.
    let (_, rest) = TABLE.contains(&needle).then(|| TABLE.split_once(&needle))??;
    let mut numbers = rest.lines().next()?.split('\t').map(|number| number.parse().ok());
    Some(std::array::from_fn(|_| numbers.next().flatten()))
}

/// The model that one of Claude Code's aliases stands for: the newest of its family.
pub fn resolve_alias(alias: &str) -> Option<&'static str> {
    let family = match alias {
        "opus" | "sonnet" | "haiku" | "fable" => alias,
        "default" => "opus",
        "best" => "fable",
        // It uses Opus only in a mode that cavvy never enters.
        "opusplan" => "sonnet",
        _ => return None,
    };
    let prefix = format!("claude-{family}-");
    let versioned = |name: &'static str| {
        let parts = name.strip_prefix(&prefix)?.split('-').map(|part| part.parse::<u8>().ok());
        Some((parts.collect::<Option<Vec<_>>>()?, name))
    };
    let names =
        TABLE.lines().filter_map(|line| line.strip_prefix("anthropic/")?.split('\t').next());
    names.filter_map(versioned).max().map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_has_a_price_for_input_and_output_and_only_numbers() {
        for line in TABLE.lines().filter(|line| !line.starts_with('#')) {
            let fields: Vec<_> = line.split('\t').skip(1).collect();
            let is_number = |it: &str| it.parse().is_ok_and(|it: f64| it.is_finite() && it >= 0.0);
            assert!(fields.len() <= 11 && is_number(fields[0]) && is_number(fields[4]), "{line}");
            assert!(fields.iter().all(|it| it.is_empty() || is_number(it)), "{line}");
        }
    }

    #[test]
    fn an_alias_is_the_newest_of_its_family() {
        let opus = resolve_alias("opus").unwrap();
        assert!(opus >= "claude-opus-5-6" && opus.len() < "claude-opus-5-latest".len(), "{opus}");
        assert_eq!(resolve_alias("claude-opus-5"), None);
    }
}
