//! Builds the prompt for a conversation's next reply.

use std::borrow::Cow;

use super::Prompt;
use super::continuation::{Continuation, Draft, continue_from};
use super::history::{Parent, explain_branch, find_parent};
use super::length::{check_text_length, measure};
use crate::chat::conversation::{Conversation, Message, Role};
use crate::error::ApiError;
use crate::markup::{ReplyFormat, Start};
use crate::store::{CallHistory, Store};
use crate::trace::{Branch, History};
use crate::upstream::generate::Policy;
use crate::upstream::generate::request::Request;
use crate::upstream::generate::steering::Steering;

/// The tag that a prompt ends with is looked for in this many bytes.
const TAIL_BYTES: usize = 256;

pub(super) struct Builder<'a> {
    pub policy: &'a Policy,
    pub request: &'a Request,
    pub store: &'a Store,
    pub session: &'a str,
}

/// The start of the reply, as a last message of the assistant's gives it.
enum Prefill {
    None,
    /// The message is empty. Rendered, it would close the reasoning before it had begun.
    Empty,
    /// The message is rendered, and left open.
    Answer(String),
    /// Templates close any reasoning that they render, so this is written after the turn's opening.
    Reasoning(String),
}

impl Builder<'_> {
    pub fn build(&self, conversation: &Conversation) -> Result<Prompt, ApiError> {
        let tokenizer = &self.policy.tokenizer;
        let vocabulary = &tokenizer.vocabulary;
        let format = tokenizer.reply_format();
        let steering = Steering::new(self.request, self.policy);

        let mut messages = conversation.messages.as_slice();
        let opening = History::start(tokenizer.fingerprint, conversation);
        let mut histories = opening.along(messages);
        let calls = self.earlier_calls(messages)?;
        let mut parent = self.find_parent(&calls, &histories, messages)?;
        let mut prefill = Prefill::None;
        if let Some((last, earlier)) = messages.split_last()
            && self.is_prefill(last, earlier.len(), parent.as_ref())?
        {
            steering.check_allows_prefill()?;
            prefill = Prefill::of(last, format);
            messages = earlier;
            histories.pop();
            parent = self.find_parent(&calls, &histories, messages)?;
        }

        let shown = as_shown(conversation, &prefill, steering.note());
        let text = tokenizer.render(&shown)?;
        check_text_length(self.policy, &text)?;
        let mut prompt = Prompt {
            history: Some(histories.last().copied().unwrap_or(opening)),
            branch: self.unknown_reply(&calls, messages, parent.as_ref())?,
            ..Prompt::default()
        };
        let mut draft = self.draft(parent, &shown, text, &mut prompt)?;

        let tail_start = draft.text.len().saturating_sub(TAIL_BYTES);
        let tail = &draft.text[draft.text.floor_char_boundary(tail_start)..];
        prompt.start = Start::after(&vocabulary.to_symbols(tail), format);
        match prefill {
            Prefill::None | Prefill::Empty => {
                prompt.lead = steering.lead(format, prompt.start);
                draft.text += &vocabulary.to_names(&vocabulary.escape_text(prompt.lead.clone()));
            }
            Prefill::Answer(answer) => {
                prompt.start = Start::Answer;
                prompt.prefill = Some(answer);
            }
            Prefill::Reasoning(reasoning) => {
                if !matches!(prompt.start, Start::Reasoning(_)) {
                    let openings = format.reasoning.iter().take(1);
                    draft
                        .text
                        .extend(openings.map(|form| vocabulary.to_names(&form.opening)));
                }
                draft.text += &vocabulary.escape_text(reasoning);
                prompt.start = Start::WithinReasoning;
                prompt.prefill = Some(String::new());
            }
        }

        measure(self.policy, &draft.text)?;
        let new_ids = vocabulary.encode(&draft.text)?.into_iter();
        prompt.ids = draft.ids;
        prompt
            .ids
            .extend(new_ids.skip(usize::from(draft.repeats_turn_end)));
        Ok(prompt)
    }

    fn earlier_calls(&self, messages: &[Message]) -> Result<Vec<CallHistory>, ApiError> {
        if !self.policy.token_continuation || last_reply(messages).is_none() {
            return Ok(Vec::new());
        }
        Ok(self
            .store
            .look_up(|reader| reader.histories(self.session))?)
    }

    fn find_parent(
        &self,
        calls: &[CallHistory],
        histories: &[History],
        messages: &[Message],
    ) -> Result<Option<Parent>, ApiError> {
        if calls.is_empty() {
            return Ok(None);
        }
        Ok(self.store.look_up(|reader| {
            find_parent(
                reader,
                calls,
                histories,
                messages,
                &self.policy.tokenizer.vocabulary,
            )
        })?)
    }

    /// Whether the last message, which stands at `index`, is the start of the reply.
    fn is_prefill(
        &self,
        last: &Message,
        index: usize,
        parent: Option<&Parent>,
    ) -> Result<bool, ApiError> {
        let can_be_continued = last.role == Role::Assistant && last.tool_calls.is_empty();
        match self.request.continues_last_message {
            Some(true) if !can_be_continued => Err(ApiError::invalid(
                "only a last message of the assistant's, without tool calls, can be continued",
            )),
            Some(asked) => Ok(asked),
            None if self.request.schema.is_some() || self.request.tool_choice.must_call() => {
                Ok(false)
            }
            None => {
                // A reply that the model itself has ended has nothing to be continued.
                let stop_tokens = &self.policy.tokenizer.stop_tokens;
                let own_reply = parent.filter(|parent| parent.reply_index == index);
                let last_id = own_reply.and_then(|parent| parent.reply.ids.last());
                Ok(can_be_continued && !last_id.is_some_and(|id| stop_tokens.contains(id)))
            }
        }
    }

    /// Says where the conversation left the session's calls, if its last reply is none of theirs.
    fn unknown_reply(
        &self,
        calls: &[CallHistory],
        messages: &[Message],
        parent: Option<&Parent>,
    ) -> Result<Option<Branch>, ApiError> {
        let Some(last_reply) = last_reply(messages) else {
            return Ok(None);
        };
        if calls.is_empty() || parent.is_some_and(|parent| parent.reply_index == last_reply) {
            return Ok(None);
        }
        let up_to_reply = &messages[..=last_reply];
        Ok(self
            .store
            .look_up(|reader| explain_branch(reader, calls, up_to_reply))?)
    }

    /// Goes on from the parent's ids if that can be done, and notes in `prompt` whether it was.
    fn draft(
        &self,
        parent: Option<Parent>,
        shown: &Conversation,
        text: String,
        prompt: &mut Prompt,
    ) -> Result<Draft, ApiError> {
        if let Some(parent) = parent {
            match continue_from(&parent, self.policy, shown, &text)? {
                Continuation::Possible(draft) => {
                    prompt.continues = Some(parent.reply.trace_id);
                    return Ok(draft);
                }
                Continuation::Impossible { reason } => {
                    prompt.branch = Some(Branch {
                        from: parent.reply.trace_id,
                        message: parent.reply_index,
                        reason,
                    });
                }
            }
        }
        Ok(Draft {
            ids: Vec::new(),
            text,
            repeats_turn_end: false,
        })
    }
}

