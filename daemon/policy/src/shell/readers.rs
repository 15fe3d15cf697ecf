//! The programs that only read, each with the options under which that holds.
//!
//! An option that is not listed needs approval, also as an abbreviation of one that is. git is
//! absent, because a repository's settings can make any of its subcommands run a program.

use super::word::{Word, WordShape};

/// What a program's operands are.
#[derive(Clone, Copy, PartialEq)]
enum Operands {
    Text,
    /// Files whose contents it reads.
    Files,
    /// One such file at most, since it would write a second.
    OneFile,
    /// Files and folders that it only lists or describes.
    Names,
    /// A pattern unless `-e` gives it, and then files and folders.
    Search,
    /// The same with a script of sed's.
    Script,
}

/// A program, its operands, its short options without and with a value, and the same for its long
/// ones. A long option of the first kind may have a value after `=`.
type Reader = (&'static str, Operands, [&'static str; 4]);

#[rustfmt::skip]
const READERS: &[Reader] = &[
    ("basename", Operands::Text, ["a", "s", "", ""]),
    ("cat", Operands::Files, ["AbeEnstTuv", "", "number number-nonblank show-all", ""]),
    ("cmp", Operands::Files, ["bls", "", "quiet silent", ""]),
    ("comm", Operands::Files, ["123", "", "", ""]),
    ("cut", Operands::Files, ["s", "bcdf", "complement", "characters delimiter fields"]),
    ("diff", Operands::Files, ["abBiNpqrsuwy", "Ux", "brief color recursive unified", "exclude"]),
    ("dirname", Operands::Text, ["", "", "", ""]),
    ("du", Operands::Names, ["abchkmsx", "d", "apparent-size summarize", "exclude max-depth"]),
    ("file", Operands::Names, ["biL", "", "brief mime mime-type", ""]),
    ("grep", Operands::Search, [
        "0123456789abcEFGhHiIlLnoPqrRsvwxz", "ABCem",
        "color count extended-regexp files-with-matches files-without-match fixed-strings \
         ignore-case invert-match line-number no-filename only-matching quiet recursive \
         with-filename word-regexp",
        "after-context before-context exclude exclude-dir include max-count regexp",
    ]),
    ("head", Operands::Files, ["0123456789qv", "cn", "quiet", "bytes lines"]),
    ("ls", Operands::Names, [
        "1aAbcCdFghiklLmnopQrRsStuUvxX", "I",
        "all almost-all classify color directory full-time group-directories-first \
         human-readable recursive reverse",
        "ignore sort time time-style",
    ]),
    ("md5sum", Operands::Files, ["", "", "", ""]),
    ("nl", Operands::Files, ["", "bnsvw", "", ""]),
    ("pwd", Operands::Text, ["LP", "", "", ""]),
    ("readlink", Operands::Names, ["efmn", "", "", ""]),
    ("realpath", Operands::Names, ["ems", "", "", ""]),
    ("rg", Operands::Search, [
        "0.abcFHiIlLnNoPqsSuUvwx", "ABCdegmMrtT",
        "case-sensitive column count count-matches files files-with-matches files-without-match \
         fixed-strings follow heading hidden ignore-case invert-match json line-number \
         line-regexp max-columns-preview multiline multiline-dotall no-config no-filename \
         no-heading no-ignore no-ignore-vcs no-line-number no-messages null only-matching pcre2 \
         quiet smart-case stats text trim type-list vimgrep with-filename word-regexp",
        "after-context before-context color context glob iglob max-columns max-count max-depth \
         max-filesize regexp replace sort sortr type type-not",
    ]),
    ("sed", Operands::Script, ["nEr", "e", "quiet regexp-extended silent", ""]),
    ("sha256sum", Operands::Files, ["", "", "", ""]),
    ("sort", Operands::Files, ["bdfghnrsuV", "kt", "numeric-sort reverse unique", "key"]),
    ("stat", Operands::Names, ["Lt", "c", "", "format printf"]),
    ("tac", Operands::Files, ["", "", "", ""]),
    ("tail", Operands::Files, ["0123456789qv", "cn", "quiet", "bytes lines"]),
    ("tr", Operands::Text, ["cds", "", "", ""]),
    ("tree", Operands::Names, ["adfFhis", "ILP", "dirsfirst gitignore noreport prune", ""]),
    ("true", Operands::Text, ["", "", "", ""]),
    ("uniq", Operands::OneFile, ["cdiu", "", "count", ""]),
    ("wc", Operands::Files, ["clLmw", "", "bytes chars lines words", ""]),
    ("which", Operands::Text, ["a", "", "", ""]),
];

