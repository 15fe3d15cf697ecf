//! Turns the daemon's answers into output, for people or for programs.

mod changes;
pub mod json;
mod passthrough;
pub mod tables;
mod transcript;
pub mod words;

#[cfg(test)]
mod tests;

use cavvy::v1::Event;

use self::json::EventLines;
use self::passthrough::Passthrough;
use self::transcript::Transcript;
pub use self::transcript::{Answer, Telling};
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};

/// A way to show a stream of events.
pub enum View {
    Json(EventLines),
    Transcript(Transcript),
    Passthrough(Passthrough),
}

impl View {
    /// The view of an agent's turn, or of a replay.
    pub fn transcript(screen: &Screen, telling: Telling, answer: Answer) -> Self {
        if screen.setup.json {
            Self::Json(EventLines::default())
        } else {
            Self::Transcript(Transcript::new(telling, answer))
        }
    }

    /// The view of a command that this process is running.
    pub fn command(screen: &Screen) -> Self {
        if screen.setup.json {
            Self::Json(EventLines::default())
        } else {
            Self::Passthrough(Passthrough::default())
        }
    }

    pub fn show(&mut self, event: &Event, screen: &mut Screen) {
        match self {
            Self::Json(lines) => lines.show(event, screen),
            Self::Transcript(transcript) => transcript.show(event, screen),
            Self::Passthrough(passthrough) => passthrough.show(event, screen),
        }
    }

    /// Shows what was held back for an event that will not come.
    pub fn finish(&mut self, screen: &mut Screen) {
        match self {
            Self::Json(lines) => lines.finish(screen),
            Self::Transcript(transcript) => transcript.end_text(screen),
            Self::Passthrough(_) => {}
        }
    }

    /// What the spinner says, if this view has one.
    pub fn activity(&self) -> Option<String> {
        match self {
            Self::Transcript(transcript) => Some(transcript.activity()),
            Self::Json(_) | Self::Passthrough(_) => None,
        }
    }
}

/// Reports why a command failed.
pub fn failure(failure: &Failure, screen: &mut Screen) {
    match failure {
        Failure::Refused(problem) | Failure::Failed(problem) => {
            if screen.setup.json {
                json::error(&problem.reason, &problem.message).show(screen);
            }
            complaint(&problem.message, screen);
        }
        Failure::Signalled(_) | Failure::Unwritable => {}
    }
}

fn complaint(message: &str, screen: &mut Screen) {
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
