//! Text to ids and back.

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;

use crate::error::ApiError;

pub(crate) struct Vocabulary {
    tokenizer: Tokenizer,
    longest_token_bytes: usize,
}

impl Vocabulary {
    /// `json` is the content of `tokenizer.json`.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        // Some files carry these from their last use, and they would cut or pad prompts silently.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let longest_token_bytes = tokenizer.get_vocab(true).keys().map(String::len).max().unwrap_or(1);
        Ok(Self { tokenizer, longest_token_bytes })
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    /// A lower bound that needs no tokenizing.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        text.len() / self.longest_token_bytes.max(1)
    }

    /// Adds no token of its own: the template writes them all.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(ApiError::internal)?.get_ids().to_vec())
    }

    /// Leaves special tokens out.
    pub fn decode(&self, ids: &[u32]) -> Result<String, ApiError> {
        self.tokenizer.decode(ids, true).map_err(ApiError::internal)
    }
}
