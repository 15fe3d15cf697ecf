//! Turns and watches on the real kernel, checked against an independent scan and the real git.

mod agent;
mod credentials;
mod diffs;
mod exact;
mod fallback;
mod fixture;
mod git;
mod limits;
mod live;
mod random;
mod room;
mod scope;
mod stage;
mod store;
