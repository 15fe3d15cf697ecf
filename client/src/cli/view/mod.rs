//! Turns the daemon's answers into output, for people or for programs.

pub mod acp;
pub mod approvals;
pub mod attempts;
pub mod changes;
pub mod chat;
pub mod checks;
pub mod dry_run;
pub mod interface;
pub mod json;
mod passthrough;
pub mod patch;
pub mod tables;
pub mod tasks;
mod transcript;
pub mod words;

#[cfg(test)]
mod tests;

use cavvy::v1::Event;
use cavvy::v1::event::Kind;

use self::json::EventLines;
use self::passthrough::Passthrough;
use self::transcript::Transcript;
pub use self::transcript::{AnswerFormat, TranscriptMode};
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// A way to show a stream of events.
pub enum EventView {
    Json(EventLines),
    Transcript(Transcript),
    Passthrough(Passthrough),
    /// A line on standard output for each change.
    Watch,
}

impl EventView {
    /// The view of an agent's turn, or of a replay.
    pub fn transcript(screen: &Screen, mode: TranscriptMode, answer: AnswerFormat) -> Self {
        Self::Transcript(Transcript::new(mode, answer)).unless_json(screen)
    }

    /// The view of a command that this process is running.
    pub fn command(screen: &Screen) -> Self {
        Self::Passthrough(Passthrough::default()).unless_json(screen)
    }

    /// The view of a folder that is being watched.
    pub fn watch(screen: &Screen) -> Self {
        Self::Watch.unless_json(screen)
    }

    /// Lets the hints leave the id out, for an agent's session in this folder.
    pub fn in_folder(mut self, folder: Option<String>) -> Self {
        if let Self::Transcript(transcript) = &mut self {
            transcript.folder = folder;
        }
        self
    }

    fn unless_json(self, screen: &Screen) -> Self {
        if screen.setup.json { Self::Json(EventLines::default()) } else { self }
    }

    pub fn show(&mut self, event: &Event, screen: &mut Screen) {
        match self {
            Self::Json(lines) => lines.show(event, screen),
            Self::Transcript(transcript) => transcript.show(event, screen),
            Self::Passthrough(passthrough) => passthrough.show(event, screen),
            Self::Watch => match &event.kind {
                Some(Kind::FileChange(change)) => {
                    changes::headline(change, Stream::Out, "", screen)
                }
                Some(Kind::Notice(notice)) if notice.code == "watching" => {
                    screen.note(&[(Style::Dim, &escape::name(&notice.message))]);
                }
                Some(Kind::Notice(notice)) => warn(&notice.message, screen),
                _ => {}
            },
        }
    }

    /// Shows what was held back for an event that will not come.
    pub fn finish(&mut self, screen: &mut Screen) {
        match self {
            Self::Json(lines) => lines.finish(screen),
            Self::Transcript(transcript) => transcript.end_text(screen),
            Self::Passthrough(_) | Self::Watch => {}
        }
    }

    /// What the spinner says, if this view has one.
    pub fn activity(&self) -> Option<String> {
        match self {
            Self::Transcript(transcript) => Some(transcript.activity()),
            Self::Json(_) | Self::Passthrough(_) | Self::Watch => None,
        }
    }
}

/// Reports why a command failed.
pub fn failure(failure: &Failure, screen: &mut Screen) {
    let (Failure::Refused(report) | Failure::Failed(report)) = failure else { return };
    if screen.setup.json {
        json::error(&report.reason, &report.message).show(screen);
    }
    error_line(&report.message, screen);
}

pub fn warn(message: &str, screen: &mut Screen) {
    screen.note(&[(Style::Yellow, &format!("! {}", escape::name(message.trim_end())))]);
}

fn error_line(message: &str, screen: &mut Screen) {
    screen.note(&[(Style::Red, "cavvy: "), (Style::Plain, &escape::text(message.trim_end()))]);
}

/// Reports a result: the object under `--json`, and otherwise the sentence.
pub fn outcome(object: json::Object, sentence: &str, screen: &mut Screen) {
    if screen.setup.json {
        object.show(screen);
    } else {
        screen.print(&escape::name(sentence));
    }
}
