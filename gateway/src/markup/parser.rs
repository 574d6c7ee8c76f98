//! Splits a reply's text into reasoning, content and tool calls as it arrives.
//!
//! The result is the same however the text was cut into chunks.

use std::sync::Arc;

use super::answer::Answer;
use super::calls::{Call, Tools};
use super::format::ReplyFormat;
use super::sections::{Part, Sections, Start};
use super::stop::StopStrings;

/// A part of a reply whose meaning is known. It is never empty.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Piece {
    Reasoning(String),
    Text(String),
    /// Calls come whole, at the reply's end.
    Calls(Vec<Call>),
}

/// The parser of one reply. Its text passes through `sections`, `stop` and `answer` in turn.
#[derive(Clone)]
pub(crate) struct Parser {
    format: Arc<ReplyFormat>,
    symbols: Vec<char>,
    /// The tools that may be called. Without them, a tool call stays text.
    tools: Option<Arc<Tools>>,
    sections: Sections,
    stop: StopStrings,
    answer: Answer,
}

impl Parser {
    pub fn new(
        format: Arc<ReplyFormat>,
        start: Start,
        tools: Option<Tools>,
        stop: Vec<String>,
    ) -> Self {
        Self {
            symbols: format.symbols(),
            format,
            tools: tools.map(Arc::new),
            sections: Sections::new(start),
            stop: StopStrings::new(stop),
            answer: Answer::default(),
        }
    }

    /// Makes a parser that passes everything before a stop string on as text.
    pub fn plain(stop: Vec<String>) -> Self {
        Self::new(Arc::default(), Start::Answer, None, stop)
    }

    /// Whether the special token with this symbol is markup, and so must be pushed.
    pub fn reads(&self, symbol: char) -> bool {
        self.symbols.contains(&symbol)
    }

    /// Takes in the start of the answer, which the prompt holds. It is part of the reply only if it
    /// begins a tool call. Returns the text before any such beginning.
    pub fn prime<'a>(&mut self, text: &'a str) -> &'a str {
        let call_bytes = self.answer.prime(&self.format, self.tools.as_deref(), text);
        &text[..text.len() - call_bytes]
    }

    /// The stop string that has ended the reply, if one has.
    pub fn matched_stop(&self) -> Option<&str> {
        self.stop.found.as_deref()
    }

    /// Takes in more text, and returns the pieces that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        let parts = self.sections.push(&self.format, text);
        self.take_parts(parts)
    }

    /// Ends the reply, and returns the pieces that were held back.
    pub fn finish(&mut self) -> Vec<Piece> {
        let parts = self.sections.finish(&self.format);
        let mut pieces = self.take_parts(parts);
        let undecided = self.stop.finish();
        self.push_answer(&undecided, &mut pieces);

        let mut found = self.answer.finish(&self.format, self.tools.as_deref());
        self.add(Piece::Text, found.text, &mut pieces);
        for call in &mut found.calls {
            call.name.retain(|character| !self.reads(character));
            call.arguments.retain(|character| !self.reads(character));
        }
        if !found.calls.is_empty() {
            pieces.push(Piece::Calls(found.calls));
        }
        pieces
    }

    fn take_parts(&mut self, parts: Vec<Part>) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for part in parts {
            if self.stop.found.is_some() {
                break;
            }
            match part {
                Part::Reasoning(text) => self.add(Piece::Reasoning, text, &mut pieces),
                Part::Answer(text) => {
                    let before_stop = self.stop.push(&text);
                    self.push_answer(&before_stop, &mut pieces);
                }
                Part::NewMessage { is_answer } => {
                    let undecided = self.stop.finish();
                    self.push_answer(&undecided, &mut pieces);
                    let rest = self.answer.start_message(is_answer);
                    self.add(Piece::Text, rest, &mut pieces);
                }
            }
        }
        pieces
    }

    fn push_answer(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        let certain = self.answer.push(&self.format, self.tools.as_deref(), text);
        self.add(Piece::Text, certain, pieces);
    }

    /// A special token that was no markup where it stood has no text.
    fn add(&self, kind: fn(String) -> Piece, mut text: String, pieces: &mut Vec<Piece>) {
        text.retain(|character| !self.reads(character));
        if !text.is_empty() {
            pieces.push(kind(text));
        }
    }
}
