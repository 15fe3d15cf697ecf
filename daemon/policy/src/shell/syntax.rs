//! Walks a script's syntax tree, and distrusts it wherever the grammar is looser than bash.

use std::ops::{ControlFlow, Range};
use std::time::Instant;

use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

use super::files::Access;
use super::word::{Word, WordShape};
use super::{Analysis, MAX_DEPTH, programs};

const UNPARSED: &str = "the line cannot be parsed";
const ONLY_BASH: &str = "sh would run other commands of the line than bash does";
/// The parser gets its text in pieces of this size, and the deadline is checked for each.
const PIECE: usize = 4096;

/// The nodes of a line that is not compound. `&>` is absent, since to dash it ends a command.
const SIMPLE: &str = "program list pipeline command command_name redirected_statement \
    file_redirect file_descriptor word number concatenation raw_string string string_content \
    \" $ ; && || | > >&";

/// Adds what `source` runs to the analysis.
pub(super) fn read(source: &str, analysis: &mut Analysis) {
    let tree = parse(source, analysis.deadline);
    if analysis.out_of_time() {
        return;
    }
    let Some(tree) = tree else { return analysis.unresolved(UNPARSED) };
    if tree.root_node().has_error() || source.contains('\0') || source.contains("$\\\n") {
        analysis.unresolved(UNPARSED);
    }
    let mut walk = Walk { source, analysis, position: 0 };
    let mut stack = vec![Step { node: tree.root_node(), depth: 0, test: false, redirects: vec![] }];
    while let Some(step) = stack.pop() {
        if walk.analysis.out_of_time() {
            return;
        }
        walk.visit(step, &mut stack);
    }
    walk.pass(source.len()..source.len());
}

fn parse(source: &str, deadline: Instant) -> Option<Tree> {
    // The grammar's scanner gives code points to C's `isdigit`, which reads out of bounds for
    // large ones. To bash all that is beyond ASCII is part of a word, as `%` is.
    let mut ascii: Vec<u8> = source.bytes().map(|b| if b.is_ascii() { b } else { b'%' }).collect();
    // It also drops the lone dash in `python - <<END`.
    source.match_indices(" - ").for_each(|(at, _)| ascii[at + 1] = b'%');
    let late = || Instant::now() > deadline;
    let mut piece = |at: usize, _| {
        let rest = ascii.get(at..).filter(|_| !late()).unwrap_or_default();
        &rest[..rest.len().min(PIECE)]
    };
    let mut progress =
        |_: &ParseState| if late() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_bash::LANGUAGE.into()).ok()?;
    let options = ParseOptions::new().progress_callback(&mut progress);
    parser.parse_with_options(&mut piece, None, Some(options))
}

struct Step<'t> {
    node: Node<'t>,
    /// How many substitutions it is in.
    depth: usize,
    /// It is part of `[ … ]`, which to bash is an ordinary command.
    test: bool,
    /// The grammar hangs a command's redirections on the whole list or pipeline that it ends.
    redirects: Vec<Node<'t>>,
}

struct Walk<'a> {
    source: &'a str,
    analysis: &'a mut Analysis,
    /// The end of the last token.
    position: usize,
}

