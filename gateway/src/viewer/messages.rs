//! Reads chat messages, in whatever form a client sent them.

use std::collections::HashMap;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Returns the text of a message, of its content, or of a list of either.
pub fn text_of(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect::<Vec<_>>().join("\n"),
        Value::Object(part) => match part.get("content").or(part.get("text")) {
            Some(inner) => text_of(inner),
            None => String::new(),
        },
        _ => String::new(),
    }
}

/// Returns a message's reasoning. Servers differ in the name that they give it.
pub(super) fn reasoning_of(message: &Value) -> &str {
    let reasoning = message["reasoning_content"].as_str();
    let reasoning = reasoning.or(message["reasoning"].as_str());
    reasoning.unwrap_or_default().trim()
}

/// Returns the items of a JSON array. Anything else has none.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Hashes what a message says. It stays the same if a client only reshapes the content, writes the
/// arguments of a tool call anew, or drops the reasoning.
pub(super) fn hash_of(message: &Value, seed: u64) -> u64 {
    let mut said = text_of(&message["content"]).trim().to_owned();
    for part in items(&message["content"]) {
        // An image is part of what was said, though it has no text.
        if part.get("text").is_none() {
            said.push_str(&part.to_string());
        }
    }
    for call in items(&message["tool_calls"]) {
        let function = &call["function"];
        let given = &function["arguments"];
        let parsed = given.as_str().map(serde_json::from_str::<Value>);
        let mut arguments = parsed.and_then(Result::ok).unwrap_or_else(|| given.clone());
        arguments.sort_all_objects();
        said.push_str(&format!("\0{}{arguments}", function["name"]));
    }
    xxh3_64_with_seed(said.as_bytes(), seed)
}

/// Returns the hash of the first `n` messages, for each `n` from 0 to all of them.
pub(super) fn prefix_hashes(messages: &[Value]) -> Vec<u64> {
    let mut hash = 0;
    let mut hashes = vec![hash];
    for message in messages {
        let role = message["role"].as_str().unwrap_or_default();
        hash = hash_of(message, xxh3_64_with_seed(role.as_bytes(), hash));
        hashes.push(hash);
    }
    hashes
}

/// Returns the messages from `start` on. Each tool result gets the call that it answers, as
/// `answered_call`.
pub(super) fn with_answered_calls(messages: &[Value], start: usize) -> Vec<Value> {
    // Some servers number the calls anew in each reply, so the latest call with an id counts.
    let mut functions = HashMap::new();
    let mut shown = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        for call in items(&message["tool_calls"]) {
            if let Some(id) = call["id"].as_str() {
                functions.insert(id, &call["function"]);
            }
        }
        if index < start {
            continue;
        }
        let mut message = message.clone();
        let answered = message["tool_call_id"].as_str();
        if let Some(function) = answered.and_then(|id| functions.get(id)) {
            // The call stands whole above its result, so the start of its arguments will do.
            let arguments = match &function["arguments"] {
                Value::String(text) => format!("{text:.200}"),
                other => format!("{:.200}", other.to_string()),
            };
            message["answered_call"] = json!({"name": function["name"], "arguments": arguments});
        }
        shown.push(message);
    }
    shown
}
