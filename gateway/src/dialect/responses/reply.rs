//! Replies in the form of OpenAI's Responses API. SDKs index into earlier events, so none is
//! left out.

use serde_json::{Value, json};

use super::tools::{Kind, Toolbox};
use crate::chat::custom_tool;
use crate::dialect::blocks::{Block, BlockFormat, BlockKind};
use crate::error::ApiError;
use crate::reply::Ending;
use crate::trace::TokenCounts;
use crate::wire::fields::Fields;
use crate::wire::sse::push_named;
use rllm_common::clock::unix_now;

/// The settings that a response repeats from its request.
const REPEATED: [&str; 11] = [
    "instructions",
    "metadata",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "max_output_tokens",
    "previous_response_id",
    "reasoning",
    "text",
];

pub(super) struct ResponsesFormat {
    pub tools: Toolbox,
    trace_id: String,
    /// The response object without its `output`.
    response: Value,
    /// The items that are done. The one that is open has the next index.
    output: Vec<Value>,
    sequence_number: usize,
}

impl ResponsesFormat {
    pub fn new(request: &Fields) -> Self {
        let mut response = json!({
            "object": "response",
            "created_at": unix_now() as u64,
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "instructions": null,
            "metadata": {},
            "temperature": 1.0,
            "top_p": 1.0,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": true,
        });
        for name in REPEATED {
            let value = request.get(name);
            if !value.is_null() {
                response[name] = value.clone();
            }
        }
        Self {
            tools: Toolbox::default(),
            trace_id: String::new(),
            response,
            output: Vec::new(),
            sequence_number: 0,
        }
    }

    fn push(&mut self, out: &mut Vec<u8>, kind: &str, mut fields: Value) {
        fields["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        push_named(out, &format!("response.{kind}"), fields);
    }

    /// An event about the item that is open.
    fn push_within(&mut self, out: &mut Vec<u8>, kind: &str, item: &BlockKind, mut fields: Value) {
        fields["item_id"] = self.item_id(item).into();
        fields["output_index"] = self.output.len().into();
        if !matches!(item, BlockKind::ToolCall { .. }) {
            fields["content_index"] = 0.into();
        }
        self.push(out, kind, fields);
    }

    fn push_response(&mut self, out: &mut Vec<u8>, kind: &str) -> Value {
        let mut response = self.response.clone();
        response["output"] = json!(self.output);
        self.push(out, kind, json!({"response": response}));
        response
    }

    /// An id holds its trace's id and its place among the items of its kind, so that a later
    /// request can refer to the item.
    fn item_id(&self, kind: &BlockKind) -> String {
        let start = match kind {
            BlockKind::Reasoning => format!("rs_{}_", self.trace_id),
            BlockKind::Text => format!("msg_{}_", self.trace_id),
            BlockKind::ToolCall { .. } => format!("fc_{}_", self.trace_id),
        };
        let earlier = self
            .output
            .iter()
            .filter(|item| item["id"].as_str().is_some_and(|id| id.starts_with(&start)))
            .count();
        format!("{start}{earlier}")
    }

    /// `text` is `None` while the item is being written.
    fn item(&self, kind: &BlockKind, text: Option<&str>) -> Value {
        let content = Vec::from_iter(text.and_then(|text| part(kind, text)));
        let mut item = match kind {
            BlockKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            BlockKind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            BlockKind::ToolCall { id, name } => self.tools.call_item(name, id, text.unwrap_or("")),
        };
        let status = if text.is_some() {
            "completed"
        } else {
            "in_progress"
        };
        item["id"] = self.item_id(kind).into();
        item["status"] = status.into();
        item
    }
}

fn part(kind: &BlockKind, text: &str) -> Option<Value> {
    match kind {
        BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        BlockKind::Text => {
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
        }
        BlockKind::ToolCall { .. } => None,
    }
}

impl BlockFormat for ResponsesFormat {
    fn name_reply(&mut self, trace_id: &str) -> String {
        let id = format!("resp_{trace_id}");
        self.trace_id = trace_id.into();
        self.response["id"] = json!(id);
        id
    }

    fn start_reply(&mut self, model: &str, out: &mut Vec<u8>) {
        self.response["model"] = model.into();
        self.push_response(out, "created");
        self.push_response(out, "in_progress");
    }

    fn open_block(&mut self, kind: &BlockKind, out: &mut Vec<u8>) {
        self.push(
            out,
            "output_item.added",
            json!({"output_index": self.output.len(), "item": self.item(kind, None)}),
        );
        if let Some(part) = part(kind, "") {
            self.push_within(out, "content_part.added", kind, json!({"part": part}));
        }
    }

    fn grow_block(&mut self, kind: &BlockKind, text: &str, out: &mut Vec<u8>) {
        let (event, fields) = match kind {
            BlockKind::Reasoning => ("reasoning_text.delta", json!({"delta": text})),
            BlockKind::Text => ("output_text.delta", json!({"delta": text, "logprobs": []})),
            BlockKind::ToolCall { name, .. } => match self.tools.kind_of(name) {
                Kind::Function => ("function_call_arguments.delta", json!({"delta": text})),
                Kind::Custom => {
                    let input = custom_tool::input(text);
                    ("custom_tool_call_input.delta", json!({"delta": input}))
                }
                // The item that is done holds all of such a call.
                Kind::Shell | Kind::LocalShell | Kind::ApplyPatch => return,
            },
        };
        self.push_within(out, event, kind, fields);
    }

    fn close_block(&mut self, Block { kind, text }: Block, out: &mut Vec<u8>) {
        let item = self.item(&kind, Some(&text));
        let done = match &kind {
            BlockKind::Reasoning => Some(("reasoning_text.done", json!({"text": text}))),
            BlockKind::Text => Some(("output_text.done", json!({"text": text, "logprobs": []}))),
            BlockKind::ToolCall { name, .. } => match self.tools.kind_of(name) {
                Kind::Function => {
                    let fields = json!({"arguments": text, "name": item["name"]});
                    Some(("function_call_arguments.done", fields))
                }
                Kind::Custom => Some((
                    "custom_tool_call_input.done",
                    json!({"input": item["input"]}),
                )),
                Kind::Shell | Kind::LocalShell | Kind::ApplyPatch => None,
            },
        };
        if let Some((event, fields)) = done {
            self.push_within(out, event, &kind, fields);
        }
        if let Some(part) = part(&kind, &text) {
            self.push_within(out, "content_part.done", &kind, json!({"part": part}));
        }
        self.push(
            out,
            "output_item.done",
            json!({"output_index": self.output.len(), "item": item}),
        );
        self.output.push(item);
    }

    fn end_reply(&mut self, ending: &Ending, usage: TokenCounts, out: &mut Vec<u8>) -> Value {
        let cut_by = match ending.finish_reason.as_deref().unwrap_or_default() {
            "length" => Some("max_output_tokens"),
            "content_filter" => Some("content_filter"),
            _ => None,
        };
        let status = if cut_by.is_some() {
            "incomplete"
        } else {
            "completed"
        };
        self.response["status"] = status.into();
        self.response["incomplete_details"] = json!(cut_by.map(|reason| json!({"reason": reason})));
        self.response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt.saturating_add(usage.completion),
        });
        self.push_response(out, status)
    }

    fn fail_reply(&mut self, error: &ApiError, out: &mut Vec<u8>) {
        let code = if error.is_context_overflow() {
            error.code
        } else {
            "server_error"
        };
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": code, "message": error.message});
        self.push_response(out, "failed");
    }
}
