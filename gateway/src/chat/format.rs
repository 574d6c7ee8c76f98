//! What a chat template can express, and how a conversation is fitted to it.
//!
//! Templates silently drop what they do not know, such as tools or a second system message. So
//! such parts are rewritten into a form that the template does show.

mod learn;
mod probe;
mod text_tools;

use std::sync::Arc;

use serde_json::{Map, Value, json};

pub(super) use self::learn::TurnEnds;
use super::Vocabulary;
use super::conversation::{Message, Role, ToolCall};
use super::python_json;
use crate::markup::ReplyFormat;

/// What is known about a template. [`Format::probe`] finds it out.
pub(super) struct Format {
    pub reply: Arc<ReplyFormat>,
    pub turn_ends: TurnEnds,
    /// Whether the model is known to think.
    pub thinks: bool,
    /// Whether nothing says how this model calls a tool, so that it is taught our way.
    pub has_generic_tool_format: bool,
    /// Whether a prompt keeps its start when turns are added. It does not if, for example, the
    /// template moves the tools to the last user message.
    pub is_append_only: bool,
    /// It is `None` if the template leaves calls out.
    pub calls: Option<CallInput>,
    shows_tools: bool,
    shows_results: bool,
    system: SystemMessages,
    /// The field in which the template looks for a message's reasoning.
    reasoning_field: &'static str,
}

/// Where a template shows system messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SystemMessages {
    Anywhere,
    FirstOnly,
    Nowhere,
}

/// How a template wants to be given a message with tool calls.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct CallInput {
    /// It takes the arguments as JSON text, and not as an object.
    arguments_as_text: bool,
    /// It shows calls only if the message's `content` is null.
    null_content: bool,
    ids: CallIds,
    one_call_a_turn: bool,
    /// It refuses a message that has reasoning, content and calls together.
    refuses_content_with_reasoning: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum CallIds {
    #[default]
    Any,
    /// Mistral's older templates refuse any other length.
    NineCharacters,
    /// Kimi's templates show a tool's name only through an id such as `functions.add:0`.
    Named,
}

/// The `messages` and `tools` variables of a template.
pub(super) struct TemplateInput {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
}

impl Format {
    /// Rewrites a conversation so that the template shows all of it.
    pub fn adapt(
        &self,
        mut messages: Vec<Message>,
        mut tools: Vec<Value>,
        vocabulary: &Vocabulary,
    ) -> TemplateInput {
        let form = self.reply.written_calls();
        match (self.calls, form) {
            (Some(input), _) => messages = input.fit(messages),
            (None, Some(form)) => text_tools::write_calls(&mut messages, form, vocabulary),
            (None, None) => {}
        }
        if !self.shows_results {
            messages = text_tools::write_results(messages);
        }
        if !self.shows_tools {
            text_tools::describe(&mut messages, &tools, form, vocabulary);
            tools.clear();
        }

        let messages = self.fit_system_messages(messages).into_iter();
        TemplateInput {
            messages: messages.map(|message| self.to_json(message)).collect(),
            tools,
        }
    }

    fn fit_system_messages(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut fitted: Vec<Message> = Vec::new();
        for mut message in messages {
            if message.role == Role::System && !self.shows_system_message_after(&fitted) {
                message.role = Role::User;
            }
            if let Some(last) = fitted.last_mut()
                && last.role == message.role
                && self.merges_consecutive(message.role)
            {
                last.content.push_str("\n\n");
                last.content.push_str(&message.content);
            } else {
                fitted.push(message);
            }
        }
        fitted
    }

    fn shows_system_message_after(&self, earlier: &[Message]) -> bool {
        match self.system {
            SystemMessages::Anywhere => true,
            SystemMessages::FirstOnly => earlier.iter().all(|message| message.role == Role::System),
            SystemMessages::Nowhere => false,
        }
    }

    /// Whether two messages of `role` in a row must become one. Templates that are strict about
    /// system messages also want roles to alternate.
    fn merges_consecutive(&self, role: Role) -> bool {
        match self.system {
            SystemMessages::Anywhere => false,
            SystemMessages::FirstOnly => role == Role::System,
            SystemMessages::Nowhere => role == Role::User,
        }
    }

    fn to_json(&self, message: Message) -> Value {
        let input = self.calls.unwrap_or_default();
        let mut fields = Map::new();
        fields.insert("role".into(), message.role.name().into());
        fields.insert("content".into(), message.content.into());
        fields.extend(message.labels);
        if !message.reasoning.is_empty() {
            fields.insert(self.reasoning_field.into(), message.reasoning.into());
        }
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.into_iter();
            let calls = calls.map(|call| input.to_json(call)).collect();
            fields.insert("tool_calls".into(), calls);
            if input.null_content {
                fields.insert("content".into(), Value::Null);
            }
        }
        fields.into()
    }
}

impl CallInput {
    fn fit(self, mut messages: Vec<Message>) -> Vec<Message> {
        self.ids.rewrite(&mut messages);
        let mut fitted = Vec::with_capacity(messages.len());
        for mut message in messages {
            if message.tool_calls.is_empty() {
                fitted.push(message);
                continue;
            }
            if self.null_content && !message.content.is_empty() {
                let text = std::mem::take(&mut message.content);
                fitted.push(Message::new(message.role, text));
            }
            if self.refuses_content_with_reasoning
                && !message.content.is_empty()
                && !message.reasoning.is_empty()
            {
                message.reasoning += "\n\n";
                message.reasoning += &std::mem::take(&mut message.content);
            }

            // The text goes with the first call, and is not repeated.
            let role = message.role;
            let mut later_calls = Vec::new();
            if self.one_call_a_turn {
                later_calls = message.tool_calls.split_off(1);
            }
            fitted.push(message);
            for call in later_calls {
                fitted.push(Message {
                    tool_calls: vec![call],
                    ..Message::new(role, String::new())
                });
            }
        }
        fitted
    }

    fn to_json(self, call: ToolCall) -> Value {
        // Templates iterate over the arguments, so even ones that did not parse must be an object.
        let mut arguments = call.arguments;
        if !arguments.is_object() {
            arguments = json!({"arguments": arguments});
        }
        if self.arguments_as_text {
            arguments = python_json::dumps(&arguments).into();
        }
        json!({
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        })
    }
}

impl CallIds {
    /// Gives each call an id that the template takes, and its result the same one.
    fn rewrite(self, messages: &mut [Message]) {
        let mut new_ids = Map::new();
        for message in messages {
            for (index, call) in message.tool_calls.iter_mut().enumerate() {
                let given = call.id.as_str().unwrap_or_default().to_owned();
                call.id = match self {
                    Self::Any => return,
                    Self::NineCharacters if given.len() == 9 => continue,
                    Self::NineCharacters => {
                        let hash = xxhash_rust::xxh3::xxh3_64(given.as_bytes());
                        format!("{:09x}", hash >> 28).into()
                    }
                    Self::Named => format!("functions.{}:{index}", call.name).into(),
                };
                new_ids.insert(given, call.id.clone());
            }
            if let Some(id) = message.labels.get_mut("tool_call_id")
                && let Some(new_id) = id.as_str().and_then(|given| new_ids.get(given))
            {
                *id = new_id.clone();
            }
        }
    }
}
