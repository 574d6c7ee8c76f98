//! Learns how a model writes its replies from how its template writes earlier ones.

mod calls;

use std::sync::Arc;

use anyhow::{Result, bail};
use serde_json::Value;

use super::probe::{
    ANSWER, NAMES, Probe, QUESTION, THOUGHT, answer, calling, message, question, strings,
    thinking_replies, tools,
};
use crate::chat::conversation::{Message, Role};
use crate::markup::{
    CallForm, Parser, Pattern, Piece, Reasoning, ReplyFormat, Start, Tools, known,
    response_template, tags,
};

/// How a template ends an assistant's turn. The texts have special tokens by name.
#[derive(Default)]
pub(in crate::chat) struct TurnEnds {
    pub stop_tokens: Vec<u32>,
    /// What stands between an answer and the token that ends its turn.
    pub after_answer: String,
    /// What stands between the last string of a turn's calls and that token. Some of DeepSeek's
    /// templates close a list of one call otherwise than a longer one.
    pub after_calls: Vec<Pattern>,
    /// The token that ends an answer when nothing follows it. gpt-oss samples `<|return|>`, and its
    /// template writes `<|end|>` once the conversation goes on.
    pub last_answer: Option<u32>,
}

/// What a template writes after the question, with special tokens as their symbols.
pub(super) struct Rendered {
    text: String,
    /// Where it leaves the generation prompt, which is about where the model would begin.
    reply_start: usize,
}

impl Rendered {
    fn reply(&self) -> &str {
        &self.text[self.reply_start..]
    }
}

