//! Finds what a template writes between the end of one reply and the start of the next.

use serde_json::json;

use super::ChatTokenizer;
use super::conversation::{Conversation, Message, Role};
use super::vocabulary::unique_marker;

pub(crate) struct Bridge {
    /// What closes an answer before its turn ends. A model that ended the turn has written it.
    pub closing: String,
    /// The rest, which starts with the token that ends a turn.
    pub text: String,
    /// The tokens that a model samples for that one, which is then not written again.
    pub turn_ends: Vec<u32>,
    /// Whether the template would still show the thinking of the earlier reply.
    pub keeps_thinking: bool,
}

/// The messages around a reply.
struct Surroundings<'a> {
    before: &'a [Message],
    after: &'a [Message],
    conversation: &'a Conversation,
}

impl ChatTokenizer {
    /// Finds the text that follows the assistant message at `index` in `prompt`, which is the whole
    /// rendered conversation. The error says why that text cannot be known exactly.
    pub(crate) fn bridge(
        &self,
        conversation: &Conversation,
        index: usize,
        prompt: &str,
    ) -> Result<Bridge, String> {
        if !self.format.is_append_only {
            return Err("the template rewrites earlier turns as the conversation grows".into());
        }

        // Rendering every turn again would double a late call's cost, and few templates look back.
        let messages = &conversation.messages;
        let mut roles = messages.iter().map(|message| message.role);
        let first_turn = roles.position(|role| role == Role::Assistant);
        let mut refusal = None;
        for before in [&messages[..first_turn.unwrap_or(index)], &messages[..index]] {
            let surroundings = Surroundings {
                before,
                after: &messages[index + 1..],
                conversation,
            };
            match self.bridge_after(&messages[index], &surroundings) {
                Ok(Some(bridge)) if self.ends_prompt(&bridge, conversation, prompt) => {
                    return Ok(bridge);
                }
                Ok(_) => refusal = None,
                Err(reason) => refusal = Some(reason),
            }
        }
        let usual = "the template does not end this turn with a token of its own, whatever the \
                     turn holds";
        Err(refusal.unwrap_or(usual.into()))
    }

    /// Gemma's template moves a turn's text behind the results of its calls. The model wrote it
    /// before them, so the prompt is also tried without it.
    fn ends_prompt(&self, bridge: &Bridge, conversation: &Conversation, prompt: &str) -> bool {
        if prompt.ends_with(&bridge.text) {
            return true;
        }
        let mut messages = conversation.messages.clone();
        let mut replies = messages.iter_mut().filter(|it| it.role == Role::Assistant);
        match replies.next_back() {
            Some(reply) if !reply.tool_calls.is_empty() => reply.content.clear(),
            _ => return false,
        }
        let without_text = self.render_with(messages, conversation);
        without_text.is_ok_and(|prompt| prompt.ends_with(&bridge.text))
    }

    /// Renders markers in place of what a reply holds, which shows where the reply ends.
    fn bridge_after(
        &self,
        reply: &Message,
        surroundings: &Surroundings,
    ) -> Result<Option<Bridge>, String> {
        let end_marker = unique_marker();
        let thinking_marker = unique_marker();
        let mut marked = Message::new(Role::Assistant, String::new());
        marked.reasoning = thinking_marker.clone();
        let has_calls = self.format.calls.is_some() && !reply.tool_calls.is_empty();
        if has_calls {
            // Results are shown by the names and ids of their calls.
            marked.tool_calls = reply.tool_calls.clone();
            for call in &mut marked.tool_calls {
                call.arguments = json!({"x": end_marker});
            }
        } else {
            marked.content = end_marker.clone();
        }
        let messages = [surroundings.before, &[marked], surroundings.after].concat();
        let rendered = self.render_with(messages, surroundings.conversation);
        let rendered = rendered.map_err(|error| error.message)?;

        let Some((_, after)) = rendered.rsplit_once(&end_marker) else {
            return Ok(None);
        };
        let ends = &self.format.turn_ends;
        let mut closing = "";
        let text = if has_calls {
            ends.after_calls
                .iter()
                .find_map(|closing| closing.strip(after))
        } else if let Some(text) = after.strip_prefix(&ends.after_answer) {
            closing = &ends.after_answer;
            Some(text)
        } else {
            Some(after)
        };
        // The text must start with a control token, or it could merge with the reply's last token.
        let text = text.unwrap_or_default().trim_start();
        let Some(turn_end) = self.vocabulary.leading_token(text) else {
            return Ok(None);
        };
        let mut turn_ends = vec![turn_end];
        // After a tool call, Llama 3 may end its turn with a token that its template does not write.
        turn_ends.extend(self.vocabulary.id("<|eom_id|>"));
        if !has_calls || self.stop_tokens.contains(&turn_end) {
            turn_ends.extend(ends.last_answer);
        }
        Ok(Some(Bridge {
            closing: closing.into(),
            text: text.into(),
            turn_ends,
            keeps_thinking: rendered.contains(&thinking_marker),
        }))
    }
}
