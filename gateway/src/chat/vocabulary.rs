//! Turns text into token ids and back.
//!
//! Only the template may write special tokens. If a message holds the name of one, such as
//! `<|im_end|>`, [`Vocabulary::escape_special_tokens`] puts a marker inside the name before the
//! template runs. [`Vocabulary::encode`] takes the marker out and encodes the name as plain text.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use regex::{Captures, Regex, RegexBuilder};
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use crate::error::ApiError;
use crate::markup::known::PLAIN_TAGS;
use crate::markup::tags;

/// A long text is measured in pieces of this size.
const PIECE_BYTES: usize = 256 << 10;

/// A model's tokenizer.
pub(crate) struct Vocabulary {
    tokenizer: Tokenizer,
    /// A copy that encodes the names of special tokens as plain text. It is large and seldom
    /// needed, so it is made on first use.
    plain_text_tokenizer: OnceLock<Tokenizer>,
    /// The character that stands for each special token in a reply that is parsed.
    symbols: HashMap<u32, char>,
    names_by_symbol: HashMap<char, String>,
    /// Matches the name of any special token, and of any added one that looks like a tag.
    control_names: Regex,
    /// Matches the name of any special token.
    special_names: Regex,
    /// A random word that breaks up a special token's name while it passes through the template.
    escape_marker: String,
    longest_token_bytes: usize,
}

/// A part of a text. Control tokens are those that a grammar must name by id.
pub(crate) enum Segment<'a> {
    Text(&'a str),
    Token(u32),
}

/// Makes a random word that is in no conversation, so that it can be found in a rendered prompt.
pub(super) fn unique_marker() -> String {
    format!("m{}", uuid::Uuid::new_v4().simple())
}

impl Vocabulary {
    /// Reads the content of a `tokenizer.json`.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let mut tokenizer =
            Tokenizer::from_bytes(json).map_err(|error| anyhow!("tokenizer.json: {error}"))?;
        // Some files carry these from their last use, and they would cut or pad prompts silently.
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(|error| anyhow!(error))?;

        let mut symbols = HashMap::new();
        let mut names_by_symbol = HashMap::new();
        let mut control_names = Vec::new();
        for (id, token) in tokenizer.get_added_tokens_decoder() {
            let name = &token.content;
            if token.special || name.starts_with('<') && name.ends_with('>') {
                control_names.push(name.clone());
            }
            if is_special(&token) {
                let symbol = tags::symbol(symbols.len());
                let symbol = symbol.context("tokenizer.json has over 65,000 special tokens")?;
                symbols.insert(id, symbol);
                names_by_symbol.insert(symbol, token.content);
            }
        }
        let special_names = names_by_symbol.values().cloned().collect();
        let longest_token_bytes = tokenizer.get_vocab(true).keys().map(String::len).max();

        Ok(Self {
            tokenizer,
            plain_text_tokenizer: OnceLock::new(),
            symbols,
            names_by_symbol,
            control_names: match_any(control_names)?,
            special_names: match_any(special_names)?,
            escape_marker: unique_marker(),
            longest_token_bytes: longest_token_bytes.unwrap_or(1),
        })
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    pub fn contains(&self, id: u32) -> bool {
        self.tokenizer.id_to_token(id).is_some()
    }

    /// The control token whose name `text` starts with.
    pub fn leading_token(&self, text: &str) -> Option<u32> {
        let name = self.control_names.find(text)?;
        if name.start() > 0 {
            return None;
        }
        self.id(name.as_str())
    }

