//! Decides what goes to the two outputs, so that text, notes and the spinner never collide.

use unicode_width::UnicodeWidthStr;

use super::escape;
use super::footer::{Footer, FooterRows};

/// How many bytes are gathered before no further event is taken until they are handed on.
const BATCH_LIMIT: usize = 64 << 10;
pub const FRAMES: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];
/// The columns of the `^C` that a terminal echoes after the spinner.
const ECHO: usize = 2;

/// What standard output and standard error lead to, and what may be drawn there.
#[derive(Debug, Clone, Copy, Default)]
pub struct OutputSetup {
    pub json: bool,
    pub out_terminal: bool,
    pub err_terminal: bool,
    pub out_colour: bool,
    pub err_colour: bool,
    pub out_columns: Option<usize>,
    pub err_columns: Option<usize>,
    pub err_rows: Option<usize>,
    pub spinner: bool,
    /// Whether the two outputs may end up in one place, and so share their last line.
    pub shared: bool,
}

/// Standard output or standard error.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stream {
    Out,
    Err,
}

/// A text style. The number is its SGR code.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

/// Bytes to write to one stream.
pub struct OutputChunk {
    pub stream: Stream,
    pub bytes: Vec<u8>,
}

/// Output that is yet to be written. Whatever it is given must be escaped already.
#[derive(Default)]
pub struct Screen {
    pub setup: OutputSetup,
    pieces: Vec<OutputChunk>,
    size: usize,
    /// Whether standard output, taken alone, stops in the middle of a line.
    out_open: bool,
    /// Which stream has left a half-written line where standard error is shown.
    open: Option<Stream>,
    /// The width of the spinner's line, or 0 if it is not shown.
    spinner_width: usize,
    frame: usize,
    /// Whether nothing was written since the spinner's last chance to be drawn.
    quiet: bool,
    /// Whether a command's own bytes may have changed how the terminal shows text.
    has_foreign_modes: bool,
    /// Present while both outputs are one terminal that has a footer.
    footer: Option<Footer>,
}

impl Screen {
    pub fn new(setup: OutputSetup) -> Self {
        Self { setup, ..Self::default() }
    }

    pub fn paint(&self, stream: Stream, style: Style, text: &str) -> String {
        let colour = match stream {
            Stream::Out => self.setup.out_colour,
            Stream::Err => self.setup.err_colour,
        };
        if colour && style != Style::Plain && !text.is_empty() {
            format!("\x1b[{}m{text}\x1b[0m", style as u8)
        } else {
            text.to_owned()
        }
    }

    /// Adds to a stream's text, on a new line if the other stream has left one half-written.
    pub fn write(&mut self, stream: Stream, style: Style, text: &str) {
        if text.is_empty() {
            return;
        }
        if self.is_on_stderr(stream) && self.open != Some(stream) {
            self.break_line();
        }
        let painted = self.paint(stream, style, text);
        self.add(stream, painted.as_bytes(), !text.ends_with('\n'));
    }

    /// Adds bytes as they are, with nothing before or after them.
    pub fn raw(&mut self, stream: Stream, bytes: &[u8]) {
        if let Some(&last) = bytes.last() {
            self.has_foreign_modes |=
                bytes.iter().any(|byte| matches!(byte, 0x0e | 0x1b | 0x90..=0x9f));
            self.add(stream, bytes, last != b'\n');
        }
    }

    /// Ends any sequence that a command left open, and resets margins, characters and colours, so
    /// that the command cannot hide what is written next.
    pub fn undo_modes(&mut self) {
        if std::mem::take(&mut self.has_foreign_modes) && self.setup.err_terminal {
            let reset =
                b"\x18\x1b\\\x1b[!p\x0f\x1b(B\x1b[?7h\x1b[0m\x1b]104\x07\x1b]110\x07\x1b]111\x07\n";
            self.add(Stream::Err, reset, false);
        }
    }

    /// Adds a whole line to standard output.
    pub fn print(&mut self, line: &str) {
        self.end_line(Stream::Out);
        self.write(Stream::Out, Style::Plain, &format!("{line}\n"));
    }

    /// Adds a whole line to standard error.
    pub fn note(&mut self, parts: &[(Style, &str)]) {
        self.line(Stream::Err, parts);
    }

    /// Adds a whole line to either stream.
    pub fn line(&mut self, stream: Stream, parts: &[(Style, &str)]) {
        let painted = parts.iter().map(|&(style, text)| self.paint(stream, style, text));
        let line: String = painted.collect();
        match stream {
            Stream::Out => self.print(&line),
            Stream::Err => {
                self.break_line();
                self.add(Stream::Err, (line + "\n").as_bytes(), false);
            }
        }
    }

    /// Ends a stream's half-written line, if it has one.
    pub fn end_line(&mut self, stream: Stream) {
        match stream {
            // On a terminal, a note that came in between has ended the line already.
            Stream::Out if self.setup.out_terminal && self.setup.shared => self.break_line(),
            Stream::Out if self.out_open => self.add(Stream::Out, b"\n", false),
            Stream::Err if self.open == Some(Stream::Err) => self.break_line(),
            Stream::Out | Stream::Err => {}
        }
    }

    /// Draws the spinner's next frame, unless output is flowing or a line is half-written.
    pub fn spin(&mut self, label: &str) {
        let columns = self.columns();
        let quiet = std::mem::replace(&mut self.quiet, true);
        if !self.setup.spinner || !quiet || self.open.is_some() || columns < ECHO + 4 {
            return;
        }
        self.hide_spinner();
        self.frame = (self.frame + 1) % FRAMES.len();
        // A line that wrapped could not be erased again.
        let label = escape::cut(label, columns - ECHO - 3);
        self.spinner_width = label.width() + 2;
        let frame = self.paint(Stream::Err, Style::Cyan, &FRAMES[self.frame].to_string());
        let line = format!("{frame} {}", self.paint(Stream::Err, Style::Dim, &label));
        self.push(Stream::Err, line.as_bytes());
    }

