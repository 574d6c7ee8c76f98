//! Turns sampled ids into text as they come, in whole characters.
//!
//! The `tokenizers` crate's `DecodeStream` does not fit: it borrows its tokenizer, hides a
//! different set of tokens, and cannot give up what it holds back when a reply ends.

use super::Vocabulary;
use crate::error::ApiError;

/// Decodes one reply, a token at a time.
#[derive(Clone, Default)]
pub(crate) struct Detokenizer {
    /// The last tokens whose text was sent, then those whose text was not. The sent ones are kept
    /// because a token's text can depend on what stands before it.
    window: Vec<u32>,
    /// How many tokens at the start of `window` were sent.
    sent_tokens: usize,
    /// How many characters those tokens decode to.
    sent_characters: usize,
}

impl Detokenizer {
    /// Starts within a text that ends with `ids`. Some tokenizers would otherwise drop the space
    /// that the first token begins with.
    pub fn after(vocabulary: &Vocabulary, ids: &[u32]) -> Result<Self, ApiError> {
        let mut detokenizer = Self {
            window: ids[ids.len().saturating_sub(4)..].to_vec(),
            ..Self::default()
        };
        detokenizer.flush(vocabulary)?;
        Ok(detokenizer)
    }

    /// Returns the text that `id` completes, which is empty if it ends inside a character.
    pub fn push(&mut self, vocabulary: &Vocabulary, id: u32) -> Result<String, ApiError> {
        self.window.push(id);
        let text = self.pending(vocabulary)?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }

        self.mark_sent(vocabulary)?;
        Ok(text)
    }

    /// Gives up the text that is held back, which is an unfinished character.
    pub fn flush(&mut self, vocabulary: &Vocabulary) -> Result<String, ApiError> {
        let text = self.pending(vocabulary)?;
        if !text.is_empty() {
            self.mark_sent(vocabulary)?;
        }
        Ok(text)
    }

    fn pending(&self, vocabulary: &Vocabulary) -> Result<String, ApiError> {
        let text = vocabulary.decode(&self.window)?;
        Ok(text.chars().skip(self.sent_characters).collect())
    }

    fn mark_sent(&mut self, vocabulary: &Vocabulary) -> Result<(), ApiError> {
        self.window.drain(..self.sent_tokens);
        self.sent_tokens = self.window.len();
        self.sent_characters = vocabulary.decode(&self.window)?.chars().count();
        Ok(())
    }
}