    /// Splits a text at the names of control tokens.
    pub fn segments<'a>(&self, text: &'a str) -> Vec<Segment<'a>> {
        let mut segments = Vec::new();
        let mut position = 0;
        for name in self.control_names.find_iter(text) {
            segments.push(Segment::Text(&text[position..name.start()]));
            segments.extend(self.id(name.as_str()).map(Segment::Token));
            position = name.end();
        }
        segments.push(Segment::Text(&text[position..]));
        segments
    }

    /// The character that stands for a special token in a reply that is parsed.
    pub fn symbol(&self, id: u32) -> Option<char> {
        self.symbols.get(&id).copied()
    }

    /// Puts each special token's symbol in place of its name.
    pub fn to_symbols(&self, text: &str) -> String {
        let replaced = self.special_names.replace_all(text, |found: &Captures| {
            let symbol = self.id(&found[0]).and_then(|id| self.symbol(id));
            String::from_iter(symbol)
        });
        replaced.into_owned()
    }

    /// Puts each special token's name in place of its symbol.
    pub fn to_names(&self, text: &str) -> String {
        let mut named = String::with_capacity(text.len());
        for character in text.chars() {
            match self.names_by_symbol.get(&character) {
                Some(name) => named += name,
                None => named.push(character),
            }
        }
        named
    }

    /// Marks the names of special tokens in every key and string of `value`, so that
    /// [`Self::encode`] treats them as plain text.
    pub fn escape_special_tokens(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.escape_text(text).into(),
            Value::Array(items) => items
                .into_iter()
                .map(|item| self.escape_special_tokens(item))
                .collect(),
            Value::Object(entries) => entries
                .into_iter()
                .map(|(key, value)| (self.escape_text(key), self.escape_special_tokens(value)))
                .collect(),
            other => other,
        }
    }

    pub fn escape_text(&self, text: String) -> String {
        if !self.special_names.is_match(&text) {
            return text;
        }
        let escaped = self.special_names.replace_all(&text, |found: &Captures| {
            let name = &found[0];
            let (first_character, rest) = name.split_at(name.ceil_char_boundary(1));
            [first_character, &self.escape_marker, rest].concat()
        });
        escaped.into_owned()
    }

    /// A lower bound on the number of tokens in `text`, found without tokenizing it.
    pub fn fewest_tokens(&self, text: &str) -> usize {
        let marker_bytes = memchr::memmem::find_iter(text.as_bytes(), &self.escape_marker).count()
            * self.escape_marker.len();
        (text.len() - marker_bytes) / self.longest_token_bytes.max(1)
    }

    /// A closer lower bound, for which `text` is tokenized piece by piece. It reads no further
    /// once the bound is over `limit`.
    pub fn fewest_tokens_by_pieces(&self, text: &str, limit: usize) -> Result<usize, ApiError> {
        // At worst a cut breaks a token and a marker into single bytes.
        let added_by_cut = self.longest_token_bytes + self.escape_marker.len();
        let mut fewest = 0;
        let mut rest = text;
        while !rest.is_empty() && fewest <= limit {
            let (piece, after) = rest.split_at(rest.ceil_char_boundary(PIECE_BYTES));
            fewest += self.encode(piece)?.len().saturating_sub(added_by_cut);
            rest = after;
        }
        Ok(fewest)
    }

    /// Encodes a rendered prompt. No token is added, since the template has written them all.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        if !text.contains(&self.escape_marker) {
            return encode_with(&self.tokenizer, text, false);
        }

        // The names that are still whole are the template's own.
        let mut ids = Vec::new();
        let mut position = 0;
        for name in self.special_names.find_iter(text) {
            ids.extend(self.encode_as_plain_text(&text[position..name.start()])?);
            if let Some(id) = self.id(name.as_str()) {
                ids.push(id);
            }
            position = name.end();
        }
        ids.extend(self.encode_as_plain_text(&text[position..])?);
        Ok(ids)
    }

    fn encode_as_plain_text(&self, escaped: &str) -> Result<Vec<u32>, ApiError> {
        let tokenizer = self.plain_text_tokenizer.get_or_init(|| {
            let mut tokenizer = self.tokenizer.clone();
            tokenizer.set_encode_special_tokens(true);
            tokenizer
        });
        encode_with(tokenizer, &escaped.replace(&self.escape_marker, ""), false)
    }

    /// Encodes a prompt that has no template. Like an inference server, it lets the tokenizer add
    /// its own tokens, such as one that begins the text.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>, ApiError> {
        encode_with(&self.tokenizer, text, true)
    }

    /// The text that each token adds. A token that ends inside a character leaves it to the next.
    pub fn pieces(&self, ids: &[u32]) -> Vec<String> {
        let mut stream = self.tokenizer.decode_stream(false);
        ids.iter()
            .map(|id| stream.step(*id).ok().flatten().unwrap_or_default())
            .collect()
    }

    /// The text of `ids`, with special tokens by name.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String, ApiError> {
        self.tokenizer
            .decode(ids, false)
            .map_err(ApiError::internal)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String, ApiError> {
        let mut shown = ids.to_vec();
        shown.retain(|id| !self.symbols.contains_key(id));
        self.tokenizer
            .decode(&shown, false)
            .map_err(ApiError::internal)
    }
}

/// Whether a token is escaped in messages and hidden in replies.
///
/// `<think>` and its like are not, since clients send them back in a reply's content. Nor is a
/// single character, which has no inside for the escape marker.
fn is_special(token: &AddedToken) -> bool {
    let name = token.content.as_str();
    token.special && name.chars().count() > 1 && !PLAIN_TAGS.contains(&name)
}

/// Builds an expression that matches any of `names`, and prefers the longest.
fn match_any(mut names: Vec<String>) -> Result<Regex> {
    names.sort_by_key(|name| Reverse(name.len()));
    let mut alternatives: Vec<String> = names.iter().map(|name| regex::escape(name)).collect();
    // This matches nothing. Without it, an empty list would match everywhere.
    alternatives.push(r"[^\s\S]".into());
    let expression = RegexBuilder::new(&alternatives.join("|"))
        .size_limit(1 << 28)
        .build()?;
    Ok(expression)
}

fn encode_with(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
) -> Result<Vec<u32>, ApiError> {
    let encoding = tokenizer
        .encode_fast(text, add_special_tokens)
        .map_err(ApiError::internal)?;
    Ok(encoding.get_ids().to_vec())
}
