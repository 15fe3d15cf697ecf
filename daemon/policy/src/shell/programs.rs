//! The programs that start other commands, and how to find those among their arguments.

use super::word::{Word, WordShape};
use super::{Analysis, MAX_DEPTH};

pub(super) const EVALUATED: &str = "the line has text that the shell may run later";
const UNKNOWN_PROGRAM: &str = "a program's name is only known when the line runs";
const UNKNOWN_SCRIPT: &str = "a shell runs text that is only known when the line runs";

const SHELLS: &[&str] = &["sh", "bash", "rbash", "dash", "ash", "ksh", "mksh", "zsh"];
/// The parser has mistaken one of these if it arrives as a program's name.
const KEYWORDS: &[&str] = &[
    "!", "{", "}", "[[", "]]", "if", "then", "elif", "else", "fi", "for", "select", "while",
    "until", "do", "done", "case", "esac", "function", "coproc",
];
/// The shell runs or reads the values of these.
const HOOKS: &[&str] =
    &["BASH_ALIASES", "BASH_CMDS", "BASH_ENV", "PROMPT_COMMAND", "PS0", "PS1", "PS2", "PS4"];

/// A program that runs the rest of its arguments: its name, its short options that take a value,
/// its long ones, and the number of operands before the command.
type Wrapper = (&'static str, &'static str, &'static [&'static str], usize);

#[rustfmt::skip]
const WRAPPERS: &[Wrapper] = &[
    ("builtin", "", &[], 0),
    ("busybox", "", &[], 0),
    ("chroot", "", &["userspec", "groups"], 1),
    ("chrt", "TPD", &["sched-runtime", "sched-period", "sched-deadline"], 1),
    ("command", "", &[], 0),
    ("doas", "aCu", &[], 0),
    ("env", "uCaS", &["unset", "chdir", "argv0", "split-string"], 0),
    ("exec", "a", &[], 0),
    ("flock", "wE", &["wait", "timeout", "conflict-exit-code"], 1),
    ("ionice", "cn", &["class", "classdata"], 0),
    ("nice", "n", &["adjustment"], 0),
    ("noglob", "", &[], 0),
    ("nohup", "", &[], 0),
    ("setsid", "", &[], 0),
    ("stdbuf", "ioe", &["input", "output", "error"], 0),
    ("strace", "abeEIoOpPsSuUX", &["output", "env", "user", "trace", "string-limit"], 0),
    ("sudo", "CDghpRrTtUu", &[
        "close-from", "chdir", "group", "host", "prompt", "chroot", "role", "command-timeout",
        "type", "other-user", "user",
    ], 0),
    ("taskset", "", &[], 1),
    ("time", "fo", &["format", "output"], 0),
    ("timeout", "ks", &["kill-after", "signal"], 1),
    ("unshare", "RwSG", &["root", "wd", "setuid", "setgid", "propagation", "setgroups"], 0),
    ("watch", "nq", &["interval", "equexit"], 0),
    ("xargs", "adEILnPs", &[
        "arg-file", "delimiter", "max-args", "max-procs", "max-chars", "process-slot-var",
    ], 0),
];

/// Whether these words start a shell that only waits for typed input.
pub(super) fn is_prompt(words: &[&str]) -> bool {
    let quiet = |word: &&str| ["-i", "-l", "--login", "--norc", "--noprofile"].contains(word);
    let [program, options @ ..] = words else { return false };
    let name = program.strip_prefix("/bin/").or(program.strip_prefix("/usr/bin/"));
    SHELLS.contains(&name.unwrap_or(program)) && options.len() < 3 && options.iter().all(quiet)
}

pub(super) fn assign(name: &str, analysis: &mut Analysis) {
    analysis.line.effects = true;
    if HOOKS.contains(&name) || name.starts_with("BASH_FUNC_") {
        analysis.unresolved(EVALUATED);
    }
}

