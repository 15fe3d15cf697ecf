//! A turn's options after they have been checked, with defaults in place of what was not chosen.

use std::time::Duration;

use cavvy_files::{Globs, Scope};

use crate::request::{OnAsk, Options, Permissions};
use crate::turn::{GoalRules, LoopGuardRules};

/// How many model calls a turn may make, unless it is told otherwise.
const DEFAULT_ITERATIONS: u32 = 1000;

/// The checked options that a running turn reads. Only planning can make one. The options that
/// shape the sandbox are in the plan's `Launch`.
pub struct Settings {
    pub harness: String,
    /// `PROVIDER/NAME`, or empty for a command.
    pub model: String,
    pub is_writable: bool,
    /// Whether the sandbox's processes go on running between turns.
    pub background: bool,
    pub on_ask: OnAsk,
    pub disabled_tools: Vec<String>,
    /// Which files are tracked.
    pub scope: Scope,
    /// The files whose earlier contents are not kept.
    pub no_undo: Globs,
    pub timeout: Option<Duration>,
    pub max_iterations: u32,
    pub max_cost: Option<f64>,
    pub max_session_cost: Option<f64>,
    /// The shell line that has to succeed before the turn is done.
    pub until: Option<String>,
    /// Whether the caller is asked about each final answer.
    pub continuation: bool,
    pub goal: Option<GoalRules>,
    pub loop_guards: LoopGuardRules,
    options: Options,
}

impl Settings {
    pub(super) fn of(options: Options) -> Self {
        Self {
            harness: options.harness.clone().unwrap_or_default(),
            model: options.model.clone().unwrap_or_default(),
            is_writable: options.permissions != Some(Permissions::ReadOnly),
            background: options.background == Some(true),
            on_ask: options.on_ask.unwrap_or_default(),
            disabled_tools: options.disable_tools.clone(),
            scope: if options.track_all == Some(true) { Scope::All } else { Scope::Default },
            // The patterns were checked when the options were merged.
            no_undo: Globs::new(&options.no_undo).unwrap_or_default(),
            timeout: options.timeout.map(|span| span.0),
            max_iterations: options.max_iterations.unwrap_or(DEFAULT_ITERATIONS),
            max_cost: options.max_cost,
            max_session_cost: options.max_session_cost,
            until: options.until.clone(),
            continuation: options.continuation == Some(true),
            goal: (options.goal == Some(true)).then(|| GoalRules::of(&options)),
            loop_guards: LoopGuardRules::of(&options),
            options,
        }
    }

    #[cfg(test)]
    pub fn unchecked(options: Options) -> Self {
        Self::of(options)
    }

    /// The form that the journal stores, and that a sub-agent's options start from.
    pub fn options(&self) -> &Options {
        &self.options
    }
}
