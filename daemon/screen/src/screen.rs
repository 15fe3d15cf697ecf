//! A model of a program's screen, from which a terminal can be brought to the same state.

use std::num::NonZeroU16;

use crate::allowed::Query;
use crate::filter::Filter;
use crate::modes::{ENTER_ALTERNATE, LEAVE_ALTERNATE};

/// How much plain text may wait for the model. Most of a flood then never has to enter it.
const MAX_DEFERRED: usize = 512 << 10;

/// A screen's size in cells, within the limits of the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    rows: NonZeroU16,
    columns: NonZeroU16,
}

impl Size {
    /// 0 stands for 24 rows or 80 columns. The most is 500 rows of 1,000 columns.
    pub fn new(rows: u32, columns: u32) -> Self {
        let within = |cells: u32, usual, most| {
            let cells = if cells == 0 { usual } else { cells.clamp(2, most) as u16 };
            NonZeroU16::new(cells).expect("it is at least 2")
        };
        Self { rows: within(rows, 24, 500), columns: within(columns, 80, 1000) }
    }

    pub fn rows(self) -> u16 {
        self.rows.get()
    }

    pub fn columns(self) -> u16 {
        self.columns.get()
    }
}

/// A [`Filter`] that also keeps what the output has drawn.
pub struct Screen {
    filter: Filter,
    model: vt100::Parser,
    size: Size,
    /// How many rows are kept that have scrolled off the top.
    history: usize,
    /// Text and styles that the model has not had yet.
    deferred: Vec<u8>,
    answers: String,
    is_used: bool,
}

impl Screen {
    pub fn new(size: Size, history: usize) -> Self {
        let model = vt100::Parser::new(size.rows, size.columns, history);
        let (filter, deferred, answers) = Default::default();
        Self { filter, model, size, history, deferred, answers, is_used: false }
    }

    /// Takes the next bytes of the output, and returns those to show.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        let shown = self.filter.feed(bytes);
        self.answers.clear();
        self.is_used |= !shown.is_empty();
        if !self.filter.allowed.has_commands {
            self.deferred.extend_from_slice(&shown);
            if self.deferred.len() > MAX_DEFERRED {
                self.catch_up();
            }
            return shown;
        }
        self.catch_up();
        let mut done = 0;
        for &(end, query) in &self.filter.allowed.queries {
            self.model.process(&shown[std::mem::replace(&mut done, end)..end]);
            let (row, column) = self.model.screen().cursor_position();
            let Size { rows, columns } = self.size;
            self.answers += &match query {
                Query::Cursor => format!("\x1b[{};{}R", row + 1, columns.get().min(column + 1)),
                Query::TextArea => format!("\x1b[8;{rows};{columns}t"),
                Query::Fixed(answer) => answer.into(),
            };
        }
        self.model.process(&shown[done..]);
        shown
    }

    /// What a terminal would answer to the bytes that were last fed.
    pub fn answers(&self) -> &[u8] {
        self.answers.as_bytes()
    }

    pub fn resize(&mut self, size: Size) {
        if size != self.size {
            self.catch_up();
            self.size = size;
            self.model.set_size(size.rows, size.columns);
            self.filter.allowed.modes.forget_margins();
        }
    }

    pub fn is_alternate(&self) -> bool {
        self.filter.modes().alternate
    }

    pub fn is_at_line_start(&mut self) -> bool {
        self.catch_up();
        self.model.screen().cursor_position().1 == 0
    }

    /// What takes a terminal that shows this screen back to its usual modes.
    pub fn undo_modes(&self) -> Vec<u8> {
        self.filter.modes().undo().into()
    }

    /// The same, and then to the start of the first free line below the program's text.
    pub fn leave(&mut self) -> Vec<u8> {
        self.catch_up();
        let mut out = self.filter.modes().undo();
        let main = self.main_screen();
        let (row, column) = main.cursor_position();
        let rows = main.rows(0, self.size.columns()).enumerate().skip(row.into());
        let last = rows.filter(|(_, text)| !text.trim().is_empty()).last();
        let down = last.map_or(0, |(last, _)| last + 1 - usize::from(row));
        if down > 0 || column > 0 {
            out += &format!("\r{}", "\n".repeat(down));
        }
        out.into()
    }

    /// Leaves the screen for good, so that another program can follow. It returns what to show.
    pub fn end_program(&mut self) -> Vec<u8> {
        let out = self.leave();
        self.filter = Filter::default();
        self.model.process(&out);
        out
    }

    /// What brings a terminal back to this screen after [`Self::leave`]. Whatever has been written
    /// to it since scrolls away.
    pub fn come_back(&mut self) -> Vec<u8> {
        self.draw(!self.filter.modes().alternate, 0)
    }

    /// The same after [`Self::undo_modes`], if only the alternate screen has been written to since.
    pub fn uncover(&mut self) -> Vec<u8> {
        if self.is_alternate() {
            return self.come_back();
        }
        self.catch_up();
        let modes = self.filter.modes();
        (modes.redo_keyboard(false) + &modes.redo() + &self.model.screen().attributes_formatted())
            .into()
    }

    /// What brings a terminal that has never shown this screen to it, with the kept history.
    pub fn draw_anew(&mut self) -> Vec<u8> {
        self.draw(true, self.history)
    }

    fn draw(&mut self, with_main: bool, history: usize) -> Vec<u8> {
        // A program that has not begun goes on from where the terminal's cursor is.
        if !self.is_used {
            return Vec::new();
        }
        self.catch_up();
        let (mut out, mut main) = (String::new(), self.main_screen());
        if with_main {
            main.set_scrollback(history);
            for back in (1..=main.scrollback()).rev() {
                main.set_scrollback(back);
                out.extend(main.rows_formatted(0, self.size.columns()).next());
                out += "\x1b[m\r\n";
            }
            main.set_scrollback(0);
            out += &"\n".repeat(usize::from(self.size.rows()) - 1);
            out += &main.contents_formatted();
        }
        let (modes, screen) = (self.filter.modes(), self.model.screen());
        out += &modes.redo_keyboard(false);
        if modes.alternate {
            // The terminal saves this style for the program's return.
            out += &main.attributes_formatted();
            out += ENTER_ALTERNATE;
            out += &screen.contents_formatted();
            out += &modes.redo_keyboard(true);
        }
        out += &modes.redo();
        out += &screen.cursor_state_formatted();
        out += &screen.attributes_formatted();
        out.into()
    }

    fn main_screen(&self) -> vt100::Screen {
        let mut copy = vt100::Parser::default();
        *copy.screen_mut() = self.model.screen().clone();
        if self.filter.modes().alternate {
            copy.process(LEAVE_ALTERNATE.as_bytes());
        }
        std::mem::replace(copy.screen_mut(), vt100::Parser::default().screen().clone())
    }

    /// Gives the model the deferred text. Of lines that would scroll out of it, only the styles count.
    fn catch_up(&mut self) {
        let text = std::mem::take(&mut self.deferred);
        // The cursor may have to cross the screen before anything scrolls.
        let kept = 2 * usize::from(self.size.rows()) + self.history;
        let start = memchr::memmem::rfind_iter(&text, b"\r\n").nth(kept).unwrap_or(0);
        let (gone, rest) = text.split_at(start);
        let styled = &gone[memchr::memmem::rfind(gone, b"\x1b[m").unwrap_or(0)..];
        for style in memchr::memchr_iter(0x1b, styled).map(|at| &styled[at..]) {
            self.model.process(&style[..memchr::memchr(b'm', style).map_or(0, |end| end + 1)]);
        }
        self.model.process(rest);
    }
}
