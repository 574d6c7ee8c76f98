//! Builds a request's prompt ids.
//!
//! If a request extends an earlier call of its session, its prompt is that call's exact ids and
//! then what is new. Rendering it all again could tokenize the sampled reply differently, and the
//! two calls could then not be merged into one training row.

mod chat;
mod continuation;
mod history;
mod length;

use self::length::{check_text_length, measure};
use super::Policy;
use super::request::{Input, Request};
use crate::chat::Vocabulary;
use crate::error::ApiError;
use crate::markup::Start;
use crate::store::Store;
use crate::trace::{Branch, History};

/// The ids to sample from, and how they relate to the session's earlier calls.
#[derive(Default)]
pub(super) struct Prompt {
    pub ids: Vec<u32>,
    /// Where the template leaves the reply.
    pub start: Start,
    /// The start of a forced call, which follows that. It has special tokens as their symbols.
    pub lead: String,
    /// The start of the answer, if the client wrote it.
    pub prefill: Option<String>,
    /// The hash of the conversation before the reply. Only a chat prompt has one.
    pub history: Option<History>,
    /// The id of the trace whose token ids the prompt starts with.
    pub continues: Option<String>,
    /// Where and why the prompt leaves the session's earlier calls.
    pub branch: Option<Branch>,
}

pub(super) fn build(
    policy: &Policy,
    request: &Request,
    store: &Store,
    session: &str,
) -> Result<Prompt, ApiError> {
    let prompt = match &request.input {
        Input::Chat(conversation) => {
            let builder = chat::Builder {
                policy,
                request,
                store,
                session,
            };
            builder.build(conversation)?
        }
        Input::Text(text) => from_text(policy, text)?,
        Input::Ids(ids) => from_ids(&policy.tokenizer.vocabulary, ids)?,
    };
    if prompt.ids.is_empty() {
        return Err(ApiError::invalid("the prompt is empty"));
    }
    Ok(prompt)
}

fn from_text(policy: &Policy, text: &str) -> Result<Prompt, ApiError> {
    check_text_length(policy, text)?;
    measure(policy, text)?;
    Ok(Prompt {
        ids: policy.tokenizer.vocabulary.encode_document(text)?,
        ..Prompt::default()
    })
}

fn from_ids(vocabulary: &Vocabulary, ids: &[u32]) -> Result<Prompt, ApiError> {
    if !ids.iter().all(|id| vocabulary.contains(*id)) {
        return Err(ApiError::invalid(
            "`prompt` holds an id that is not in the vocabulary",
        ));
    }
    Ok(Prompt {
        ids: ids.to_vec(),
        ..Prompt::default()
    })
}
