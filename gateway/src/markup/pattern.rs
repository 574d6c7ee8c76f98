//! Fixed text with slots in it, such as `<function={name}>`.
//!
//! A pattern is written exactly as its template writes it. It is read whatever the white space,
//! since models and versions of a template differ in that.

/// The most bytes that `{any}` stands for.
const LONGEST_FILLER: usize = 64;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Pattern {
    pub slots: Vec<Slot>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Slot {
    Fixed(String),
    /// `{name}`, the name of a tool.
    Name,
    /// `{any}`, a short text that means nothing to us, such as a call's number.
    Any,
}

/// A pattern that was found at the start of a text.
pub(super) struct Match<'a> {
    pub name: Option<&'a str>,
    pub rest: &'a str,
}

/// Something at the start of a text, and the text that follows it.
pub(crate) struct Leading<'a, T> {
    pub value: T,
    pub rest: &'a str,
}

/// Whether a text starts with some fixed text.
#[derive(Debug, PartialEq)]
pub(super) enum Prefix<'a> {
    /// It does, and this follows.
    Found(&'a str),
    /// The text ends before that is known.
    Unfinished,
    Absent,
}

pub(super) fn strip_fixed<'a>(mut text: &'a str, fixed: &str) -> Prefix<'a> {
    for character in fixed.chars().filter(|character| !character.is_whitespace()) {
        text = text.trim_start();
        match text.strip_prefix(character) {
            Some(rest) => text = rest,
            None if text.is_empty() => return Prefix::Unfinished,
            None => return Prefix::Absent,
        }
    }
    Prefix::Found(text)
}

/// What follows `fixed`, if `text` starts with it.
pub(super) fn after<'a>(text: &'a str, fixed: &str) -> Option<&'a str> {
    match strip_fixed(text, fixed) {
        Prefix::Found(rest) => Some(rest),
        Prefix::Unfinished | Prefix::Absent => None,
    }
}

impl Pattern {
    pub const NAME: &str = "{name}";
    pub const ANY: &str = "{any}";

    pub fn new(text: &str) -> Self {
        let mut slots = Vec::new();
        for (index, between_names) in text.split(Self::NAME).enumerate() {
            if index > 0 {
                slots.push(Slot::Name);
            }
            for (index, fixed) in between_names.split(Self::ANY).enumerate() {
                if index > 0 {
                    slots.push(Slot::Any);
                }
                if !fixed.is_empty() {
                    slots.push(Slot::Fixed(fixed.into()));
                }
            }
        }
        Self { slots }
    }

    /// The fixed text before the first slot.
    pub fn lead(&self) -> &str {
        match self.slots.first() {
            Some(Slot::Fixed(text)) => text,
            _ => "",
        }
    }

    pub fn fixed_texts(&self) -> impl Iterator<Item = &str> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Fixed(text) => Some(text.as_str()),
            Slot::Name | Slot::Any => None,
        })
    }

    /// Writes the pattern for the call at `index` of a reply.
    pub fn write(&self, name: &str, index: usize) -> String {
        let mut text = String::new();
        for slot in &self.slots {
            match slot {
                Slot::Fixed(fixed) => text += fixed,
                Slot::Name => text += name,
                Slot::Any => text += &index.to_string(),
            }
        }
        text
    }

    /// What follows the pattern, if `text` starts with it.
    pub fn strip<'a>(&self, text: &'a str) -> Option<&'a str> {
        Some(self.read(text)?.rest)
    }

    pub(super) fn read<'a>(&self, text: &'a str) -> Option<Match<'a>> {
        let mut name = None;
        let mut rest = text;
        for (index, slot) in self.slots.iter().enumerate() {
            let following = match self.slots.get(index + 1) {
                Some(Slot::Fixed(fixed)) => fixed.trim(),
                _ => "",
            };
            match slot {
                Slot::Fixed(fixed) => rest = after(rest, fixed)?,
                Slot::Any => rest = skip_to(rest, following)?,
                Slot::Name => {
                    let (word, after_word) = split_name(rest, following)?;
                    name = Some(word);
                    rest = after_word;
                }
            }
        }
        Some(Match { name, rest })
    }
}

/// Splits a key that has no quotes from the rest of `text`, which starts with `end`.
pub(super) fn split_key(text: &str, end: char) -> Option<(&str, &str)> {
    let stops = |character| character == end || "\n,()[]{}<>'\"".contains(character);
    let text = text.trim_start();
    let (key, rest) = text.split_at(text.find(stops)?);
    (rest.starts_with(end) && !key.trim().is_empty()).then_some((key.trim(), rest))
}

/// Splits a name, which ends where `following` begins at the latest, from the rest of `text`.
fn split_name<'a>(text: &'a str, following: &str) -> Option<(&'a str, &'a str)> {
    let text = text.trim_start();
    let is_in_name = |character: char| {
        let is_usual = character.is_alphanumeric() || "_-".contains(character);
        is_usual || ".:/$@".contains(character) && !following.starts_with(character)
    };
    let rest = text.trim_start_matches(is_in_name);
    let name = &text[..text.len() - rest.len()];
    (!name.is_empty()).then_some((name, rest))
}

fn skip_to<'a>(text: &'a str, following: &str) -> Option<&'a str> {
    let near = &text[..text.floor_char_boundary(LONGEST_FILLER)];
    let mut starts = near.char_indices().map(|(start, _)| start);
    let start = starts.find(|start| after(&text[*start..], following).is_some())?;
    Some(&text[start..])
}