impl Prefill {
    fn of(message: &Message, format: &ReplyFormat) -> Self {
        let content = &message.content;
        if content.is_empty() && message.reasoning.is_empty() {
            return Self::Empty;
        }
        if content.is_empty() {
            return Self::Reasoning(message.reasoning.clone());
        }
        // Clients begin a model's thinking for it by writing the tag themselves.
        if let Some(form) = format.reasoning.first()
            && let Some(thought) = content.trim_start().strip_prefix(form.opening.trim())
            && !thought.contains(&form.end)
        {
            return Self::Reasoning(thought.trim_start().into());
        }
        Self::Answer(content.clone())
    }
}

/// The conversation as it is rendered.
fn as_shown<'a>(
    conversation: &'a Conversation,
    prefill: &Prefill,
    note: Option<String>,
) -> Cow<'a, Conversation> {
    let mut shown = Cow::Borrowed(conversation);
    match (prefill, note) {
        (Prefill::Answer(_), _) => shown.to_mut().ends_in_prefill = true,
        (Prefill::Reasoning(_) | Prefill::Empty, _) => drop(shown.to_mut().messages.pop()),
        (Prefill::None, None) => {}
        // Only what follows the last reply is new to a prompt that continues earlier ids.
        (Prefill::None, Some(note)) => {
            let messages = &mut shown.to_mut().messages;
            match messages.last_mut() {
                Some(last) if last.role != Role::Assistant => last.content += &note,
                _ => messages.push(Message::new(Role::User, note.trim_start().into())),
            }
        }
    }
    shown
}

fn last_reply(messages: &[Message]) -> Option<usize> {
    messages
        .iter()
        .rposition(|message| message.role == Role::Assistant)
}
