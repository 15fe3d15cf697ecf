//! How long a runner waits before it dials again.

use std::time::Duration;

use cavvy_link::Error;

use super::KEEPALIVE_INTERVAL;

pub const FIRST_PAUSE: Duration = Duration::from_millis(200);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A hub that has refused the runner's key is asked again only this often.
const REFUSED_PAUSE: Duration = Duration::from_secs(300);

/// Exponential backoff with jitter.
pub struct Backoff {
    pause: Duration,
    jitter: fastrand::Rng,
}

impl Backoff {
    pub fn new() -> Self {
        Self { pause: FIRST_PAUSE, jitter: fastrand::Rng::new() }
    }

    /// The pause after an attempt, which either had a link for some time or failed.
    pub fn after(&mut self, attempt: Result<Duration, Error>) -> Duration {
        let pause = match attempt {
            // A link that has lasted longer than the keepalive interval worked, so the pauses start
            // again.
            Ok(lasted) if lasted > KEEPALIVE_INTERVAL => FIRST_PAUSE,
            Err(Error::Refused(_)) => REFUSED_PAUSE,
            Ok(_) | Err(_) => self.pause,
        };
        self.pause = (pause * 2).min(LONGEST_PAUSE);
        // A hub that has restarted must not get all its runners at once.
        pause.mul_f64(0.5 + self.jitter.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Attempt = fn() -> Result<Duration, Error>;

    #[test]
    fn pauses_double_up_to_10_seconds_and_are_spread_over_their_second_half() {
        let away: Attempt = || Err(Error::Unreachable { url: String::new(), cause: String::new() });
        let doubling = [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10.0, 10.0].map(|longest| (away, longest));
        let others: [(Attempt, f64); 5] = [
            (|| Ok(Duration::from_millis(5_000)), 10.0),
            (|| Ok(Duration::from_millis(5_001)), 0.2),
            (away, 0.4),
            (|| Err(Error::Refused(String::new())), 300.0),
            (away, 10.0),
        ];
        let seeded = |seed| Backoff { jitter: fastrand::Rng::with_seed(seed), ..Backoff::new() };
        let mut runners: Vec<_> = (0..1000).map(seeded).collect();
        for (attempt, longest) in doubling.into_iter().chain(others) {
            let percent = |runner: &mut Backoff| {
                (runner.after(attempt()).as_secs_f64() / longest * 100.0) as u32
            };
            let drawn: std::collections::BTreeSet<_> = runners.iter_mut().map(percent).collect();
            assert_eq!(drawn, (50..100).collect(), "{longest}");
        }
    }
}
