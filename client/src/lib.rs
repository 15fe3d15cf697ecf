//! The client of `cavvyd`, the daemon that runs coding agents in sandboxed workdirs.
//!
//! ```no_run
//! use cavvy::v1::{SessionOptions, event::Kind};
//! use cavvy::{Client, TurnOptions};
//!
//! # async fn example() -> Result<(), cavvy::Error> {
//! let client = Client::connect().await?;
//! let settings = SessionOptions {
//!     workdir: "/srv/work/project".into(),
//!     harness: "codex".into(),
//!     ..Default::default()
//! };
//! let mut turn = client.run("fix the failing test", TurnOptions::new(settings)).await?;
//! while let Some(event) = turn.next().await? {
//!     if let Some(Kind::Done(done)) = event.kind {
//!         println!("{} files changed in session {}", done.files.len(), turn.session());
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A turn can bring [tools](HostTool) that run in this process, and a
//! [continuation](TurnOptions::continuation) that sends the agent back to work.
//! [`Client::answer`] settles an approval, and [`Client::say`] speaks into a running turn.
//!
//! The types in [`v1`] are those of the gRPC API, which gains fields and kinds of events over
//! time. Build them with `..Default::default()`, and match them with a `_` arm.
//!
//! Everything here needs a Tokio runtime with I/O and time enabled. One thread is enough.

#![warn(missing_docs)]

mod activity;
mod apply;
mod attempts;
mod audit;
mod client;
mod commit;
mod daemon;
mod deny_rules;
mod dialer;
mod environment;
mod error;
mod events;
mod files;
#[cfg(test)]
mod fixture;
mod fleet;
pub mod handle;
mod host;
mod images;
mod launch;
mod reconnect;
mod remote;
mod running_turn;
mod sessions;
mod socket;
mod systemd;
mod terminal;
mod tokens;
mod turn;
mod upload;
mod usage;
mod user_config;
mod watch;
mod web;

pub use activity::ActivityUpdate;
pub use apply::LocalApply;
pub use cavvy_proto::v1;
pub use client::{Client, Connector};
pub use commit::Commit;
pub use dialer::{Api, Authorization};
pub use error::{Error, Refusal};
pub use events::{AttachOptions, Events};
pub use files::repository_of;
pub use host::HostTool;
pub use images::fit_images;
pub use remote::Credentials;
pub use running_turn::Decision;
pub use terminal::{Interface, InterfaceOutput, TerminalInput, terminal_settings};
pub use turn::{Source, Turn, TurnOptions};
pub use upload::{UploadProgress, Uploaded, holds_home, upload_patterns};
pub use web::ConsoleSite;
