//! Renders a finished conversation into the ids that its calls would have had, had the model made them.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::ChatTokenizer;
use super::conversation::{Conversation, Message, Role};
use super::custom_tool;
use super::template::Turn;
use super::vocabulary::unique_marker;
use crate::episode::rows::{MergedRow, merge_call};
use crate::markup::{Start, known};

/// What opens a reply in a prompt alone, such as an empty thought, is never longer than this.
const LONGEST_OPENING_BYTES: usize = 80;

/// A conversation to learn from.
pub struct Transcript<'a> {
    /// Chat Completions messages. One of the assistant's with a `weight` of 0 is only context.
    pub messages: &'a [Value],
    /// Chat Completions tools.
    pub tools: &'a [Value],
    /// As a request's `chat_template_kwargs`.
    pub template_variables: Map<String, Value>,
    /// As in a [`Policy`](crate::Policy).
    pub token_continuation: bool,
    /// As in a [`Policy`](crate::Policy).
    pub keep_thinking: bool,
}

/// A transcript as token rows.
#[derive(Default)]
pub struct RenderedTranscript {
    /// Each reply is numbered by its message.
    pub rows: Vec<MergedRow>,
    /// What is amiss with its replies.
    pub flaws: Vec<Flaw>,
}

/// A way in which a rendered reply may teach something else than was meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    /// The model's template has no place for its reasoning.
    UnshownReasoning,
    /// The template has no place for the text beside its calls.
    UnshownText,
    /// The template writes only the first of its calls.
    UnshownCalls,
    /// It has neither text nor calls.
    Empty,
}

/// The last reply that was rendered.
struct Parent {
    index: usize,
    /// Its prompt and itself.
    ids: Vec<u32>,
    has_thinking: bool,
}

impl ChatTokenizer {
    /// Renders each of the assistant's messages after the prompt that the gateway would give it.
    #[doc(hidden)]
    pub fn render_transcript(&self, transcript: Transcript) -> Result<RenderedTranscript> {
        let mut tools = transcript.tools.to_vec();
        custom_tool::replace_all(&mut tools);
        ensure!(
            tools
                .iter()
                .all(|tool| tool["function"]["name"].is_string()),
            "each of `tools` must be a function with a name"
        );
        let mut conversation = Conversation {
            tools,
            template_variables: transcript.template_variables.clone(),
            ..Conversation::default()
        };

        // A template may know thoughts only in order to cut them out of the content.
        let has_place_for_thought = self.thinks() || self.template.mentions(&known::think().end);
        let mut rendered = RenderedTranscript::default();
        let mut parent = None;
        for (index, given) in transcript.messages.iter().enumerate() {
            let mut add = || {
                let mut message = Message::parse(given)?;
                if has_place_for_thought {
                    take_out_thought(&mut message);
                }
                if message.role == Role::Assistant && is_trained(given)? {
                    let prompt = self.render(&conversation)?;
                    let prompt_ids =
                        self.prompt_ids(&conversation, &prompt, parent.take(), &transcript)?;
                    let reply = self.reply_text(&conversation, &prompt, &message)?;
                    let reply_ids = self.reply_ids(&conversation, &message, &reply)?;
                    rendered.flaws.extend(self.flaws_of(&message, &reply));
                    if self.drops_calls(&conversation, &prompt, &message, &reply_ids)? {
                        rendered.flaws.push(Flaw::UnshownCalls);
                    }
                    merge_call(&mut rendered.rows, index, &prompt_ids, &reply_ids);
                    parent = Some(Parent {
                        index,
                        has_thinking: self.has_thinking(&reply_ids)?,
                        ids: [prompt_ids, reply_ids].concat(),
                    });
                }
                conversation.messages.push(message);
                anyhow::Ok(())
            };
            add().with_context(|| format!("message {index}"))?;
        }
        Ok(rendered)
    }

    /// Compares a reply with its rendered text.
    fn flaws_of(&self, reply: &Message, text: &str) -> Vec<Flaw> {
        let is_shown = |part: &str| text.contains(&self.vocabulary.escape_text(part.trim().into()));
        let mut flaws = Vec::new();
        if !is_shown(&reply.reasoning) {
            flaws.push(Flaw::UnshownReasoning);
        }
        if !reply.tool_calls.is_empty() && !is_shown(&reply.content) {
            flaws.push(Flaw::UnshownText);
        }
        if reply.tool_calls.is_empty() && reply.content.trim().is_empty() {
            flaws.push(Flaw::Empty);
        }
        flaws
    }

    /// Whether a reply with several calls would have the same ids with only its first.
    fn drops_calls(
        &self,
        conversation: &Conversation,
        prompt: &str,
        reply: &Message,
        ids: &[u32],
    ) -> Result<bool> {
        if reply.tool_calls.len() < 2 {
            return Ok(false);
        }
        let mut shorter = reply.clone();
        shorter.tool_calls.truncate(1);
        let text = self.reply_text(conversation, prompt, &shorter)?;
        Ok(self.reply_ids(conversation, &shorter, &text)? == ids)
    }

    /// Whether the ids hold a whole thought.
    pub(crate) fn has_thinking(&self, ids: &[u32]) -> Result<bool, crate::error::ApiError> {
        let text = self
            .vocabulary
            .to_symbols(&self.vocabulary.decode_all(ids)?);
        let mut forms = self.format.reply.reasoning.iter();
        Ok(forms.any(|form| text.contains(form.opening.trim()) && text.contains(&form.end)))
    }