/// Records a command and all that it starts. `input` is what it reads, if that is known.
pub(super) fn run(mut words: Vec<Word>, input: Option<&str>, depth: usize, to: &mut Analysis) {
    let settings = words.iter().map_while(Word::assigns).map(|name| assign(name, to)).count();
    if words.drain(..settings).any(|setting| setting.shape > WordShape::One) {
        to.unresolved(UNKNOWN_PROGRAM);
    }
    let Some((first, args)) = words.split_first() else { return };
    let Some(program) = first.program() else { return to.unresolved(UNKNOWN_PROGRAM) };
    if depth > MAX_DEPTH {
        return to.unresolved("the line is nested too deeply to analyse");
    }
    let has = |option: &str| args.iter().any(|arg| arg.start().starts_with(option));
    match program {
        "eval" => script(args.strip_prefix(&[Word::exact("--")]).unwrap_or(args), to),
        "trap" => {
            let action = args.iter().find(|arg| !arg.is_exact() || !arg.text.starts_with('-'));
            script(action.map(std::slice::from_ref).unwrap_or_default(), to);
        }
        "source" | "." => file(args.iter().find(|arg| !arg.is("--")), input, to),
        "find" => find(args, depth, to),
        "alias" if args.iter().any(|arg| !arg.is_exact() || arg.text.contains('=')) => {
            to.unresolved("the line gives a command another name");
        }
        "hash" if has("-p") => to.unresolved("the line gives a command another name"),
        "git" if args.iter().any(|arg| arg.text.to_lowercase().starts_with("alias.")) => {
            to.unresolved("the line gives a command another name");
        }
        "mapfile" | "readarray" | "compgen" | "bind" if has("-C") || has("-x") => {
            to.unresolved(EVALUATED);
        }
        "export" | "declare" | "typeset" | "local" | "readonly" => {
            to.line.effects = true;
            args.iter().filter_map(Word::assigns).for_each(|name| assign(name, to));
        }
        "su" | "runuser" | "script" | "sg" | "parallel" | "fish" | "csh" | "tcsh" | "at" => {
            to.unresolved("the line starts commands in a way that is not analysed");
        }
        _ if SHELLS.contains(&program) => {
            let outer =
                std::mem::replace(&mut to.is_for_sh, matches!(program, "sh" | "dash" | "ash"));
            shell(args, input, to);
            to.is_for_sh = outer;
        }
        _ if KEYWORDS.contains(&program) => to.unresolved("the line cannot be parsed"),
        _ => {
            if let Some(wrapper) = WRAPPERS.iter().find(|(name, ..)| *name == program) {
                wrapped(wrapper, args, input, depth, to);
            }
        }
    }
    to.line.commands.push(words);
}

/// The words are joined and given to a shell.
fn script(words: &[Word], to: &mut Analysis) {
    if !words.iter().all(Word::is_exact) {
        to.unresolved(UNKNOWN_SCRIPT);
    }
    to.script(&words.iter().map(|word| word.text.as_str()).collect::<Vec<_>>().join(" "));
}

/// A shell runs a file, or without one its input. A file on disk is a program like any other.
fn file(path: Option<&Word>, input: Option<&str>, to: &mut Analysis) {
    let stream = |path: &Word| {
        let descriptor = |name: &str| name == "stdin" || name.bytes().all(|b| b.is_ascii_digit());
        path.program().is_none_or(descriptor)
    };
    match (path.filter(|path| !path.is("/dev/stdin")), input) {
        (Some(path), _) if !stream(path) => {}
        (None, Some(text)) => to.script(text),
        _ => to.unresolved(UNKNOWN_SCRIPT),
    }
}

fn shell(mut args: &[Word], input: Option<&str>, to: &mut Analysis) {
    let mut letters = String::new();
    while let [option, rest @ ..] = args
        && option.start().starts_with(['-', '+'])
    {
        let values = match option.text.as_str() {
            "--version" | "--help" => return,
            "--rcfile" | "--init-file" => return to.unresolved(UNKNOWN_SCRIPT),
            long if long.starts_with("--") => 0,
            short => {
                letters.push_str(short);
                short.matches(['o', 'O']).count()
            }
        };
        let (values, rest) = rest.split_at(values.min(rest.len()));
        if !option.is_exact() || !values.iter().all(Word::is_exact) {
            return to.unresolved(UNKNOWN_SCRIPT);
        }
        args = rest;
        if option.is("--") || option.is("-") {
            break;
        }
    }
    if letters.contains('c') {
        script(args.get(..1).unwrap_or_default(), to);
    } else {
        file(args.first().filter(|_| !letters.contains('s')), input, to);
    }
}

