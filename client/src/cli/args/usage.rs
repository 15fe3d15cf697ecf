//! The options of `cavvy usage`.

use std::time::SystemTime;

use clap::{Args, ValueEnum};

use super::values;

#[derive(Debug, Args)]
pub struct Usage {
    /// What each row adds up
    #[arg(long, value_enum, default_value_t = UsageBy::Day)]
    pub by: UsageBy,
    /// Leave out what was spent before this: a duration such as 7d, a UTC date, or an RFC 3339 time
    #[arg(long, value_name = "TIME", value_parser = values::past_time)]
    pub since: Option<SystemTime>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum UsageBy {
    Day,
    User,
    Model,
    Session,
}
