//! Finds tags in text, and says how special tokens are written in it.
//!
//! In the text that is parsed, a special token is one private character, its symbol. So a model
//! that spells a token's name with ordinary tokens, as when it quotes a file, writes only text.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

/// Symbols are taken from Unicode's last private plane, from the top down.
const SYMBOLS: Range<u32> = 0x10_0000..0x10_FFFE;

/// A symbol, `<tag>` or `[TAG]`. A tag such as `<function=` is cut short by the value in it.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"<[^<>]*>?|\[/?[A-Z_]+\]|[\x{100000}-\x{10FFFD}]").expect("the expression is valid")
});

/// The symbol of a vocabulary's n-th special token.
pub(crate) fn symbol(index: usize) -> Option<char> {
    let code = (SYMBOLS.end - 1).checked_sub(index.try_into().ok()?)?;
    char::from_u32(code).filter(|_| SYMBOLS.contains(&code))
}

pub(crate) fn is_symbol(character: char) -> bool {
    SYMBOLS.contains(&character.into())
}

/// The tag that `text` starts with, after any white space.
pub(crate) fn leading(text: &str) -> Option<&str> {
    let found = TAG.find(text.trim_start())?;
    (found.start() == 0).then_some(found.as_str())
}

#[derive(Clone, Copy)]
pub(crate) struct Tag<'a> {
    pub start: usize,
    pub text: &'a str,
}

pub(crate) fn all(text: &str) -> Vec<Tag<'_>> {
    let tag = |found: regex::Match<'_>| Tag {
        start: found.start(),
        text: &text[found.range()],
    };
    TAG.find_iter(text).map(tag).collect()
}

/// The longest start that two texts share and that does not end inside a tag.
pub(crate) fn common_prefix<'a>(first: &'a str, second: &str) -> &'a str {
    let pairs = first.chars().zip(second.chars());
    let shared = pairs.take_while(|(ours, theirs)| ours == theirs);
    let length = shared.map(|(character, _)| character.len_utf8()).sum();
    let prefix = &first[..length];
    match prefix.rfind('<') {
        Some(start) if !prefix[start..].contains('>') => &prefix[..start],
        _ => prefix,
    }
}

/// The longest end that two texts share.
pub(crate) fn common_suffix<'a>(first: &'a str, second: &str) -> &'a str {
    let pairs = first.chars().rev().zip(second.chars().rev());
    let shared = pairs.take_while(|(ours, theirs)| ours == theirs);
    let length: usize = shared.map(|(character, _)| character.len_utf8()).sum();
    &first[first.len() - length..]
}
