//! What a request is made of, apart from any transport: who asks, for what, and why it is refused.

mod account;
pub mod backend;
mod caller;
mod dollars;
pub mod drain;
mod filter;
mod ids;
pub mod meta;
pub mod options;
pub mod prompt;
mod refusal;
mod repo_url;
pub mod submission;

pub use self::account::{Account, CallerId};
pub use self::caller::{Caller, HubTurn, ProviderAccess, Secret};
pub use self::dollars::Dollars;
pub use self::filter::SessionFilter;
pub use self::ids::{SessionId, WorkdirPath};
pub use self::options::{
    Excess, GitAccess, OnAsk, OptionChanges, Options, Permissions, PolicyFile, Restrictions, Size,
    Span, Tool,
};
pub use self::prompt::Prompt;
pub use self::refusal::{
    Reason, Refusal, ambiguous, busy, check_prefix, keeps_its_workdir, needs_one_workdir,
    no_running_turn, no_turn, not_found, not_pending,
};
pub use self::repo_url::RepoUrl;
