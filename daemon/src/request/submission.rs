//! A request to open a session, to add a turn to one, or both.

use cavvy_link::order;
use cavvy_proto::v1;

use super::caller::Caller;
use super::refusal::Refusal;

/// The format of the handles that this release writes.
pub const HANDLE_VERSION: u32 = 1;
const MAX_KEY: usize = 256;
const MAX_PROMPT: usize = 1 << 20;

/// What the calls that open a session or add a turn have in common. It has not been checked.
pub struct Submission {
    /// The call's name. On a daemon, a key that is used again with another call is a conflict.
    pub call: &'static str,
    pub source: Source,
    /// With none, the session is only opened.
    pub work: Option<order::Work>,
    /// The pictures that go with a prompt.
    pub images: Vec<v1::Image>,
    pub options: Option<v1::SessionOptions>,
    pub caller: Caller,
    /// Whether the session stays open afterwards.
    pub keep: bool,
    /// Empty if there is none.
    pub idempotency_key: String,
}

impl Submission {
    /// One with no options and no idempotency key, which does not keep its session open.
    pub fn new(caller: Caller, source: Source, work: Option<order::Work>) -> Self {
        let (images, idempotency_key) = Default::default();
        Self { call: "", source, work, images, options: None, caller, keep: false, idempotency_key }
    }
}

/// Which session a request means.
pub enum Source {
    New,
    /// A session, or a fork of it if the request names another folder.
    Session(String),
    /// A session, and never a fork.
    Exactly(String),
    /// A handle without a session id.
    NativeHandle(NativeHandle),
}

/// Names a conversation by the runtime's own id, when the session's id is not known.
pub struct NativeHandle {
    pub harness: String,
    pub conversation: String,
    pub workdir: String,
    pub model: Option<String>,
}

pub fn check_idempotency_key(key: &str) -> Result<(), Refusal> {
    if key.len() > MAX_KEY {
        return Err(Refusal::invalid(format!("an idempotency key may have {MAX_KEY} bytes")));
    }
    Ok(())
}

pub fn check_prompt(prompt: &str) -> Result<(), Refusal> {
    let too_large =
        "the prompt is larger than 1 MiB; put the material in a file that the agent can read";
    Refusal::check([
        (prompt.trim().is_empty(), "the prompt is empty; say what the agent should do"),
        (prompt.len() > MAX_PROMPT, too_large),
    ])
}

pub fn check_command(argv: &[String]) -> Result<(), Refusal> {
    let has_nul = argv.iter().any(|word| word.contains('\0'));
    Refusal::check([
        (argv.first().is_none_or(String::is_empty), "the command is empty; name a program"),
        (has_nul, "the command has a NUL character, which no program can be given"),
    ])
}