impl Probe<'_> {
    pub(super) fn learn_replies(&mut self, response_template: &Value) -> Result<()> {
        let mut reply = ReplyFormat::default();
        reply.reasoning.extend(self.reasoning());
        self.add_known_forms(&mut reply);
        self.format.thinks = !reply.reasoning.is_empty();
        reply.also_read(ReplyFormat {
            reasoning: vec![known::think()],
            ..ReplyFormat::default()
        });
        self.learn_answer(&mut reply);
        self.learn_turn_end(&reply);
        let learned_calls = self.learn_calls(&reply);
        reply.calls.splice(0..0, learned_calls);
        self.add_response_template(response_template, &mut reply);

        if reply.calls.is_empty() && self.format.calls.is_none() {
            self.format.has_generic_tool_format = true;
            self.format.shows_tools = false;
            self.format.shows_results = false;
        }
        let is_tagged = |form: &CallForm| form.trigger() == Some("<tool_call>");
        if self.format.has_generic_tool_format || reply.calls.iter().any(is_tagged) {
            reply.also_read(ReplyFormat {
                calls: known::tagged_calls(),
                ..ReplyFormat::default()
            });
        }
        let stop_tokens = &mut self.format.turn_ends.stop_tokens;
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        self.format.reply = Arc::new(reply);
        self.check_calls_are_read()
    }

    /// Renders the question and what follows it.
    fn after_question(&self, following: &[Message]) -> Rendered {
        let tail = |messages| {
            let text = self.render(messages);
            let tail = text.rsplit(QUESTION).next().unwrap_or_default();
            self.vocabulary.to_symbols(tail)
        };
        let text = tail([&[question()], following].concat());
        let reply_start = tags::common_prefix(&text, &tail(vec![question()])).len();
        Rendered { text, reply_start }
    }

    fn reasoning(&self) -> Option<Reasoning> {
        let mut turns = thinking_replies()
            .into_iter()
            .map(|reply| self.after_question(&[reply]));
        let turn = turns.find(|turn| turn.reply().contains(THOUGHT))?;
        let (before, after) = turn.text.split_once(THOUGHT)?;
        let mut opening = before.get(turn.reply_start..)?;
        if opening.trim().is_empty() {
            // The generation prompt has opened the reasoning already.
            opening = &before[tags::all(before).pop()?.start..];
        }
        let end = tags::leading(after)?;
        let rest = after.trim_start()[end.len()..].trim_start();
        Some(Reasoning {
            opening: opening.into(),
            end: end.into(),
            closing: after[..after.len() - rest.len()].into(),
        })
    }

    fn add_known_forms(&self, reply: &mut ReplyFormat) {
        for family in &known::FAMILIES {
            let known = (family.format)(&|text| self.vocabulary.to_symbols(text));
            // A model may have another's tokenizer, so a token alone does not change its answers.
            let is_harmless = known.answer_openings.is_empty();
            let has_token = self.vocabulary.id(family.token).is_some();
            if self.template.mentions(family.token) || has_token && is_harmless {
                reply.also_read(known);
            }
        }
    }

    /// Finds what stands around an answer.
    fn learn_answer(&self, reply: &mut ReplyFormat) {
        let plain = self.after_question(&[answer()]);
        let Some((before, after)) = plain.reply().split_once(ANSWER) else {
            return;
        };
        if !after.trim().is_empty() {
            reply.answer_padding = after[..after.len() - after.trim_start().len()].into();
        }
        let opening = skip_empty_sections(before, reply);
        if opening.trim().is_empty() {
            return;
        }
        let mut learned = ReplyFormat {
            answer_openings: vec![opening.into()],
            ..ReplyFormat::default()
        };
        if let [first, _, ..] = tags::all(after)[..] {
            learned.message_ends.push(first.text.into());
        }

        // Muse announces the text that comes before a call otherwise than an answer.
        let remark = Message {
            content: ANSWER.into(),
            ..calling(&[strings()])
        };
        if let Some((before, _)) = self.after_question(&[remark]).reply().split_once(ANSWER) {
            let other = skip_empty_sections(before, reply);
            let is_reasoning = reply.reasoning.iter().any(|form| form.opening == other);
            if other != opening && !other.trim().is_empty() && !is_reasoning {
                learned.answer_openings.push(other.into());
            }
        }

        // Where reasoning is a message of its own, a header stands between it and the answer.
        let [thinking, _] = thinking_replies();
        let both = self.after_question(&[thinking]);
        if let Some((_, after_thought)) = both.text.split_once(THOUGHT)
            && let Some((between, _)) = after_thought.split_once(&format!("{opening}{ANSWER}"))
            && let Some(reasoning) = reply.reasoning.first_mut()
            && let Some(header) = between.strip_prefix(&reasoning.closing)
            && !header.trim().is_empty()
        {
            learned.message_header = header.into();
            learned.message_ends.push(reasoning.end.clone());
            reasoning.closing = between.into();
        }
        learned.also_read(std::mem::take(reply));
        *reply = learned;
    }

    /// Finds the tokens that end an answer. A base model's files name only the end of a document.
    fn learn_turn_end(&mut self, reply: &ReplyFormat) {
        let last = self.after_question(&[answer()]);
        let earlier = self.after_question(&[answer(), message(Role::User, "And then?")]);
        let ends = &mut self.format.turn_ends;
        if let Some((_, after)) = last.text.split_once(ANSWER) {
            let mut message_ends = reply.message_ends.iter();
            let rest = message_ends.find_map(|end| after.trim_start().strip_prefix(end));
            let rest = rest.unwrap_or(after).trim_start();
            // Some templates leave the end of the turn to the header of the next.
            if let Some(id) = self
                .vocabulary
                .leading_token(&self.vocabulary.to_names(rest))
            {
                ends.after_answer = self.vocabulary.to_names(&after[..after.len() - rest.len()]);
                ends.last_answer = Some(id);
                ends.stop_tokens.push(id);
            }
        }
        if let Some((_, after)) = earlier.text.split_once(ANSWER) {
            let after = after.trim_start();
            if !reply.message_ends.iter().any(|end| after.starts_with(end)) {
                let id = self
                    .vocabulary
                    .leading_token(&self.vocabulary.to_names(after));
                ends.stop_tokens.extend(id);
            }
        }
    }

    /// What the template writes is learned exactly, so it stays the form that is written.
    fn add_response_template(&mut self, template: &Value, reply: &mut ReplyFormat) {
        if template.is_null() {
            return;
        }
        let to_symbols = |text: &str| self.vocabulary.to_symbols(text);
        let mut translation = match response_template::translate(template, &to_symbols) {
            Ok(translation) => translation,
            Err(error) => {
                tracing::warn!(
                    "the model's `response_template` is not used, so its replies are read as its \
                     chat template writes them: {error:#}"
                );
                return;
            }
        };
        for end in &translation.turn_ends {
            let id = self.vocabulary.id(&self.vocabulary.to_names(end));
            self.format.turn_ends.stop_tokens.extend(id);
        }
        for form in &mut translation.format.calls {
            let written = form.last.write("", 0);
            form.last = Pattern::new(self.before_stop_token(&written));
        }
        if !self.format.thinks && !translation.format.reasoning.is_empty() {
            self.format.thinks = true;
            let own = std::mem::take(&mut translation.format.reasoning);
            reply.reasoning.splice(0..0, own);
        }
        reply.also_read(translation.format);
    }

    /// All of `text` that stands before any token at which sampling stops.
    fn before_stop_token<'a>(&self, text: &'a str) -> &'a str {
        let stop_tokens = &self.format.turn_ends.stop_tokens;
        for tag in tags::all(text) {
            if self
                .token_of(tag.text)
                .is_some_and(|id| stop_tokens.contains(&id))
            {
                return &text[..tag.start];
            }
        }
        text
    }

    fn token_of(&self, tag: &str) -> Option<u32> {
        self.vocabulary
            .leading_token(&self.vocabulary.to_names(tag))
    }

    /// Refuses a template whose own call would reach an agent as text.
    fn check_calls_are_read(&self) -> Result<()> {
        if self.format.calls.is_none() {
            return Ok(());
        }
        let turn = self.after_question(&[calling(&[strings()])]);
        let written = self.before_stop_token(skip_empty_sections(turn.reply(), &self.format.reply));
        let tools = Tools {
            definitions: tools(),
            parallel: true,
        };
        let format = Arc::clone(&self.format.reply);
        let mut parser = Parser::new(format, Start::Turn, Some(tools), Vec::new());
        parser.push(written);
        if let Some(Piece::Calls(calls)) = parser.finish().last()
            && let [call] = &calls[..]
            && call.name == NAMES[0]
            && serde_json::from_str::<Value>(&call.arguments).is_ok_and(|read| read == strings())
        {
            return Ok(());
        }
        bail!(
            "its chat template writes a tool call in a form that cannot be read back: {:?}. \
             Describe the form in a `response_template` in tokenizer_config.json, or give the \
             model another chat_template.jinja",
            self.vocabulary.to_names(written)
        )
    }
}

/// Moves past the empty reasoning or the empty answer that a template writes before the rest.
fn skip_empty_sections<'a>(mut text: &'a str, format: &ReplyFormat) -> &'a str {
    for reasoning in &format.reasoning {
        let inside = Pattern::new(&reasoning.opening).strip(text).unwrap_or(text);
        if let Some(rest) = Pattern::new(&reasoning.closing).strip(inside) {
            let layout = &reasoning.closing[reasoning.closing.trim_end().len()..];
            text = rest.strip_prefix(layout).unwrap_or(rest);
        }
    }
    for end in &format.message_ends {
        let empty_answer = [format.answer_opening(), end, &format.message_header].concat();
        text = Pattern::new(&empty_answer).strip(text).unwrap_or(text);
    }
    text
}
