//! Translates a request of Anthropic's Messages API into Chat Completions.

mod client_tools;
mod reply;

use serde_json::{Value, json};

use self::reply::MessagesFormat;
pub(super) use self::reply::error_body;
use super::Translation;
use super::transcript::{
    Transcript, function_tool, mark_prefill, parts_of, text_part, unsupported,
};
use crate::chat::ContentPart;
use crate::error::ApiError;
use crate::wire::fields::Fields;

/// Claude Code's first system block changes with each call, and is not meant for the model.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// Billing and routing hints, which cannot change a reply.
const WITHOUT_EFFECT: [&str; 5] = [
    "metadata",
    "service_tier",
    "cache_control",
    "inference_geo",
    "speed",
];

/// Fields that are not named here mean the same in both, or are for the upstream to refuse.
pub(super) fn translate(fields: &mut Fields) -> Result<Translation, ApiError> {
    let mut ignored = Vec::new();
    let transcript = take_transcript(fields)?;
    translate_tools(fields, &mut ignored)?;
    translate_tool_choice(fields)?;
    translate_output_settings(fields, &mut ignored);
    if !fields.remove("context_management").is_null() {
        ignored.push("context_management".into());
    }
    for name in WITHOUT_EFFECT {
        fields.remove(name);
    }
    Ok(Translation {
        messages: transcript.messages,
        ignored,
        format: Box::new(MessagesFormat::default()),
    })
}

fn take_transcript(fields: &mut Fields) -> Result<Transcript, ApiError> {
    let mut transcript = Transcript::default();
    let system = system_parts(&fields.remove("system"))?;
    if !system.is_empty() {
        transcript.push("system", system);
    }

    let messages = fields.take_list("messages")?;
    if messages
        .last()
        .is_some_and(|last| last["role"] == "assistant")
    {
        mark_prefill(fields);
    }
    for message in &messages {
        let blocks = parts_of(&message["content"]);
        match message["role"].as_str() {
            Some("assistant") => add_assistant_turn(&mut transcript, &blocks)?,
            Some(role) => add_other_turn(&mut transcript, role, &blocks)?,
            None => return Err(ApiError::invalid("each of `messages` needs a `role`")),
        }
    }
    Ok(transcript)
}

/// The system prompt without its billing header and without empty blocks.
fn system_parts(system: &Value) -> Result<Vec<ContentPart>, ApiError> {
    let mut parts = Vec::new();
    for mut block in parts_of(system).into_owned() {
        if let Some(text) = block["text"].as_str()
            && text.starts_with(BILLING_HEADER)
        {
            let (_header, rest) = text.split_once('\n').unwrap_or_default();
            block["text"] = rest.trim_start().into();
        }
        if block["text"] != "" {
            parts.push(content_part(&block)?);
        }
    }
    Ok(parts)
}

fn add_assistant_turn(transcript: &mut Transcript, blocks: &[Value]) -> Result<(), ApiError> {
    // A turn with no blocks is a turn all the same.
    transcript.assistant();
    for block in blocks {
        let text = |field: &str| block[field].as_str().unwrap_or_default();
        match text("type") {
            "text" => transcript.push_assistant_text(text("text")),
            "thinking" => transcript.push_reasoning(text("thinking")),
            "redacted_thinking" => {}
            "tool_use" => {
                let arguments = block["input"].to_string();
                transcript.push_tool_call(&block["id"], text("name"), arguments.into());
            }
            _ => return Err(unsupported("an assistant's block", &block["type"])),
        }
    }
    Ok(())
}

/// Each tool result becomes a message of its own, and the other blocks one that follows them.
fn add_other_turn(
    transcript: &mut Transcript,
    role: &str,
    blocks: &[Value],
) -> Result<(), ApiError> {
    let mut parts = Vec::new();
    for block in blocks {
        if block["type"] == "tool_result" {
            transcript.push_tool_result(&block["tool_use_id"], tool_result(block)?);
        } else {
            parts.push(content_part(block)?);
        }
    }
    if !parts.is_empty() || blocks.is_empty() {
        transcript.push(role, parts);
    }
    Ok(())
}

