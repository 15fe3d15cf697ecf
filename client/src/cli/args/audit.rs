//! The arguments of `cavvy audit`.

use std::time::SystemTime;

use clap::Args;
use clap::builder::NonEmptyStringValueParser as NonEmpty;

#[derive(Debug, Args)]
pub struct Audit {
    /// List only what is this recent: a duration such as 7d, a date in UTC, or RFC 3339
    #[arg(long, value_name = "TIME", value_parser = super::values::past_time)]
    pub since: Option<SystemTime>,
    /// List only this caller's, such as owner, uid:1000, token:ci or just ci
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub actor: Option<String>,
    /// List only those of the sessions whose id begins so
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    pub session: Option<String>,
}
