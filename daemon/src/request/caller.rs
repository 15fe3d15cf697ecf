//! What a request brings from its caller's environment. It is never stored.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cavvy_proto::v1::UserConfig;

use super::account::Account;

/// Who sent a request, with the PATH, variables and provider keys that came with it.
#[derive(Clone, Default)]
pub struct Caller {
    pub account: Account,
    pub path: Option<String>,
    pub providers: Vec<ProviderAccess>,
    pub env: BTreeMap<String, String>,
    pub user_config: Option<Arc<UserConfig>>,
    /// It is on another machine, so its PATH and its toolchains' variables mean nothing here.
    pub remote: bool,
    /// Its token's at the time of the request. It stays in force if the token is revoked.
    pub daily_budget: Option<f64>,
    /// Present on a runner, if the request is its hub's.
    pub hub: Option<HubTurn>,
}

/// What a runner needs to count a turn for its hub.
#[derive(Clone)]
pub struct HubTurn {
    /// The hub's id for the session.
    pub session: String,
    /// Present if a budget of the hub binds the turn.
    pub budgeted: Option<cavvy_link::Budgeted>,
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

    /// What it brings for a provider.
    pub fn access(&self, provider: &str) -> Option<&ProviderAccess> {
        self.providers.iter().find(|access| access.provider == provider)
    }

    /// Fills in what this request lacks from the same caller's earlier one.
    pub fn or(mut self, earlier: Self) -> Self {
        self.providers.extend(earlier.providers);
        self.user_config = self.user_config.or(earlier.user_config);
        // Variables are never mixed, or a client would not be asked for a value that has changed.
        if self.path.is_none() && self.env.is_empty() {
            Self { path: earlier.path, env: earlier.env, ..self }
        } else {
            Self { path: self.path.or(earlier.path), ..self }
        }
    }
}

/// The variables' values are left out, because they may be secrets.
impl fmt::Debug for Caller {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Caller").field("account", &self.account).finish_non_exhaustive()
    }
}

/// An API key. It has no `Display` and no `Serialize`, so it cannot reach a log or the journal.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Nothing, if the text is blank.
    pub fn new(text: &str) -> Option<Self> {
        let text = cavvy_proto::text::decode_lossy(text.as_bytes());
        let key = text.trim();
        (!key.is_empty()).then(|| Self(key.to_owned()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret")
    }
}

/// The URL and the key that a caller brings for a model provider.
#[derive(Debug, Clone, Default)]
pub struct ProviderAccess {
    pub provider: String,
    pub base_url: Option<String>,
    pub key: Option<Secret>,
    /// The provider's further variables, such as those for headers.
    pub variables: BTreeMap<String, Secret>,
}
