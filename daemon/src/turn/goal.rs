//! Goal mode: a task list, a budget that grows with it, and an end that the agent has to declare.

use std::collections::HashSet;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{self, StopReason};
use cavvy_wire::json::{list, string};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Ending;
use crate::request::Options;

const MAX_TASKS: usize = 200;
const MAX_TITLE: usize = 500;
const MAX_NOTE: usize = 500;
const MAX_REPORT: usize = 256 << 10;

pub(super) const NUDGE: &str = "You replied without calling a tool, and no one is here to answer. Go on with \
    the goal. When it is reached, or cannot be, call `finish`.";

pub(super) fn correction(problem: &str) -> String {
    format!(
        "Your `report` does not match the JSON Schema: {problem}\nCall `finish` again with a corrected one."
    )
}

/// One item of the task list that an agent keeps in goal mode.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub title: String,
    pub done: bool,
    pub note: String,
}

/// The host tools that goal mode gives the agent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GoalTool {
    SaveTaskList,
    UpdateTask,
    Finish,
}

impl GoalTool {
    pub const ALL: [Self; 3] = [Self::SaveTaskList, Self::UpdateTask, Self::Finish];

    /// Its name, its description and the schema of its arguments.
    pub fn describe(self) -> (&'static str, &'static str, Value) {
        let object = |properties: Value, required: &[&str]| json!({"type": "object", "properties": properties, "required": required});
        let text = |most: usize| json!({"type": "string", "maxLength": most});
        match self {
            Self::SaveTaskList => {
                let task = object(json!({"title": text(MAX_TITLE)}), &["title"]);
                (
                    "save_task_list",
                    "Saves your plan as a list of tasks, in place of any earlier one. A task that keeps its title keeps its state.",
                    object(
                        json!({"tasks": {"type": "array", "items": task, "maxItems": MAX_TASKS}}),
                        &["tasks"],
                    ),
                )
            }
            Self::UpdateTask => (
                "update_task",
                "Marks a task as done or not done, and adds a note to it. The first task has the index 0.",
                object(
                    json!({"index": {"type": "integer", "minimum": 0}, "done": {"type": "boolean"}, "note": text(MAX_NOTE)}),
                    &["index"],
                ),
            ),
            Self::Finish => (
                "finish",
                "Ends your work: as done once the goal is reached and verified, or as blocked if it cannot be.",
                object(
                    json!({
                        "status": {"type": "string", "enum": ["done", "blocked"]},
                        "summary": {"type": "string"},
                        "report": {"type": "object", "description": "Findings for a program to read."},
                    }),
                    &["status", "summary"],
                ),
            ),
        }
    }
}

/// Goal mode's limits: a budget of `start` model calls, plus `per_task` for each task done, up to
/// `most`, and `max_prose` replies in a row without a tool call.
#[derive(Debug, Clone, Copy)]
pub struct GoalRules {
    pub start: u32,
    pub per_task: u32,
    pub most: u32,
    pub max_prose: u32,
}

impl GoalRules {
    pub fn of(options: &Options) -> Self {
        Self {
            start: options.start_iterations.unwrap_or(40),
            per_task: options.iterations_per_task.unwrap_or(40),
            most: options.max_iterations.unwrap_or(400),
            max_prose: options.max_prose.unwrap_or(4),
        }
    }
}

/// The state of goal mode in one turn: the task list, the budget earned, and any declared end.
pub struct Goal {
    rules: GoalRules,
    pub(super) tasks: Vec<Task>,
    /// The tasks that have already earned budget, each as its title and its index among those with
    /// that title.
    credited: HashSet<(String, usize)>,
    earned: u32,
    /// Replies in a row that called no tool.
    pub(super) prose: u32,
    /// The ending that the agent declared with the tool `finish`.
    pub(super) finish: Option<Ending>,
}

impl Goal {
    pub const INSTRUCTIONS: &str = "You work unattended toward the goal in the user's message, and no one will answer \
        a question. Begin by saving a task list with `save_task_list`, and mark each task with `update_task` as \
        soon as it is done, which earns you more steps. The work ends only when you call `finish`: with the \
        status done once you have verified the result, or blocked if you cannot go on. Never report a success \
        that you have not seen.";

