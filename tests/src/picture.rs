//! Draws what a terminal shows as an SVG picture.

use std::fmt::Write;

use vt100::{Cell, Color, Screen};

/// The size of a cell and the margin, in pixels.
const COLUMN: f32 = 8.4;
const ROW: f32 = 19.0;
const MARGIN: f32 = 16.0;
const FONTS: &str = "ui-monospace,SFMono-Regular,Menlo,Consolas,'DejaVu Sans Mono',monospace";
const PALETTE: [&str; 8] =
    ["#484f58", "#ff7b72", "#56d364", "#e3b341", "#79c0ff", "#d2a8ff", "#56d4dd", "#e6edf3"];
const DIM: &str = "#9198a1";

/// The picture of the part of the screen that has text.
pub fn svg(screen: &Screen) -> String {
    let lines: Vec<_> = (0..screen.size().0).map(|row| runs(screen, row)).collect();
    let rows = lines.iter().rposition(|runs| !runs.is_empty()).map_or(0, |last| last + 1);
    let columns = lines.iter().flatten().map(|run| run.end).max().unwrap_or(0);
    let width = f32::from(columns) * COLUMN + 2.0 * MARGIN;
    let height = rows as f32 * ROW + 2.0 * MARGIN;
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
         viewBox=\"0 0 {width:.0} {height:.0}\" font-family=\"{FONTS}\" font-size=\"14\">\n\
         <rect width=\"100%\" height=\"100%\" rx=\"8\" fill=\"#0d1117\"/>\n"
    );
    for (row, runs) in lines.iter().enumerate() {
        for Run { start, end, text, look: (colour, is_bold) } in runs {
            let (x, y) = (MARGIN + f32::from(*start) * COLUMN, MARGIN + (row as f32 + 0.75) * ROW);
            // A fixed length keeps the columns in line, whichever font the reader has.
            let length = f32::from(end - start) * COLUMN;
            let weight = if *is_bold { " font-weight=\"bold\"" } else { "" };
            let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            _ = writeln!(
                svg,
                "<text x=\"{x:.1}\" y=\"{y:.1}\" textLength=\"{length:.1}\" fill=\"{colour}\"{weight} \
                 xml:space=\"preserve\">{text}</text>"
            );
        }
    }
    svg + "</svg>\n"
}

/// Cells of one row that look alike, without spaces at either end.
struct Run {
    start: u16,
    end: u16,
    text: String,
    look: (String, bool),
}

fn runs(screen: &Screen, row: u16) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for column in 0..screen.size().1 {
        let cell = screen.cell(row, column).filter(|cell| !cell.contents().trim().is_empty());
        let Some(cell) = cell else { continue };
        let (look, end) = (look(cell), column + if cell.is_wide() { 2 } else { 1 });
        match runs.last_mut() {
            Some(run) if run.look == look => {
                run.text += &" ".repeat((column - run.end).into());
                run.text += cell.contents();
                run.end = end;
            }
            _ => runs.push(Run { start: column, end, text: cell.contents().into(), look }),
        }
    }
    runs
}

fn look(cell: &Cell) -> (String, bool) {
    let colour = match cell.fgcolor() {
        Color::Rgb(red, green, blue) => format!("#{red:02x}{green:02x}{blue:02x}"),
        Color::Idx(index @ ..16) => PALETTE[usize::from(index) % PALETTE.len()].into(),
        Color::Idx(index @ 232..) => format!("#{0:02x}{0:02x}{0:02x}", 8 + (index - 232) * 10),
        Color::Idx(index) => {
            let level =
                |unit: u8| [0, 95, 135, 175, 215, 255][usize::from((index - 16) / unit % 6)];
            format!("#{:02x}{:02x}{:02x}", level(36), level(6), level(1))
        }
        Color::Default if cell.dim() => DIM.into(),
        Color::Default => PALETTE[7].into(),
    };
    (colour, cell.bold())
}
