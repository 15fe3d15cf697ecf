//! Several tries at one prompt. Each is an ordinary session, so both calls are made of a backend's
//! others, and are the same for a daemon and a hub.

mod follow;
mod start;

pub use self::follow::follow;
pub use self::start::run;
use crate::request::Refusal;

const MAX_ATTEMPTS: usize = 16;

fn check_count(count: usize) -> Result<(), Refusal> {
    let wrong =
        || Refusal::invalid(format!("there can be 1 to {MAX_ATTEMPTS} attempts, not {count}"));
    (1..=MAX_ATTEMPTS).contains(&count).then_some(()).ok_or_else(wrong)
}
