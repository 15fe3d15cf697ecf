//! What an answer of "always" covers of a shell line.
//!
//! A prefix is granted only where the words after it are known not to choose what is run. Every
//! other command is granted word for word.

use super::ShellLine;
use super::word::Word;
use crate::Always;

/// No argument makes one of these run a command, or replace or remove a file.
const PLAIN: &[&str] = &[
    ":",
    "basename",
    "cat",
    "cd",
    "cmp",
    "comm",
    "cut",
    "df",
    "diff",
    "dirname",
    "du",
    "echo",
    "false",
    "grep",
    "head",
    "id",
    "jq",
    "ls",
    "md5sum",
    "mkdir",
    "nl",
    "od",
    "ps",
    "pwd",
    "readlink",
    "realpath",
    "rg",
    "seq",
    "sha256sum",
    "sleep",
    "stat",
    "tac",
    "tail",
    "touch",
    "tr",
    "true",
    "uname",
    "wc",
    "which",
    "whoami",
];
/// Their first argument is the script to run.
const INTERPRETERS: &[&str] = &["bash", "node", "perl", "php", "python", "python3", "ruby", "sh"];
#[rustfmt::skip]
const SUBCOMMANDS: &[(&str, &[&str])] = &[
    ("cargo", &["bench", "build", "check", "clippy", "doc", "fmt", "metadata", "test", "tree"]),
    ("docker", &["images", "inspect", "logs", "ps"]),
    ("git", &[
        "add", "blame", "commit", "describe", "diff", "log", "ls-files", "rev-parse", "show",
        "status",
    ]),
    ("go", &["build", "fmt", "list", "test", "vet"]),
    ("npm", &["ls", "test"]),
    ("pnpm", &["ls", "test"]),
    ("yarn", &["test"]),
];
/// An option that starts so names a command to run or a file to write, for one of the programs
/// above.
const STEERING: &[&str] = &[
    "Z",
    "amend",
    "compiler",
    "config",
    "exec",
    "ext-diff",
    "gccgoflags",
    "hostname-bin",
    "ldflags",
    "manifest-path",
    "node-options",
    "output",
    "pre",
    "script-shell",
    "toolexec",
    "vettool",
];

impl ShellLine {
    /// `source` is the line's own text. `None` if the line is unresolved or does nothing.
    pub(crate) fn always(&self, source: &str) -> Option<Always> {
        if self.unresolved.is_some() {
            return None;
        }
        let mut parts: Vec<_> = self.commands.iter().map(|c| grant(c)).collect::<Option<_>>()?;
        if self.effects || parts.is_empty() {
            let settled = !source.contains(['$', '`']) && !source.trim().is_empty();
            let grants = vec![format!("builtin:line:{}", blake3::hash(source.as_bytes()))];
            return settled.then(|| Always { grants, covers: "exactly this command line".into() });
        }
        parts.sort();
        parts.dedup();
        let (grants, covers): (_, Vec<_>) = parts.into_iter().unzip();
        Some(Always { grants, covers: covers.join(", ") })
    }
}

/// A command's grant, and the same for people.
fn grant(words: &[Word]) -> Option<(String, String)> {
    let (kind, words) = match prefix(words) {
        Some(length) => ("prefix", &words[..length]),
        None => ("command", words),
    };
    let texts = words.iter().map(|word| word.is_exact().then_some(word.text.as_str()));
    let texts: Vec<_> = texts.collect::<Option<_>>()?;
    let shown = texts.iter().map(|text| {
        let plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '`');
        if plain { (*text).to_owned() } else { format!("{text:?}") }
    });
    let shown = shown.collect::<Vec<_>>().join(" ");
    let covers = match kind {
        "prefix" => format!("`{shown}` with any arguments"),
        _ => format!("exactly `{shown}`"),
    };
    Some((format!("builtin:{kind}:{}", serde_json::json!(texts)), covers))
}

/// How many words are enough to say what a command does.
fn prefix(words: &[Word]) -> Option<usize> {
    let (program, args) = words.split_first()?;
    let program = program.text.as_str();
    let steers = |arg: &Word| match arg.start().strip_prefix('-') {
        Some(option) => {
            let name = option.trim_start_matches('-').split('=').next().unwrap_or_default();
            let is =
                |known: &&str| name.starts_with(known) || name.len() > 2 && known.starts_with(name);
            !arg.is_exact()
                || name != "pretty" && STEERING.iter().any(is)
                || program == "go" && name == "o"
        }
        None => arg.could_be("--exec"),
    };
    let first = args.first().filter(|first| first.is_exact()).map(|first| first.text.as_str());
    if PLAIN.contains(&program) {
        (program != "rg" || !args.iter().any(steers)).then_some(1)
    } else if INTERPRETERS.contains(&program) {
        let script = |first: &&str| {
            !first.starts_with(['-', '+'])
                && first.rsplit('/').next().is_some_and(|name| name.contains('.'))
        };
        first.filter(script).map(|_| 2)
    } else {
        let (_, known) = SUBCOMMANDS.iter().find(|(name, _)| *name == program)?;
        (known.contains(&first?) && !args.iter().any(steers)).then_some(2)
    }
}
