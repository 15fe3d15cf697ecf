//! The arguments of `cavvy web`.

use clap::Args;

#[derive(Debug, Args)]
pub struct Web {
    /// Only print the link
    #[arg(long)]
    pub no_open: bool,
    /// Listen on this port of 127.0.0.1 [default: the one in use, or else a free one]
    #[arg(long, conflicts_with = "remote")]
    pub port: Option<u16>,
    /// Make a link to the remote listener, as for a phone
    #[arg(long)]
    pub remote: bool,
    /// Sign your browsers out, which switches the console off if no one else uses it
    #[arg(long, conflicts_with_all = ["no_open", "port", "remote"])]
    pub logout: bool,
    /// With --logout, sign everyone's browsers out
    #[arg(long, requires = "logout")]
    pub everyone: bool,
}
