//! Limits how often a file that keeps changing is reported.

use std::time::{Duration, Instant};

/// So many reports of one file come without a wait.
const FREE_REPORTS: u8 = 8;
/// The wait after those. It doubles with each further report, up to 64 seconds.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const MAX_DOUBLINGS: u8 = 8;

/// The exponential backoff between the reports of one file.
#[derive(Clone, Copy, Default)]
pub struct ReportThrottle {
    reports: u8,
    last: Option<Instant>,
}

impl ReportThrottle {
    /// The earliest time of the next report, if it has to wait at all.
    pub fn next(&self) -> Option<Instant> {
        let doublings = self.reports.checked_sub(FREE_REPORTS)?.min(MAX_DOUBLINGS);
        Some(self.last? + FIRST_WAIT * (1 << doublings))
    }

    pub fn is_unused(&self) -> bool {
        self.reports == 0
    }

    pub fn count(&mut self, now: Instant) {
        *self = ReportThrottle { reports: self.reports.saturating_add(1), last: Some(now) };
    }
}
