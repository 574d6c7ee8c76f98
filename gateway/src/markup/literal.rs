//! Reads a value in JSON, in Python, or in the mixtures of the two that templates write.
//!
//! No library takes all of these: `True` beside `true`, keys without quotes, and strings between
//! quotes that a format chooses, such as Gemma's `<|"|>`.

use serde_json::{Map, Value};

use super::pattern::{Leading, split_key};
use crate::limits::MAX_JSON_DEPTH;

/// Reads the value that `text` starts with. A string between two of `quote` has no escapes, unless
/// that is one of Python's quotes.
pub(crate) fn read<'a>(text: &'a str, quote: &str) -> Option<Leading<'a, Value>> {
    let mut reader = Reader { rest: text, quote };
    // The value will stand inside an object of arguments.
    let value = reader.value(2)?;
    Some(Leading {
        value,
        rest: reader.rest,
    })
}

/// Reads a text that is one value and nothing else.
pub(super) fn read_whole(text: &str) -> Option<Value> {
    let leading = read(text, "")?;
    leading.rest.trim().is_empty().then_some(leading.value)
}

struct Reader<'a, 'q> {
    rest: &'a str,
    quote: &'q str,
}

impl Reader<'_, '_> {
    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth >= MAX_JSON_DEPTH {
            return None;
        }
        if self.skip("[") {
            return self.list(depth + 1);
        }
        if self.skip("{") {
            return self.object(depth + 1);
        }
        if self.is_at_string() {
            return self.string().map(Value::from);
        }

        let is_in_word = |character: char| character.is_alphanumeric() || "+-.".contains(character);
        let rest = self.rest.trim_start_matches(is_in_word);
        let word = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        match word {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            json => serde_json::from_str(json).ok(),
        }
    }

    fn list(&mut self, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.skip("]") {
            items.push(self.value(depth)?);
            self.end_item("]")?;
        }
        Some(items.into())
    }

    fn object(&mut self, depth: usize) -> Option<Value> {
        let mut entries = Map::new();
        while !self.skip("}") {
            let key = self.key()?;
            if !self.skip(":") {
                return None;
            }
            entries.insert(key, self.value(depth)?);
            self.end_item("}")?;
        }
        Some(entries.into())
    }

    fn key(&mut self) -> Option<String> {
        if self.is_at_string() {
            return self.string();
        }
        let (key, rest) = split_key(self.rest, ':')?;
        self.rest = rest;
        Some(key.into())
    }

    fn end_item(&mut self, bracket: &str) -> Option<()> {
        (self.skip(",") || self.rest.starts_with(bracket)).then_some(())
    }

    /// Moves past any white space, and past `text` if that comes next.
    fn skip(&mut self, text: &str) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(text) else {
            return false;
        };
        self.rest = rest;
        true
    }

    fn is_at_string(&self) -> bool {
        let has_own_quote = !self.quote.is_empty() && self.rest.starts_with(self.quote);
        has_own_quote || self.rest.starts_with(['"', '\''])
    }

    fn string(&mut self) -> Option<String> {
        if !self.rest.starts_with(['"', '\'']) {
            let (string, rest) = self.rest[self.quote.len()..].split_once(self.quote)?;
            self.rest = rest;
            return Some(string.into());
        }

        let mut quotes = [r#"""""#, "'''", "\"", "'"].into_iter();
        let quote = quotes.find(|quote| self.rest.starts_with(quote))?;
        self.rest = &self.rest[quote.len()..];
        let mut string = String::new();
        loop {
            if let Some(rest) = self.rest.strip_prefix(quote)
                && may_follow_string(rest)
            {
                self.rest = rest;
                return Some(string);
            }
            match self.next_character()? {
                '\\' => self.unescape(&mut string)?,
                character => string.push(character),
            }
        }
    }

    fn unescape(&mut self, string: &mut String) -> Option<()> {
        let character = match self.next_character()? {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'b' => '\u{8}',
            'f' => '\u{c}',
            'x' => char::from_u32(self.hexadecimal(2)?)?,
            'u' => self.utf16_character()?,
            'U' => char::from_u32(self.hexadecimal(8)?)?,
            literal @ ('\\' | '/' | '"' | '\'') => literal,
            // Python keeps an escape that it does not know, as in a regular expression.
            other => {
                string.push('\\');
                other
            }
        };
        string.push(character);
        Some(())
    }

    fn utf16_character(&mut self) -> Option<char> {
        let first = self.hexadecimal(4)?;
        if let Some(character) = char::from_u32(first) {
            return Some(character);
        }
        self.rest = self.rest.strip_prefix("\\u")?;
        let second = self.hexadecimal(4)?;
        char::decode_utf16([first as u16, second as u16])
            .next()?
            .ok()
    }

    fn hexadecimal(&mut self, digits: usize) -> Option<u32> {
        let (number, rest) = self.rest.split_at_checked(digits)?;
        self.rest = rest;
        u32::from_str_radix(number, 16).ok()
    }

    fn next_character(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let character = characters.next()?;
        self.rest = characters.as_str();
        Some(character)
    }
}

/// Some templates escape nothing, so a quote ends its string only where a value can end.
fn may_follow_string(rest: &str) -> bool {
    let rest = rest.trim_start();
    rest.is_empty() || rest.starts_with([',', ':', ')', ']', '}', '<'])
}

/// The JSON of a value that was read from `text`. That is the text itself if it can be, since a
/// `Value` rounds a long integer.
pub(super) fn to_json(value: &Value, text: &str) -> String {
    if serde_json::from_str::<Value>(text).is_ok_and(|same| same == *value) {
        return text.trim().into();
    }
    value.to_string()
}
