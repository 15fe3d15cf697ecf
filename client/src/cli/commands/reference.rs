//! Shell completions and manual pages, both made from the command line's definition.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Cli;
use crate::exit::Failure;
use crate::terminal::Terminal;
use crate::terminal::screen::Stream;

pub(super) fn completions(shell: Shell, terminal: &mut Terminal) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cavvy", &mut script);
    terminal.screen.raw(Stream::Out, &script);
}

pub(super) fn manual(folder: &Path) -> Result<(), Failure> {
    clap_mangen::generate_to(Cli::command(), folder).map_err(|error| {
        Failure::invalid(format!("cannot write the pages to {}: {error}", folder.display()))
    })
}
