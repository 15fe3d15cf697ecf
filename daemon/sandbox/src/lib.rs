//! A rootless Linux sandbox.
//!
//! The caller describes what should be visible in a [`Spec`]. [`Sandbox::start`] turns that into
//! a plan of plain data and executes the running program again as a single-threaded helper,
//! which applies the plan and stays as the sandbox's init. A program that uses this crate must
//! therefore call [`serve_if_helper`] before anything else in `main`.

mod base;
mod cgroup;
mod channel;
mod control;
mod covers;
mod diagnosis;
mod error;
mod factory;
mod handle;
mod helper;
mod host_files;
mod inotify_copies;
mod inside;
mod landlock_mode;
mod layout;
mod limits;
mod plan;
mod protection;
mod pty;
mod refusals;
#[allow(unsafe_code)]
mod sys;
mod usage;
mod writes;

pub use cgroup::{Controller, Delegation, Subtree};
pub use control::{Control, Exit, Process};
pub use error::{Error, Obstacle};
pub use factory::Factory;
pub use handle::Sandbox;
pub use inside::serve_if_helper;
pub use landlock_mode::{Isolation, relocate};
pub use layout::{HOME, OWN, Spec, is_for_tools, is_system_path};
pub use limits::Limits;
pub use plan::{Access, Cache, Command, Mount, OverlayDirs};
pub use protection::{PathProtections, Replacement, Route, route};
pub use pty::Pty;
pub use refusals::RefusedWrite;
pub use sys::{
    Allocator, close_inherited_descriptors, has_writers, landlock_abi, peer_groups,
    release_free_memory, take_passed_descriptor,
};
pub use usage::{ResourceUsage, UsageReader};
pub use writes::WriteRequests;
