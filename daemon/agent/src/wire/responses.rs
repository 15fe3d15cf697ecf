//! OpenAI Responses, with nothing stored at the provider.

use serde_json::{Value, json};

use super::{Call, Reader, Request, Stop, Tool, ensure_id, ensure_text, list, string, total};
use crate::protocol::{Event, Wire};
use crate::transcript::{Entry, Reply};

pub(super) fn body(request: &Request<'_>) -> Value {
    let mut input: Vec<Value> = Vec::new();
    for entry in request.entries {
        match entry {
            Entry::Prompt { text } | Entry::Note { text } => {
                input.push(json!({"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}));
            }
            Entry::Reply(reply) => input.extend(items(reply)),
            Entry::Result { id, output, .. } => {
                let call = input
                    .iter()
                    .rfind(|item| item["call_id"] == *id && item.get("output").is_none());
                let kind = call.map_or("function_call", |call| string(&call["type"]));
                input.push(
                    json!({"type": format!("{kind}_output"), "call_id": id, "output": output}),
                );
            }
        }
    }
    // Strict mode, the default here, would make every optional argument a required one.
    let tool = |Tool { name, description, schema }: &Tool| json!({"type": "function", "name": name, "description": description, "parameters": schema, "strict": false});
    let settings = request.settings;
    let options =
        [("effort", &settings.reasoning_effort), ("summary", &settings.reasoning_summary)];
    let reasoning: Vec<_> =
        options.into_iter().filter_map(|(name, value)| Some((name, value.clone()?))).collect();
    // OpenAI's models that do not reason refuse a request for their reasoning.
    let name = settings.model.rsplit('/').next().unwrap_or_default();
    let plain = ["gpt-3", "gpt-4", "chatgpt-"].iter().any(|family| name.starts_with(family))
        || (name.starts_with("gpt-") && name.contains("-chat"));
    json!({
        "instructions": request.system,
        "input": input,
        "tools": Value::from_iter(request.tools.iter().map(tool)),
        "tool_choice": request.forbids_tools().then_some("none"),
        "store": false,
        "include": (!plain).then_some(["reasoning.encrypted_content"]),
        "prompt_cache_key": request.conversation,
        "reasoning": (!reasoning.is_empty()).then(|| Value::from_iter(reasoning)),
        "max_output_tokens": settings.max_output_tokens,
    })
}

fn items(reply: &Reply) -> Vec<Value> {
    if reply.wire != Wire::Responses {
        let text = Some(reply.text()).filter(|text| !text.is_empty());
        let message =
            text.map(|text| json!({"type": "message", "role": "assistant", "content": text}));
        let calls = reply.calls().into_iter().map(|call| {
            json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.valid_arguments()})
        });
        return message.into_iter().chain(calls).collect();
    }
    let mut items = reply.items.clone();
    // OpenAI refuses reasoning that nothing follows, as in a reply that was cut.
    while items.pop_if(|item| item["type"] == "reasoning").is_some() {}
    for item in items.iter_mut().filter(|item| item["type"] == "function_call") {
        item["arguments"] = json!(call(item).as_ref().map(Call::valid_arguments));
    }
    items
}

pub(super) fn text(item: &Value) -> String {
    let parts = list(&item["content"]).filter(|_| item["type"] == "message");
    parts.flat_map(|part| [string(&part["text"]), string(&part["refusal"])]).collect()
}

pub(super) fn call(item: &Value) -> Option<Call> {
    let arguments = match item["type"].as_str()? {
        "function_call" => string(&item["arguments"]),
        // No such tool is offered, but the call needs a result all the same.
        "custom_tool_call" => "",
        _ => return None,
    };
    let name = match (string(&item["namespace"]), string(&item["name"])) {
        ("", name) => name.into(),
        (namespace, name) => format!("{namespace}.{name}"),
    };
    Some(Call { id: string(&item["call_id"]).into(), name, arguments: arguments.into() })
}

pub(super) fn read_frame(reader: &mut Reader<'_>, frame: &Value) {
    match string(&frame["type"]).trim_start_matches("response.") {
        "output_text.delta" | "refusal.delta" => reader.say(string(&frame["delta"])),
        "reasoning_summary_text.delta" | "reasoning_text.delta" => {
            reader.think(string(&frame["delta"]))
        }
        "reasoning_summary_part.added" if frame["summary_index"].as_u64() > Some(0) => {
            reader.think("\n\n")
        }
        "output_item.added" if frame["item"]["type"] == "message" && !reader.said.is_empty() => {
            (reader.sink)(Event::NewMessage);
        }
        "output_item.done" if frame["item"].is_object() => reader.items.push(frame["item"].clone()),
        "completed" | "incomplete" => read_whole(reader, &frame["response"]),
        _ => {}
    }
}

pub(super) fn read_whole(reader: &mut Reader<'_>, response: &Value) {
    // Some servers close only a part of the items, and others leave this list empty.
    let output: Vec<_> =
        list(&response["output"]).filter(|item| item.is_object()).cloned().collect();
    if output.len() > reader.items.len() {
        reader.items = output;
    }
    if !reader.said.is_empty() && reader.items.iter().all(|item| text(item).is_empty()) {
        let part = json!({"type": "output_text", "text": reader.said, "annotations": []});
        let place = reader.items.iter().take_while(|item| item["type"] == "reasoning").count();
        reader
            .items
            .insert(place, json!({"type": "message", "role": "assistant", "content": [part]}));
    }
    reader.tokens = total(&response["usage"], &["input_tokens", "output_tokens"]);
    reader.stop = Some(Stop::named(string(&response["incomplete_details"]["reason"])));
    reader.over = true;
}

pub(super) fn tidy(item: &mut Value, stop: Stop) {
    if call(item).is_some() {
        ensure_id(&mut item["call_id"]);
    }
    if item["type"] == "function_call" {
        ensure_text(&mut item["arguments"], stop);
    }
}
