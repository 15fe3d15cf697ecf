//! The arguments of `cavvy commit`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::NonEmptyStringValueParser as NonEmpty;

use super::SessionArg;

#[derive(Debug, Args)]
pub struct Commit {
    #[command(flatten)]
    pub session: SessionArg,
    /// A new branch, or the one that this session was last committed to
    #[arg(short, long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub branch: String,
    /// The message; each further one is a paragraph [default: the first line of the first prompt]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub message: Vec<String>,
    /// The author, as 'Name <address>' [default: git's user]
    #[arg(long, value_name = "WHO", value_parser = NonEmpty::new())]
    pub author: Option<String>,
    /// The commit to build on [default: HEAD]
    #[arg(long, value_name = "REVISION", value_parser = NonEmpty::new())]
    pub base: Option<String>,
    /// Commit a file that cannot be merged as the session has it, with any edits of yours in it
    #[arg(short, long)]
    pub force: bool,
    /// Approve what a policy on `files` asks about
    #[arg(long)]
    pub approve: bool,
    /// Push the branch to the repository that --repo has cloned
    #[arg(long)]
    pub push: bool,
    /// The login for the push [default: the session's]
    #[arg(long, value_name = "NAME@HOST", requires = "push", value_parser = NonEmpty::new())]
    pub secret: Vec<String>,
    /// Write the branch to this file too, as a git bundle
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}