    /// Goes on from the last reply's ids wherever a live call would.
    fn prompt_ids(
        &self,
        conversation: &Conversation,
        prompt: &str,
        parent: Option<Parent>,
        transcript: &Transcript,
    ) -> Result<Vec<u32>> {
        if transcript.token_continuation
            && let Some(mut parent) = parent
            && let Ok(bridge) = self.bridge(conversation, parent.index, prompt)
            && parent
                .ids
                .last()
                .is_some_and(|id| bridge.turn_ends.contains(id))
            && (transcript.keep_thinking || bridge.keeps_thinking || !parent.has_thinking)
        {
            parent
                .ids
                .extend(self.vocabulary.encode(&bridge.text)?.into_iter().skip(1));
            return Ok(parent.ids);
        }
        let ids = self.vocabulary.encode(prompt)?;
        ensure!(!ids.is_empty(), "nothing comes before it");
        Ok(ids)
    }

    /// Returns what the model must write after `prompt`, and perhaps some layout after that.
    fn reply_text(
        &self,
        conversation: &Conversation,
        prompt: &str,
        reply: &Message,
    ) -> Result<String> {
        let ending_in = |last: Message| {
            let messages = [&conversation.messages[..], &[last]].concat();
            self.run_template(messages, conversation, Turn::Closed)
        };
        let closed = ending_in(reply.clone())?;
        if let Some(text) = closed.strip_prefix(prompt) {
            return Ok(text.into());
        }

        // Some templates drop earlier thinking once the answer has come. It has no bearing on the reply.
        let is_thought = |it: &Message| {
            !it.reasoning.is_empty() || !it.tool_calls.is_empty() && !it.content.is_empty()
        };
        if conversation.messages.iter().any(is_thought) {
            let mut bare = conversation.clone();
            for message in bare.messages.iter_mut().filter(|it| is_thought(it)) {
                message.reasoning.clear();
                if !message.tool_calls.is_empty() {
                    message.content.clear();
                }
            }
            return self.reply_text(&bare, &self.render(&bare)?, reply);
        }

        // The prompt opens a thought, or holds an empty one, which a finished turn does not show.
        let plain = ending_in(Message::new(Role::Assistant, unique_marker()))?;
        let mut pairs = prompt.bytes().zip(plain.bytes());
        let shared = pairs
            .position(|(first, second)| first != second)
            .unwrap_or(prompt.len());
        let (before, opening) = prompt.split_at(prompt.floor_char_boundary(shared));
        let unthinking = ending_in(Message {
            reasoning: String::new(),
            ..reply.clone()
        })?;
        let answer = match unthinking.strip_prefix(before) {
            Some(answer) if opening.len() <= LONGEST_OPENING_BYTES => answer,
            _ => bail!("the chat template does not show it after its own prompt"),
        };

        let format = &self.format.reply;
        let tail = &prompt
            [prompt.floor_char_boundary(prompt.len().saturating_sub(LONGEST_OPENING_BYTES))..];
        let Start::Reasoning(form) = Start::after(&self.vocabulary.to_symbols(tail), format) else {
            return Ok(answer.into());
        };
        let form = &format.reasoning[form];
        let thought = self.vocabulary.escape_text(reply.reasoning.clone());
        let end = self.vocabulary.to_names(&form.end);
        // Some templates write the end of a thought even where there is none.
        let answer = match answer.split_once(&end) {
            Some((layout, rest)) if layout.trim().is_empty() => rest.trim_start(),
            _ => answer,
        };
        Ok(format!(
            "{thought}{}{answer}",
            self.vocabulary.to_names(&form.closing)
        ))
    }

    /// Encodes a reply up to the token at which sampling would stop.
    fn reply_ids(
        &self,
        conversation: &Conversation,
        reply: &Message,
        text: &str,
    ) -> Result<Vec<u32>> {
        let mut ids = self.vocabulary.encode(text)?;
        if let Some(end) = ids.iter().position(|id| self.stop_tokens.contains(id)) {
            ids.truncate(end + 1);
            return Ok(ids);
        }

        // In some templates, only the opening of the next turn ends this one.
        let mut next = Message::new(Role::User, "Go on.".into());
        if let Some(call) = reply.tool_calls.first() {
            next.role = Role::Tool;
            next.labels.insert("tool_call_id".into(), call.id.clone());
            next.labels.insert("name".into(), call.name.clone().into());
        }
        let mut longer = conversation.clone();
        longer.messages.extend([reply.clone(), next]);
        let bridge = self.bridge(&longer, conversation.messages.len(), &self.render(&longer)?);
        let turn_ends = bridge.map(|bridge| bridge.turn_ends).unwrap_or_default();
        let stop = turn_ends
            .iter()
            .find(|id| self.stop_tokens.contains(id))
            .or(self.stop_tokens.first());
        let stop = stop.context("the model has no token that ends a reply")?;
        if let Some(end) = ids.iter().rposition(|id| turn_ends.contains(id)) {
            ids.truncate(end);
        }
        ids.push(*stop);
        Ok(ids)
    }
}

/// Many datasets write reasoning into the content, as DeepSeek-R1 does. Its opening tag may be
/// missing, since that is a part of the prompt.
fn take_out_thought(message: &mut Message) {
    let form = known::think();
    if message.role == Role::Assistant
        && message.reasoning.is_empty()
        && let Some((opened, answer)) = message.content.split_once(&form.end)
    {
        let thought = opened.trim().trim_start_matches(form.opening.trim());
        message.reasoning = thought.trim_start().into();
        message.content = answer.trim_start().into();
    }
}

fn is_trained(message: &Value) -> Result<bool> {
    let weight = &message["weight"];
    ensure!(
        weight.is_null() || *weight == 0.0 || *weight == 1.0,
        "its `weight` must be 0 or 1"
    );
    Ok(*weight != 0.0)
}