fn tool_result(block: &Value) -> Result<Vec<ContentPart>, ApiError> {
    let mut parts = Vec::new();
    // Chat Completions has no flag for a failure, so it is said in words.
    if block["is_error"] == true {
        parts.push(ContentPart::text("The tool failed."));
    }
    for part in parts_of(&block["content"]).iter() {
        parts.push(content_part(part)?);
    }
    Ok(parts)
}

fn content_part(block: &Value) -> Result<ContentPart, ApiError> {
    let source = &block["source"];
    let inline = source["media_type"].as_str().zip(source["data"].as_str());
    match block["type"].as_str() {
        Some("text") => text_part(&block["text"]),
        Some("tool_reference") => text_part(&block["tool_name"]),
        Some("document") if let Some(("text/plain", text)) = inline => Ok(ContentPart::text(text)),
        Some("image") if let Some((media_type, data)) = inline => Ok(ContentPart::image(format!(
            "data:{media_type};base64,{data}"
        ))),
        Some("image") if let Some(url) = source["url"].as_str() => Ok(ContentPart::image(url)),
        _ => Err(unsupported("a block", &block["type"])),
    }
}

pub(super) fn translate_tools(
    fields: &mut Fields,
    ignored: &mut Vec<String>,
) -> Result<(), ApiError> {
    let mut tools = Vec::new();
    for tool in fields.take_list("tools")? {
        if let Some(name) = tool["name"].as_str()
            && tool["input_schema"].is_object()
        {
            tools.push(function_tool(name, &tool, &tool["input_schema"]));
        } else if let Some(function) = client_tools::function(&tool) {
            tools.push(function);
        } else if let Some(hosted) = tool["type"].as_str() {
            ignored.push(format!("tool {hosted}"));
        } else {
            return Err(ApiError::invalid(
                "each of `tools` needs a `name` and an `input_schema`",
            ));
        }
    }
    fields.set("tools", tools.into());
    Ok(())
}

fn translate_tool_choice(fields: &mut Fields) -> Result<(), ApiError> {
    let choice = fields.remove("tool_choice");
    if choice.is_null() {
        return Ok(());
    }
    let translated = match choice["type"].as_str() {
        Some("any") => json!("required"),
        Some("tool") => json!({"type": "function", "function": {"name": choice["name"]}}),
        Some(other) => json!(other),
        None => {
            return Err(ApiError::invalid(
                "`tool_choice` must be an object with a `type`",
            ));
        }
    };
    fields.set("tool_choice", translated);
    if let Some(is_disabled) = choice["disable_parallel_tool_use"].as_bool() {
        fields.set("parallel_tool_calls", json!(!is_disabled));
    }
    Ok(())
}

/// Translates stop strings, the reply's schema and thinking.
fn translate_output_settings(fields: &mut Fields, ignored: &mut Vec<String>) {
    let stop = fields.remove("stop_sequences");
    fields.set("stop", stop);

    let output = fields.remove("output_config");
    let beta_format = fields.remove("output_format");
    if let Some(schema) = output["format"].get("schema").or(beta_format.get("schema")) {
        let format =
            json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}});
        fields.set("response_format", format);
    }

    let thinking = fields.remove("thinking");
    if thinking.get("budget_tokens").is_some() {
        ignored.push("thinking.budget_tokens".into());
    }
    match thinking["type"].as_str() {
        Some("disabled") => fields.set("reasoning_effort", json!("none")),
        kind => {
            fields.set("reasoning_effort", output["effort"].clone());
            // With `adaptive`, the model does what it would have done.
            if kind == Some("enabled") {
                fields.set("enable_thinking", true.into());
            }
        }
    }
}
