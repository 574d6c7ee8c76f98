//! A conversation in the one form that is rendered, however the client shaped it.

use serde_json::{Map, Value};

use super::custom_tool;
use super::request::{ChatMessage, Content};
use crate::error::ApiError;
use crate::wire::json;

#[derive(Debug, Clone, Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// Function tools, as Chat Completions has them.
    pub tools: Vec<Value>,
    /// The request's `chat_template_kwargs`.
    pub template_variables: Map<String, Value>,
    /// Whether the last message is the start of the reply, and so is left open.
    pub ends_in_prefill: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    /// `name` and `tool_call_id`, which a few templates show.
    pub labels: Map<String, Value>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ToolCall {
    pub id: Value,
    pub name: String,
    /// An object, or the text as it came if that is not one.
    pub arguments: Value,
}

impl Role {
    fn parse(name: &str) -> Result<Self, ApiError> {
        match name {
            // Templates drop or refuse `developer`.
            "system" | "developer" => Ok(Self::System),
            "user" => Ok(Self::User),
            "assistant" => Ok(Self::Assistant),
            "tool" => Ok(Self::Tool),
            _ => Err(ApiError::invalid(
                "its `role` must be system, developer, user, assistant or tool",
            )),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl Message {
    pub fn new(role: Role, content: String) -> Self {
        Self {
            role,
            content,
            reasoning: String::new(),
            tool_calls: Vec::new(),
            labels: Map::new(),
        }
    }

    /// Reads a Chat Completions message.
    pub fn parse(message: &Value) -> Result<Self, ApiError> {
        let role = Role::parse(message["role"].as_str().unwrap_or_default())?;
        for field in ["function_call", "audio"] {
            if !message[field].is_null() {
                return Err(ApiError::unsupported(format!(
                    "its `{field}` is not supported"
                )));
            }
        }
        let mut parsed = Self::new(role, text_of(&message["content"])?);
        for field in ["reasoning_content", "reasoning"] {
            if parsed.reasoning.is_empty() {
                parsed.reasoning = message[field].as_str().unwrap_or_default().into();
            }
        }
        if let Value::Array(calls) = &message["tool_calls"] {
            for call in calls {
                parsed.tool_calls.push(ToolCall::parse(call)?);
            }
        }
        for field in ["name", "tool_call_id"] {
            if message[field].is_string() {
                parsed.labels.insert(field.into(), message[field].clone());
            }
        }
        Ok(parsed)
    }
}

impl TryFrom<ChatMessage> for Message {
    type Error = ApiError;

    fn try_from(chat: ChatMessage) -> Result<Self, ApiError> {
        if !chat.other.is_empty() {
            return Self::parse(&serde_json::json!(chat));
        }
        let role = Role::parse(&chat.role)?;
        let content = match chat.content {
            None => String::new(),
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => text_of(&parts.into())?,
        };
        let mut message = Self::new(role, content);
        message.reasoning = chat.reasoning_content.unwrap_or_default();
        for call in chat.tool_calls.unwrap_or_default() {
            message.tool_calls.push(ToolCall {
                id: call.id,
                name: call.function.name,
                arguments: parse_arguments(call.function.arguments),
            });
        }
        if let Some(id @ Value::String(_)) = chat.tool_call_id {
            message.labels.insert("tool_call_id".into(), id);
        }
        Ok(message)
    }
}

impl ToolCall {
    fn parse(call: &Value) -> Result<Self, ApiError> {
        if let Some(name) = call["custom"]["name"].as_str() {
            return Ok(Self {
                id: call["id"].clone(),
                name: name.into(),
                arguments: custom_tool::arguments(&call["custom"]["input"]),
            });
        }
        let function = &call["function"];
        let Some(name) = function["name"].as_str() else {
            return Err(ApiError::invalid("a tool call has no `function.name`"));
        };
        Ok(Self {
            id: call["id"].clone(),
            name: name.into(),
            arguments: parse_arguments(function["arguments"].clone()),
        })
    }
}

/// Templates want an object. Given its text, they encode it a second time or refuse it.
fn parse_arguments(arguments: Value) -> Value {
    match &arguments {
        Value::Null => Map::new().into(),
        Value::String(text) if text.trim().is_empty() => Map::new().into(),
        Value::String(text)
            if json::members(text.as_bytes()).is_ok()
                && let Ok(object) = serde_json::from_str(text) =>
        {
            object
        }
        _ => arguments,
    }
}

fn text_of(content: &Value) -> Result<String, ApiError> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: Vec<&str> = parts.iter().map(text_of_part).collect::<Result<_, _>>()?;
            Ok(texts.join("\n"))
        }
        _ => Err(ApiError::invalid(
            "its `content` must be text or a list of parts",
        )),
    }
}

fn text_of_part(part: &Value) -> Result<&str, ApiError> {
    if let Value::String(text) = part {
        return Ok(text);
    }
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) if let Some(text) = part[kind].as_str() => Ok(text),
        Some("text") | None => Err(ApiError::invalid("a part of its `content` has no text")),
        Some(kind) => Err(ApiError::unsupported(format!(
            "this model takes text only, and it has a part of type `{kind}`"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_that_a_body_could_not_hold_stay_text() {
        let text = Value::from(r#"{"a": {"$serde_json::private::RawValue": "[1]"}}"#);
        assert_eq!(parse_arguments(text.clone()), text);
        assert!(parse_arguments(r#"{"a": [1]}"#.into()).is_object());
    }
}
