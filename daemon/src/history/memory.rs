//! A session's durable state beside its events and its runtime's conversation: policy labels,
//! "always" approvals, the goal, and the edits that are made to each model request.
//!
//! It is stored in the journal as an append-only list of [`Memo`]s. Forks and exports copy it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard};

use cavvy_wire::NativeCall;
use serde::{Deserialize, Serialize};

use crate::journal::{self, Journal};
use crate::lock::lock;
use crate::request::SessionId;
use crate::turn::Task;

/// The most memos that a session may have. A model call that would need another fails.
pub const MAX_MEMOS: usize = 500_000;

/// One stored change to a session's [`MemoryState`]. Its JSON form is in journals and exports.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memo {
    /// Labels that policies have set.
    Labels(BTreeMap<String, String>),
    /// What a person has approved "always".
    #[serde(rename = "grants")]
    StandingApprovals(Vec<String>),
    /// Whether policies check tool results from here on. Earlier results are not checked
    /// afterwards.
    JudgesResults(bool),
    Result(JudgedResult),
    /// A denied `call`, the made-up tool name `stand_in` that the runtime saw in its place, and the
    /// `result` that the model is given.
    Swap {
        stand_in: String,
        call: NativeCall,
        result: String,
    },
    /// A steering message.
    Said(SteeringMessage),
    /// The prompt of a goal that begins.
    Goal(String),
    GoalReached,
    Tasks(Vec<Task>),
    /// The id of the session whose sub-agent this one is.
    Parent(String),
    /// The conversation went back to an earlier turn. It drops the steering messages, the goal and
    /// the tasks, and the next memos bring those of that turn.
    Rewound,
}

/// The verdict on a tool result. It holds only digests, so that nothing withheld is stored here.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JudgedResult {
    /// The digest of the call's id.
    pub id: String,
    /// The digest of the whole text.
    pub text: String,
    /// The length and the digest of the part that a flattened history keeps.
    pub head: (usize, String),
    /// What the model gets instead, if it is withheld.
    pub marker: Option<String>,
}

/// A message sent with `cavvy say`. The runtime's own history lacks it, so it is inserted into
/// every request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SteeringMessage {
    /// The digest of the entry that it follows, and how many equal ones come before that.
    pub after: (String, usize),
    pub text: String,
}

impl Memo {
    /// Whether a fork or an import gets it too.
    pub fn is_inherited(&self) -> bool {
        !matches!(self, Self::StandingApprovals(_) | Self::Parent(_))
    }
}

/// The state that results from applying a session's memos in order.
#[derive(Debug, Default)]
pub struct MemoryState {
    count: usize,
    pub labels: BTreeMap<String, String>,
    pub grants: HashSet<String>,
    pub judges_results: bool,
    /// By the digest of their id, the latest last.
    pub results: HashMap<String, Vec<JudgedResult>>,
    /// The replacement texts of withheld results, by the digest of the original text.
    pub withheld: HashMap<String, String>,
    /// Each denied call and what the model is told of it, by the made-up tool name that replaced
    /// it.
    pub swaps: HashMap<String, (NativeCall, String)>,
    pub steering: Vec<SteeringMessage>,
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
            Memo::StandingApprovals(grants) => self.grants.extend(grants),
            Memo::JudgesResults(judges) => self.judges_results = judges,
            Memo::Result(judged) => {
                let same_id = self.results.entry(judged.id.clone()).or_default();
                // A result that needs approval is stored as withheld first, and the final verdict
                // replaces that.
                if let Some(at) = same_id.iter().position(|earlier| earlier.text == judged.text) {
                    self.withheld.remove(&same_id.remove(at).text);
                }
                self.withheld
                    .extend(judged.marker.clone().map(|marker| (judged.text.clone(), marker)));
                same_id.push(judged);
            }
            Memo::Swap { stand_in, call, result } => {
                drop(self.swaps.insert(stand_in, (call, result)))
            }
            Memo::Said(said) => self.steering.push(said),
            Memo::Goal(goal) => {
                (self.goal, self.goal_is_open, self.tasks) = (goal, true, Vec::new())
            }
            Memo::GoalReached => self.goal_is_open = false,
            Memo::Tasks(tasks) => self.tasks = tasks,
            Memo::Parent(session) => self.parent = session,
            Memo::Rewound => {
                (self.steering, self.goal, self.goal_is_open, self.tasks) = Default::default();
            }
        }
    }
}

