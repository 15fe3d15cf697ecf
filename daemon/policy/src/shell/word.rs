//! A word of a command, as far as it is known before the shell runs.

use std::iter::Peekable;
use std::ops::Range;
use std::str::CharIndices;

/// One word of a shell command, parts of which may be unknown until the shell expands them.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Word {
    /// Without its quotes, and with each expansion as it was written.
    pub(super) text: String,
    pub(super) shape: WordShape,
    /// The part of `text` from the first expansion to the last.
    open: Range<usize>,
}

/// How much of a word is known before the shell expands it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WordShape {
    Exact,
    /// One word with the known start and end: `"a$x"`.
    One,
    /// Any number of words, each with the known start and end: `a*.rs`.
    Each,
    /// Any number of any words: `$x`.
    Any,
}

type Chars<'a> = Peekable<CharIndices<'a>>;

impl Word {
    pub(super) fn exact(text: &str) -> Self {
        Self { text: text.to_owned(), shape: WordShape::Exact, open: 0..0 }
    }

    pub(super) fn unknown(shape: WordShape) -> Self {
        Self { text: "$@".into(), shape, open: 0..2 }
    }

    /// Removes the quoting from `source`, in which the parser found expansions at `holes`.
    /// `None` if bash would not take it for one whole word.
    pub(super) fn read(source: &str, holes: &[Range<usize>]) -> Option<Self> {
        let mut word = Self::exact("");
        let mut holes = holes.iter().peekable();
        let mut chars = source.char_indices().peekable();
        let (mut quoted, mut bracket, mut brace) = (false, None, None);
        let lists = source.contains(',') || source.contains("..");
        while let Some((at, c)) = chars.next() {
            let start = word.text.len();
            // Within quotes, the parser counts the blanks before an expansion as a part of it.
            if let Some(hole) = holes.next_if(|hole| hole.start <= at) {
                let text = source.get(at..hole.end).filter(|_| hole.start == at)?;
                let bare = if quoted { text.trim_start() } else { text };
                word.text.push_str(text);
                let list = bare.starts_with("$@") || bare.starts_with("${") && bare.contains('@');
                let one = quoted && !list || text.starts_with(['<', '>']);
                word.widen(start, if one { WordShape::One } else { WordShape::Any });
                while chars.next_if(|(at, _)| *at < hole.end).is_some() {}
                continue;
            }
            let next = chars.peek().map(|(_, next)| *next);
            match (c, next) {
                ('"', _) => quoted = !quoted,
                ('\\', Some('\n')) => drop(chars.next()),
                ('\\', Some(next)) if !quoted || "$`\"\\".contains(next) => {
                    word.text.push(chars.next()?.1);
                }
                ('`', _) | ('$', Some('(' | '{' | '[')) => return None,
                ('$', Some('"')) if !quoted => {}
                ('$', Some('\'')) if !quoted => word.ansi_c(&mut chars)?,
                ('$', Some(next)) if next.is_alphanumeric() || "_@*#?$!-\\".contains(next) => {
                    // The parser missed this one, so its end is not known.
                    word.text.push_str(&source[at..]);
                    word.widen(start, WordShape::Any);
                    return Some(word);
                }
                _ if quoted => word.text.push(c),
                ('\'', _) => loop {
                    match chars.next()?.1 {
                        '\'' => break,
                        c => word.text.push(c),
                    }
                },
                (' ' | '\t' | '\n' | ';' | '&' | '|' | '<' | '>' | '(' | ')', _) => return None,
                _ => {
                    word.text.push(c);
                    match c {
                        '*' | '?' => word.widen(start, WordShape::Each),
                        '~' if at == 0 && !source.contains('/') => word.widen(0, WordShape::One),
                        '[' => bracket = bracket.or(Some(start)),
                        '{' => brace = brace.or(Some(start)),
                        ']' => {
                            bracket.into_iter().for_each(|from| word.widen(from, WordShape::Each))
                        }
                        '}' if lists => {
                            brace.into_iter().for_each(|from| word.widen(from, WordShape::Each));
                        }
                        _ => {}
                    }
                }
            }
        }
        (!quoted).then_some(word)
    }

    /// Reads a `$'…'` string, whose `$` is already taken.
    fn ansi_c(&mut self, chars: &mut Chars) -> Option<()> {
        chars.next();
        let (start, mut known) = (self.text.len(), true);
        loop {
            let c = match chars.next()?.1 {
                '\'' => break,
                '\\' => escape(chars),
                c => Some(c),
            };
            known &= c.is_some();
            self.text.push(c.unwrap_or(char::REPLACEMENT_CHARACTER));
        }
        if !known {
            self.widen(start, WordShape::One);
        }
        Some(())
    }

    /// Marks the text from `start` on as unknown.
    fn widen(&mut self, start: usize, shape: WordShape) {
        let start = if self.is_exact() { start } else { start.min(self.open.start) };
        self.open = start..self.text.len();
        self.shape = self.shape.max(shape);
    }

    /// The word after a program has put something in place of each `token`.
    pub(super) fn replacing(&self, token: &str, shape: WordShape) -> Self {
        let mut word = self.clone();
        if let Some(start) = self.text.find(token) {
            word.widen(start, shape);
        }
        word
    }

    pub(super) fn is_exact(&self) -> bool {
        self.shape == WordShape::Exact
    }

    pub(super) fn is(&self, text: &str) -> bool {
        self.is_exact() && self.text == text
    }

    /// What it is certain to start with.
    pub(super) fn start(&self) -> &str {
        if self.is_exact() { &self.text } else { &self.text[..self.open.start] }
    }

    /// What it is certain to end with.
    pub(super) fn end(&self) -> &str {
        if self.is_exact() { &self.text } else { &self.text[self.open.end..] }
    }

    pub(super) fn could_be(&self, text: &str) -> bool {
        match self.shape {
            WordShape::Exact => self.text == text,
            WordShape::One | WordShape::Each => {
                text.starts_with(self.start()) && text.ends_with(self.end())
            }
            WordShape::Any => true,
        }
    }

    /// The name of the program that this word starts, without its folder.
    pub(super) fn program(&self) -> Option<&str> {
        let name = self.end().rsplit_once('/').map(|(_, name)| name);
        match self.shape {
            WordShape::Exact => name.or(Some(&self.text)),
            WordShape::One => name,
            WordShape::Each | WordShape::Any => None,
        }
    }

    /// The variable that the word sets, if it has the form `NAME=VALUE`.
    pub(super) fn assigns(&self) -> Option<&str> {
        let name = self.start().split_once('=')?.0;
        let name = name.split(['[', '+']).next()?;
        let valid = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        valid.then_some(name)
    }
}

/// The character that follows a backslash in `$'…'`, or `None` for a rare one.
fn escape(chars: &mut Chars) -> Option<char> {
    let (radix, digits) = match chars.peek()?.1 {
        '0'..='7' => (8, 3),
        _ => match chars.next()?.1 {
            'x' => (16, 2),
            'u' => (16, 4),
            'U' => (16, 8),
            'n' => return Some('\n'),
            't' => return Some('\t'),
            'r' => return Some('\r'),
            c @ ('\\' | '\'' | '"') => return Some(c),
            _ => return None,
        },
    };
    let code = std::iter::from_fn(|| chars.next_if(|(_, c)| c.is_digit(radix))?.1.to_digit(radix))
        .take(digits)
        .fold(0, |code, digit| code * radix + digit);
    char::from_u32(code).filter(|c| c.is_ascii() && *c != '\0')
}
