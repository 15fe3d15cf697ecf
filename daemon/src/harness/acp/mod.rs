//! The harness of any agent that speaks the Agent Client Protocol, made from a descriptor.
//!
//! The protocol gives the agent's text, the end of a turn, cancel and resume. Agents misreport
//! errors, usage and the arguments of tools, so those come from the gateway.

pub(super) mod client;
mod descriptor;
mod launch;
mod template;
mod tools;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use futures_util::future::BoxFuture;

use self::descriptor::pattern;
pub use self::descriptor::{HarnessConfig, Mistake};
use self::template::Placeholder;
use super::descriptor::{Described, Harness, NativeOption, Package};
use super::driver::{DriverIo, HarnessDriver};
use super::instructions::{self, Instructions};
use super::tool_mapper::{DeclaredTools, NativeTools};
use super::{Fault, RuntimeConfig, StartSpec, fold_name};
use crate::gateway::RuntimeConventions;

/// Where the folder that outlives the sandbox is. Each folder of `conversation` is a link into it.
const CONVERSATION: &str = ".conversation";

pub(super) static SHIPPED: LazyLock<[Arc<Harness>; 3]> = LazyLock::new(|| {
    let texts = [
        ("gemini", include_str!("gemini.toml")),
        ("qwen", include_str!("qwen.toml")),
        ("pi", include_str!("pi.toml")),
    ];
    texts.map(|(name, text)| {
        let config = toml::from_str(text).expect("a shipped descriptor is well-formed");
        harness(name, &config).expect("a shipped descriptor is valid").into()
    })
});

pub(super) fn harness(name: &str, config: &HarnessConfig) -> Result<Harness, Mistake> {
    config.check()?;
    let folders = config.conversation.iter().flatten().map(|path| path.get_ref().0.clone());
    let options = [
        ("context_window", Placeholder::ContextWindow(1.0)),
        ("max_output_tokens", Placeholder::MaxOutputTokens(1.0)),
    ];
    let options = options.iter().filter(|(_, placeholder)| config.uses(placeholder));
    let ours = config.tools.values().filter_map(|tool| tool.our_name().map(String::from));
    let ours: BTreeSet<_> = ours.filter(|_| config.disables_tools()).collect();
    let mask = |path: &str| (path.into(), if path.ends_with(".json") { "{}\n" } else { "" }.into());
    let described = Described {
        tools: native_tools(config),
        failed_command: pattern(config.failed_command.as_ref())?,
        text_calls: pattern(config.text_calls.as_ref())?,
        summary_words: config.summary_words.clone().filter(|words| !words.is_empty()),
        mounts: config.mounts.iter().map(|path| crate::home::expand(path.get_ref())).collect(),
        has_instructions: config.instructions.is_some(),
        has_read_only_files: config.read_only_files,
        has_mcp: config.mcp.is_some(),
        compacts: config.compact.is_some(),
        all_tools: Some(ours.iter().cloned().collect()).filter(|_| {
            !ours.is_empty()
                && config.tools.values().all(|it| it.is_off() || it.our_name().is_some())
        }),
        digest: blake3::hash(format!("{config:?}").as_bytes()),
    };
    Ok(Harness {
        package: package(config)?,
        default_model: config.model.clone().unwrap_or("openai/gpt-5.5".into()),
        disable_tools: ours.into_iter().collect(),
        native_options: options.map(|(name, _)| NativeOption::new(name, &[])).collect(),
        conversation_folder: CONVERSATION.into(),
        conversation_links: folders.clone().map(|path| (path.replace('/', "%"), path)).collect(),
        state_folders: folders.chain(config.skills.first().map(|path| path.0.clone())).collect(),
        home_folder: own_folder(config),
        wire: config.wire,
        masks: config.masks.iter().map(|path| mask(&path.0)).collect(),
        conventions: Arc::new(RuntimeConventions {
            cannot_compact: config.compact.is_none(),
            ..RuntimeConventions::default()
        }),
        stores_late: true,
        described: Some(described.into()),
        ..Harness::new(name, Acp(Arc::new(config.clone())))
    })
}

/// The folder of the home that holds its instructions, unless other programs share that.
fn own_folder(config: &HarnessConfig) -> Option<String> {
    let (top, _) = config.instructions.as_ref()?.get_ref().0.split_once('/')?;
    (![".config", ".local"].contains(&top)).then(|| top.into())
}

fn package(config: &HarnessConfig) -> Result<Package, Mistake> {
    let main = config.packages.first();
    let program = |placeholder: &Placeholder| match placeholder {
        Placeholder::Program(name) => Some(name.clone()),
        _ => None,
    };
    Ok(Package {
        name: main.map(|main| main.name.clone()).unwrap_or_default(),
        version: main.map(|main| main.version.clone()).unwrap_or_default(),
        others: (config.packages.iter().skip(1))
            .map(|other| format!("{}@{}", other.name, other.version))
            .collect(),
        command: config.command.clone(),
        programs: config.placeholders().filter_map(program).collect(),
        node: config.node()?,
        ..Package::default()
    })
}

fn native_tools(config: &HarnessConfig) -> NativeTools {
    let tools = config.tools.iter().map(|(name, tool)| (fold_name(name), tool));
    let mcp = config.mcp.as_ref().map(|mcp| mcp.get_ref());
    let declared = DeclaredTools {
        arguments: tools.clone().map(|(name, tool)| (name, tool.arguments.clone())).collect(),
        searches_paths: tools
            .clone()
            .filter(|(_, tool)| tool.searches_path)
            .map(|it| it.0)
            .collect(),
        mcp_prefix: mcp.map(|mcp| mcp.prefix.clone()),
        own_mcp_arguments: mcp.map(|mcp| mcp.own_arguments.clone()).unwrap_or_default(),
    };
    NativeTools::declared(tools.filter_map(|(name, tool)| Some((name, tool.kind()?))), declared)
}

#[derive(Debug)]
struct Acp(Arc<HarnessConfig>);

impl HarnessDriver for Acp {
    fn gather(&self, found: &mut Instructions) {
        let Some(file) = &self.0.instructions else { return };
        let skills: Vec<_> = self.0.skills.iter().map(|path| &*path.0).collect();
        instructions::acp::gather(found, &file.get_ref().0, &skills);
    }

    fn start_spec(&self, setup: &RuntimeConfig, _conversation: Option<&str>) -> StartSpec {
        launch::start_spec(&self.0, setup)
    }

    fn drive(&self, io: DriverIo) -> BoxFuture<'static, Result<(), Fault>> {
        Box::pin(client::drive(self.0.clone(), io))
    }

    fn holds_conversation(&self, _file: &str, _id: &str) -> bool {
        true
    }
}
