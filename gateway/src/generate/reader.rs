//! Reads one choice token by token into its record, and says what each token adds for the client.

use serde_json::Value;

use super::request::Request;
use super::stop::StopStrings;
use crate::call::Choice;
use crate::chat::{Detokenizer, Vocabulary};
use crate::error::ApiError;
use crate::sampler::{Finish, SampledToken};

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    Text(String),
}

pub(super) struct Reader {
    detokenizer: Detokenizer,
    stop: StopStrings,
}

impl Reader {
    pub fn new(request: &Request) -> Self {
        Self { detokenizer: Detokenizer::default(), stop: StopStrings::new(request.stop.clone()) }
    }

    pub fn push(
        &mut self,
        words: &Vocabulary,
        token: SampledToken,
        choice: &mut Choice,
    ) -> Result<Vec<Piece>, ApiError> {
        if choice.completion_ids.is_empty() {
            choice.message.extend([("role".into(), "assistant".into()), ("content".into(), "".into())]);
        }
        choice.completion_ids.push(token.id);
        choice.logprobs.push(token.logprob);
        let mut text = String::new();
        if token.finish != Some(Finish::Stop) {
            text = self.detokenizer.push(words, token.id)?;
        }
        if token.finish.is_some() {
            text += &self.detokenizer.pending(words)?;
        }
        text = self.stop.push(&text);
        if let Some(finish) = self.stop.found.as_ref().map(|_| Finish::Stop).or(token.finish) {
            text += &self.stop.finish();
            choice.finish_reason = Some(if finish == Finish::Stop { "stop" } else { "length" }.into());
        }
        if let Some(Value::String(content)) = choice.message.get_mut("content") {
            content.push_str(&text);
        }
        Ok(Vec::from_iter((!text.is_empty()).then_some(Piece::Text(text))))
    }
}