/// A session's [`MemoryState`], with every change written to the journal first.
pub struct Memory {
    journal: Journal,
    session: SessionId,
    state: Mutex<MemoryState>,
}

impl Memory {
    /// An empty memory, for a turn that is known to need none of what is stored.
    pub fn blank(journal: &Journal, session: &SessionId) -> Self {
        Self { journal: journal.clone(), session: session.clone(), state: Mutex::default() }
    }

    pub async fn load(journal: &Journal, session: &SessionId) -> Result<Self, journal::Error> {
        let memory = Self::blank(journal, session);
        let mut reader = Reader::new(journal, session);
        while let Some(memos) = reader.next().await? {
            memos.into_iter().for_each(|memo| memory.state().add(memo));
        }
        Ok(memory)
    }

    pub fn state(&self) -> MutexGuard<'_, MemoryState> {
        lock(&self.state)
    }

    /// How many memos there are.
    pub fn count(&self) -> usize {
        self.state().count
    }

    /// Takes what belongs to the conversation back to when there were `count` memos. Labels and
    /// verdicts stay, so that a rewind does not lift what a policy has decided.
    pub async fn rewind(&self, count: usize) -> Result<(), journal::Error> {
        let (mut then, mut reader) =
            (MemoryState::default(), Reader::new(&self.journal, &self.session));
        while then.count < count
            && let Some(memos) = reader.next().await?
        {
            memos.into_iter().take(count - then.count).for_each(|memo| then.add(memo));
        }
        let mut memos = vec![Memo::Rewound];
        memos.extend(then.steering.into_iter().map(Memo::Said));
        memos.extend([Memo::Goal(then.goal), Memo::Tasks(then.tasks)]);
        memos.extend((!then.goal_is_open).then_some(Memo::GoalReached));
        self.record(memos).await
    }

    /// Stores memos, and applies them only once that has succeeded.
    pub async fn record(&self, memos: impl Into<Vec<Memo>>) -> Result<(), journal::Error> {
        let memos = memos.into();
        if self.state().count + memos.len() > MAX_MEMOS {
            let why =
                format!("the session has {MAX_MEMOS} memos, which is the limit; start a new one");
            return Err(journal::Error::Other(why));
        }
        store(&self.journal, &self.session, &memos).await?;
        memos.into_iter().for_each(|memo| self.state().add(memo));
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
        let memos = rows.iter().map(|(_, body)| serde_json::from_str(body));
        memos.collect::<Result<_, _>>().map(Some).map_err(damaged)
    }

    /// The next batch, with only the memos that a fork or an export gets.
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
        (1..500_000).for_each(|_| memory.state().add(Memo::GoalReached));
        let records = async |count| memory.record(vec![Memo::GoalReached; count]).await.is_ok();
        assert_eq!([records(2).await, records(1).await, records(1).await], [false, true, false]);
        assert!(records(0).await);
    }

    #[tokio::test]
    async fn a_rewind_takes_back_steering_and_goals_but_not_labels_and_can_go_forward_again() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::open(&folder.path().join("journal")).unwrap();
        let memory = Memory::blank(&journal, &"s".into());
        let said = |text: &str| {
            Memo::Said(SteeringMessage { after: Default::default(), text: text.into() })
        };
        let label = Memo::Labels([("read".into(), "secret".into())].into());
        memory.record([said("a"), said("b"), Memo::Goal("g".into()), label]).await.unwrap();
        for (count, expected) in [(1, (1, false)), (4, (2, true)), (0, (0, false))] {
            memory.rewind(count).await.unwrap();
            let stored = Memory::load(&journal, &"s".into()).await.unwrap();
            let state = stored.state();
            assert_eq!(
                ((state.steering.len(), state.goal_is_open), state.labels.len()),
                (expected, 1)
            );
        }
    }
}
