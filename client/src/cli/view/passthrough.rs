//! Shows a command as if it ran here. This is the only view that lets bytes through unescaped.

use cavvy::v1::event::Kind;
use cavvy::v1::{Done, Event, OutputStream, StopReason};

use super::{changes, complaint, words};
use crate::terminal::screen::{Screen, Stream, Style};

#[derive(Default)]
pub struct Passthrough {
    printed: bool,
}

impl Passthrough {
    pub fn show(&mut self, event: &Event, screen: &mut Screen) {
        match &event.kind {
            Some(Kind::Output(output)) => {
                self.printed = true;
                let is_stderr = output.stream() == OutputStream::Stderr;
                screen.raw(if is_stderr { Stream::Err } else { Stream::Out }, &output.data);
            }
            Some(Kind::Done(done)) => self.done(done, screen),
            _ => {}
        }
    }

    fn done(&self, done: &Done, screen: &mut Screen) {
        if screen.setup.err_terminal && !done.files.is_empty() {
            let files = words::count(done.files.len(), "file");
            screen.note(&[(Style::Dim, &format!("cavvy: {files} changed"))]);
            changes::list(&done.files, screen);
        }
        if done.stop_reason() != StopReason::Done {
            let reason = words::stop_reason(done.stop_reason).unwrap_or_default();
            let colon = if done.text.is_empty() { "" } else { ": " };
            complaint(&format!("{reason}{colon}{}", done.text), screen);
        } else if matches!(done.exit_code, Some(126 | 127))
            && !self.printed
            && !done.text.is_empty()
        {
            complaint(&done.text, screen);
        }
    }
}
