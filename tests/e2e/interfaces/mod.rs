//! The runtimes' own interfaces, on a pseudo-terminal.

mod drivers;
