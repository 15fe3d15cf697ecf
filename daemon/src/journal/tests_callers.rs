//! What the journal finds for which caller.

use std::time::SystemTime;

use super::*;
use crate::request::Account;
use crate::testing::record;

fn account(id: &str, inherits: bool) -> Account {
    Account { id: id.into(), sees_all: false, inherits }
}

#[tokio::test]
async fn a_prefix_is_ambiguous_only_among_the_sessions_that_a_caller_sees() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::open(&folder.path().join("journal")).unwrap();
    for (id, creator) in [("abcd1", "a"), ("abcd2", "b")] {
        let record = Record { creator: creator.into(), ..record(id, SystemTime::now()) };
        journal.accept(Acceptance { record, turn: None, receipt: None }).await.unwrap();
    }
    for (account, count) in
        [(account("a", true), 1), (account("c", true), 0), (Account::owner(), 2)]
    {
        assert_eq!(journal.sessions_from(&account, "abcd".into()).await.unwrap().len(), count);
    }
}

#[tokio::test]
async fn an_idempotency_key_of_format_2_serves_only_those_who_inherit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("journal");
    let old = Connection::open(&path).unwrap();
    old.execute_batch(&MIGRATIONS[..2].concat()).unwrap();
    old.execute_batch(
        "PRAGMA user_version = 2;
         INSERT INTO sessions VALUES ('s', '/w', '/w', '{}', NULL, '', NULL, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, '', 0, 0);
         INSERT INTO requests VALUES ('key', zeroblob(32), 's', 1)",
    )
    .unwrap();
    let journal = Journal::open(&path).unwrap();
    let admin = Account { sees_all: true, ..account("a", false) };
    for (account, is_found) in [
        (Account::owner(), true),
        (account("a", true), true),
        (account("a", false), false),
        (admin, false),
    ] {
        let found = journal.receipt(&account, "key".into()).await.unwrap();
        assert_eq!(found, is_found.then(|| ([0; 32], "s".into(), 1)), "{account:?}");
    }
}
