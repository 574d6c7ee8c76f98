//! Builds the rules of a grammar in llguidance's Lark syntax.

use std::fmt;

use serde_json::{Value, json};

use super::{Grammar, schemas};
use crate::chat::{Segment, Vocabulary};
use crate::markup::{Pattern, Slot};

/// Things that follow one another.
pub(super) struct Sequence<'a> {
    vocabulary: &'a Vocabulary,
    expressions: Vec<String>,
    /// Fixed texts in a row become one literal. The lexer does not go back, so it could not tell
    /// ` to=` before a tool's name from the start of ` to=self`.
    pending_text: String,
}

pub(super) struct Rules<'a> {
    vocabulary: &'a Vocabulary,
    lines: Vec<String>,
    pub unenforced: Vec<String>,
}

/// How many characters a text may have.
#[derive(Clone, Copy)]
pub(super) struct Length {
    pub least: u64,
    pub most: Option<u64>,
}

impl Sequence<'_> {
    /// Adds text that holds no control token, whatever it looks like.
    pub fn text(&mut self, text: &str) {
        self.pending_text += text;
    }

    /// Adds a text of the reply format.
    pub fn markup(&mut self, text: &str) {
        for segment in self.vocabulary.segments(&self.vocabulary.to_names(text)) {
            match segment {
                Segment::Text(text) => self.text(text),
                Segment::Token(id) => self.any_token(&[id]),
            }
        }
    }

    pub fn pattern(&mut self, pattern: &Pattern, name: &str) {
        for slot in &pattern.slots {
            match slot {
                Slot::Fixed(text) => self.markup(text),
                Slot::Name => self.text(name),
                Slot::Any => self.expression("/[0-9A-Za-z]{1,9}/".into()),
            }
        }
    }

    pub fn any_token(&mut self, ids: &[u32]) {
        let ids: Vec<String> = ids.iter().map(u32::to_string).collect();
        self.expression(format!("<[{}]>", ids.join(",")));
    }

    pub fn one_of(&mut self, alternatives: &[Sequence]) {
        let alternatives: Vec<String> = alternatives.iter().map(Sequence::to_string).collect();
        self.expression(format!("({})", alternatives.join(" | ")));
    }

    pub fn expression(&mut self, expression: String) {
        if !self.pending_text.is_empty() {
            let text = std::mem::take(&mut self.pending_text);
            self.expressions.push(literal(&text));
        }
        self.expressions.push(expression);
    }
}

impl fmt::Display for Sequence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.expressions.join(" "))?;
        if !self.pending_text.is_empty() || self.expressions.is_empty() {
            write!(out, " {}", literal(&self.pending_text))?;
        }
        Ok(())
    }
}

impl<'a> Rules<'a> {
    pub fn new(vocabulary: &'a Vocabulary) -> Self {
        Self {
            vocabulary,
            lines: Vec::new(),
            unenforced: Vec::new(),
        }
    }

    pub fn sequence(&self) -> Sequence<'a> {
        Sequence {
            vocabulary: self.vocabulary,
            expressions: Vec::new(),
            pending_text: String::new(),
        }
    }

    /// Adds a rule, and returns its name.
    pub fn add(&mut self, definition: impl fmt::Display) -> String {
        self.add_named("rule", "", definition)
    }

    fn add_named(&mut self, stem: &str, options: &str, definition: impl fmt::Display) -> String {
        let name = format!("{stem}{}", self.lines.len());
        self.lines.push(format!("{name}{options}: {definition}"));
        name
    }

    /// Adds a rule for JSON that fits a schema.
    pub fn json(&mut self, schema: &Value) -> String {
        self.add(format!("%json {}", strict_schema(schema, " ")))
    }

    /// As [`Self::json`], without spaces.
    pub fn compact_json(&mut self, schema: &Value) -> String {
        self.add(format!("%json {}", strict_schema(schema, "")))
    }

    /// Adds any text that does not hold `end` to a sequence, and then `end`.
    pub fn text_through(&mut self, sequence: &mut Sequence, length: Option<Length>, end: &str) {
        let text = format!("(?s:.{})", length.map_or("*".into(), Length::quantifier));
        let end = self.vocabulary.to_names(end);
        let segments = self.vocabulary.segments(&end);
        let [Segment::Text(before_token), Segment::Token(_), ..] = segments[..] else {
            let definition = format!("/{text}{}/", escape(&end));
            return sequence.expression(self.add_named("text", "[lazy]", definition));
        };
        // No expression matches a control token, but the model could spell its name.
        let spelled = escape(end.trim());
        let definition = format!(
            "/{text}{}/ & ~/(?s:.*){spelled}(?s:.*)/",
            escape(before_token)
        );
        sequence.expression(self.add_named("TEXT", "", definition));
        sequence.markup(&end[before_token.len()..]);
    }

    pub fn finish(self, start: &Sequence) -> Grammar {
        Grammar {
            text: format!("start: {start}\n{}\n", self.lines.join("\n")),
            unenforced: self.unenforced,
        }
    }
}

impl Length {
    pub fn quantifier(self) -> String {
        let most = self.most.map(|most| most.to_string()).unwrap_or_default();
        format!("{{{},{most}}}", self.least)
    }
}

/// Quotes `text` for Lark, whose strings are written like JSON's.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

/// Quotes `text` for a regular expression between slashes.
fn escape(text: &str) -> String {
    regex::escape(text).replace('/', r"\/").replace('\n', r"\n")
}

/// Narrows a schema so that a model cannot fill its whole reply with things that nobody wants.
fn strict_schema(schema: &Value, space: &str) -> Value {
    let mut schema = if schema.is_object() {
        schema.clone()
    } else {
        json!({"type": "object"})
    };
    schemas::close_objects(&mut schema);
    // A model could write white space for ever.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": format!(",{space}"),
        "key_separator": format!(":{space}"),
    });
    schema
}
