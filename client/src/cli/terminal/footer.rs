//! Rows that stay below the output, and are drawn again whenever it grows.

use std::fmt::Write;

use unicode_width::UnicodeWidthChar;

/// What a footer shows. Each row must be narrower than the terminal.
#[derive(Clone, Default, PartialEq)]
pub struct FooterRows {
    /// Painted text.
    pub rows: Vec<String>,
    /// The cursor's row and column.
    pub cursor: (usize, usize),
}

/// Gives the bytes that draw and erase a footer.
#[derive(Default)]
pub struct Footer {
    drawn: Option<FooterRows>,
    /// The output's last row if it is half-written. Erasing the footer takes this row along and
    /// writes it again, which puts the cursor back whatever the widths of its characters.
    open: String,
    column: usize,
    /// The terminal's width when that row was written.
    columns: usize,
    /// The escape sequence that set the output's present style.
    style: String,
}

impl Footer {
    /// Takes note of output, in which the only escape sequences are styles.
    pub fn follow(&mut self, output: &str, columns: usize) {
        self.columns = columns;
        let mut characters = output.chars();
        while let Some(character) = characters.next() {
            if character == '\x1b' {
                let parameters: String = characters.by_ref().take_while(|c| *c != 'm').collect();
                self.style = format!("\x1b{parameters}m");
                self.open += &self.style;
                continue;
            }
            let width = match character {
                '\t' => (8 - self.column % 8).min(columns.saturating_sub(self.column + 1)),
                _ => character.width().unwrap_or(0),
            };
            if character == '\n' || self.column + width > columns {
                self.open.clone_from(&self.style);
                self.column = 0;
            }
            // Marks take no column, so only this bounds a row that has nothing else.
            if character != '\n' && self.open.len() < columns * 64 {
                self.open.push(character);
            }
            self.column += width;
        }
    }

    pub fn draw(&mut self, rows: FooterRows, columns: usize) -> String {
        let mut bytes = match &self.drawn {
            Some(drawn) if *drawn == rows => return String::new(),
            Some(drawn) => up(above_cursor(drawn, columns)),
            None if self.column > 0 => "\n".into(),
            None => String::new(),
        };
        _ = write!(bytes, "\r{}\x1b[J", rows.rows.join("\x1b[K\r\n"));
        let (row, column) = rows.cursor;
        _ = write!(bytes, "{}\x1b[{}G", up(rows.rows.len().saturating_sub(row + 1)), column + 1);
        self.drawn = Some(rows);
        bytes
    }

    pub fn erase(&mut self, columns: usize) -> String {
        let Some(drawn) = self.drawn.take() else { return String::new() };
        // After a resize the row may begin elsewhere, so it stays, and the text goes on below it.
        if columns != self.columns {
            self.open.clone_from(&self.style);
            self.column = 0;
        }
        let rows = above_cursor(&drawn, columns) + usize::from(self.column > 0);
        format!("{}\r\x1b[J{}", up(rows), if self.column > 0 { &self.open } else { "" })
    }
}

/// How far down the footer the cursor is. A terminal that was made narrower has wrapped the rows.
fn above_cursor(drawn: &FooterRows, columns: usize) -> usize {
    let above = drawn.rows.iter().take(drawn.cursor.0);
    above.map(|row| width(row).div_ceil(columns).max(1)).sum::<usize>() + drawn.cursor.1 / columns
}

fn width(painted: &str) -> usize {
    let mut row = Footer::default();
    row.follow(painted, usize::from(u16::MAX));
    row.column
}

fn up(rows: usize) -> String {
    if rows == 0 { String::new() } else { format!("\x1b[{rows}A") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_resize_erases_none_of_the_output() {
        for (columns, erase) in [(10, "\x1b[1A\r\x1b[Jab"), (7, "\r\x1b[J")] {
            let mut footer = Footer::default();
            footer.follow("0123456789ab", 10);
            footer.draw(FooterRows { rows: vec!["foot".into()], cursor: (0, 0) }, 10);
            assert_eq!(footer.erase(columns), erase);
        }
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn a_footer_leaves_no_trace_on_the_output(
            pieces in prop::collection::vec(("[ab日\n]{0,14}", any::<bool>(), 1..4usize), 0..12),
        ) {
            let [mut plain, mut footed] = [0, 1].map(|_| vt100::Parser::new(200, 10, 0));
            let send = |to: &mut vt100::Parser, text: &str| {
                to.process(text.replace('\n', "\r\n").as_bytes());
            };
            let mut footer = Footer::default();
            for (text, dim, height) in pieces {
                let text = if dim { format!("\x1b[31m{text}\x1b[0m") } else { text };
                send(&mut plain, &text);
                send(&mut footed, &(footer.erase(10) + &text));
                footer.follow(&text, 10);
                for height in [3, height] {
                    let rows = FooterRows { rows: vec!["foot".into(); height], cursor: (height / 2, 2) };
                    send(&mut footed, &footer.draw(rows, 10));
                }
                prop_assert_eq!(footed.screen().contents().matches("foot").count(), height);
            }
            send(&mut footed, &footer.erase(10));
            let [plain, footed] = [plain, footed].map(|terminal| {
                let screen = terminal.screen();
                let cells = (0..200).flat_map(|row| (0..10).map(move |column| (row, column)));
                let cells = cells.map(|(row, column)| screen.cell(row, column).unwrap());
                let colours: Vec<_> =
                    cells.filter(|cell| cell.has_contents()).map(|cell| cell.fgcolor()).collect();
                (screen.rows(0, 10).collect::<Vec<_>>(), colours, screen.cursor_position())
            });
            prop_assert_eq!(footed, plain);
        }
    }
}
