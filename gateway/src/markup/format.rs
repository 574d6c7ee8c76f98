//! Describes how a model writes its reasoning, its answer and its tool calls.
//!
//! Every text here has special tokens as their symbols; see [`super::tags`].

use super::pattern::{Pattern, Slot};
use super::tags;

/// Each list holds all the forms that are read. Its first is the one that is written.
#[derive(Debug, Clone, Default)]
pub(crate) struct ReplyFormat {
    pub reasoning: Vec<Reasoning>,
    /// What announces the answer, such as gpt-oss's `<|channel|>final<|message|>`. Most formats
    /// have nothing.
    pub answer_openings: Vec<String>,
    /// The tags that end one message of a reply that may have several.
    pub message_ends: Vec<String>,
    /// What starts each further message, such as `<|start|>assistant`.
    pub message_header: String,
    /// White space that the template itself puts after the answer.
    pub answer_padding: String,
    pub calls: Vec<CallForm>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Reasoning {
    pub opening: String,
    /// The tag that ends it.
    pub end: String,
    /// All that the template writes between it and what follows: `end`, with any layout.
    pub closing: String,
}

/// A list of calls is `first`, arguments, any number of `next` and arguments, and `last`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct CallForm {
    pub first: Pattern,
    pub arguments: Arguments,
    /// It is `None` if a list has one call.
    pub next: Option<Pattern>,
    pub last: Pattern,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Arguments {
    Object(Object),
    /// One JSON object that holds the tool's name too.
    Envelope(Envelope),
    Pairs(Pairs),
}

/// All arguments in one object.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Object {
    /// What stands around a string, if the object is not plain JSON.
    pub quote: String,
    /// Whether it is written without a space after commas and colons.
    pub is_compact: bool,
}

/// The keys under which an object holds a call.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Envelope {
    pub name: String,
    pub arguments: String,
}

/// Each argument is `opening`, its key, `assignment`, its value and `closing`.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Pairs {
    pub opening: String,
    pub assignment: String,
    pub values: Values,
    pub closing: String,
    pub separator: String,
}

/// How the string `12` is told from the number.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) enum Values {
    /// Only the tool's schema tells.
    #[default]
    Text,
    /// A string has this assignment in place of the usual one.
    Labelled { string_assignment: String },
    /// A string stands between two of these quotes.
    Quoted { quote: String },
}

impl ReplyFormat {
    /// The symbols of the special tokens that are markup. The others are left out of a reply.
    pub fn symbols(&self) -> Vec<char> {
        let mut texts = vec![self.message_header.as_str()];
        texts.extend(self.answer_openings.iter().map(String::as_str));
        texts.extend(self.message_ends.iter().map(String::as_str));
        for reasoning in &self.reasoning {
            texts.extend([reasoning.opening.as_str(), &reasoning.closing]);
        }
        let mut symbols: Vec<char> = texts.concat().chars().collect();
        for form in &self.calls {
            form.with_texts(&mut |text| {
                symbols.extend(text.chars());
                String::new()
            });
        }
        symbols.retain(|character| tags::is_symbol(*character));
        symbols.sort_unstable();
        symbols.dedup();
        symbols
    }

    /// What announces the answer, which is usually nothing.
    pub fn answer_opening(&self) -> &str {
        self.answer_openings.first().map_or("", String::as_str)
    }

    /// The form in which calls are written. An envelope does not say how it is laid out.
    pub fn written_calls(&self) -> Option<&CallForm> {
        let mut forms = self.calls.iter();
        forms.find(|form| !matches!(form.arguments, Arguments::Envelope(_)))
    }

    /// Adds the forms of `other`, which are then read but not written.
    pub fn also_read(&mut self, other: Self) {
        extend_with_new(&mut self.reasoning, other.reasoning);
        extend_with_new(&mut self.answer_openings, other.answer_openings);
        extend_with_new(&mut self.message_ends, other.message_ends);
        extend_with_new(&mut self.calls, other.calls);
        if self.answer_padding.is_empty() {
            self.answer_padding = other.answer_padding;
        }
        if self.message_header.is_empty() {
            self.message_header = other.message_header;
        }
    }
}

fn extend_with_new<T: PartialEq>(known: &mut Vec<T>, more: Vec<T>) {
    for item in more {
        if !known.contains(&item) {
            known.push(item);
        }
    }
}

impl CallForm {
    /// The tag that begins a call wherever it stands. Without one, a call must begin its message.
    pub fn trigger(&self) -> Option<&str> {
        tags::leading(self.first.lead())
    }

    /// Whether a call is plain JSON or the like, which an answer might be too.
    pub fn is_bare(&self) -> bool {
        let mut texts = self.first.fixed_texts();
        texts.all(|text| tags::all(text).is_empty())
    }

    /// The same form with each of its fixed texts changed.
    pub fn with_texts(&self, change: &mut dyn FnMut(&str) -> String) -> Self {
        let mut form = self.clone();
        let mut texts = Vec::new();
        for pattern in [&mut form.first, &mut form.last]
            .into_iter()
            .chain(&mut form.next)
        {
            texts.extend(pattern.slots.iter_mut().filter_map(|slot| match slot {
                Slot::Fixed(text) => Some(text),
                Slot::Name | Slot::Any => None,
            }));
        }
        match &mut form.arguments {
            Arguments::Object(object) => texts.push(&mut object.quote),
            Arguments::Envelope(_) => {}
            Arguments::Pairs(pairs) => {
                texts.extend([&mut pairs.opening, &mut pairs.assignment]);
                texts.extend([&mut pairs.closing, &mut pairs.separator]);
                match &mut pairs.values {
                    Values::Text => {}
                    Values::Labelled { string_assignment } => texts.push(string_assignment),
                    Values::Quoted { quote } => texts.push(quote),
                }
            }
        }
        for text in texts {
            *text = change(text);
        }
        form
    }
}