/// The words of `find` without a value, and those with one.
const FIND_FLAGS: &str = "! ( ) -a -and -depth -empty -executable -false -ls -not -o -or -print \
    -print0 -prune -quit -readable -true -xdev -H -L -P";
const FIND_VALUED: &str = "-iname -ipath -iregex -maxdepth -mindepth -mmin -mtime -name -newer \
    -path -perm -printf -regex -size -type -user -wholename";

/// What a command reads.
#[derive(Default)]
pub(super) struct Reads<'a> {
    /// The file tools that do the same.
    pub(super) tools: &'static [&'static str],
    pub(super) paths: Vec<&'a Word>,
}

/// `None` unless the command is certain to do nothing but read.
pub(super) fn reads<'a>(program: &str, args: &'a [Word]) -> Option<Reads<'a>> {
    match program {
        "echo" => return args.iter().all(Word::is_exact).then(Reads::default),
        "find" => return find(args),
        "tree" if args.iter().any(hides_options_of_tree) => return None,
        _ => {}
    }
    let (_, kind, options) = READERS.iter().find(|(name, ..)| *name == program)?;
    let (mut patterns, mut paths) = split(options, args)?;
    let mut options = args.iter().take_while(|arg| !arg.is("--"));
    let only_lists = patterns.is_empty() && options.any(|arg| arg.is("--files"));
    if matches!(kind, Operands::Search | Operands::Script) && patterns.is_empty() && !only_lists {
        patterns.push(&paths.first().filter(|first| first.is_exact())?.text);
        paths.remove(0);
    }
    let tools: &[&str] = match kind {
        Operands::Text => return Some(Reads::default()),
        Operands::Files => &["read"],
        // Under POSIXLY_CORRECT an option that follows the operand would be the second one.
        Operands::OneFile => match paths[..] {
            [] => &["read"],
            [only]
                if only.is_exact()
                    && args.iter().position(|arg| arg == only)? + 1 == args.len() =>
            {
                &["read"]
            }
            _ => return None,
        },
        Operands::Names => &["glob"],
        Operands::Search if only_lists => &["glob"],
        Operands::Search => &["grep", "read"],
        // For the same reason, a script may not come after a file.
        Operands::Script => {
            let mut after_files = args.iter().skip_while(|arg| !paths.contains(arg));
            let is_in_order = after_files.all(|arg| !arg.text.starts_with('-'));
            (is_in_order && patterns.iter().all(|it| only_prints(it))).then_some(&["read"])?
        }
    };
    Some(Reads { tools, paths })
}

/// Checks the options. Returns the values of `-e` and `--regexp`, and the operands.
fn split<'a>(options: &[&str; 4], args: &'a [Word]) -> Option<(Vec<&'a str>, Vec<&'a Word>)> {
    let [flags, valued, long_flags, long_valued] = *options;
    let (mut patterns, mut operands, mut args) = (Vec::new(), Vec::new(), args.iter());
    while let Some(arg) = args.next() {
        if arg.is("--") {
            operands.extend(args);
            break;
        }
        if is_operand(arg) {
            operands.push(arg);
            continue;
        }
        let (name, joined) = if let Some(long) = arg.start().strip_prefix("--") {
            let (name, value) = long.split_once('=').map_or((long, None), |it| (it.0, Some(it.1)));
            // What `--include=*.rs` expands to is still that option.
            if !arg.is_exact() && (value.is_none() || name == "regexp") {
                return None;
            } else if lists(long_flags, name) {
                continue;
            }
            lists(long_valued, name).then_some((name, value))?
        } else {
            let letters = arg.text.strip_prefix('-').filter(|_| arg.is_exact())?;
            let rest = letters.trim_start_matches(|letter| flags.contains(letter));
            if rest.is_empty() {
                continue;
            }
            let (name, value) = rest.split_at_checked(1)?;
            valued.contains(name).then_some((name, Some(value).filter(|it| !it.is_empty())))?
        };
        let is_pattern = matches!(name, "e" | "regexp");
        let fits = |value: &&Word| is_value(value) || is_pattern && value.is_exact();
        let value = joined.or_else(|| Some(args.next().filter(fits)?.text.as_str()))?;
        patterns.extend(is_pattern.then_some(value));
    }
    Some((patterns, operands))
}

