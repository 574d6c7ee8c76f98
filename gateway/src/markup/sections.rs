//! Tells a reply's reasoning from the rest as it arrives, and drops the tags around both.

use super::format::ReplyFormat;
use super::held::Held;
use super::pattern::{Prefix, strip_fixed};

/// An opening is looked for in this many bytes, so that white space in one cannot hold it for ever.
const LONGEST_OPENING: usize = 256;

/// Where a prompt leaves its reply.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Start {
    /// The reply may open its reasoning.
    #[default]
    Turn,
    /// Inside the reasoning of the form at this index.
    Reasoning(usize),
    /// Inside reasoning of the first form, which the client has begun.
    WithinReasoning,
    /// Right after the tag that ends the reasoning.
    AfterReasoning,
    /// Inside the answer.
    Answer,
}

#[derive(Debug, PartialEq)]
pub(super) enum Part {
    Reasoning(String),
    /// Text of the answer, with any calls in it.
    Answer(String),
    /// In a format that announces its answers, a message that is not announced may be a call.
    NewMessage {
        is_answer: bool,
    },
}

#[derive(Clone, Copy)]
enum State {
    /// It is not known yet what kind of text follows.
    Boundary,
    Reasoning(usize),
    Answer,
}

#[derive(Clone)]
pub(super) struct Sections {
    state: State,
    held: Held,
    /// Whether only white space has come since the last tag. That is layout, and is dropped.
    is_after_tag: bool,
    has_ended: bool,
}

impl Start {
    /// Where a reply stands after `prompt`, which ends with the opening of its turn.
    pub fn after(prompt: &str, format: &ReplyFormat) -> Self {
        for (index, reasoning) in format.reasoning.iter().enumerate() {
            if prompt.trim_end().ends_with(reasoning.opening.trim()) {
                return Self::Reasoning(index);
            }
            if prompt.trim_end().ends_with(&reasoning.end) {
                return Self::AfterReasoning;
            }
        }
        Self::Turn
    }
}

impl Sections {
    pub fn new(start: Start) -> Self {
        let state = match start {
            Start::Turn | Start::AfterReasoning => State::Boundary,
            Start::Reasoning(index) => State::Reasoning(index),
            Start::WithinReasoning => State::Reasoning(0),
            Start::Answer => State::Answer,
        };
        Self {
            state,
            held: Held::default(),
            is_after_tag: matches!(start, Start::Reasoning(_) | Start::AfterReasoning),
            has_ended: false,
        }
    }

    /// Takes in more text, and returns the parts that are now certain.
    pub fn push(&mut self, format: &ReplyFormat, text: &str) -> Vec<Part> {
        self.held.text.push_str(text);
        let mut parts = Vec::new();
        loop {
            if self.is_after_tag {
                self.held.set_spaces_aside();
                self.held.spaces.clear();
                self.is_after_tag = self.held.text.is_empty();
            }
            // Each of these returns the next state, or `None` if it needs more text.
            let next = match self.state {
                State::Boundary => self.read_opening(format, &mut parts),
                State::Reasoning(index) => self.read_reasoning(format, index, &mut parts),
                State::Answer => self.read_answer(format, &mut parts),
            };
            match next {
                Some(state) => self.state = state,
                None => return parts,
            }
        }
    }

    /// Ends the reply, and returns the parts that were held back.
    pub fn finish(&mut self, format: &ReplyFormat) -> Vec<Part> {
        self.has_ended = true;
        let mut parts = self.push(format, "");
        let rest = self.held.take_all();
        match self.state {
            State::Reasoning(_) => parts.push(Part::Reasoning(rest.trim_end().into())),
            State::Boundary | State::Answer => parts.push(Part::Answer(rest)),
        }
        parts
    }

    fn read_opening(&mut self, format: &ReplyFormat, parts: &mut Vec<Part>) -> Option<State> {
        self.held.set_spaces_aside();
        if self.held.text.is_empty() {
            return None;
        }

        let text = &self.held.text;
        let near = &text[..text.floor_char_boundary(LONGEST_OPENING)];
        let can_grow = !self.has_ended && text.len() < LONGEST_OPENING;
        for (opening, state) in openings(format) {
            match strip_fixed(near, opening) {
                Prefix::Found(rest) => {
                    self.skip_tag(near.len() - rest.len());
                    if matches!(state, State::Answer) {
                        parts.push(Part::NewMessage { is_answer: true });
                    }
                    return Some(state);
                }
                Prefix::Unfinished if can_grow => return None,
                Prefix::Unfinished | Prefix::Absent => {}
            }
        }
        if !format.answer_openings.is_empty() {
            parts.push(Part::NewMessage { is_answer: false });
        }
        Some(State::Answer)
    }

    fn read_reasoning(
        &mut self,
        format: &ReplyFormat,
        index: usize,
        parts: &mut Vec<Part>,
    ) -> Option<State> {
        let search = self.held.take_before(&[&format.reasoning[index].end]);
        parts.push(Part::Reasoning(search.before));
        self.skip_tag(search.found?.len());
        Some(State::Boundary)
    }

    fn read_answer(&mut self, format: &ReplyFormat, parts: &mut Vec<Part>) -> Option<State> {
        let ends: Vec<&str> = format.message_ends.iter().map(String::as_str).collect();
        let search = self.held.take_before(&ends);
        // A stop string may be white space, so none is held back.
        let spaces = std::mem::take(&mut self.held.spaces);
        parts.push(Part::Answer(search.before + &spaces));
        self.skip_tag(search.found?.len());
        Some(State::Boundary)
    }

    fn skip_tag(&mut self, bytes: usize) {
        self.held.skip(bytes);
        self.is_after_tag = true;
    }
}

/// What may stand at a boundary, each with the state that it leads to.
fn openings(format: &ReplyFormat) -> Vec<(&str, State)> {
    let mut openings = vec![(format.message_header.as_str(), State::Boundary)];
    for (index, reasoning) in format.reasoning.iter().enumerate() {
        openings.push((&reasoning.opening, State::Reasoning(index)));
    }
    for opening in &format.answer_openings {
        openings.push((opening, State::Answer));
    }
    openings.retain(|(opening, _)| !opening.trim().is_empty());
    openings
}
