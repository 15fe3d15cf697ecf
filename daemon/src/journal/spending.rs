//! The journal's record of what turns have spent. Removing a session leaves it alone.

use cavvy_link::Spending;
use rusqlite::{Connection, params};

use super::{Error, Journal};

/// How long a spending is kept, and how many are. The oldest go first.
pub const KEPT_DAYS: u32 = 400;
pub const MAX_SPENDINGS: u32 = 500_000;
/// A `done` may have megabytes.
const TURNS_AT_ONCE: u32 = 32;

/// A turn that ended before the journal recorded spending.
pub struct UncountedTurn {
    pub session: String,
    pub creator: String,
    /// When the session was made, in microseconds since 1970.
    pub created: i64,
    /// The turn's `started` and `done` events.
    pub first: Vec<u8>,
    pub last: Vec<u8>,
}

impl Journal {
    /// Adds these amounts, which may be negative, to those of the same turn, day and model.
    pub async fn spend(&self, change: Spending, hub_session: Option<String>) -> Result<(), Error> {
        self.write(move |db| {
            add(db, &change, hub_session.as_deref())?;
            // Today's are never dropped, since budgets depend on them.
            let sql = "DELETE FROM spending
                WHERE number IN (SELECT number FROM spending ORDER BY number LIMIT 8) AND +day < ?1
                AND (day < ?1 - ?2 OR number <= (SELECT max(number) FROM spending) - ?3)";
            db.prepare_cached(sql)?.execute([change.day, KEPT_DAYS, MAX_SPENDINGS]).map(drop)
        })
        .await
    }

    /// The cost of all turns on a day, and of one caller's.
    pub async fn spent_on(&self, day: u32, caller: String) -> Result<(f64, f64), Error> {
        let sql = "SELECT total(cost), total(cost) FILTER (WHERE caller = ?2) FROM spending WHERE day = ?1";
        self.read(move |db| {
            db.prepare_cached(sql)?.query_row(params![day, caller], |row| row.try_into())
        })
        .await
    }

    /// The cost of a group of turns, from a day on.
    pub async fn spent_by(&self, group: String, day: u32) -> Result<f64, Error> {
        let sql = "SELECT total(cost) FROM spending WHERE turn_group = ? AND +day >= ?";
        self.read(move |db| {
            db.prepare_cached(sql)?.query_row(params![group, day], |row| row.get(0))
        })
        .await
    }

    /// Passes each spending from a day on to `add`.
    pub async fn fold_spending<T: Send + 'static>(
        &self,
        day: u32,
        mut sum: T,
        add: fn(&mut T, &Spending),
    ) -> Result<T, Error> {
        self.scan(move |db| {
            let mut statement = db.prepare("SELECT * FROM spending WHERE day >= ?")?;
            for next in statement.query_map([day], |row| spending(row, "session"))? {
                add(&mut sum, &next?);
            }
            Ok(sum)
        })
        .await
    }

    /// The oldest spendings that the hub lacks, with its ids for their sessions.
    pub async fn unsent_spending(&self, most: u32) -> Result<Vec<Spending>, Error> {
        let sql = "SELECT * FROM spending WHERE is_unsent ORDER BY number LIMIT ?";
        self.read(move |db| {
            db.prepare_cached(sql)?.query_map([most], |row| spending(row, "hub_session"))?.collect()
        })
        .await
    }

    /// Notes that the hub has these. One that has changed since stays unsent.
    pub async fn mark_sent(&self, sent: Vec<Spending>) -> Result<(), Error> {
        let sql =
            "UPDATE spending SET is_unsent = 0 WHERE (day, turn, model, revision) = (?, ?, ?, ?)";
        self.write(move |db| {
            sent.iter().try_for_each(|it| {
                db.prepare_cached(sql)?
                    .execute(params![it.day, it.turn, it.model, it.revision])
                    .map(drop)
            })
        })
        .await
    }

    /// Adds what `read` makes of each turn from before this format, once.
    pub async fn count_earlier_turns(
        &self,
        read: fn(UncountedTurn) -> Option<Spending>,
    ) -> Result<(), Error> {
        let sql = "SELECT id, creator, created, first.body, last.body FROM uncounted
            JOIN sessions ON id = uncounted.session
            JOIN events AS last ON (last.session, last.seq) = (id, uncounted.seq)
            JOIN events AS first ON first.session = id AND first.seq =
                (SELECT max(first_seq) FROM turns WHERE session = id AND first_seq <= last.seq)
            WHERE number <= ?";
        let first = |db: &Connection| {
            db.query_row("SELECT min(number) FROM uncounted", [], |row| {
                row.get::<_, Option<u32>>(0)
            })
        };
        while let Some(first) = self.read(first).await? {
            let last = first + TURNS_AT_ONCE;
            self.write(move |db| {
                let turn = |row: &rusqlite::Row<'_>| {
                    let (session, creator, created, first, last) = row.try_into()?;
                    Ok(read(UncountedTurn { session, creator, created, first, last }))
                };
                for spending in db.prepare(sql)?.query_map([last], turn)? {
                    spending?.map_or(Ok(()), |spending| add(db, &spending, None))?;
                }
                db.execute("DELETE FROM uncounted WHERE number <= ?", [last])
            })
            .await?;
        }
        Ok(())
    }
}