fn find(args: &[Word]) -> Option<Reads<'_>> {
    let (mut paths, mut args) = (Vec::new(), args.iter());
    while let Some(arg) = args.next() {
        if arg.is_exact() && lists(FIND_VALUED, &arg.text) {
            args.next().filter(|value| is_value(value))?;
        } else if !(arg.is_exact() && lists(FIND_FLAGS, &arg.text)) {
            paths.push(is_operand(arg).then_some(arg)?);
        }
    }
    Some(Reads { tools: &["glob"], paths })
}

/// tree takes a value from the next word, so to it `-Io a b` is `-I a -o b`.
fn hides_options_of_tree(word: &Word) -> bool {
    let letters = word.text.strip_prefix('-').filter(|it| !it.starts_with('-'));
    let rest = letters.and_then(|it| it.split_once(['I', 'L', 'P'])).map(|(_, rest)| rest);
    rest.is_some_and(|rest| !rest.bytes().all(|byte| byte.is_ascii_digit()))
}

fn lists(list: &str, name: &str) -> bool {
    list.split_ascii_whitespace().any(|known| known == name)
}

/// Whether nothing that a word expands to can be an option.
fn is_operand(word: &Word) -> bool {
    match word.shape {
        WordShape::Exact => word.text == "-" || !word.text.starts_with('-'),
        WordShape::Each => word.start().starts_with(|first| first != '-'),
        WordShape::One | WordShape::Any => false,
    }
}

/// A value must not be an option either, in case some version of the program takes none there.
fn is_value(word: &Word) -> bool {
    let is_number = |rest: &str| rest.starts_with(|first: char| first.is_ascii_digit());
    word.is_exact() && word.text.strip_prefix('-').is_none_or(is_number)
}

/// Whether a script of sed's has only `p`, `d`, `q`, `=` and `s` without its flags `e` and `w`.
fn only_prints(mut script: &str) -> bool {
    if script.contains('\n') {
        return false;
    }
    while !script.is_empty() {
        let Some(rest) = after_command(script) else { return false };
        script = rest;
    }
    true
}

fn after_command(script: &str) -> Option<&str> {
    let mut rest = after_address(script.trim_start_matches(' '))?;
    if let Some(second) = rest.strip_prefix(',') {
        rest = after_address(second.strip_prefix('+').unwrap_or(second))?;
    }
    rest = rest.trim_start_matches([' ', '!']);
    rest = match rest.strip_prefix("s/") {
        Some(parts) => after_slash(after_slash(parts)?)?.trim_start_matches(['g', 'i', 'I', 'p']),
        None => rest.strip_prefix(['p', 'd', 'q', '='])?,
    };
    rest = rest.trim_start_matches(' ');
    rest.strip_prefix(';').or(rest.is_empty().then_some(rest))
}

fn after_address(text: &str) -> Option<&str> {
    match text.strip_prefix('/') {
        Some(regex) => after_slash(regex),
        None => {
            text.strip_prefix('$').or(Some(text.trim_start_matches(|c: char| c.is_ascii_digit())))
        }
    }
}

/// Versions of sed disagree on whether a slash in brackets ends the text, so there must be none.
fn after_slash(text: &str) -> Option<&str> {
    let mut rest = text;
    loop {
        let mut chars = rest.chars();
        match chars.next()? {
            '/' => return Some(chars.as_str()),
            '\\' => drop(chars.next()),
            '[' => {
                let (inside, after) = chars.as_str().split_once(']')?;
                let is_simple = !["", "^"].contains(&inside) && !inside.contains(['/', '[']);
                chars = (is_simple && !inside.ends_with('\\')).then_some(after)?.chars();
            }
            _ => {}
        }
        rest = chars.as_str();
    }
}
