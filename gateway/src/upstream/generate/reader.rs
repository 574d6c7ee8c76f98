//! Reads one choice into its record, token by token: text, stop strings, thinking and tool calls.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::prompt::Prompt;
use super::request::{Input, Request, ToolChoice};
use crate::call::{Choice, MISSING_LOGPROB};
use crate::chat::conversation::Message;
use crate::chat::{ChatTokenizer, Detokenizer, Vocabulary};
use crate::error::ApiError;
use crate::markup::{Call, Parser, Piece, Tools};
use crate::sampler::{Finish, SampledToken};
use crate::trace::History;

#[derive(Clone)]
pub(super) struct Reader {
    detokenizer: Detokenizer,
    parser: Parser,
    /// The start of a forced call, which is read just before the first token.
    lead: String,
    /// What the client has written of the answer itself.
    prefill: String,
    /// How many bytes of that stand before what may begin a call.
    prefill_before_call: usize,
    /// The hash of the conversation that this choice answers.
    history: Option<History>,
}

impl Reader {
    pub fn new(
        request: &Request,
        prompt: &Prompt,
        tokenizer: &ChatTokenizer,
    ) -> Result<Self, ApiError> {
        let stop = request.stop.clone();
        let mut parser = match &request.input {
            Input::Chat(conversation) => {
                let may_call =
                    !conversation.tools.is_empty() && request.tool_choice != ToolChoice::None;
                let tools = may_call.then(|| Tools {
                    definitions: conversation.tools.clone(),
                    parallel: request.parallel_tool_calls,
                });
                let format = Arc::clone(tokenizer.reply_format());
                Parser::new(format, prompt.start, tools, stop)
            }
            Input::Text(_) | Input::Ids(_) => Parser::plain(stop),
        };
        let mut detokenizer = Detokenizer::default();
        if prompt.prefill.is_some() || !prompt.lead.is_empty() {
            detokenizer = Detokenizer::after(&tokenizer.vocabulary, &prompt.ids)?;
        }
        let prefill = prompt.prefill.clone().unwrap_or_default();
        let prefill_before_call = parser.prime(&prefill).len();
        Ok(Self {
            detokenizer,
            parser,
            lead: prompt.lead.clone(),
            prefill,
            prefill_before_call,
            history: prompt.history,
        })
    }

    pub fn push(
        &mut self,
        vocabulary: &Vocabulary,
        token: SampledToken,
        choice: &mut Choice,
    ) -> Result<(), ApiError> {
        if choice.completion_ids.is_empty() {
            choice.message.insert("role".into(), "assistant".into());
            choice.message.insert("content".into(), "".into());
            add_pieces(choice, self.parser.push(&self.lead));
        }
        choice.completion_ids.push(token.id);
        choice.logprobs.push(if token.logprob.is_finite() {
            token.logprob
        } else {
            MISSING_LOGPROB
        });

        let text = self.text_of(vocabulary, token)?;
        add_pieces(choice, self.parser.push(&text));
        if token.finish.is_none() && self.parser.matched_stop().is_none() {
            return Ok(());
        }
        add_pieces(choice, self.parser.finish());
        let is_cut = token.finish == Some(Finish::Length) && self.parser.matched_stop().is_none();
        self.end(choice, is_cut)
    }

    /// A stop token has no text. It brings out an unfinished character, as any other markup does.
    fn text_of(
        &mut self,
        vocabulary: &Vocabulary,
        token: SampledToken,
    ) -> Result<String, ApiError> {
        let mut text = String::new();
        if token.finish != Some(Finish::Stop) {
            match vocabulary.symbol(token.id) {
                Some(symbol) if self.parser.reads(symbol) => {
                    text = self.detokenizer.flush(vocabulary)?;
                    text.push(symbol);
                }
                _ => text = self.detokenizer.push(vocabulary, token.id)?,
            }
        }
        if token.finish.is_some() {
            text += &self.detokenizer.flush(vocabulary)?;
        }
        Ok(text)
    }

    fn end(&mut self, choice: &mut Choice, is_cut: bool) -> Result<(), ApiError> {
        let has_calls = choice.message.contains_key("tool_calls");
        if has_calls && choice.message["content"] == "" {
            choice.message["content"] = Value::Null;
        }
        let reason = if is_cut {
            "length"
        } else if has_calls {
            "tool_calls"
        } else {
            "stop"
        };
        choice.finish_reason = Some(reason.into());
        choice.matched_stop = self.parser.matched_stop().map(String::from);
        if choice.untrainable.is_none() {
            choice.untrainable = choice.logprob_fault();
        }
        // The client sends its prefill and the reply back as one message.
        let mut reply = Message::parse(&choice.message.clone().into())?;
        if has_calls {
            self.prefill.truncate(self.prefill_before_call);
        }
        reply.content.insert_str(0, &self.prefill);
        choice.history = self.history.map(|history| history.then(&reply));
        Ok(())
    }
}

fn add_pieces(choice: &mut Choice, pieces: Vec<Piece>) {
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => append(&mut choice.message, "reasoning_content", &text),
            Piece::Text(text) => append(&mut choice.message, "content", &text),
            Piece::Calls(calls) => set_tool_calls(choice, calls),
        }
    }
}

fn append(message: &mut Map<String, Value>, key: &str, text: &str) {
    match message.get_mut(key) {
        Some(Value::String(known)) => known.push_str(text),
        _ => {
            message.insert(key.into(), text.into());
        }
    }
}

fn set_tool_calls(choice: &mut Choice, calls: Vec<Call>) {
    // The ids come from the tokens, so that a seeded request gives the same message each time.
    let tokens = choice.prompt_ids.iter().chain(&choice.completion_ids);
    let bytes: Vec<u8> = tokens.flat_map(|id| id.to_le_bytes()).collect();
    let hash = xxhash_rust::xxh3::xxh3_64(&bytes);

    let mut encoded = Vec::new();
    for (index, call) in calls.into_iter().enumerate() {
        encoded.push(json!({
            "id": format!("call_{hash:016x}{index}"),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }));
    }
    choice.message.insert("tool_calls".into(), encoded.into());
}
