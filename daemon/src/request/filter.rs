//! Which sessions a listing has.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cavvy_proto::v1::{self, SessionKind};

use super::account::Account;
use super::meta::{self, Meta};
use super::refusal::Refusal;
use crate::text::non_empty;

/// A checked `SessionFilter` of the API, with the account that it is for.
#[derive(Debug, Clone)]
pub struct SessionFilter {
    /// It sees only its own sessions if the filter asks for those.
    pub account: Account,
    /// Absolute, with no `.` and no slash at its end.
    pub workdir: Option<String>,
    pub harness: Option<String>,
    pub meta: Meta,
    /// Present if only sessions with a waiting approval are wanted. The backend adds their ids.
    pub waiting: Option<BTreeSet<String>>,
    kinds: Vec<SessionKind>,
}

impl SessionFilter {
    pub fn new(account: &Account, filter: Option<v1::SessionFilter>) -> Result<Self, Refusal> {
        let filter = filter.unwrap_or_default();
        let kinds: Vec<_> = filter.kinds().filter(|it| *it != SessionKind::Unspecified).collect();
        let path: PathBuf = Path::new(&filter.workdir).components().collect();
        Refusal::check([
            (kinds.len() < filter.kinds.len(), "`filter.kinds` has a value that is no kind"),
            (
                !(filter.workdir.is_empty() || path.is_absolute()),
                "`filter.workdir` must be an absolute path",
            ),
        ])?;
        Ok(Self {
            account: Account { sees_all: account.sees_all && !filter.own, ..account.clone() },
            workdir: non_empty(path.to_string_lossy().into_owned()),
            harness: non_empty(filter.harness),
            meta: meta::from_api(filter.meta)?,
            waiting: filter.waiting.then(BTreeSet::new),
            kinds,
        })
    }

    pub fn has_kind(&self, kind: SessionKind) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }
}