    pub fn hide_spinner(&mut self) {
        let width = std::mem::take(&mut self.spinner_width);
        if width > 0 {
            self.push(Stream::Err, format!("\r{:1$}\r", "", width + ECHO).as_bytes());
        }
    }

    /// Makes room for a footer, and sends the terminal a mode that goes with it.
    pub fn begin_footer(&mut self, mode: &str) {
        if self.footer.is_none() {
            self.break_line();
            self.footer = Some(Footer::default());
        }
        self.push(Stream::Err, mode.as_bytes());
    }

    pub fn end_footer(&mut self, mode: &str) {
        if self.footer.is_some() {
            self.erase_footer();
            self.break_line();
            self.push(Stream::Err, mode.as_bytes());
            self.footer = None;
        }
    }

    /// Shows these rows below the output, until more of that comes.
    pub fn footer(&mut self, rows: FooterRows) {
        let columns = self.columns();
        let bytes = self.footer.as_mut().map(|footer| footer.draw(rows, columns));
        self.push(Stream::Err, bytes.unwrap_or_default().as_bytes());
    }

    /// Clears a terminal that has a footer.
    pub fn clear(&mut self) {
        self.erase_footer();
        self.break_line();
        self.push(Stream::Err, b"\x1b[H\x1b[2J");
    }

    fn erase_footer(&mut self) {
        let columns = self.columns();
        let bytes = self.footer.as_mut().map(|footer| footer.erase(columns));
        self.push(Stream::Err, bytes.unwrap_or_default().as_bytes());
    }

    pub fn columns(&self) -> usize {
        self.setup.err_columns.unwrap_or(80)
    }

    /// Whether a line is half-written where standard error is shown.
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Takes note that the terminal has echoed a line end.
    pub fn line_was_typed(&mut self) {
        self.open = None;
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.size >= BATCH_LIMIT
    }

    pub fn take(&mut self) -> Vec<OutputChunk> {
        self.size = 0;
        std::mem::take(&mut self.pieces)
    }

    /// Whether a stream appears where standard error does.
    fn is_on_stderr(&self, stream: Stream) -> bool {
        stream == Stream::Err || self.setup.shared
    }

    /// Moves to a new line through standard error, which leaves the answer as it was.
    fn break_line(&mut self) {
        if self.open.is_some() {
            self.add(Stream::Err, b"\n", false);
        }
    }

    fn add(&mut self, stream: Stream, bytes: &[u8], open: bool) {
        if self.is_on_stderr(stream) {
            self.hide_spinner();
            self.erase_footer();
            let columns = self.columns();
            if let Some(footer) = &mut self.footer {
                footer.follow(&String::from_utf8_lossy(bytes), columns);
            }
            self.quiet = false;
            self.open = open.then_some(stream);
        }
        if stream == Stream::Out {
            self.out_open = open;
        }
        self.push(stream, bytes);
    }

    fn push(&mut self, stream: Stream, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        // With text and footer in one write, the footer does not flicker.
        let stream = if self.footer.is_some() { Stream::Err } else { stream };
        self.size += bytes.len();
        match self.pieces.last_mut() {
            Some(last) if last.stream == stream => last.bytes.extend_from_slice(bytes),
            _ => self.pieces.push(OutputChunk { stream, bytes: bytes.to_vec() }),
        }
    }

    /// What was given to the streams, as one text.
    #[cfg(test)]
    pub fn text(&self, streams: &[Stream]) -> String {
        let pieces = self.pieces.iter().filter(|piece| streams.contains(&piece.stream));
        pieces.map(|piece| String::from_utf8_lossy(&piece.bytes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Stream::{Err, Out};
    use super::*;

    fn spin_twice(screen: &mut Screen) {
        screen.spin("busy");
        screen.spin("busy");
    }

    #[test]
    fn the_spinner_leaves_a_half_written_line_alone() {
        let mut screen =
            Screen::new(OutputSetup { spinner: true, shared: true, ..OutputSetup::default() });
        screen.write(Out, Style::Plain, "half");
        spin_twice(&mut screen);
        screen.write(Out, Style::Plain, " whole\n");
        spin_twice(&mut screen);
        screen.write(Out, Style::Plain, "next");
        assert_eq!(screen.text(&[Out, Err]), "half whole\n⠙ busy\r        \rnext");
    }

    #[test]
    fn there_is_no_spinner_without_a_terminal() {
        let mut screen = Screen::default();
        spin_twice(&mut screen);
        assert!(screen.is_empty());
    }

    #[test]
    fn a_note_gets_its_own_line_without_changing_the_answer() {
        for (shared, notes) in [(true, "\nnote\n"), (false, "note\n")] {
            let mut screen = Screen::new(OutputSetup { shared, ..OutputSetup::default() });
            screen.write(Out, Style::Plain, "one ");
            screen.note(&[(Style::Red, "note")]);
            screen.write(Out, Style::Plain, "two");
            screen.end_line(Out);
            assert_eq!((&*screen.text(&[Out]), &*screen.text(&[Err])), ("one two\n", notes));
        }
    }

    #[test]
    fn colour_is_chosen_for_each_stream() {
        let screen = Screen::new(OutputSetup { err_colour: true, ..OutputSetup::default() });
        assert_eq!(screen.paint(Err, Style::Red, "x"), "\x1b[31mx\x1b[0m");
        assert_eq!(screen.paint(Out, Style::Red, "x"), "x");
    }
}
