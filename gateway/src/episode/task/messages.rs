//! Reads a conversation in a dataset, in OpenAI's form or ShareGPT's, as chat messages.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::fields::{Row, is_blank, parse_json_text};

/// A list of messages opens with one of these keys.
const MESSAGE_KEYS: [&str; 4] = ["role", "content", "from", "value"];

/// A conversation, without the assistant's messages at its end.
pub struct Conversation {
    /// The messages that are sent.
    pub prompt: Vec<Value>,
    /// The text of the last message, if that is the assistant's.
    pub reply: Option<String>,
}

impl Conversation {
    /// Reads a list of messages, or JSON text that holds one. Any other value gives `None`.
    pub fn read(value: &Value) -> Result<Option<Self>> {
        let Some(mut prompt) = read_messages(value)? else {
            return Ok(None);
        };
        let reply = prompt.last().filter(|last| is_reply(last)).map(text_of);
        while prompt.last().is_some_and(is_reply) {
            prompt.pop();
        }
        Ok(Some(Self { prompt, reply }))
    }
}

/// Reads a list of messages, or JSON text that holds one. Any other value gives `None`.
pub fn read_messages(value: &Value) -> Result<Option<Vec<Value>>> {
    match value {
        Value::Array(items) => {
            let messages: Result<_> = items.iter().map(read_message).collect();
            messages.map(Some)
        }
        Value::String(text) => match parse_json_text(text) {
            Some(list) if speaker(&list[0]).is_some() => read_messages(&list),
            None if opens_like_messages(text) => bail!(
                "it looks like a list of messages, but is not JSON; write it with `json.dumps`"
            ),
            _ => Ok(None),
        },
        _ => Ok(None),
    }
}

/// Python prints a list with single quotes, and that is what pandas writes into a CSV file.
fn opens_like_messages(text: &str) -> bool {
    let Some(list) = text.trim_start().strip_prefix('[') else {
        return false;
    };
    let Some(object) = list.trim_start().strip_prefix('{') else {
        return false;
    };
    let first_key = object.split(['"', '\'']).nth(1);
    text.trim_end().ends_with(']') && first_key.is_some_and(|key| MESSAGE_KEYS.contains(&key))
}

fn speaker(message: &Value) -> Option<&str> {
    message["role"].as_str().or(message["from"].as_str())
}

fn read_message(written: &Value) -> Result<Value> {
    // Arrow's JSON type holds each message as text.
    let parsed = written.as_str().and_then(parse_json_text);
    let written = parsed.as_ref().unwrap_or(written);
    let name = speaker(written).context("each of its messages needs a `role`")?;
    let name = name.trim();
    // A template may know roles that we do not, but each is a plain word.
    let is_word = name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let role = match name.to_ascii_lowercase().as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "model" => "assistant",
        "system" => "system",
        _ if is_word && !name.is_empty() && written["role"].is_string() => name,
        _ => {
            bail!("it has a message from {name:?}, which is no role; use system, user or assistant")
        }
    };

    if written["content"].is_null() && !written["value"].is_null() {
        return Ok(message(role, &written["value"]));
    }
    ensure!(
        role == "assistant" || !written["content"].is_null(),
        "its {role} message has no `content`"
    );
    let mut fields: Row = written.as_object().cloned().unwrap_or_default();
    // Parquet gives every message the keys that any has, and templates ask only if a key is there.
    fields.retain(|key, value| key == "content" || !value.is_null());
    fields.insert("role".into(), role.into());
    Ok(fields.into())
}

/// Makes a message, in which a number becomes text.
pub fn message(role: &str, content: &Value) -> Value {
    match content {
        Value::Number(number) => json!({"role": role, "content": number.to_string()}),
        _ => json!({"role": role, "content": content}),
    }
}

/// Reads Alpaca's `history`, which is a list of questions paired with their answers.
pub fn read_history(history: &Value) -> Option<Vec<Value>> {
    let parsed = history.as_str().and_then(parse_json_text);
    let mut messages = Vec::new();
    for pair in parsed.as_ref().unwrap_or(history).as_array()? {
        let [question, answer] = pair.as_array()?.as_slice() else {
            return None;
        };
        if !is_blank(question) {
            messages.push(message("user", question));
            messages.push(message("assistant", answer));
        }
    }
    Some(messages)
}

fn is_reply(message: &Value) -> bool {
    message["role"] == "assistant"
}

fn text_of(message: &Value) -> String {
    match &message["content"] {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Array(parts) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect(),
        _ => String::new(),
    }
}
