//! What cavvy itself says before, during and after a runtime's own interface.

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, FileChange, Session, StopReason, Verdict};

use super::{changes, warn, words};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Style};

/// How many notices are kept. The oldest is forgotten first.
const NOTICES_LIMIT: usize = 100;
/// The notices that are over by the time that anybody reads them.
const PASSING: [&str; 6] =
    ["queued", "scanning", "rescan", "compaction", "check_passed", "sub_agent"];

/// The retry from which a wait for the provider looks like a hang.
const NOTABLE_RETRY: u32 = 3;

/// The notices of a session, each once, with the causes for which cavvy has ended its turns.
#[derive(Default)]
pub struct Notices {
    messages: Vec<String>,
    /// How many of the latest the user has not seen.
    pub unread: usize,
    /// Whether a person has refused something in this turn, and so knows why it ends.
    is_refused: bool,
    /// How often the provider has been tried again since it last answered.
    retries: u32,
}

/// What the user has to be shown at once, because the interface cannot know it.
#[derive(PartialEq, Eq)]
pub enum News {
    TurnEnded,
    ProviderFails,
    ProviderAnswers,
}

impl Notices {
    pub fn follow(&mut self, event: &Event) -> Option<News> {
        let is_progress = matches!(
            event.kind,
            Some(Kind::Text(_) | Kind::Reasoning(_) | Kind::ToolCall(_) | Kind::Done(_))
        );
        let has_recovered = is_progress && std::mem::take(&mut self.retries) >= NOTABLE_RETRY;
        match &event.kind {
            Some(Kind::Notice(notice)) if notice.code == "retry" => {
                self.retries += 1;
                if self.retries == NOTABLE_RETRY {
                    self.messages.retain(|known| *known != notice.message);
                    self.add(&notice.message);
                    return Some(News::ProviderFails);
                }
            }
            Some(Kind::Notice(notice)) if !PASSING.contains(&&*notice.code) => {
                self.add(&notice.message)
            }
            Some(Kind::Network(attempt)) if !attempt.allowed => self.add(&attempt.reason),
            Some(Kind::ApprovalResolved(resolved)) => {
                self.is_refused |= resolved.verdict() == Verdict::Refused
                    && resolved.reason.is_empty()
                    && resolved.by != "on-ask";
            }
            Some(Kind::Done(done)) => {
                if !done.unrestorable.is_empty() {
                    let files = words::count(done.unrestorable.len(), "file");
                    self.add(&format!("undo cannot restore {files} of turn {}", event.turn));
                }
                match (done.stop_reason(), std::mem::take(&mut self.is_refused)) {
                    (StopReason::Done | StopReason::Cancelled, _) | (StopReason::Denied, true) => {}
                    _ => {
                        let reason = words::stop_reason(done.stop_reason).unwrap_or_default();
                        self.add(&format!("turn {} ended as {reason}: {}", event.turn, done.text));
                        return Some(News::TurnEnded);
                    }
                }
            }
            _ => {}
        }
        has_recovered.then_some(News::ProviderAnswers)
    }

    /// The unread ones, the latest first. They then count as read.
    pub fn read(&mut self) -> Vec<String> {
        self.messages.iter().rev().take(std::mem::take(&mut self.unread)).cloned().collect()
    }

    pub fn print(&mut self, screen: &mut Screen) {
        self.unread = 0;
        self.messages.iter().for_each(|message| warn(message, screen));
    }

    pub fn add(&mut self, message: &str) {
        if !message.is_empty() && !self.messages.iter().any(|known| known == message) {
            self.messages.drain(..usize::from(self.messages.len() == NOTICES_LIMIT));
            self.messages.push(message.into());
            self.unread = self.messages.len().min(self.unread + 1);
        }
    }
}

pub fn greeting(session: &Session, screen: &mut Screen) {
    let options = session.options.clone().unwrap_or_default();
    let permissions = words::permissions(options.permissions).unwrap_or_else(|| "full".into());
    let staged = if options.staged() { ", staged" } else { "" };
    let facts = format!(" · session {} · {permissions}{staged}", session.id);
    screen.note(&[
        (Style::Cyan, "● "),
        (Style::Bold, &escape::name(&format!("cavvy {}", options.harness))),
        (Style::Dim, &escape::name(&facts)),
        (Style::Dim, " · Ctrl-\\ detaches"),
    ]);
}

/// Says that the interface goes on without this terminal. `why` ends in its own punctuation.
pub fn detached(why: &str, session: &Session, screen: &mut Screen) {
    screen.note(&[(Style::Yellow, "■ "), (Style::Plain, &format!("{why} the interface goes on"))]);
    screen.note(&[(Style::Dim, &escape::name(&format!("  cavvy attach {}", session.id)))]);
}

/// `files` are the session's net changes, if they are known.
pub fn summary(session: &Session, files: Option<&[FileChange]>, screen: &mut Screen) {
    let options = session.options.clone().unwrap_or_default();
    let place = if options.staged() { " in the stage" } else { "" };
    let mut facts = vec![words::count(session.turns as usize, "turn")];
    facts.extend(files.map(|files| changes::count(files.len()) + place));
    facts.push(words::session_cost(session, "cost unknown"));
    let title = escape::name(&format!("session {}", session.id));
    let facts = format!(" · {}", facts.join(" · "));
    screen.note(&[(Style::Cyan, "● "), (Style::Bold, &title), (Style::Plain, &facts)]);
    changes::list(files.unwrap_or_default(), screen);
    let commands: &[&str] = match files {
        Some([]) => &[],
        _ if options.staged() => &["diff", "apply", "discard"],
        _ => &["diff", "undo"],
    };
    let again = format!("{} --session", options.harness);
    for command in commands.iter().copied().chain([&*again]) {
        screen.note(&[(Style::Dim, &escape::name(&format!("  cavvy {command} {}", session.id)))]);
    }
}
