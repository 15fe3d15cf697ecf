//! Host tools, which the daemon offers to the model: the caller's own, those of goal mode, and
//! `delegate`, which starts a sub-agent.

use std::sync::Arc;
use std::time::Duration;

use cavvy_wire::ToolSpec;
use serde_json::{Value, json};

use crate::harness::{NativeTools, fold_name};
use crate::request::{Options, Refusal, Tool};
use crate::text::sample;
use crate::turn::{GoalTool, Schema};

const MAX_TOOLS: usize = 128;
/// With a runtime's prefix, a name must fit the 64 characters that providers allow.
const MAX_NAME: usize = 48;
const MAX_DESCRIPTION: usize = 16 << 10;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// The runtimes wait for a host tool a little longer than this.
const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);

/// Who runs a host tool: the caller, a command in the sandbox, goal mode or a sub-agent.
pub enum ToolKind {
    Caller,
    Command(Vec<String>),
    Goal(GoalTool),
    Delegate,
}

/// A tool that the daemon provides, as opposed to one that is built into the agent's runtime.
pub struct HostTool {
    pub spec: ToolSpec,
    pub kind: ToolKind,
    pub repeatable: bool,
    pub timeout: Duration,
    schema: Schema,
}

/// All host tools of one turn. Their names are distinct.
#[derive(Default)]
pub struct HostTools(Vec<HostTool>);

pub fn is_name(name: &str) -> bool {
    crate::text::is_word(name) && name.len() <= MAX_NAME
}

impl HostTools {
    pub fn of(options: &Options, native: &NativeTools) -> Result<Self, Refusal> {
        if options.tools.len() > MAX_TOOLS {
            return Err(Refusal::invalid(format!("a session may have {MAX_TOOLS} tools")));
        }
        let mut tools = options
            .tools
            .iter()
            .map(|tool| HostTool::declared(tool, native))
            .collect::<Result<Vec<_>, _>>()?;
        for tool in GoalTool::ALL.into_iter().filter(|_| options.goal == Some(true)) {
            let (name, description, schema) = tool.describe();
            tools.push(HostTool {
                repeatable: true,
                ..HostTool::new(name, description, schema, ToolKind::Goal(tool))?
            });
        }
        if !options.agents.is_empty() {
            tools.push(HostTool::delegate(options)?);
        }
        for (at, tool) in tools.iter().enumerate() {
            let name = fold_name(&tool.spec.name);
            if tools[..at].iter().any(|other| fold_name(&other.spec.name) == name) {
                return Err(Refusal::invalid(format!("two tools are named {name}; rename one")));
            }
        }
        Ok(Self(tools))
    }

    pub fn find(&self, name: &str) -> Option<&HostTool> {
        self.0.iter().find(|tool| tool.spec.name == name)
    }

    pub fn tool_specs(&self) -> Arc<[ToolSpec]> {
        self.0.iter().map(|tool| tool.spec.clone()).collect()
    }

    /// Each tool's name, and whether it is one of goal mode's, which have no outside effect.
    pub fn names(&self) -> Vec<(String, bool)> {
        let is_goal_tool = |tool: &HostTool| matches!(tool.kind, ToolKind::Goal(_));
        self.0.iter().map(|tool| (tool.spec.name.clone(), is_goal_tool(tool))).collect()
    }
}

impl HostTool {
    fn new(
        name: &str,
        description: &str,
        input_schema: Value,
        kind: ToolKind,
    ) -> Result<Self, Refusal> {
        let schema =
            Schema::of(&format!("the schema of the tool {name}"), &input_schema.to_string())?;
        let spec = ToolSpec { name: name.into(), description: description.into(), input_schema };
        Ok(Self { spec, kind, repeatable: false, timeout: DEFAULT_TIMEOUT, schema })
    }

    fn declared(tool: &Tool, native: &NativeTools) -> Result<Self, Refusal> {
        let Tool { name, description, input_schema, repeatable, command, timeout } = tool;
        let wrong =
            |why: &str| Refusal::invalid(format!("cannot use the tool {}: {why}", sample(name)));
        let timeout = timeout.map_or(DEFAULT_TIMEOUT, |span| span.0);
        let input_schema = cavvy_proto::text::decode_lossy(input_schema.as_bytes());
        let text = Some(input_schema.trim()).filter(|text| !text.is_empty());
        let mut schema: Value = serde_json::from_str(text.unwrap_or("{}"))
            .map_err(|error| wrong(&format!("its schema is not JSON: {error}")))?;
        let problems = [
            (!is_name(name), "its name may have up to 48 letters, digits, `-` and `_`"),
            (
                native.reserves(name),
                "a runtime has a tool of that name, or names its own so; choose another",
            ),
            (description.len() > MAX_DESCRIPTION, "its description is larger than 16 KiB"),
            (
                timeout.is_zero() || timeout > MAX_TIMEOUT,
                "its timeout must be more than 0 and at most 7 days",
            ),
            (command.iter().any(|word| word.contains('\0')), "its command has a NUL character"),
            (command.first().is_some_and(String::is_empty), "its command names no program"),
            (
                !schema.is_object() || schema.get("type").is_some_and(|kind| kind != "object"),
                "its schema must describe an object",
            ),
        ];
        if let Some((_, why)) = problems.into_iter().find(|(found, _)| *found) {
            return Err(wrong(why));
        }
        // MCP clients and providers insist on these.
        schema["type"] = json!("object");
        if schema["properties"].is_null() {
            schema["properties"] = json!({});
        }
        let kind =
            if command.is_empty() { ToolKind::Caller } else { ToolKind::Command(command.clone()) };
        Ok(Self { repeatable: *repeatable, timeout, ..Self::new(name, description, schema, kind)? })
    }

    fn delegate(options: &Options) -> Result<Self, Refusal> {
        let mut description = "Sends another agent a task, and returns its answer. It works in the same folder, \
            and sees nothing of this conversation, so the task must say all that it needs. The agents:"
            .to_owned();
        for agent in &options.agents {
            let about = crate::text::head(&agent.description, MAX_DESCRIPTION);
            description += &format!("\n- {}: {about}", agent.name);
        }
        let names: Vec<_> = options.agents.iter().map(|agent| &agent.name).collect();
        let properties = json!({"agent": {"type": "string", "enum": names}, "task": {"type": "string", "minLength": 1}});
        let schema =
            json!({"type": "object", "properties": properties, "required": ["agent", "task"]});
        Self::new("delegate", &description, schema, ToolKind::Delegate)
    }

    pub fn validate(&self, input: &Value) -> Result<(), String> {
        self.schema.validate(input).map_err(|problems| {
            format!("the arguments do not match the schema of {}: {problems}", self.spec.name)
        })
    }
}
