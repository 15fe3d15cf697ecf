//! Where log lines go: to the systemd journal with their fields, or to standard error as text.

use tracing::level_filters::LevelFilter;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

pub fn start_logging() {
    match stderr_is_the_journal().then(tracing_journald::layer).and_then(Result::ok) {
        Some(journal) => {
            let priorities =
                PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
            let journal = journal.with_field_prefix(None).with_priority_mappings(priorities);
            tracing_subscriber::registry().with(LevelFilter::INFO).with(journal).init();
        }
        None => tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false)
            .init(),
    }
}

/// The variable alone proves nothing, since every process of a desktop session inherits it.
fn stderr_is_the_journal() -> bool {
    let stream = std::env::var("JOURNAL_STREAM").ok();
    let stderr = rustix::fs::fstat(std::io::stderr()).ok();
    stream
        .zip(stderr)
        .is_some_and(|(stream, stderr)| stream == format!("{}:{}", stderr.st_dev, stderr.st_ino))
}
