//! `cavvy runners`: the daemons that have joined a hub.

use std::collections::BTreeMap;

use cavvy::v1::{Runner, RunnerState};

use super::Context;
use crate::args::RunnersCommand;
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};
use crate::view::json::Object;
use crate::view::{self, tables, words};

/// Where a cell is cut, so that one runner cannot stretch the table.
const CELL_LIMIT: usize = 80;

pub(super) async fn run(
    command: Option<RunnersCommand>,
    context: Context<'_>,
) -> Result<(), Failure> {
    let client = context.client().await?;
    let screen = &mut context.terminal.screen;
    match command {
        None => list(&client.runners().await?, screen),
        Some(RunnersCommand::Drain { name, undo }) => {
            let runner = client.drain_runner(&name, undo).await?;
            let takes = if undo { "new sessions again" } else { "no new sessions" };
            view::outcome(object(&runner), &format!("{name} takes {takes}."), screen);
        }
        Some(RunnersCommand::Revoke { name }) => {
            client.revoke_runner(&name).await?;
            let object = Object::of_type("revoked").with("name", &name);
            view::outcome(object, &format!("Revoked {name}."), screen);
        }
    }
    Ok(())
}

fn list(runners: &[Runner], screen: &mut Screen) {
    if screen.setup.json {
        return runners.iter().for_each(|runner| object(runner).show(screen));
    } else if runners.is_empty() {
        let hint = "There are no runners. `cavvy token join` lets one join.";
        return screen.note(&[(Style::Dim, hint)]);
    }
    let heading = ["NAME", "STATE", "LOAD", "VERSION", "HARNESSES", "LABELS"];
    let heading = heading.map(|name| (Style::Dim, name.to_owned()));
    let rows: Vec<_> = std::iter::once(heading).chain(runners.iter().map(row)).collect();
    let widths: [usize; 6] = tables::widths(&rows);
    rows.iter().for_each(|row| screen.print(tables::padded(row, &widths, screen).trim_end()));
}

fn row(runner: &Runner) -> [(Style, String); 6] {
    let report = runner.report.clone().unwrap_or_default();
    let style = match runner.state() {
        RunnerState::Online => Style::Green,
        RunnerState::Draining => Style::Yellow,
        RunnerState::Lost | RunnerState::Unspecified => Style::Red,
    };
    let harnesses: Vec<_> = BTreeMap::from_iter(&report.harnesses).into_keys().cloned().collect();
    let cells = [
        (Style::Bold, runner.name.clone()),
        (style, words::runner_state(runner.state).unwrap_or_default()),
        (Style::Plain, format!("{}/{}", report.running, report.capacity)),
        (Style::Plain, report.version.clone()),
        (Style::Plain, harnesses.join(",")),
        (Style::Plain, words::pairs(&report.labels, ",")),
    ];
    cells.map(|(style, text)| (style, escape::cut(&escape::name(&text), CELL_LIMIT)))
}

fn object(runner: &Runner) -> Object {
    let report = runner.report.clone().unwrap_or_default();
    Object::of_type("runner")
        .with("name", &runner.name)
        .with("state", words::runner_state(runner.state))
        .with("labels", BTreeMap::from_iter(&report.labels))
        .with("running", report.running)
        .with("capacity", report.capacity)
        .with("harnesses", BTreeMap::from_iter(&report.harnesses))
        .with("isolation", &report.isolation)
        .with("version", &report.version)
        .with("seen", words::date(runner.seen))
        .with("joined", words::date(runner.joined))
}

#[cfg(test)]
mod tests {
    use unicode_width::UnicodeWidthStr;

    use super::*;

    #[test]
    fn a_runners_own_words_cannot_steer_the_terminal() {
        let evil = || String::from("a\x1b[2J\n\u{202e}b");
        let report = cavvy::v1::RunnerReport {
            labels: [(evil(), evil().repeat(100))].into(),
            harnesses: [(evil(), evil())].into(),
            version: evil(),
            ..Default::default()
        };
        let runner = Runner { name: evil(), report: Some(report), ..Default::default() };
        let cells = row(&runner).map(|(_, text)| text);
        assert!(cells.iter().all(|text| text.width() <= CELL_LIMIT));
        let shown = cells.concat() + object(&runner).finish().trim_end();
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\n', '\u{202e}']), "{shown:?}");
    }
}
