//! What a request brings from its caller's environment. It is never stored.

use std::collections::BTreeMap;

use crate::gateway::Access;
use crate::request::account::Account;

#[derive(Debug, Clone, Default)]
pub struct Caller {
    pub account: Account,
    pub path: Option<String>,
    pub providers: Vec<Access>,
    pub env: BTreeMap<String, String>,
    /// It is on another machine, so its PATH and its toolchains' variables mean nothing here.
    pub remote: bool,
}

impl Caller {
    /// Where to look for programs.
    pub fn search_path(&self) -> String {
        self.path
            .clone()
            .filter(|_| !self.remote)
            .or_else(|| std::env::var("PATH").ok())
            .unwrap_or_default()
    }

    /// This caller, with what its earlier request brought where this one brings nothing.
    pub fn or(mut self, earlier: Self) -> Self {
        self.providers.extend(earlier.providers);
        // Variables are never mixed, or a client would not be asked for a value that has changed.
        if self.path.is_none() && self.env.is_empty() {
            Self { path: earlier.path, env: earlier.env, ..self }
        } else {
            Self { path: self.path.or(earlier.path), ..self }
        }
    }
}