impl<'a> Walk<'a> {
    fn text(&mut self, range: Range<usize>) -> &'a str {
        self.source.get(range).unwrap_or_else(|| {
            self.analysis.unresolved(UNPARSED);
            ""
        })
    }

    fn require(&mut self, agrees_with_bash: bool) {
        if !agrees_with_bash {
            self.analysis.unresolved(UNPARSED);
        }
    }

    fn visit<'t>(&mut self, step: Step<'t>, stack: &mut Vec<Step<'t>>) {
        let Step { node, mut depth, mut test, mut redirects } = step;
        let (kind, text) = (node.kind(), self.text(node.byte_range()));
        let mut children = children(node);
        let mut redirected = None;
        self.contiguous(kind, &children);
        self.analysis.line.compound |= !SIMPLE.split(' ').any(|simple| simple == kind);
        if self.differs_in_dash(kind, text) {
            self.analysis.unresolved(ONLY_BASH);
        }
        match kind {
            "command" | "declaration_command" | "unset_command" => {
                self.command(&children, &std::mem::take(&mut redirects));
            }
            "redirected_statement" => {
                redirected = node.child_by_field_name("body");
                redirects.extend(children.iter().filter(|child| is_redirect(child)));
            }
            "list" | "pipeline" | "negated_command" => redirected = children.last().copied(),
            "command_substitution" if text.trim_start_matches([' ', '$']).starts_with('`') => {
                children.clear();
            }
            "command_substitution" | "process_substitution" => {
                (depth, test) = (depth + 1, false);
                if depth > MAX_DEPTH {
                    self.analysis.unresolved("the line is nested too deeply to analyse");
                    children.clear();
                }
            }
            "expansion" | "heredoc_body" => children.clear(),
            "heredoc_redirect" => self.heredoc(&children),
            "file_redirect" => self.redirect(&children),
            "variable_assignment" => {
                let name = text.split(['=', '+', '[']).next().unwrap_or_default();
                programs::assign(name, self.analysis);
                self.stored(text);
            }
            "for_statement" => {
                // Variables that steer programs have capitals or underscores, but for zsh's `path`.
                let name = node.child_by_field_name("variable").map(|v| self.text(v.byte_range()));
                let own = |name: &&str| *name != "path" && name.chars().all(char::is_lowercase);
                name.filter(|name| !own(name))
                    .inspect(|name| programs::assign(name, self.analysis));
            }
            "function_definition" | "arithmetic_expansion" | "c_style_for_statement" | "((" => {
                self.analysis.line.effects = true;
            }
            "test_command" if !text.starts_with("[[") => {
                test = true;
                self.require(!text.contains('\n'));
            }
            _ => {}
        }
        if redirected.is_none() && !redirects.is_empty() {
            self.command(&[], &redirects);
        }
        if children.is_empty() {
            self.token(node, text, test);
        }
        for node in children.into_iter().rev() {
            let redirects =
                if Some(node) == redirected { std::mem::take(&mut redirects) } else { vec![] };
            stack.push(Step { node, depth, test, redirects });
        }
    }

    fn differs_in_dash(&self, kind: &str, text: &str) -> bool {
        let quoted = || Some(text.split_once('\'')?.1.rsplit_once('\'')?.0);
        match kind {
            // It has no escapes in such a string, and may have no quotes in an expansion.
            "ansi_c_string" => quoted().is_some_and(|inner| inner.contains('\'')),
            "expansion" => {
                quoted().is_some_and(|inner| inner.contains('}') || inner.contains(r"\'"))
            }
            // It takes what is in these brackets for commands.
            "[[" | "((" => self.analysis.is_for_sh,
            _ => false,
        }
    }

    /// The grammar lets a command go on after a line break, and a word after a blank, in places.
    fn contiguous(&mut self, kind: &str, parts: &[Node]) {
        let breaks: &[char] = match kind {
            "variable_assignment" | "concatenation" | "simple_expansion" | "translated_string" => {
                &[' ', '\t', '\n']
            }
            "command"
            | "declaration_command"
            | "unset_command"
            | "variable_assignments"
            | "redirected_statement"
            | "file_redirect"
            | "herestring_redirect" => &['\n'],
            _ => return,
        };
        for pair in parts.windows(2) {
            let gap = self.text(pair[0].end_byte()..pair[1].start_byte());
            self.require(!gap.replace("\\\n", "").contains(breaks));
        }
    }

    /// Looks at a node that the walk does not enter.
    fn token(&mut self, node: Node, text: &str, test: bool) {
        let start = node.start_byte();
        match node.kind() {
            // `heredoc` has checked these against the lines around them.
            "heredoc_body" | "heredoc_end" => return self.position = node.end_byte(),
            "heredoc_start" | "raw_string" => {}
            "comment" => {
                let before = self.text(0..start).trim_end_matches("\\\n");
                self.require(before.is_empty() || before.ends_with([' ', '\t', '\n', ';', '&']));
            }
            "ansi_c_string" | "word" => self.require(Word::read(text, &[]).is_some()),
            "string_content" => self.expand(text, false),
            "expansion" => {
                self.analysis.line.effects |= text.contains('=');
                self.expand(text, true);
            }
            "regex" | "extglob_pattern" => {
                self.require(!text.contains(['\n', ';']) && !text.contains("]] "));
                self.expand(text, true);
            }
            _ if node.is_named() => self.expand(text, true),
            _ => self.require(!test || !text.contains(['|', '&', '<', '>', ';'])),
        }
        self.pass(node.byte_range());
    }

    /// Moves past a token. The grammar skips more between tokens than bash does: a carriage return,
    /// an escaped space, and a continuation in the middle of a word.
    fn pass(&mut self, token: Range<usize>) {
        let gap = self.text(self.position.min(token.start)..token.start);
        let blanks = gap.replace("\\\n", "");
        let apart = self.text(0..self.position).ends_with(['&', '|', ';']);
        self.require(blanks.chars().all(|c| " \t\n".contains(c)));
        self.require(gap.is_empty() || !blanks.is_empty() || apart);
        self.position = token.end;
    }

    /// Finds the substitutions in text that is expanded, where the grammar misses some. Quotes are
    /// ignored, so this may find too much, and a wrong guess at an end gives a parse error.
    fn expand(&mut self, text: &str, processes: bool) {
        let text = joined(text);
        let bytes = text.as_bytes();
        let mut at = 0;
        while at < bytes.len() && self.analysis.seen <= super::MAX_SCRIPTS {
            match &bytes[at..] {
                [b'\\', ..] => at += 1,
                [b'`', ..] => {
                    let closes = |end: &usize| bytes[*end] == b'`' && bytes[end - 1] != b'\\';
                    let Some(end) = (at + 1..bytes.len()).find(closes) else {
                        return self.require(false);
                    };
                    // Escapes mean something else at each level of backticks.
                    self.require(!text[at..end].contains('\\'));
                    self.analysis.script(&text[at + 1..end].replace("\\`", "`"));
                    at = end;
                }
                [first @ (b'$' | b'<' | b'>'), b'(', ..] if processes || *first == b'$' => {
                    let Some(length) = parenthesised(&bytes[at + 1..]) else {
                        return self.require(false);
                    };
                    self.analysis.script(&text[at + 1..=at + length]);
                }
                [b'$', b'{', b' ' | b'\t' | b'\n' | b'|', ..] => self.require(false),
                [b'@', b'P', b'}', ..] => self.analysis.unresolved(programs::EVALUATED),
                _ => {}
            }
            at += 1;
        }
    }

    /// Bash runs a substitution in an array's index whenever text is used as a number or a name.
    fn stored(&mut self, text: &str) {
        let named = |(at, _)| text[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_');
        let quoted = text.contains(['\'', '\\']);
        if quoted && text.match_indices("[$(").chain(text.match_indices("[`")).any(named) {
            self.analysis.unresolved(programs::EVALUATED);
        }
    }

    /// The lines of a here-document, and whether they are expanded. `None` if bash would end it at
    /// another line than the grammar does.
    fn document(&mut self, parts: &[Node]) -> Option<(&'a str, bool)> {
        let find = |kind| parts.iter().find(|part| part.kind() == kind);
        let (start, end) = (find("heredoc_start")?.byte_range(), find("heredoc_end")?.byte_range());
        let written = self.text(start.clone());
        let delimiter = Word::read(written, &[]).filter(Word::is_exact)?.text;
        let expanded = !written.contains(['\'', '"', '\\']);
        let indent: &[char] = if find("<<-").is_some() { &['\t'] } else { &[] };
        let ends = |line: &str| line.trim_start_matches(indent) == delimiter;

        let first = start.end + self.source.get(start.end..end.start)?.find('\n')? + 1;
        let last = self.source.get(..end.start)?.rfind('\n')? + 1;
        let body = self.source.get(first..last)?;
        let joined = if expanded { joined(body) } else { String::new() };
        let agrees = self.source[start.end..].starts_with([' ', '\t', '\n', '|', '&', '>', '<'])
            && self.source[last..].split('\n').next().is_some_and(ends)
            && !body.split_terminator('\n').chain(joined.split_terminator('\n')).any(ends)
            && !(expanded && body.ends_with("\\\n"));
        agrees.then_some((body, expanded))
    }

    fn heredoc(&mut self, parts: &[Node]) {
        match self.document(parts) {
            Some((body, true)) => {
                self.analysis.line.effects |= body.contains("${") || body.contains("$[");
                self.expand(body, false);
            }
            Some((_, false)) => {}
            None => self.require(false),
        }
    }

    fn redirect(&mut self, parts: &[Node]) {
        let operator = parts.iter().position(|part| !part.is_named()).unwrap_or_default();
        let target = parts.get(operator + 1).map_or("", |target| self.text(target.byte_range()));
        let access = match parts.get(operator).map(Node::kind) {
            Some("<") => Access::Read,
            Some("<&" | "<&-" | ">&-") => return,
            Some(">&") if target.bytes().all(|b| b.is_ascii_digit()) => return,
            _ if target == "/dev/null" => return,
            _ => Access::Write,
        };
        self.analysis.line.effects |= access == Access::Write;
        self.analysis.line.redirected.extend(Word::read(target, &[]).map(|word| (access, word)));
    }

    fn command(&mut self, parts: &[Node], redirects: &[Node]) {
        let (mut nodes, mut input) = (Vec::new(), None);
        let mut ends_in_dash = false;
        let mut parts: Vec<Node> = parts.iter().chain(redirects).rev().copied().collect();
        while let Some(part) = parts.pop() {
            if !is_redirect(&part) {
                match part.kind() {
                    "variable_assignment" if nodes.is_empty() => {}
                    "comment" | "array" | "subshell" => {}
                    // The grammar may also have cut a redirection's target in two.
                    _ if ends_in_dash
                        && self.text(0..part.start_byte()).ends_with([' ', '\t', '\n']) =>
                    {
                        self.analysis.unresolved(ONLY_BASH);
                        nodes.push(part);
                    }
                    _ => nodes.push(part),
                }
                continue;
            }
            // The grammar takes the words that follow a redirection for a part of it.
            let inner = children(part);
            let operator = inner.iter().position(|part| !part.is_named()).unwrap_or_default();
            let symbol = inner.get(operator).map_or("", Node::kind);
            ends_in_dash |= symbol.starts_with("&>");
            let rest = inner.iter().skip(operator + if symbol.ends_with("&-") { 1 } else { 2 });
            let ends = |part: &Node| {
                matches!(part.kind(), "pipeline" | "&&" | "||" | "heredoc_body" | "heredoc_end")
            };
            let rest: Vec<_> = rest.take_while(|part| !ends(part)).collect();
            parts.extend(rest.into_iter().rev());
            if symbol.starts_with('<') {
                input = self.input(symbol, &inner).filter(|_| operator == 0);
            }
        }
        let words = self.words(&nodes);
        programs::run(words, input.as_deref(), 0, self.analysis);
    }

    /// What a redirection gives a command to read, if that is in the line.
    fn input(&mut self, symbol: &str, parts: &[Node]) -> Option<String> {
        if symbol == "<<<" {
            return self.words(parts.get(1..2)?).pop().filter(Word::is_exact).map(|word| word.text);
        }
        let (body, expanded) = self.document(parts)?;
        (!expanded || !body.contains(['$', '`', '\\'])).then(|| body.to_owned())
    }

    fn words(&mut self, nodes: &[Node]) -> Vec<Word> {
        let (mut words, mut previous) = (Vec::new(), None);
        for pieces in nodes.chunk_by(|left, right| left.end_byte() == right.start_byte()) {
            let range = pieces[0].start_byte()..pieces[pieces.len() - 1].end_byte();
            let gap = self.text(previous.replace(range.end).unwrap_or(range.start)..range.start);
            self.require(!gap.replace("\\\n", "").contains('\n'));
            let text = self.text(range.clone());
            self.stored(text);
            let descriptor = text.bytes().all(|b| b.is_ascii_digit()) || text.starts_with('{');
            if descriptor && self.text(range.end..self.source.len()).starts_with(['<', '>']) {
                self.require(!text.starts_with('{'));
                continue;
            }
            let word = Word::read(text, &holes(pieces, range.start));
            self.require(word.is_some());
            words.push(word.unwrap_or_else(|| Word::unknown(WordShape::Any)));
        }
        words
    }
}