    /// `tasks` are those that an earlier turn left.
    pub fn new(rules: GoalRules, tasks: Vec<Task>) -> Self {
        let done = (0..tasks.len()).filter(|index| tasks[*index].done);
        let credited = done.map(|index| identity(&tasks, index)).collect();
        Self { rules, tasks, credited, earned: 0, prose: 0, finish: None }
    }

    /// A task list as the model is shown it.
    pub fn list(tasks: &[Task]) -> String {
        let line = |(index, Task { title, done, note }): (usize, &Task)| {
            let note = if note.is_empty() { String::new() } else { format!(" ({note})") };
            format!("{index}. [{}] {title}{note}\n", if *done { 'x' } else { ' ' })
        };
        tasks.iter().enumerate().map(line).collect()
    }

    pub(super) fn budget(&self) -> u32 {
        let GoalRules { start, per_task, most, .. } = self.rules;
        start.saturating_add(per_task.saturating_mul(self.earned)).min(most)
    }

    /// The arguments match the tool's schema.
    pub(super) fn run(&mut self, tool: GoalTool, input: &Value) -> Result<String, String> {
        match tool {
            GoalTool::SaveTaskList => {
                let mut earlier = std::mem::take(&mut self.tasks);
                for title in list(&input["tasks"]).map(|task| string(&task["title"])) {
                    let known = earlier.iter().position(|task| task.title == title);
                    self.tasks.push(
                        known.map_or(Task { title, ..Task::default() }, |at| earlier.remove(at)),
                    );
                }
            }
            GoalTool::UpdateTask => {
                let (index, count) =
                    (input["index"].as_f64().unwrap_or(f64::MAX) as usize, self.tasks.len());
                let task = self.tasks.get_mut(index).ok_or_else(|| {
                    format!("there is no task {index}: the list has {count}, and the first has the index 0")
                })?;
                task.done = input["done"].as_bool().unwrap_or(task.done);
                task.note = input["note"].as_str().unwrap_or(&task.note).into();
                if task.done && self.credited.insert(identity(&self.tasks, index)) {
                    self.earned += 1;
                }
            }
            GoalTool::Finish => {
                let report_json = input["report"].is_object().then(|| input["report"].to_string());
                if report_json.as_ref().is_some_and(|report| report.len() > MAX_REPORT) {
                    return Err(format!(
                        "the report is larger than {} KiB; shorten it",
                        MAX_REPORT >> 10
                    ));
                }
                let summary = string(&input["summary"]);
                let ending = match input["status"].as_str() {
                    Some("done") => Ending::new(StopReason::Done, format!("DONE: {summary}")),
                    _ => Ending::blocked(summary),
                };
                self.finish = Some(Ending { report_json, ..ending });
                return Ok("Recorded.".into());
            }
        }
        Ok(format!("The task list is now:\n{}", Self::list(&self.tasks)))
    }

    /// The ending that a reply without a tool call causes, or `None` if the agent is to be told to
    /// go on.
    pub(super) fn judge_prose(&mut self, answer: String) -> Option<Ending> {
        if answer.trim_start().starts_with("DONE:") {
            return Some(Ending::new(StopReason::Done, answer));
        }
        self.prose += 1;
        (self.prose >= self.rules.max_prose).then(|| Ending::blocked("stopped without finishing"))
    }
}

fn identity(tasks: &[Task], index: usize) -> (String, usize) {
    let title = &tasks[index].title;
    (title.clone(), tasks[..index].iter().filter(|task| task.title == *title).count())
}

pub fn tasks_event(tasks: &[Task]) -> Kind {
    Kind::Tasks(v1::Tasks { tasks: tasks.iter().cloned().map(v1::Task::from).collect() })
}

impl From<Task> for v1::Task {
    fn from(Task { title, done, note }: Task) -> Self {
        Self { title, done, note }
    }
}
