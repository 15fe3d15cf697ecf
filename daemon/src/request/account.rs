//! Who a session belongs to, and whose sessions a caller may see.

use std::fmt;

/// Names a caller in stored records: `owner`, `uid:1000`, `cert:NAME` or `token:NAME#SERIAL`. On a
/// runner, the hub's callers have `hub:` before that. The serial tells a token from an earlier one
/// with the same name.
///
/// It is empty for what was stored by a release that did not record callers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct CallerId(String);

impl CallerId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_unknown(&self) -> bool {
        self.0.is_empty()
    }

    /// A runner's name for a caller of its hub.
    pub fn at_hub(id: &str) -> Self {
        Self(format!("hub:{id}"))
    }

    /// The hub's own name for a caller that [`Self::at_hub`] has named.
    pub fn for_hub(&self) -> &str {
        self.0.strip_prefix("hub:").unwrap_or(&self.0)
    }
}

impl<T: Into<String>> From<T> for CallerId {
    fn from(id: T) -> Self {
        Self(id.into())
    }
}

/// The name for clients, which has no serial.
impl fmt::Display for CallerId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_token = self.0.trim_start_matches("hub:").starts_with("token:");
        let name = self.0.split_once('#').filter(|_| is_token).map_or(&*self.0, |(name, _)| name);
        formatter.write_str(name)
    }
}

/// A caller's identity and the sessions that it may see. The default sees none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Account {
    pub id: CallerId,
    /// True for the owner, admins and viewers. What they may do there depends on their role.
    pub sees_all: bool,
    /// True for the owner, and for tokens from a release in which all callers shared all sessions.
    /// They keep the sessions and idempotency keys of that time, until one of them takes a session
    /// by sending it a request.
    pub inherits: bool,
}

impl Account {
    /// The user who runs the daemon.
    pub fn owner() -> Self {
        Self { id: "owner".into(), sees_all: true, inherits: true }
    }

    pub fn sees(&self, creator: &CallerId) -> bool {
        self.sees_all || if creator.is_unknown() { self.inherits } else { *creator == self.id }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_sees_its_own_sessions_and_inherited_ones() {
        let seen = |account: Account| ["a", "b", ""].map(|id| account.sees(&id.into()));
        let own = Account { id: "a".into(), ..Account::default() };
        assert_eq!(seen(Account::default()), [false, false, false]);
        assert_eq!(seen(own.clone()), [true, false, false]);
        assert_eq!(seen(Account { inherits: true, ..own.clone() }), [true, false, true]);
        assert_eq!(seen(Account { sees_all: true, ..own }), [true, true, true]);
    }

    #[test]
    fn only_a_token_s_name_loses_its_serial() {
        let shown = ["token:a#1", "hub:token:a#1", "cert:a#1"].map(CallerId::from);
        assert_eq!(shown.map(|id| id.to_string()), ["token:a", "hub:token:a", "cert:a#1"]);
    }
}
