//! Writes tools, calls and results as plain text, for a template that cannot show them.
//!
//! `docs/replies.md` shows the result.

use serde_json::{Value, json};

use crate::chat::conversation::{Message, Role};
use crate::chat::{Vocabulary, python_json};
use crate::markup::{Arguments, CallForm, Written};

/// Moves each message's calls to the end of its content.
pub(super) fn write_calls(messages: &mut [Message], form: &CallForm, vocabulary: &Vocabulary) {
    let form = form.with_texts(&mut |text| vocabulary.to_names(text));
    for message in messages {
        let calls = std::mem::take(&mut message.tool_calls);
        let mut written = Vec::new();
        for call in &calls {
            written.push(Written {
                name: &call.name,
                arguments: &call.arguments,
            });
        }
        if !written.is_empty() && !message.content.is_empty() {
            message.content.push('\n');
        }
        message.content += &form.write(&written, python_json::dumps);
    }
}

/// Turns each run of results into one message of the user's.
pub(super) fn write_results(messages: Vec<Message>) -> Vec<Message> {
    let mut plain: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for mut message in messages {
        let is_result = message.role == Role::Tool;
        if is_result {
            // A result gets no tags. Small models confuse a second pair of tags with the first,
            // and write it in their own turns.
            message = Message::new(Role::User, format!("Result: {}", message.content));
        }

        match plain.last_mut() {
            Some(results) if is_result && follows_result => {
                results.content.push('\n');
                results.content.push_str(&message.content);
            }
            _ => plain.push(message),
        }
        follows_result = is_result;
    }
    plain
}

/// Tells the model in the system message which tools it has, and how to call one.
pub(super) fn describe(
    messages: &mut Vec<Message>,
    tools: &[Value],
    form: Option<&CallForm>,
    vocabulary: &Vocabulary,
) {
    if tools.is_empty() {
        return;
    }
    let mut text = String::from("You can call these tools:");
    for tool in tools {
        text.push('\n');
        text += &python_json::dumps(&tool["function"]);
    }
    if let Some(form) = form {
        text += "\nTo call one, write:\n";
        text += vocabulary.to_names(&example(form)).trim();
    }

    match messages.first_mut() {
        Some(first) if first.role == Role::System => {
            first.content.push_str("\n\n");
            first.content.push_str(&text);
        }
        _ => messages.insert(0, Message::new(Role::System, text)),
    }
}

fn example(form: &CallForm) -> String {
    let call = Written {
        name: "NAME",
        arguments: &json!({"KEY": "VALUE"}),
    };
    match form.arguments {
        Arguments::Pairs(_) => form.write(&[call], python_json::dumps),
        _ => form.write(&[call], |_| "{...}".into()),
    }
}
