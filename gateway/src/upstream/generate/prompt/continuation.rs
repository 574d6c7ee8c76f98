//! Goes on from the exact ids of an earlier call.

use super::history::Parent;
use crate::chat::Vocabulary;
use crate::chat::conversation::Conversation;
use crate::error::ApiError;
use crate::markup::{Reasoning, ReplyFormat};
use crate::store::StoredReply;
use crate::upstream::generate::Policy;

/// A prompt as the ids that it starts with, and the text that is still to be encoded.
pub(super) struct Draft {
    pub ids: Vec<u32>,
    pub text: String,
    /// Whether the text starts with a token that the model has sampled itself, or one like it.
    pub repeats_turn_end: bool,
}

/// Whether a prompt can start with its parent's ids.
pub(super) enum Continuation {
    Possible(Draft),
    /// It must be encoded afresh.
    Impossible {
        reason: String,
    },
}

/// Joins the parent's ids and what follows its reply in `text`, the rendered prompt.
pub(super) fn continue_from(
    parent: &Parent,
    policy: &Policy,
    conversation: &Conversation,
    text: &str,
) -> Result<Continuation, ApiError> {
    let tokenizer = &policy.tokenizer;
    let vocabulary = &tokenizer.vocabulary;
    let format = tokenizer.reply_format();
    let bridge = match tokenizer.bridge(conversation, parent.reply_index, text) {
        Ok(bridge) => bridge,
        Err(reason) => return Ok(Continuation::Impossible { reason }),
    };

    let mut ids = parent.reply.ids.clone();
    let may_keep_thinking = policy.keep_thinking || bridge.keeps_thinking;
    if !may_keep_thinking && tokenizer.has_thinking(&ids)? {
        return Ok(Continuation::Impossible {
            reason: "the template drops earlier thinking, and `keep_thinking` is off".into(),
        });
    }

    let has_ended_turn = ids.last().is_some_and(|id| bridge.turn_ends.contains(id));
    if !has_ended_turn {
        let mut closing = String::new();
        if let Some(reasoning) = unclosed_reasoning(&parent.reply, format, vocabulary)? {
            closing = vocabulary.to_names(&(reasoning.closing.clone() + format.answer_opening()));
        }
        ids.extend(vocabulary.encode(&(closing + &bridge.closing))?);
    }
    Ok(Continuation::Possible(Draft {
        ids,
        text: bridge.text,
        repeats_turn_end: has_ended_turn,
    }))
}

/// The form of the reasoning in which a reply was cut off, if it was.
fn unclosed_reasoning<'a>(
    reply: &StoredReply,
    format: &'a ReplyFormat,
    vocabulary: &Vocabulary,
) -> Result<Option<&'a Reasoning>, ApiError> {
    if !reply.message["reasoning_content"].is_string() {
        return Ok(None);
    }
    let text = vocabulary.to_symbols(&vocabulary.decode_all(&reply.ids[reply.prompt_length..])?);
    let forms = &format.reasoning;
    if forms.iter().any(|form| text.contains(&form.end)) {
        return Ok(None);
    }
    // If the reply did not open it, the prompt did.
    let opened = forms.iter().find(|form| text.contains(form.opening.trim()));
    Ok(opened.or(forms.first()))
}