fn children(node: Node) -> Vec<Node> {
    if node.child_count() == 0 { Vec::new() } else { node.children(&mut node.walk()).collect() }
}

fn is_redirect(node: &Node) -> bool {
    node.kind().ends_with("_redirect")
}

/// Where the expansions of a word are, counted from `origin`.
fn holes(pieces: &[Node], origin: usize) -> Vec<Range<usize>> {
    let mut holes = Vec::new();
    let mut stack: Vec<Node> = pieces.iter().rev().copied().collect();
    while let Some(node) = stack.pop() {
        let kind = node.kind();
        if kind.ends_with("expansion") || kind.ends_with("substitution") || kind == "array" {
            holes.push(node.start_byte().saturating_sub(origin)..node.end_byte() - origin);
        } else {
            stack.extend(children(node).into_iter().rev());
        }
    }
    holes
}

/// The length of the start of `text` up to and with the parenthesis that closes its first one.
fn parenthesised(text: &[u8]) -> Option<usize> {
    let mut open = 0_usize;
    let closes = |byte: &u8| {
        open = open + usize::from(*byte == b'(') - usize::from(*byte == b')');
        open == 0
    };
    Some(text.iter().position(closes)? + 1)
}

/// `text` without its line continuations.
fn joined(text: &str) -> String {
    let pieces: Vec<_> = text.split(r"\\").map(|piece| piece.replace("\\\n", "")).collect();
    pieces.join(r"\\")
}
