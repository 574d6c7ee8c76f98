//! A conversation in the one form that is rendered, however the client shaped it.

use serde_json::{Map, Value, json};

use crate::error::ApiError;

#[derive(Debug, Clone, Default)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// The request's `chat_template_kwargs`.
    pub template_variables: Map<String, Value>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Message {
    pub role: Role,
    pub content: String,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
        }
    }
}

impl Message {
    /// Reads a Chat Completions message.
    pub fn parse(message: &Value) -> Result<Self, ApiError> {
        let role = match message["role"].as_str() {
            // Templates drop or refuse `developer`.
            Some("system" | "developer") => Role::System,
            Some("user") => Role::User,
            Some("assistant") if message["tool_calls"][0].is_null() => Role::Assistant,
            Some("assistant" | "tool") => return Err(ApiError::unsupported("tool calls are not supported")),
            _ => return Err(ApiError::invalid("its `role` must be system, developer, user, assistant or tool")),
        };
        Ok(Self { role, content: text_of(&message["content"])? })
    }

    pub fn to_template(&self) -> Value {
        json!({"role": self.role.name(), "content": self.content})
    }
}

fn text_of(content: &Value) -> Result<String, ApiError> {
    let part_text = |part: &Value| match (part["type"].as_str(), part) {
        (_, Value::String(text)) => Ok(text.clone()),
        (Some(kind @ ("text" | "refusal")), _) if let Some(text) = part[kind].as_str() => Ok(text.to_owned()),
        (Some("text") | None, _) => Err(ApiError::invalid("a part of its `content` has no text")),
        (Some(kind), _) => {
            Err(ApiError::unsupported(format!("this model takes text only, and it has a part of type `{kind}`")))
        }
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => Ok(parts.iter().map(part_text).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err(ApiError::invalid("its `content` must be text or a list of parts")),
    }
}
