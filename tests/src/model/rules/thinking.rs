//! Anthropic's rules for the `thinking` setting, and for thinking blocks that come back.
//!
//! They are from the pages "Troubleshooting thinking", "Preserved thinking" and "Fix a thinking
//! block bound to a different conversation".

use serde_json::Value;

use super::fields::{is_one_of, items, text};
use super::issued::{Issued, Prefix, is_thinking, seal_of};
use super::messages::shape;
use super::refusal::{Refusal, Verdict, require};
use crate::model::vendor::Name;
use crate::model::{Request, Wire};

const BINDING_BETA: &str = "thinking-binding-controls-2026-08-01";
const MIN_BUDGET: u64 = 1024;

pub(super) fn check(request: &Request, issued: &Issued) -> Verdict {
    let body = &request.body;
    let betas = request.header("anthropic-beta").unwrap_or_default();
    let has_beta = |name: &str| betas.split(',').any(|beta| beta.trim().starts_with(name));
    setting(body, has_beta(BINDING_BETA), has_beta("interleaved-thinking"))?;
    let drops = body["thinking"]["block_binding"]["prefix_mismatch_behavior"] == "drop_block";
    let binds = Name::of(body).binds_thinking() && !drops;
    for (index, message) in items(&body["messages"]).iter().enumerate() {
        let blocks = items(&message["content"]).iter().enumerate();
        let mut prefix = None;
        for (place, block) in blocks.filter(|(_, block)| is_thinking(block)) {
            let (kind, sealed) = (text(&block["type"]), seal_of(block).unwrap_or_default());
            let field = if kind == "thinking" { "signature" } else { "data" };
            let invalid =
                format!("messages.{index}.content.{place}: Invalid `{field}` in `{kind}` block");
            let mut seals = issued.seals(Wire::Messages, sealed);
            seals.retain(|seal| seal.text == text(&block["thinking"]));
            require!(!seals.is_empty(), "{invalid}");
            if binds {
                let now = prefix.get_or_insert_with(|| Prefix::of(body, index));
                let changes = seals.iter().map(|seal| change(seal.prefix.as_ref()?, now));
                if let Some(changes) = changes.collect::<Option<Vec<_>>>() {
                    return Err(bound(&invalid, changes[0], has_beta(BINDING_BETA)));
                }
                now.thinking = Some(sealed.to_owned());
            }
        }
    }
    Ok(())
}

/// What has changed before a block. Thinking may be left out from the start, but not in between.
fn change(then: &Prefix, now: &Prefix) -> Option<&'static str> {
    if then.system != now.system {
        Some("The `system` prompt differs from the one this block was created with.")
    } else if then.tools != now.tools {
        Some("The `tools` list differs from the one this block was created with.")
    } else if then.messages != now.messages
        || (now.thinking.is_some() && then.thinking != now.thinking)
    {
        Some("Content before this block differs from when it was created.")
    } else {
        None
    }
}

fn bound(invalid: &str, change: &str, has_beta: bool) -> Refusal {
    let header = if has_beta {
        String::new()
    } else {
        format!("That setting requires the `{BINDING_BETA}` value in the `anthropic-beta` header. ")
    };
    Refusal::new(format!(
        "{invalid}. The block is bound to a different conversation. Remove the block, or set \
         `thinking.block_binding.prefix_mismatch_behavior` to \"drop_block\". {header}{change}"
    ))
}

fn setting(body: &Value, may_bind: bool, interleaves: bool) -> Verdict {
    let (thinking, version) = (&body["thinking"], Name::of(body).claude());
    let kind = text(&thinking["type"]);
    let binding = if may_bind { "block_binding:object" } else { "" };
    let list = match kind {
        "enabled" => format!("type !budget_tokens:integer display:string {binding}"),
        "adaptive" => format!("type display:string {binding}"),
        _ => "type".to_owned(),
    };
    require!(
        thinking.is_null()
            || is_one_of(&thinking["type"], "enabled adaptive disabled between_tools"),
        "thinking: Input tag '{kind}' found using 'type' does not match any of the expected tags"
    );
    shape(&format!("thinking.{kind}"), thinking, &list)?;
    let is_set = body["temperature"].as_f64().is_some_and(|value| (value - 1.0).abs() > 1e-9);
    require!(!is_set || version < Some((4, 7)), "`temperature` is deprecated for this model.");
    require!(
        !is_set || !matches!(kind, "enabled" | "adaptive"),
        "`temperature` may only be set to 1 when thinking is enabled."
    );
    require!(
        kind != "adaptive" || version.is_none_or(|version| version > (4, 5)),
        "adaptive thinking is not supported on this model"
    );
    if kind != "enabled" {
        return Ok(());
    }
    require!(
        version < Some((4, 7)),
        "\"thinking.type.enabled\" is not supported for this model. Use \"thinking.type.adaptive\" \
         and \"output_config.effort\" to control thinking behavior."
    );
    let budget = thinking["budget_tokens"].as_u64();
    require!(
        budget >= Some(MIN_BUDGET),
        "thinking.enabled.budget_tokens: Input should be greater than or equal to {MIN_BUDGET}"
    );
    // With thinking between calls, the budget is that of the whole turn.
    require!(
        body["max_tokens"].as_u64() > budget || (interleaves && body["tools"][0].is_object()),
        "`max_tokens` must be greater than `thinking.budget_tokens`."
    );
    require!(
        !is_one_of(&body["tool_choice"]["type"], "any tool"),
        "Thinking may not be enabled when tool_choice forces tool use."
    );
    Ok(())
}
