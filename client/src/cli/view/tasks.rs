//! Shows an agent's task list, and a goal's report, to people.

use cavvy::v1::{Done, Task};

use super::{changes, json};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// How many tasks a transcript lists at once.
const LIST_LIMIT: usize = 40;
/// Where a title or a note is cut.
const COLUMNS: usize = 200;
/// Where a report is cut.
const REPORT_COLUMNS: usize = 4000;

/// How far the work is, such as `2/5 tasks`.
pub fn progress(tasks: &[Task]) -> String {
    format!("{}/{} tasks", tasks.iter().filter(|task| task.done).count(), tasks.len())
}

/// A new list whole, and of a known one only the tasks that changed.
pub fn update(before: &[Task], tasks: &[Task], screen: &mut Screen) {
    let is_known = before.iter().map(|task| &task.title).eq(tasks.iter().map(|task| &task.title));
    screen.note(&[(Style::Cyan, "≡ "), (Style::Bold, &progress(tasks))]);
    let changed = tasks.iter().enumerate().filter(|(at, task)| !is_known || before[*at] != **task);
    let mut changed = changed.map(|(_, task)| task);
    changed.by_ref().take(LIST_LIMIT).for_each(|task| line(task, Stream::Err, "  ", screen));
    changes::more(changed.count(), "more task", "  ", screen);
}

/// What a goal leaves behind: the tasks that are not done, and its report.
pub fn ending(done: &Done, screen: &mut Screen) {
    let mut open = done.tasks.iter().filter(|task| !task.done);
    open.by_ref().take(LIST_LIMIT).for_each(|task| line(task, Stream::Err, "  ", screen));
    changes::more(open.count(), "more task", "  ", screen);
    if let Some(report) = &done.report_json {
        let report = escape::line(&json::safe_line(report), REPORT_COLUMNS);
        screen.note(&[(Style::Dim, "  report "), (Style::Plain, &report)]);
    }
}

pub fn line(task: &Task, stream: Stream, indent: &str, screen: &mut Screen) {
    let (style, mark) = if task.done { (Style::Green, "[x] ") } else { (Style::Plain, "[ ] ") };
    let note = match task.note.as_str() {
        "" => String::new(),
        note => format!(" · {}", escape::line(note, COLUMNS)),
    };
    let title = escape::line(&task.title, COLUMNS);
    screen.line(
        stream,
        &[(Style::Plain, indent), (style, mark), (Style::Plain, &title), (Style::Dim, &note)],
    );
}
