//! Reads a dataset's row as a conversation in the form of Chat Completions.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rllm_gateway::internal::row::{
    Row, is_blank, lookup, message, parse_json_text, read_history, read_messages,
};
use serde_json::{Value, json};

use crate::dataset::row::{field_names, quoted};

/// A row, with the names that `data.fields` gives its fields.
pub(super) struct ConversationRow<'a> {
    pub fields: &'a Row,
    pub names: &'a BTreeMap<String, String>,
}

impl ConversationRow<'_> {
    pub fn reward(&self) -> Result<Option<f64>> {
        let Some(written) = self.filled("reward") else {
            return Ok(None);
        };
        let reward = match as_text(&written).trim().to_lowercase().as_str() {
            "true" => Some(1.0),
            "false" => Some(0.0),
            text => text.parse().ok(),
        };
        let reward: f64 = reward.with_context(|| {
            format!("its `reward`, {}, is no number", quoted(&as_text(&written)))
        })?;
        Ok(Some(reward).filter(|reward| !reward.is_nan()))
    }

    pub fn messages(&self) -> Result<Vec<Value>> {
        let mut messages = self.turns()?;
        let has_system = messages.first().is_some_and(|it| it["role"] == "system");
        if !has_system && let Some(system) = self.filled("system") {
            messages.insert(0, message("system", &system));
        }
        Ok(messages)
    }

    pub fn tools(&self) -> Result<Vec<Value>> {
        let Some(tools) = self.filled("tools") else {
            return Ok(Vec::new());
        };
        let tools: Vec<Value> =
            serde_json::from_value(structured(tools)).context("`tools` must be a list")?;
        Ok(tools.into_iter().map(as_function).collect())
    }

    pub fn template_variables(&self) -> Result<Row> {
        let Some(variables) = self.filled("chat_template_kwargs") else {
            return Ok(Row::new());
        };
        let mut variables: Row = serde_json::from_value(structured(variables))
            .context("`chat_template_kwargs` must be an object")?;
        // Parquet gives every row the keys that any has.
        variables.retain(|_, value| !value.is_null());
        Ok(variables)
    }

    fn turns(&self) -> Result<Vec<Value>> {
        if let Some(list) = self.filled("messages").or(self.filled("conversations")) {
            return messages_in(&list)?.context("`messages` must be a list of messages");
        }
        let (mut messages, answer) = match (self.filled("prompt"), self.field("completion")) {
            (Some(prompt), Some(completion)) => (as_messages(&prompt, "user")?, completion),
            _ => match (self.filled("instruction"), self.field("output")) {
                (Some(instruction), Some(output)) => (self.alpaca_prompt(&instruction)?, output),
                _ => bail!(
                    "a row needs `messages`, or `prompt` and `completion`, or `instruction` and \
                     `output`, but it has only {}",
                    field_names(self.fields)
                ),
            },
        };
        for message in &mut messages {
            message["weight"] = 0.into();
        }
        if !is_blank(&answer) {
            messages.extend(as_messages(&answer, "assistant")?);
        }
        Ok(messages)
    }

    fn alpaca_prompt(&self, instruction: &Value) -> Result<Vec<Value>> {
        let mut messages = match self.filled("history") {
            Some(history) => read_history(&history).context("`history` must be a list of pairs")?,
            None => Vec::new(),
        };
        let mut question = as_text(instruction);
        if let Some(input) = self.filled("input") {
            question = format!("{question}\n\n{}", as_text(&input));
        }
        messages.push(message("user", &question.into()));
        Ok(messages)
    }

    fn field(&self, ours: &str) -> Option<Value> {
        lookup(
            self.fields,
            self.names.get(ours).map_or(ours, String::as_str),
        )
    }

    fn filled(&self, ours: &str) -> Option<Value> {
        self.field(ours).filter(|value| !is_blank(value))
    }
}

/// A table holds lists, objects and numbers as text.
fn structured(value: Value) -> Value {
    let parsed = value
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok());
    parsed.unwrap_or(value)
}

fn as_text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

/// Whatever holds no messages is the text of one message of `role`.
fn as_messages(value: &Value, role: &str) -> Result<Vec<Value>> {
    let messages = messages_in(value)?;
    Ok(messages.unwrap_or_else(|| vec![message(role, &as_text(value).into())]))
}

/// Reads one message or a list of them, or JSON text that holds a list.
fn messages_in(value: &Value) -> Result<Option<Vec<Value>>> {
    let is_message = |item: &Value| item["role"].is_string() || item["from"].is_string();
    let parsed = value.as_str().and_then(parse_json_text);
    let items = match (value, &parsed) {
        (Value::Array(items), _) => items.clone(),
        (Value::String(_), Some(Value::Array(items))) if items.iter().any(is_message) => {
            items.clone()
        }
        (Value::Object(_), _) if value["role"].is_string() => vec![value.clone()],
        _ => return read_messages(value),
    };
    let mut messages = Vec::new();
    for (index, item) in items.into_iter().enumerate() {
        messages.push(respell(structured(item)).with_context(|| format!("message {index}"))?);
    }
    read_messages(&messages.into())
}

/// Gives a message's fields the names and the types that they have in Chat Completions.
fn respell(mut written: Value) -> Result<Value> {
    ensure!(written.is_object(), "it must be an object with a `role`");
    for (theirs, ours) in [("value", "content"), ("thinking", "reasoning_content")] {
        if written[ours].is_null() {
            written[ours] = written[theirs].take();
        }
    }
    if written["content"].is_number() {
        written["content"] = written["content"].to_string().into();
    }

    // ShareGPT has speakers of its own for calls and their results.
    match written["role"].as_str().or(written["from"].as_str()) {
        Some("function_call") => {
            written["role"] = "assistant".into();
            written["tool_calls"] = written["content"].take();
        }
        Some("observation" | "tool") => written["role"] = "tool".into(),
        _ => {}
    }
    let calls = match structured(written["tool_calls"].take()) {
        Value::Array(calls) => calls,
        call @ Value::Object(_) => vec![call],
        other if is_blank(&other) => return Ok(written),
        _ => bail!("its tool calls must be a list of objects"),
    };
    written["tool_calls"] = calls.into_iter().map(as_function).collect();
    Ok(written)
}

/// Datasets often leave out the object around a tool's or a call's function.
fn as_function(written: Value) -> Value {
    let written = structured(written);
    if !written["name"].is_string() || written["function"].is_object() {
        return written;
    }
    let mut function = written;
    let mut outer = json!({"type": "function"});
    if let Some(fields) = function.as_object_mut() {
        fields.shift_remove("type");
        if let Some(id) = fields.shift_remove("id") {
            outer["id"] = id;
        }
    }
    outer["function"] = function;
    outer
}
