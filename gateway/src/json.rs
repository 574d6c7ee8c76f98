//! Reads JSON in one pass without building it, so that a body can be checked, looked into and spliced as it is.
//!
//! serde would either drop the fields that it does not know or scan nested raw values once for each level.

use std::borrow::Cow;

use crate::limits::MAX_JSON_DEPTH;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum JsonError {
    #[error("expected {0} at byte {1}")]
    Expected(&'static str, usize),
    #[error("it is nested more than {MAX_JSON_DEPTH} levels deep")]
    TooDeep,
}

type Result<T> = std::result::Result<T, JsonError>;

/// One `"key": value` of an object.
#[derive(Debug)]
pub(crate) struct Member<'a> {
    pub key: Cow<'a, str>,
    pub value: &'a [u8],
}

/// Checks that `bytes` is one JSON object, and splits it.
pub(crate) fn members(bytes: &[u8]) -> Result<Vec<Member<'_>>> {
    let mut scanner = Scanner::new(bytes)?;
    let mut members = Vec::new();
    scanner.object(|scanner, key| {
        members.push(Member { key, value: scanner.skip()? });
        Ok(())
    })?;
    scanner.end()?;
    Ok(members)
}

pub(crate) struct Scanner<'a> {
    text: &'a str,
    at: usize,
    depth: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|error| JsonError::Expected("UTF-8", error.valid_up_to()))?;
        Ok(Self { text, at: 0, depth: 0 })
    }

    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }

    fn expected<T>(&self, what: &'static str) -> Result<T> {
        Err(JsonError::Expected(what, self.at))
    }

    /// The first byte of what comes next.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\n' | b'\r' | b'\t') => self.at += 1,
                other => return other.copied(),
            }
        }
    }

    fn take(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    pub fn end(&mut self) -> Result<()> {
        if self.peek().is_some() { self.expected("the end") } else { Ok(()) }
    }

    /// Calls `member` at each value of an object. It must consume the value.
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, Cow<'a, str>) -> Result<()>) -> Result<()> {
        self.sequence((b'{', b'}'), "an object", |scanner| {
            let key = scanner.string()?;
            if scanner.take(b':') { member(scanner, key) } else { scanner.expected("a colon") }
        })
    }

    /// Calls `element` at each value of an array. It must consume the value.
    pub fn array(&mut self, element: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.sequence((b'[', b']'), "an array", element)
    }

    fn sequence(
        &mut self,
        (open, close): (u8, u8),
        what: &'static str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !self.take(open) {
            return self.expected(what);
        }
        if self.depth == MAX_JSON_DEPTH {
            return Err(JsonError::TooDeep);
        }
        if self.take(close) {
            return Ok(());
        }
        self.depth += 1;
        item(self)?;
        while self.take(b',') {
            item(self)?;
        }
        self.depth -= 1;
        if self.take(close) { Ok(()) } else { self.expected("a comma or a closing bracket") }
    }

    /// Passes over any value, and returns its text.
    pub fn skip(&mut self) -> Result<&'a [u8]> {
        let first = self.peek();
        let (start, rest) = (self.at, self.rest());
        match first {
            Some(b'"') => _ = self.quoted()?,
            Some(b'-' | b'0'..=b'9') => _ = self.number()?,
            Some(b'[') => self.array(|scanner| scanner.skip().map(drop))?,
            Some(b'{') => self.object(|scanner, _| scanner.skip().map(drop))?,
            _ if rest.starts_with(b"null") || rest.starts_with(b"true") => self.at += 4,
            _ if rest.starts_with(b"false") => self.at += 5,
            _ => return self.expected("a value"),
        }
        Ok(&rest[..self.at - start])
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        let (quoted, has_escapes) = self.quoted()?;
        if !has_escapes {
            return Ok(Cow::Borrowed(&quoted[1..quoted.len() - 1]));
        }
        serde_json::from_str(quoted).map(Cow::Owned).or_else(|_| self.expected("a string of whole characters"))
    }

    /// A string with its quotes, and whether it has escapes.
    fn quoted(&mut self) -> Result<(&'a str, bool)> {
        if !self.take(b'"') {
            return self.expected("a string");
        }
        let start = self.at - 1;
        let mut has_escapes = false;
        loop {
            self.at += plain_length(self.rest());
            self.at += match self.rest() {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) => 6,
                _ => return self.expected("a character, an escape or a closing quote"),
            };
            has_escapes = true;
        }
        self.at += 1;
        Ok((&self.text[start..self.at], has_escapes))
    }

    fn number(&mut self) -> Result<&'a str> {
        self.peek();
        let start = self.at;
        self.take(b'-');
        if self.rest().starts_with(b"0") {
            self.at += 1;
        } else {
            self.digits()?;
        }
        if self.rest().starts_with(b".") {
            self.at += 1;
            self.digits()?;
        }
        if let [b'e' | b'E', sign @ ..] = self.rest() {
            self.at += 1 + usize::from(matches!(sign, [b'+' | b'-', ..]));
            self.digits()?;
        }
        Ok(&self.text[start..self.at])
    }

    fn digits(&mut self) -> Result<()> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { self.expected("a digit") } else { Ok(()) }
    }
}

/// How many bytes come before the first quote, backslash or control character. Looks at eight at a time.
fn plain_length(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    let (words, tail) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let below = |word: u64, bound: u8| word.wrapping_sub(ONES * u64::from(bound)) & !word;
        let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let found = (equal(b'"') | equal(b'\\') | below(word, 0x20)) & (ONES << 7);
        if found != 0 {
            return 8 * index + found.trailing_zeros() as usize / 8;
        }
    }
    8 * words.len() + tail.iter().take_while(|&&byte| byte != b'"' && byte != b'\\' && byte >= 0x20).count()
}
