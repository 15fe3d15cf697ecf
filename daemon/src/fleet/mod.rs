//! Several machines behind one address: a hub takes requests, and its runners run the turns.

pub mod hub;
pub mod runner;
