//! Refuses text that is far too long before much time is spent on it.

use crate::error::ApiError;
use crate::upstream::generate::Policy;

/// Tokenizing takes up to 250 times a text's size in memory, so a longer one is measured first.
const UNMEASURED_BYTES: usize = 512 << 10;
/// Up to this size, a text that is at most a quarter too long still gets its exact count, which
/// tells an agent how much to drop.
const MODERATE_BYTES: usize = 2 << 20;

/// Refuses text that is sure to be too long, before any time is spent on tokenizing it.
pub(super) fn check_text_length(policy: &Policy, text: &str) -> Result<(), ApiError> {
    let fewest_tokens = policy.tokenizer.vocabulary.fewest_tokens(text);
    policy.check_prompt_length(fewest_tokens, "at least ")
}

/// Refuses text that is far too long, having tokenized little more of it than would fit.
pub(super) fn measure(policy: &Policy, text: &str) -> Result<(), ApiError> {
    if text.len() <= UNMEASURED_BYTES {
        return Ok(());
    }
    let mut limit = policy.prompt_limit();
    if text.len() <= MODERATE_BYTES {
        limit = limit.saturating_add(limit / 4);
    }
    let vocabulary = &policy.tokenizer.vocabulary;
    let fewest_tokens = vocabulary.fewest_tokens_by_pieces(text, limit)?;
    if fewest_tokens <= limit {
        return Ok(());
    }
    policy.check_prompt_length(fewest_tokens, "at least ")
}
