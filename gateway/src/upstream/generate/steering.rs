//! Holds a reply to the schema or the tool call that its request asks for.
//!
//! A sampler that takes grammars is made to keep to them. For any other, the prompt shows the
//! schema or begins the call, and the model writes the rest freely.

use serde_json::Value;

use super::Policy;
use super::grammar::{self, Grammar};
use super::request::{Input, Request, ToolChoice};
use crate::chat::print_json;
use crate::error::ApiError;
use crate::markup::{ReplyFormat, Slot, Start};
use crate::trace::SteeredBy;

/// What one request asks of its reply, and how that is brought about.
pub(super) struct Steering<'a> {
    /// It is `None` if the reply may be anything.
    pub way: Option<SteeredBy>,
    request: &'a Request,
    policy: &'a Policy,
    /// The tools that may be called.
    functions: Vec<&'a Value>,
}

impl<'a> Steering<'a> {
    pub fn new(request: &'a Request, policy: &'a Policy) -> Self {
        let mut functions = Vec::new();
        if let Input::Chat(conversation) = &request.input {
            functions.extend(conversation.tools.iter().map(|tool| &tool["function"]));
        }
        functions.retain(|function| match &request.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Named(name) => function["name"] == *name,
            ToolChoice::Auto | ToolChoice::Required => true,
        });
        let way = if !request.tool_choice.must_call() && request.schema.is_none() {
            None
        } else if policy.sampler.takes_grammars() {
            Some(SteeredBy::Grammar)
        } else {
            Some(SteeredBy::Prompt)
        };
        Self {
            way,
            request,
            policy,
            functions,
        }
    }

    pub fn check_allows_prefill(&self) -> Result<(), ApiError> {
        if self.way.is_none() {
            return Ok(());
        }
        Err(ApiError::unsupported(
            "a last message of the assistant's is continued, which cannot be combined with a \
             `response_format` or a `tool_choice` that forces a call",
        ))
    }

    pub fn grammar(&self, start: Start) -> Option<Grammar> {
        let tokenizer = &self.policy.tokenizer;
        let write = || grammar::write(self.request, &self.functions, tokenizer, start);
        (self.way == Some(SteeredBy::Grammar)).then(write)
    }

    /// What is added to the last message.
    pub fn note(&self) -> Option<String> {
        if self.way != Some(SteeredBy::Prompt) || self.request.tool_choice.must_call() {
            return None;
        }
        let schema = print_json(self.request.schema.as_ref()?);
        let when = if self.functions.is_empty() {
            "Reply"
        } else {
            "Unless you call a tool, reply"
        };
        Some(format!(
            "\n\n{when} only with JSON that fits this schema:\n{schema}"
        ))
    }

    /// The start of a forced call, as far as the model has no choice in it.
    pub fn lead(&self, format: &ReplyFormat, start: Start) -> String {
        let mut lead = String::new();
        if self.way != Some(SteeredBy::Prompt) || !self.request.tool_choice.must_call() {
            return lead;
        }
        if let Start::Reasoning(index) = start {
            lead += &format.reasoning[index].closing;
        }
        for slot in format
            .written_calls()
            .iter()
            .flat_map(|form| &form.first.slots)
        {
            match (slot, &self.functions[..]) {
                (Slot::Fixed(text), _) => lead += text,
                (Slot::Name, [only]) => lead += only["name"].as_str().unwrap_or_default(),
                (Slot::Name | Slot::Any, _) => break,
            }
        }
        // Tokenizers put a space at the start of the next token.
        lead.trim_end_matches(' ').into()
    }
}
