//! Passes an answer's text on as it arrives, until a tool call may have begun. All after that is
//! held until the reply ends, since a call that turns out malformed stays text.

use super::calls::{TextAndCalls, Tools};
use super::format::{Arguments, CallForm, ReplyFormat};
use super::held::Held;
use super::pattern::{Prefix, strip_fixed};

#[derive(Clone, Default)]
pub(super) struct Answer {
    held: Held,
    /// Whether the answer has begun as prose, after which a call without a tag cannot start.
    has_text: bool,
    /// The messages since a call may have begun.
    undecided: Vec<String>,
    /// The start of `undecided` that the prompt holds, and that is no part of the reply's text.
    primed: String,
}

impl Answer {
    /// Takes in more text, and returns what is now known to be no part of a call.
    pub fn push(&mut self, format: &ReplyFormat, tools: Option<&Tools>, text: &str) -> String {
        if let Some(message) = self.undecided.last_mut() {
            message.push_str(text);
            return String::new();
        }
        self.held.text.push_str(text);
        let forms = match tools {
            Some(_) => format.calls.as_slice(),
            None => &[],
        };

        if !self.has_text && format.answer_openings.is_empty() {
            self.held.set_spaces_aside();
            if !self.held.text.is_empty() && forms.iter().any(|form| self.may_begin(form)) {
                self.undecided.push(self.held.take_all());
                return String::new();
            }
            self.has_text = !self.held.text.is_empty();
        }

        let triggers: Vec<&str> = forms.iter().filter_map(CallForm::trigger).collect();
        if triggers.is_empty() && format.answer_padding.is_empty() && self.has_text {
            return self.held.take_all();
        }
        let search = self.held.take_before(&triggers);
        if search.found.is_some() {
            self.undecided.push(self.held.take_all());
        }
        search.before
    }

    /// Takes in text that the prompt holds, and keeps only what may begin a call. Returns its length.
    pub fn prime(&mut self, format: &ReplyFormat, tools: Option<&Tools>, text: &str) -> usize {
        self.push(format, tools, text);
        self.held.take_all();
        self.primed = self.undecided.concat();
        self.primed.len()
    }

    /// Whether the answer's first character is that of a call without a tag.
    fn may_begin(&self, form: &CallForm) -> bool {
        let lead = match (form.first.lead().trim(), &form.arguments) {
            ("", Arguments::Envelope(_)) => "{",
            (lead, _) => lead,
        };
        let first_character = &lead[..lead.ceil_char_boundary(1)];
        form.trigger().is_none() && strip_fixed(&self.held.text, first_character) != Prefix::Absent
    }

    /// Starts another message of the reply, and returns what is left of the last one.
    pub fn start_message(&mut self, is_answer: bool) -> String {
        let rest = self.held.take_all();
        if !is_answer || !self.undecided.is_empty() {
            self.undecided.push(String::new());
        }
        rest
    }

    pub fn finish(&mut self, format: &ReplyFormat, tools: Option<&Tools>) -> TextAndCalls {
        let mut found = TextAndCalls {
            text: self.held.take_all(),
            calls: Vec::new(),
            malformed: 0,
        };
        for message in std::mem::take(&mut self.undecided) {
            match tools {
                Some(tools) => tools.take_calls(format, &message, &mut found),
                None => found.text += &message,
            }
        }
        if found.text.starts_with(&self.primed) {
            found.text.drain(..self.primed.len());
        }
        if let Some(unpadded) = found.text.strip_suffix(&format.answer_padding) {
            found.text.truncate(unpadded.len());
        }
        found
    }
}
