//! Input from a terminal whose lines the kernel edits and echoes.

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::mpsc;

use super::keyboard::{Keyboard, TerminalRead};

/// How many reads may wait for a command that does not take them. Then the terminal holds the rest.
const QUEUE_LIMIT: usize = 16;

/// What becomes of input that is not an answer to an approval.
#[derive(Default)]
pub enum OtherInput {
    /// It is left for the shell, and dropped if a question comes.
    #[default]
    Unread,
    Messages,
    Command(mpsc::Sender<Vec<u8>>),
}

/// Gathers lines from a terminal in canonical mode, as answers or as other input.
#[derive(Default)]
pub struct Lines {
    other_input: OtherInput,
    /// The beginning of a message, or input that the command has not been sent yet.
    pending: Vec<u8>,
    answer: Vec<u8>,
}

impl Lines {
    pub fn of(other_input: OtherInput) -> Self {
        Self { other_input, ..Self::default() }
    }

    pub fn for_command() -> (Self, BoxStream<'static, Vec<u8>>) {
        let (sender, mut input) = mpsc::channel(QUEUE_LIMIT);
        let input = stream::poll_fn(move |context| input.poll_recv(context));
        (Self::of(OtherInput::Command(sender)), input.boxed())
    }

    /// Waits for input that is wanted while no question is up. Dropping the future loses nothing.
    pub async fn read(&mut self, keyboard: &Keyboard) -> TerminalRead {
        match &self.other_input {
            OtherInput::Messages => return keyboard.read().await,
            OtherInput::Command(_) if self.pending.is_empty() => return keyboard.read().await,
            OtherInput::Command(sender) => {
                if let Ok(room) = sender.reserve().await {
                    room.send(std::mem::take(&mut self.pending));
                    return keyboard.read().await;
                }
            }
            OtherInput::Unread => {}
        }
        std::future::pending().await
    }

    /// Takes a line or a part of one, and returns an answer or a message that is whole.
    pub fn push(&mut self, piece: &[u8], is_answer: bool) -> Option<String> {
        let line = match self.other_input {
            _ if is_answer => &mut self.answer,
            OtherInput::Messages => &mut self.pending,
            OtherInput::Command(_) => {
                self.pending.extend(piece);
                return None;
            }
            OtherInput::Unread => return None,
        };
        line.extend(piece);
        line.pop_if(|last| matches!(last, b'\r' | b'\n'))?;
        Some(String::from_utf8_lossy(&std::mem::take(line)).into_owned())
    }

    pub fn drop_answer(&mut self) {
        self.answer.clear();
    }

    /// Closes a command's input, and says whether the end is for a conversation to deal with.
    pub fn end(&mut self) -> bool {
        if matches!(self.other_input, OtherInput::Command(_)) {
            self.other_input = OtherInput::Unread;
        }
        matches!(self.other_input, OtherInput::Messages)
    }
}
