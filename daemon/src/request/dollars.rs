//! The amount of a budget.

use serde::{Deserialize, Serialize};

/// An amount of US dollars that is finite and not negative.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Dollars(f64);

impl Eq for Dollars {}

impl Dollars {
    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        let is_valid = amount.is_finite() && amount >= 0.0;
        is_valid.then_some(Self(amount)).ok_or("a budget must be 0 or more US dollars")
    }
}
