//! Finds which tokens a grammar allows next, with llguidance. Sampling and training both ask here,
//! so a token is scored under the very mask that it was drawn under.
//!
//! The tokenizer is read by llguidance's own adapter, as in vLLM, whose masks must be ours too.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Context, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use rllm_gateway::Refusal;
use toktrie_hf_tokenizers::{ByteTokenizer, ByteTokenizerEnv};

/// Compiles grammars for one model. Its clones share their tables.
#[derive(Clone)]
pub(crate) struct Grammars(Rc<Tables>);

struct Tables {
    /// The content of `tokenizer.json`.
    tokenizer: Option<Vec<u8>>,
    /// The number of the model's logits.
    vocabulary: usize,
    /// This is built at the first grammar, since that takes a while.
    parsers: OnceCell<ParserFactory>,
}

/// How far a sequence has come in its grammar.
pub(crate) struct Constraint {
    matcher: Matcher,
    vocabulary: usize,
    /// An id beyond the vocabulary, which llguidance allows where the grammar may end.
    end_marker: u32,
    /// The tokens that are allowed in place of `end_marker`.
    stop_tokens: Vec<u32>,
}

impl Grammars {
    pub fn new(tokenizer: Option<Vec<u8>>, vocabulary: usize) -> Self {
        Self(Rc::new(Tables {
            tokenizer,
            vocabulary,
            parsers: OnceCell::new(),
        }))
    }

    /// Starts a sequence, in which any of `stop_tokens` may follow the grammar's end.
    pub fn compile(&self, grammar: &str, stop_tokens: &[u32]) -> Result<Constraint> {
        let parsers = self.parsers()?;
        let parser = parsers
            .create_parser(TopLevelGrammar::from_lark(grammar.into()))
            .map_err(|error| {
                let message = error.to_string();
                let reason = message.lines().next().unwrap_or_default();
                Refusal(format!("the JSON schema cannot be enforced: {reason}"))
            })?;
        Ok(Constraint {
            matcher: Matcher::new(Ok(parser)),
            vocabulary: self.0.vocabulary,
            end_marker: parsers.tok_env().eos_token(),
            stop_tokens: stop_tokens.to_vec(),
        })
    }

    fn parsers(&self) -> Result<&ParserFactory> {
        if let Some(parsers) = self.0.parsers.get() {
            return Ok(parsers);
        }
        let json = self.0.tokenizer.as_ref();
        let json = json.context("a grammar needs the model's tokenizer.json")?;
        let tokenizer = ByteTokenizer::from_json_bytes(json)?;

        // Embeddings are often padded with rows that no token has.
        let tokens = tokenizer.tokrx_info().vocab_size as usize;
        let end_marker = tokens.max(self.0.vocabulary);
        let mut environment = ByteTokenizerEnv::new(tokenizer, Some(end_marker + 1))?;
        environment.tok_trie = environment.tok_trie.with_eos_token(end_marker as u32);

        let mut parsers = ParserFactory::new_simple(&environment.to_env())?;
        parsers.quiet();
        Ok(self.0.parsers.get_or_init(|| parsers))
    }
}

impl Constraint {
    /// Says for each token of the vocabulary whether it may not come next.
    pub fn forbidden(&mut self) -> Result<Vec<bool>> {
        let allowed = self.matcher.compute_mask_or_eos()?;
        let ids = 0..self.vocabulary as u32;
        let mut forbidden: Vec<bool> = ids.map(|id| !allowed.is_allowed(id)).collect();
        if allowed.is_allowed(self.end_marker) {
            for id in &self.stop_tokens {
                if let Some(is_forbidden) = forbidden.get_mut(*id as usize) {
                    *is_forbidden = false;
                }
            }
        }
        Ok(forbidden)
    }

    /// Moves past a token. A failure shows at the next [`Self::forbidden`].
    pub fn advance(&mut self, token: u32) {
        let _ = self.matcher.consume_token(token);
    }
}
