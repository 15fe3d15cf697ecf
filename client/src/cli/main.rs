//! The `cavvy` command.
//!
//! `args` reads the command line, `commands` calls the daemon, `view` turns its answers into text
//! without doing any I/O, and `terminal` writes that text. `console` reads the keyboard, `relay`
//! gives the terminal to a program in the sandbox, `agent` reads agent files, and
//! `options` lists a session's options for those and for `view`.

// The object of a session has more fields than `json!` expands by default.
#![cfg_attr(test, recursion_limit = "256")]

mod agent;
mod args;
mod commands;
mod console;
mod exit;
mod input;
mod options;
mod relay;
mod signals;
mod terminal;
mod view;

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;

use clap::Parser;

use crate::args::{Cli, Command, UsageContext};
use crate::exit::{ExitCodes, Failure};
use crate::signals::Signals;
use crate::terminal::Terminal;

/// How long output may still take to leave once a signal has said to exit at once.
const LEAVE_LIMIT: Duration = Duration::from_millis(200);

fn main() {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let cli = Cli::try_parse_from(&arguments).unwrap_or_else(|error| usage(&error, &arguments));
    let codes = if let Command::Exec(_) | Command::Shell(_) = cli.command {
        ExitCodes::Exec
    } else {
        ExitCodes::Usual
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let code = match &runtime {
        Ok(runtime) => runtime.block_on(run(cli, codes)),
        Err(error) => Err(io::Error::other(format!("cannot set up I/O: {error}"))),
    };
    // Dropping the runtime would wait for a read of standard input that may never return.
    std::process::exit(code.unwrap_or_else(|error| {
        terminal::complain(&error.to_string());
        codes.failed()
    }));
}

async fn run(cli: Cli, codes: ExitCodes) -> io::Result<i32> {
    let mut signals = Signals::listen()?;
    let mut terminal = Terminal::new(cli.json && !matches!(cli.command, Command::Acp(_)));
    let outcome = commands::run(cli, &mut terminal, &mut signals).await;
    if let Err(Failure::Signalled(signal)) = outcome {
        tokio::time::timeout(LEAVE_LIMIT, terminal.finish()).await.ok();
        return Ok(codes.signalled(signal));
    }
    let code = outcome.unwrap_or_else(|failure| {
        view::failure(&failure, &mut terminal.screen);
        codes.of_failure(&failure)
    });
    tokio::select! {
        signal = signals.next() => Ok(codes.signalled(signal)),
        written = terminal.finish() => match written {
            Ok(()) => Ok(code),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(exit::BROKEN_PIPE),
            Err(error) => Err(io::Error::other(format!("cannot write the output: {error}"))),
        },
    }
}

fn usage(error: &clap::Error, arguments: &[OsString]) -> ! {
    error.print().ok();
    if !error.use_stderr() {
        std::process::exit(0);
    }
    let context = UsageContext::of(arguments);
    if context.json {
        let line = view::json::error(exit::INVALID, error.to_string().trim_end());
        io::stdout().write_all(line.finish().as_bytes()).ok();
    }
    std::process::exit(context.codes.refused())
}