fn find(mut args: &[Word], depth: usize, to: &mut Analysis) {
    let ends = |word: &Word| word.is(";") || word.is("+");
    let starts = |word: &Word| ["-exec", "-execdir", "-ok", "-okdir"].iter().any(|o| word.is(o));
    if args.iter().any(ends) && !args.iter().any(starts) && !args.iter().all(Word::is_exact) {
        to.unresolved(UNKNOWN_PROGRAM);
    }
    while let Some(start) = args.iter().position(starts) {
        let rest = &args[start + 1..];
        let last =
            |at: &usize| rest[*at].is(";") || *at > 0 && rest[at - 1].is("{}") && ends(&rest[*at]);
        let end = (0..rest.len()).find(last).unwrap_or(rest.len());
        let words = rest[..end].iter().map(|word| word.replacing("{}", WordShape::One));
        run(words.collect(), None, depth + 1, to);
        args = &rest[end..];
    }
}

fn wrapped(wrapper: &Wrapper, args: &[Word], input: Option<&str>, depth: usize, to: &mut Analysis) {
    let Some((options, command)) = split(wrapper, args) else {
        return to.unresolved(UNKNOWN_PROGRAM);
    };
    let find = |short: &str, long: &str| {
        let named = |name: &str| name == short || name.len() > 2 && long.starts_with(name);
        options.iter().rev().find(|(name, _)| named(name)).map(|(_, value)| value.as_str())
    };
    let has = |short, long| find(short, long).is_some();
    let (mut words, mut input) = (command.to_vec(), input);
    match wrapper.0 {
        "command" if has("-v", "") || has("-V", "") => return,
        "env" if has("-S", "--split-string") => return to.unresolved(UNKNOWN_SCRIPT),
        "env" => {
            // To `env` every word with an equals sign is a setting.
            let odd = |word: &Word| word.text.contains('=') && word.assigns().is_none();
            if words.iter().find(|word| word.assigns().is_none()).is_some_and(odd) {
                return to.unresolved(EVALUATED);
            }
        }
        "flock" if words.first().is_some_and(|word| word.is("-c") || word.is("--command")) => {
            return script(&words[1..], to);
        }
        "watch" if !has("-x", "--exec") => return script(&words, to),
        "sudo" | "doas" if words.is_empty() && (has("-s", "--shell") || has("-i", "--login")) => {
            return file(None, input, to);
        }
        "chroot" | "unshare" if words.is_empty() => return file(None, input, to),
        "xargs" if !words.is_empty() => {
            input = None;
            match find("-I", "--replace").or(find("-i", "")) {
                Some(token) => {
                    let token = if token.is_empty() { "{}" } else { token };
                    words =
                        words.iter().map(|word| word.replacing(token, WordShape::One)).collect();
                }
                None => words.push(Word::unknown(WordShape::Any)),
            }
        }
        _ => {}
    }
    run(words, input, depth + 1, to);
}

type Options = Vec<(String, String)>;

/// A wrapper's options with their values, and its command. `None` if an expansion may move the
/// start of the command.
fn split<'a>(wrapper: &Wrapper, mut args: &'a [Word]) -> Option<(Options, &'a [Word])> {
    let &(program, short, long, operands) = wrapper;
    let single = |word: &Word| word.shape <= WordShape::One;
    let mut options = Options::new();
    while let [word, rest @ ..] = args
        && word.start().starts_with('-')
    {
        args = rest;
        let text = word.start();
        let mut wants_value = false;
        if word.is("--") {
            break;
        } else if let Some(name) = text.strip_prefix("--") {
            let (option, value) = text.split_once('=').unwrap_or((text, ""));
            wants_value = long.iter().any(|known| known.starts_with(name));
            options.push((option.into(), value.into()));
        } else {
            for (at, letter) in text.char_indices().skip(1) {
                // These options of xargs take a value only if it is joined to them.
                let valued = short.contains(letter) || program == "xargs" && "eil".contains(letter);
                let value = if valued { &text[at + 1..] } else { "" };
                options.push((format!("-{letter}"), value.into()));
                if valued {
                    wants_value = value.is_empty() && short.contains(letter);
                    break;
                }
            }
        }
        if !(word.is_exact() || single(word) && text.contains('=')) {
            return None;
        }
        if wants_value && let [value, rest @ ..] = args {
            let option = options.last_mut()?;
            let known = if option.0 == "-I" { value.is_exact() } else { single(value) };
            option.1.clone_from(known.then_some(&value.text)?);
            args = rest;
        }
    }
    let (operands, command) = args.split_at(operands.min(args.len()));
    operands.iter().all(single).then_some((options, command))
}
