//! Builds Chat Completions messages and tools from the items or blocks of another dialect.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::chat::{ChatMessage, ChatToolCall, Content, ContentPart};
use crate::error::ApiError;
use crate::wire::fields::Fields;

#[derive(Default)]
pub(super) struct Transcript {
    pub messages: Vec<ChatMessage>,
}

impl Transcript {
    pub fn push(&mut self, role: &str, parts: Vec<ContentPart>) {
        let content = Content::from_parts(parts);
        match role {
            "system" | "developer" => self.push_system(content),
            _ => self.push_content(role, content),
        }
    }

    /// Many templates take one system message, at the start. So opening ones are joined, and
    /// later ones become the user's.
    fn push_system(&mut self, content: Content) {
        if self.messages.is_empty() {
            self.push_content("system", content);
        } else if let [only] = &mut self.messages[..]
            && only.role == "system"
            && let Some(Content::Text(known)) = &mut only.content
            && let Content::Text(more) = &content
        {
            known.push_str("\n\n");
            known.push_str(more);
        } else {
            self.push_content("user", content);
        }
    }

    fn push_content(&mut self, role: &str, content: Content) {
        self.messages.push(ChatMessage {
            role: role.into(),
            content: Some(content),
            ..ChatMessage::default()
        });
    }

    /// The assistant's turn that is being collected, which is begun if there is none. Its
    /// reasoning, text and calls come as separate items.
    pub fn assistant(&mut self) -> &mut ChatMessage {
        if self
            .messages
            .last()
            .is_none_or(|last| last.role != "assistant")
        {
            self.messages.push(ChatMessage {
                role: "assistant".into(),
                ..ChatMessage::default()
            });
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    pub fn push_assistant_text(&mut self, text: &str) {
        match &mut self.assistant().content {
            Some(Content::Text(known)) => known.push_str(text),
            unset => *unset = Some(Content::Text(text.into())),
        }
    }

    pub fn push_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            let known = self.assistant().reasoning_content.get_or_insert_default();
            known.push_str(text);
        }
    }

    pub fn push_tool_call(&mut self, id: &Value, name: &str, arguments: Value) {
        let call = ChatToolCall::new(id.clone(), name, arguments);
        self.assistant()
            .tool_calls
            .get_or_insert_default()
            .push(call);
    }

    pub fn push_tool_result(&mut self, call_id: &Value, parts: Vec<ContentPart>) {
        self.messages.push(ChatMessage {
            role: "tool".into(),
            tool_call_id: Some(call_id.clone()),
            content: Some(Content::from_parts(parts)),
            ..ChatMessage::default()
        });
    }
}

/// Says that the last message is to be continued, in the words of vLLM and SGLang.
pub(super) fn mark_prefill(fields: &mut Fields) {
    fields.set("continue_final_message", true.into());
    fields.set("add_generation_prompt", false.into());
}

/// Content as a list of parts, whether it was written as a list, as one part or as plain text.
pub(super) fn parts_of(content: &Value) -> Cow<'_, [Value]> {
    match content {
        Value::Null => Cow::Borrowed(&[]),
        Value::Array(parts) => Cow::Borrowed(parts),
        Value::String(text) => Cow::Owned(vec![json!({"type": "text", "text": text})]),
        part => Cow::Borrowed(std::slice::from_ref(part)),
    }
}

pub(super) fn text_part(text: &Value) -> Result<ContentPart, ApiError> {
    match text.as_str() {
        Some(text) => Ok(ContentPart::text(text)),
        None => Err(ApiError::invalid("a text part has no text")),
    }
}

/// A tool as Chat Completions defines one. Its `description` and `strict` come from `tool`.
pub(super) fn function_tool(name: &str, tool: &Value, parameters: &Value) -> Value {
    let mut function = Fields::default();
    function.set("name", name.into());
    function.set("description", tool["description"].clone());
    function.set("parameters", parameters.clone());
    function.set("strict", tool["strict"].clone());
    let mut definition = json!({"type": "function"});
    definition["function"] = function.0.into();
    definition
}

pub(super) fn unsupported(what: &str, kind: &Value) -> ApiError {
    ApiError::unsupported(format!("{what} of type {kind} is not supported"))
}
