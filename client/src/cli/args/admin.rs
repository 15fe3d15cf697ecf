//! The subcommands that manage tokens, storage and runners.

use std::time::Duration;

use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser as NonEmpty;

use super::values::dollars;

// The subcommands of `cavvy token`.
#[derive(Debug, Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print it this once
    Create {
        /// What the log and approvals call its holder
        name: String,
        /// Let it only read sessions, their events and their changes, but those of all callers
        #[arg(long)]
        view: bool,
        /// Let it use all callers' sessions, manage tokens and runners, and stop the daemon
        #[arg(long, conflicts_with = "view")]
        admin: bool,
        /// Give an existing token a new secret and lifetime. It keeps its sessions, and its role
        /// and budget unless they are given
        #[arg(long)]
        renew: bool,
        /// How long it works, such as 12h or 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        expires: Option<Duration>,
        /// What its holder's turns may cost in a UTC day
        #[arg(long, value_name = "USD", value_parser = dollars)]
        daily_budget: Option<f64>,
    },
    /// Change a token's daily budget. Its secret stays
    Budget {
        /// A name from `cavvy token ls`
        name: String,
        /// What its holder's turns may cost in a UTC day
        #[arg(value_parser = dollars, required_unless_present = "none")]
        usd: Option<f64>,
        /// Take its budget away
        #[arg(long, conflicts_with = "usd")]
        none: bool,
    },
    /// List the tokens
    Ls,
    /// End a token, and its open calls, at once
    Revoke {
        /// A name from `cavvy token ls`
        name: String,
    },
    /// Print the certificate that clients need for CAVVY_CA_CERT
    Ca,
    /// Make a token with which one daemon joins this hub as a runner
    Join {
        /// How long it works, up to 24h [default: 15m]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        expires: Option<Duration>,
    },
}

// The subcommands of `cavvy storage`.
#[derive(Debug, Subcommand)]
pub enum StorageCommand {
    /// Free what no session needs; every session, undo and stage stays
    Prune,
}

// The subcommands of `cavvy runners`.
#[derive(Debug, Subcommand)]
pub enum RunnersCommand {
    /// Keep new sessions off a runner; its own go on
    Drain {
        /// A name from `cavvy runners`
        #[arg(value_parser = NonEmpty::new())]
        name: String,
        /// Let it take new sessions again
        #[arg(long)]
        undo: bool,
    },
    /// Cut a runner off for good, interrupting its turns
    Revoke {
        /// A name from `cavvy runners`
        #[arg(value_parser = NonEmpty::new())]
        name: String,
    },
}
