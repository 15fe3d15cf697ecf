//! Starts a program on a pseudo-terminal that is like its caller's terminal.

use std::path::Path;

use cavvy_proto::v1;
use cavvy_sandbox::{Command, Control, Error, Exit, Pty};
use cavvy_screen::Size;

use crate::blocking::blocking;

/// Nearly every terminal can stand for this one, and nearly every system describes it.
const USUAL_TERM: &str = "xterm-256color";
/// A sandbox shows these as the host has them.
const TERMINFO: [&str; 4] =
    ["/etc/terminfo", "/lib/terminfo", "/usr/lib/terminfo", "/usr/share/terminfo"];
const MAX_VALUE: usize = 256;

/// A program that runs on a pseudo-terminal.
pub struct Program {
    pub pty: Pty,
    pub exit: Exit,
}

impl Program {
    pub async fn start(
        sandbox: &Control,
        mut command: Command,
        settings: v1::TerminalSettings,
    ) -> Result<Self, Error> {
        let (size, mut env) = (size(settings.size), settings.env);
        env.retain(|name, value| {
            cavvy_proto::is_terminal_variable(name)
                && value.len() <= MAX_VALUE
                && !value.contains(char::is_control)
        });
        let term = env.remove("TERM");
        let term = blocking(move || term.filter(|term| is_described(term))).await;
        // The command's own variables win, but its TERM is only the caller's, unchecked.
        command.env.splice(..0, env);
        command.env.push(("TERM".into(), term.unwrap_or(USUAL_TERM.into())));
        let (pty, exit) = sandbox.spawn_on_terminal(command, size.rows(), size.columns()).await?;
        Ok(Self { pty, exit })
    }
}

pub fn size(size: Option<v1::TerminalSize>) -> Size {
    let v1::TerminalSize { rows, columns } = size.unwrap_or_default();
    Size::new(rows, columns)
}

fn is_described(term: &str) -> bool {
    let Some(letter) = term.get(..1).filter(|_| !term.contains('/')) else { return false };
    TERMINFO.iter().any(|folder| Path::new(folder).join(letter).join(term).is_file())
}
