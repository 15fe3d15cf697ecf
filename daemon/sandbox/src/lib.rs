//! A rootless Linux sandbox.
//!
//! The caller describes what should be visible in a [`Spec`]. [`Sandbox::start`] turns that into
//! a plan of plain data and executes the running program again as a single-threaded helper,
//! which applies the plan and stays as the sandbox's init. A program that uses this crate must
//! therefore call [`serve_if_helper`] before anything else in `main`.

mod channel;
mod error;
mod guard;
mod handle;
mod inside;
mod layout;
mod plan;
#[allow(unsafe_code)]
mod sys;

pub use error::Error;
pub use handle::{Control, Exit, Process, Sandbox};
pub use inside::serve_if_helper;
pub use layout::{HOME, OWN, Spec, is_system_path};
pub use plan::{Access, Command, Mount, Stage};
pub use sys::close_inherited_descriptors;

/// The layers that every sandbox has. None is optional: if one cannot be applied, nothing runs.
pub const LAYERS: [&str; 5] = ["namespaces", "root", "landlock", "seccomp", "init"];