fn add(db: &Connection, it: &Spending, hub_session: Option<&str>) -> rusqlite::Result<()> {
    let sql = "INSERT INTO spending
        VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, 1, ?13, ?13 IS NOT NULL)
        ON CONFLICT DO UPDATE SET time = max(time, ?7), cost = cost + ?8,
            input_tokens = input_tokens + ?9, output_tokens = output_tokens + ?10,
            calls = calls + ?11, unpriced_calls = unpriced_calls + ?12,
            revision = revision + 1, is_unsent = excluded.is_unsent
        WHERE max(cost, input_tokens, output_tokens) < 1 << 62";
    #[rustfmt::skip]
    let values = params![
        it.turn, it.day, it.model, it.caller, it.session, it.group, it.time, it.cost,
        it.input_tokens, it.output_tokens, it.calls, it.unpriced_calls, hub_session
    ];
    db.prepare_cached(sql)?.execute(values).map(drop)
}

/// `session` names the column that has the session's id.
fn spending(row: &rusqlite::Row<'_>, session: &str) -> rusqlite::Result<Spending> {
    Ok(Spending {
        turn: row.get("turn")?,
        day: row.get("day")?,
        model: row.get("model")?,
        caller: row.get("caller")?,
        session: row.get(session)?,
        group: row.get("turn_group")?,
        time: row.get("time")?,
        cost: row.get("cost")?,
        input_tokens: row.get("input_tokens")?,
        output_tokens: row.get("output_tokens")?,
        calls: row.get("calls")?,
        unpriced_calls: row.get("unpriced_calls")?,
        revision: row.get("revision")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn spendings_are_kept_for_400_days_and_up_to_500_000_but_todays_always() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::open(&folder.path().join("journal")).unwrap();
        let spend = async |day| {
            let change = Spending { day, turn: crate::random::id(), ..Spending::default() };
            journal.spend(change, None).await.unwrap();
            journal.fold_spending(0, Vec::new(), |days, it| days.push(it.day)).await.unwrap()
        };
        spend(1).await;
        assert_eq!(spend(401).await, [1, 401]);
        assert_eq!(spend(402).await, [401, 402]);
        let skip = "UPDATE spending SET number = 500000 WHERE day = 402";
        journal.write(move |db| db.execute(skip, [])).await.unwrap();
        assert_eq!(spend(402).await, [401, 402, 402]);
        assert_eq!(spend(402).await, [402, 402, 402]);
        let age = "UPDATE spending SET number = 1 WHERE number = 500000";
        journal.write(move |db| db.execute(age, [])).await.unwrap();
        assert_eq!(spend(402).await, [402; 4]);
    }
}
