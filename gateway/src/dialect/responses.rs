//! Translates a request of OpenAI's Responses API into Chat Completions.

mod earlier;
mod reply;
mod tools;

use serde_json::{Value, json};

pub(crate) use self::earlier::Earlier;
use self::reply::ResponsesFormat;
use self::tools::{Kind, shell_output};
use super::Translation;
use super::transcript::{Transcript, mark_prefill, parts_of, text_part, unsupported};
use crate::chat::ContentPart;
use crate::error::ApiError;
use crate::wire::fields::Fields;

/// These fields ask for what only OpenAI keeps or runs.
const REFUSED: [&str; 3] = ["background", "conversation", "prompt"];
/// These cannot change a reply.
const WITHOUT_EFFECT: [&str; 7] = [
    "client_metadata",
    "include",
    "max_tool_calls",
    "metadata",
    "prompt_cache_key",
    "store",
    "stream_options",
];

/// Fields that are not named here mean the same in both, or are for the upstream to refuse.
pub(super) fn translate(fields: &mut Fields, earlier: &Earlier) -> Result<Translation, ApiError> {
    let mut format = ResponsesFormat::new(fields);
    let mut ignored = Vec::new();
    refuse_hosted_features(fields)?;
    let transcript = take_transcript(fields, earlier)?;
    let functions = format
        .tools
        .fill(&fields.take_list("tools")?, &mut ignored)?;
    fields.set("tools", functions.into());
    translate_tool_choice(fields)?;
    translate_output_settings(fields);
    if fields.remove("truncation") == "auto" {
        ignored.push("truncation".into());
    }
    if !fields.remove("context_management").is_null() {
        ignored.push("context_management".into());
    }
    for name in WITHOUT_EFFECT {
        fields.remove(name);
    }
    Ok(Translation {
        messages: transcript.messages,
        ignored,
        format: Box::new(format),
    })
}

/// Translates a request's tools, and nothing else of it.
pub(super) fn translate_tools(fields: &mut Fields) -> Result<(), ApiError> {
    let functions = tools::Toolbox::default().fill(&fields.take_list("tools")?, &mut Vec::new())?;
    fields.set("tools", functions.into());
    Ok(())
}

fn refuse_hosted_features(fields: &mut Fields) -> Result<(), ApiError> {
    let refusal =
        |name| ApiError::unsupported(format!("`{name}` is not supported on the Responses route"));
    for name in REFUSED {
        let value = fields.remove(name);
        if !value.is_null() && value != false {
            return Err(refusal(name));
        }
    }
    if fields
        .get("include")
        .to_string()
        .contains("output_text.logprobs")
    {
        return Err(refusal("logprobs"));
    }
    Ok(())
}

fn take_transcript(fields: &mut Fields, earlier: &Earlier) -> Result<Transcript, ApiError> {
    let mut transcript = Transcript::default();
    let instructions: String = fields.take("instructions")?.unwrap_or_default();
    if !instructions.is_empty() {
        transcript.push("system", vec![ContentPart::text(instructions)]);
    }
    if let Some(id) = fields.take::<String>("previous_response_id")? {
        earlier.replay(&id, &mut transcript)?;
    }
    match fields.remove("input") {
        Value::Null => {}
        Value::Array(items) => {
            // An item with an id is an earlier output that has come back, and no prefill.
            let last = items.last().unwrap_or(&Value::Null);
            if last["role"] == "assistant" && last["id"].is_null() {
                mark_prefill(fields);
            }
            for item in &items {
                add_item(&mut transcript, item, earlier)?;
            }
        }
        text => transcript.push("user", content_parts(&text)?),
    }
    // Chat Completions' own field has no meaning on this route.
    fields.remove("messages");
    Ok(transcript)
}

