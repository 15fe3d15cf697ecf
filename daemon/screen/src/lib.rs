//! What stands between a sandboxed program and a user's terminal. It does no I/O.
//!
//! A [`Filter`] passes only the sequences that stay on the screen, and knows which modes they have
//! set. A [`Screen`] adds a model of the screen's contents, from which it can be drawn again.

mod allowed;
mod filter;
mod modes;
mod screen;
#[cfg(test)]
mod tests;

pub use filter::Filter;
pub use screen::{Screen, Size};
