//! What a request is made of, apart from any transport: who asks, for what, and why it is refused.

pub mod account;
pub mod backend;
pub mod caller;
pub mod ids;
pub mod options;
pub mod refusal;
pub mod submission;
