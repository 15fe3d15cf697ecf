//! What a session remembers beside its events and its runtime's conversation: labels, standing
//! approvals, the goal, and what the gateway changes in each request.
//!
//! It is a list of memos in the journal, which only grows. Forks and exports carry it along.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard};

use cavvy_wire::NativeCall;
use serde::{Deserialize, Serialize};

use crate::journal::{self, Journal};
use crate::lock::lock;
use crate::request::ids::SessionId;
use crate::turn::Task;

/// A session that has this many makes no further model call that needs another.
pub const MAX_MEMOS: usize = 500_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memo {
    Labels(BTreeMap<String, String>),
    Grants(Vec<String>),
    /// Whether tool results are judged from here on. Those that came before are history.
    JudgesResults(bool),
    Result(JudgedResult),
    /// A call that was swapped for the tool of this name, and what the model is told of it.
    Swap {
        stand_in: String,
        call: NativeCall,
        result: String,
    },
    Said(Said),
    /// The prompt of a goal that begins.
    Goal(String),
    GoalReached,
    Tasks(Vec<Task>),
    Parent(String),
}

/// A tool's result, known by digests so that nothing withheld is stored here.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JudgedResult {
    /// Of the call's id.
    pub id: String,
    /// Of the whole text.
    pub text: String,
    /// The length and the digest of the part that a flattened history keeps.
    pub head: (usize, String),
    /// What the model gets instead, if it is withheld.
    pub marker: Option<String>,
}

/// A message of the owner's, which the runtime's own history lacks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Said {
    /// The digest of the entry that it follows, and how many equal ones come before that.
    pub after: (String, usize),
    pub text: String,
}

impl Memo {
    /// Whether it holds in a fork or an import too.
    pub fn is_inherited(&self) -> bool {
        !matches!(self, Self::Grants(_) | Self::Parent(_))
    }
}

#[derive(Debug, Default)]
pub struct MemoryState {
    count: usize,
    pub labels: BTreeMap<String, String>,
    pub grants: HashSet<String>,
    pub judges_results: bool,
    /// By the digest of their id, the latest last.
    pub results: HashMap<String, Vec<JudgedResult>>,
    /// The markers of the withheld ones, by the digest of their text.
    pub withheld: HashMap<String, String>,
    pub swaps: HashMap<String, (NativeCall, String)>,
    pub says: Vec<Said>,
    pub goal: String,
    pub goal_is_open: bool,
    pub tasks: Vec<Task>,
    pub parent: String,
}

impl MemoryState {
    fn add(&mut self, memo: Memo) {
        self.count += 1;
        match memo {
            Memo::Labels(labels) => self.labels.extend(labels),
            Memo::Grants(grants) => self.grants.extend(grants),
            Memo::JudgesResults(judges) => self.judges_results = judges,
            Memo::Result(judged) => {
                let namesakes = self.results.entry(judged.id.clone()).or_default();
                // An approval follows the memo that was stored before its ask.
                if let Some(at) = namesakes.iter().position(|earlier| earlier.text == judged.text) {
                    self.withheld.remove(&namesakes.remove(at).text);
                }
                self.withheld
                    .extend(judged.marker.clone().map(|marker| (judged.text.clone(), marker)));
                namesakes.push(judged);
            }
            Memo::Swap { stand_in, call, result } => {
                drop(self.swaps.insert(stand_in, (call, result)))
            }
            Memo::Said(said) => self.says.push(said),
            Memo::Goal(goal) => {
                (self.goal, self.goal_is_open, self.tasks) = (goal, true, Vec::new())
            }
            Memo::GoalReached => self.goal_is_open = false,
            Memo::Tasks(tasks) => self.tasks = tasks,
            Memo::Parent(session) => self.parent = session,
        }
    }
}

pub struct Memory {
    journal: Journal,
    session: SessionId,
    remembered: Mutex<MemoryState>,
}

impl Memory {
    /// The memory of a session that is known to need none of what is stored.
    pub fn blank(journal: &Journal, session: &SessionId) -> Self {
        Self { journal: journal.clone(), session: session.clone(), remembered: Mutex::default() }
    }

    pub async fn load(journal: &Journal, session: &SessionId) -> Result<Self, journal::Error> {
        let memory = Self::blank(journal, session);
        let mut reader = Reader::new(journal, session);
        while let Some(memos) = reader.next().await? {
            memos.into_iter().for_each(|memo| memory.recall().add(memo));
        }
        Ok(memory)
    }

    pub fn recall(&self) -> MutexGuard<'_, MemoryState> {
        lock(&self.remembered)
    }

    /// They count only once they are stored.
    pub async fn keep(&self, memos: impl Into<Vec<Memo>>) -> Result<(), journal::Error> {
        let memos = memos.into();
        if self.recall().count + memos.len() > MAX_MEMOS {
            let why =
                format!("the session has {MAX_MEMOS} memos, which is the limit; start a new one");
            return Err(journal::Error::Other(why));
        }
        store(&self.journal, &self.session, &memos).await?;
        memos.into_iter().for_each(|memo| self.recall().add(memo));
        Ok(())
    }
}

pub async fn store(
    journal: &Journal,
    session: &SessionId,
    memos: &[Memo],
) -> Result<(), journal::Error> {
    if memos.is_empty() {
        return Ok(());
    }
    let bodies = memos.iter().map(serde_json::to_string).collect::<Result<_, _>>();
    journal.add_memos(session.clone(), bodies.map_err(damaged)?).await
}

/// Reads a session's memos, some at a time.
pub struct Reader<'a> {
    journal: &'a Journal,
    session: &'a SessionId,
    after: i64,
}

impl<'a> Reader<'a> {
    pub fn new(journal: &'a Journal, session: &'a SessionId) -> Self {
        Self { journal, session, after: 0 }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Memo>>, journal::Error> {
        let rows = self.journal.memos(self.session.clone(), self.after).await?;
        let Some((last, _)) = rows.last() else { return Ok(None) };
        self.after = *last;
        rows.iter()
            .map(|(_, body)| serde_json::from_str(body).map_err(damaged))
            .collect::<Result<_, _>>()
            .map(Some)
    }

    /// The next of those that a fork or an export gets.
    pub async fn inherited(&mut self) -> Result<Option<Vec<Memo>>, journal::Error> {
        Ok(self.next().await?.map(|memos| memos.into_iter().filter(Memo::is_inherited).collect()))
    }
}

fn damaged(error: serde_json::Error) -> journal::Error {
    journal::Error::Other(format!("a memo is damaged: {error}"))
}

/// The short digest by which memos name a text.
pub fn digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..32].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_session_may_have_500_000_memos() {
        let folder = tempfile::tempdir().unwrap();
        let memory =
            Memory::blank(&Journal::open(&folder.path().join("journal")).unwrap(), &"s".into());
        (1..500_000).for_each(|_| memory.recall().add(Memo::GoalReached));
        let keeps = async |count| memory.keep(vec![Memo::GoalReached; count]).await.is_ok();
        assert_eq!([keeps(2).await, keeps(1).await, keeps(1).await], [false, true, false]);
        assert!(keeps(0).await);
    }
}