fn add_item(transcript: &mut Transcript, item: &Value, earlier: &Earlier) -> Result<(), ApiError> {
    match (item["type"].as_str(), item["role"].as_str()) {
        (Some("message") | None, Some("assistant")) => {
            transcript.push_assistant_text(&joined_text(&item["content"]))
        }
        (Some("message") | None, Some(role)) => {
            transcript.push(role, content_parts(&item["content"])?)
        }
        (Some("reasoning"), _) => {
            let mut text = joined_text(&item["content"]);
            if text.is_empty() {
                text = joined_text(&item["summary"]);
            }
            transcript.push_reasoning(&text);
        }
        (Some(item_type), _) if let Some(kind) = Kind::of_call(item_type) => {
            let name = kind.function_name(item);
            transcript.push_tool_call(&item["call_id"], &name, kind.arguments(item));
        }
        (Some(item_type), _)
            if let Some(kind) = item_type.strip_suffix("_output").and_then(Kind::of_call) =>
        {
            // A local shell's output names its call by `id`.
            let call_id = item.get("call_id").unwrap_or(&item["id"]);
            transcript.push_tool_result(call_id, tool_output(kind, item)?);
        }
        (Some("item_reference") | None, _) if let Some(id) = item["id"].as_str() => {
            earlier.add_item(id, transcript)?
        }
        _ => return Err(unsupported("an input item", &item["type"])),
    }
    Ok(())
}

fn tool_output(kind: Kind, item: &Value) -> Result<Vec<ContentPart>, ApiError> {
    let output = &item["output"];
    match (kind, output) {
        (Kind::Shell, Value::Array(outputs)) => Ok(vec![ContentPart::text(shell_output(outputs))]),
        (Kind::ApplyPatch, _) => {
            let outcome = if item["status"] == "failed" {
                "The patch failed."
            } else {
                "The patch was applied."
            };
            let mut parts = content_parts(output)?;
            parts.insert(0, ContentPart::text(outcome));
            Ok(parts)
        }
        _ => content_parts(output),
    }
}

fn joined_text(content: &Value) -> String {
    parts_of(content)
        .iter()
        .filter_map(|part| part["text"].as_str().or(part["refusal"].as_str()))
        .collect()
}

fn content_parts(content: &Value) -> Result<Vec<ContentPart>, ApiError> {
    parts_of(content).iter().map(content_part).collect()
}

fn content_part(part: &Value) -> Result<ContentPart, ApiError> {
    match part["type"].as_str() {
        Some("input_text" | "output_text" | "text") => text_part(&part["text"]),
        Some("input_image") if let Some(url) = part["image_url"].as_str() => {
            Ok(ContentPart::image(url))
        }
        _ => Err(unsupported("a part", &part["type"])),
    }
}

fn translate_tool_choice(fields: &mut Fields) -> Result<(), ApiError> {
    let choice = match fields.remove("tool_choice") {
        choice if let Some(kind) = choice["type"].as_str().and_then(Kind::of_tool) => {
            json!({"type": "function", "function": {"name": kind.function_name(&choice)}})
        }
        choice @ Value::Object(_) => return Err(unsupported("a `tool_choice`", &choice["type"])),
        word => word,
    };
    fields.set("tool_choice", choice);
    Ok(())
}

/// Translates the reply's schema, its length and thinking.
fn translate_output_settings(fields: &mut Fields) {
    let text = fields.remove("text");
    fields.set("response_format", response_format(&text["format"]));
    let max_tokens = fields.remove("max_output_tokens");
    fields.set("max_tokens", max_tokens);
    let reasoning = fields.remove("reasoning");
    fields.set("reasoning_effort", reasoning["effort"].clone());
}

fn response_format(format: &Value) -> Value {
    match format["type"].as_str() {
        Some("text") => Value::Null,
        Some("json_schema") => {
            let mut schema = Fields::default();
            for key in ["name", "description", "schema", "strict"] {
                schema.set(key, format[key].clone());
            }
            json!({"type": "json_schema", "json_schema": schema.0})
        }
        _ => format.clone(),
    }
}
