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
mod gauge;
mod guard;
mod handle;
mod helper;
mod inside;
mod landlocked;
mod layout;
mod limits;
mod plan;
#[allow(unsafe_code)]
mod sys;
mod watchers;
mod writes;

pub use cgroup::{Controller, Delegation, Subtree};
pub use control::{Control, Exit, Process};
pub use error::{Error, Obstacle};
pub use factory::Factory;
pub use gauge::{Gauge, Reading};
pub use guard::{Guards, Route, StandIn, route};
pub use handle::Sandbox;
pub use inside::serve_if_helper;
pub use landlocked::{Isolation, relocate};
pub use layout::{HOME, OWN, Spec, is_system_path};
pub use limits::Limits;
pub use plan::{Access, Cache, Command, Mount, Stage};
pub use sys::{
    Allocator, close_inherited_descriptors, has_writers, landlock_abi, peer_groups,
    release_free_memory, take_passed_descriptor,
};
pub use writes::Writes;
