//! Turns what a recorded choice has gained into deltas, so that a client gets just what is stored.

use serde_json::{Map, Value};

use crate::call::Choice;
use crate::reply::{Delta, Ending, Part, ToolCall};

/// How much of a choice's message has been sent.
#[derive(Clone, Default)]
pub(super) struct ChoiceCursor {
    sent_reasoning: Sent,
    sent_text: Sent,
}

/// Bytes sent of a kind of text, under each of the two names that servers have for it.
type Sent = [usize; 2];

impl ChoiceCursor {
    /// The text that is new since the last delta.
    pub fn delta(&mut self, index: usize, choice: &Choice) -> Delta {
        let message = &choice.message;
        let mut parts = Vec::new();
        if let Some(text) = unsent(
            message,
            ["reasoning_content", "reasoning"],
            &mut self.sent_reasoning,
        ) {
            parts.push(Part::Reasoning(text));
        }
        if let Some(text) = unsent(message, ["content", "refusal"], &mut self.sent_text) {
            parts.push(Part::Text(text));
        }
        Delta {
            choice: index,
            parts,
            ..Delta::default()
        }
    }

    /// The rest of the text, the tool calls and the ending. Calls wait until now because a worker
    /// may interleave their pieces.
    pub fn last_delta(&mut self, index: usize, choice: &Choice) -> Delta {
        let mut delta = self.delta(index, choice);
        if let Some(Value::Array(calls)) = choice.message.get("tool_calls") {
            for (position, call) in calls.iter().enumerate() {
                delta.parts.push(Part::ToolCall(tool_call(position, call)));
            }
        }
        delta.ending = Some(Ending {
            finish_reason: choice.finish_reason.clone(),
            matched_stop: choice.matched_stop.clone(),
        });
        delta
    }
}

/// Some servers send the same text under both names, so only the first that has grown counts.
fn unsent(message: &Map<String, Value>, names: [&str; 2], sent: &mut Sent) -> Option<String> {
    let mut found = None;
    for (name, sent) in names.into_iter().zip(sent) {
        let Some(Value::String(text)) = message.get(name) else {
            continue;
        };
        let new = text.get(*sent..).unwrap_or_default();
        *sent = text.len();
        if found.is_none() && !new.is_empty() {
            found = Some(new.to_owned());
        }
    }
    found
}

fn tool_call(position: usize, call: &Value) -> ToolCall {
    let function = &call["function"];
    ToolCall {
        id: match call["id"].as_str() {
            Some(id) => id.into(),
            None => format!("call_{position}"),
        },
        name: function["name"].as_str().unwrap_or_default().into(),
        arguments: function["arguments"].as_str().unwrap_or("{}").into(),
        is_custom: false,
    }
}
