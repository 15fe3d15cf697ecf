//! Tells the service manager how the daemon is, through `NOTIFY_SOCKET`.

use std::sync::Mutex;
use std::time::Duration;

use crate::lock::lock;
use sd_notify::NotifyState;

/// systemd drops a message that is longer than 4 KiB.
const MAX_STATUS: usize = 1000;

/// Sends the daemon's state to systemd, or to any manager that speaks its protocol.
#[derive(Default)]
pub struct ServiceManager {
    /// What to show again after a stall.
    status: Mutex<String>,
}

impl ServiceManager {
    pub fn ready(&self, status: &str) {
        self.announce(&[NotifyState::Ready], status);
    }

    pub fn reloading(&self) {
        let now = NotifyState::monotonic_usec_now();
        let states: Vec<_> = [NotifyState::Reloading].into_iter().chain(now).collect();
        self.announce(&states, "Reading the configuration");
    }

    /// `needed` is the longest that stopping will take.
    pub fn stopping(&self, needed: Duration) {
        let extension = format!("EXTEND_TIMEOUT_USEC={}", needed.as_micros());
        let states = [NotifyState::Stopping, NotifyState::Custom(&extension)];
        self.announce(&states, "Waiting for the running turns to end");
    }

    pub fn alive(&self) {
        let status = lock(&self.status).clone();
        send(&[NotifyState::Watchdog, NotifyState::Status(&status)]);
    }

    /// Feeds the watchdog, if there is one, and leaves the status as it is.
    pub fn feed_watchdog() {
        if sd_notify::watchdog_enabled().is_some() {
            send(&[NotifyState::Watchdog]);
        }
    }

    pub fn stalled(&self, why: &str) {
        send(&[NotifyState::Status(&one_line(why))]);
    }

    fn announce(&self, states: &[NotifyState<'_>], status: &str) {
        let status = one_line(status);
        lock(&self.status).clone_from(&status);
        send(&[states, &[NotifyState::Status(&status)]].concat());
    }
}

/// A second line would be read as another assignment.
fn one_line(text: &str) -> String {
    crate::text::head(text, MAX_STATUS).replace(char::is_control, " ")
}

fn send(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot write to NOTIFY_SOCKET: {error}");
    }
}
