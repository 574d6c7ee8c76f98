//! The viewer: a web page whose files are in the binary, and the API that it reads its data from.

mod conversation;
pub(crate) mod messages;
pub(crate) mod rows;
pub(crate) mod run;
mod sessions;
pub(crate) mod standalone;

use std::sync::Arc;

use axum::response::{IntoResponse, Redirect, Response};
use http::header;
use serde::Deserialize;
use serde_json::Value;

pub use self::conversation::{Call, Conversation};
use self::rows::{Mark, Outcome};
use self::sessions::Sessions;
use crate::chat::Vocabulary;
use crate::error::ApiError;
use crate::store::{Reader, StoreError};

/// The page runs its own scripts and talks to its own server, whatever a model's text may hold.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
                              connect-src 'self'; img-src data:; base-uri 'none'; \
                              form-action 'none'; frame-ancestors 'none'";

/// The query string of a request to the viewer's API.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Query {
    /// The name of one of the server's runs. Without it, the first is read.
    run: Option<String>,
    /// One of a run's episode logs, such as `step-3`. Without it, the database's sessions are read.
    log: Option<String>,
    /// The id of the episode or session to show.
    id: String,
    /// Limits a list or a group to the rows of this task.
    task: Option<String>,
    /// Limits a list to the rows that hold this text in their id, their task's id or their task.
    search: String,
    /// Limits a list to the rows that ended in this way.
    outcome: Option<Outcome>,
    /// Limits a list to the rows that have a call of this kind.
    mark: Option<Mark>,
    /// Where the previous page ended. For a run's metrics, it is the first step to return.
    from: Option<i64>,
}

impl Query {
    /// Returns `from` for what is counted up from 0.
    fn offset(&self) -> usize {
        self.from.unwrap_or(0).max(0) as usize
    }
}

/// Serves one of the page's files. They hold no data, so they need no key.
pub(crate) fn file(path: &str) -> Option<Response> {
    let response = match path {
        "/ui/" => Redirect::temporary("../ui").into_response(),
        "/ui" => asset("text/html; charset=utf-8", include_str!("../ui/index.html")),
        "/ui/style.css" => asset("text/css", include_str!("../ui/style.css")),
        "/ui/app.js" => script(include_str!("../ui/app.js")),
        "/ui/chart.js" => script(include_str!("../ui/chart.js")),
        "/ui/compare.js" => script(include_str!("../ui/compare.js")),
        "/ui/conversation.js" => script(include_str!("../ui/conversation.js")),
        "/ui/curves.js" => script(include_str!("../ui/curves.js")),
        "/ui/episode.js" => script(include_str!("../ui/episode.js")),
        "/ui/group.js" => script(include_str!("../ui/group.js")),
        "/ui/lists.js" => script(include_str!("../ui/lists.js")),
        "/ui/page.js" => script(include_str!("../ui/page.js")),
        "/ui/server.js" => script(include_str!("../ui/server.js")),
        "/ui/settings.js" => script(include_str!("../ui/settings.js")),
        "/ui/tokens.js" => script(include_str!("../ui/tokens.js")),
        "/ui/validations.js" => script(include_str!("../ui/validations.js")),
        _ => return None,
    };
    Some(response)
}

fn script(content: &'static str) -> Response {
    asset("text/javascript", content)
}

fn asset(content_type: &'static str, content: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, content).into_response()
}

/// Finds the vocabulary of the model with a given name, if it is at hand.
pub(crate) type Vocabularies = Arc<dyn Fn(&str) -> Option<Arc<Vocabulary>> + Send + Sync>;

/// Answers `/ui/api/{endpoint}` from a gateway's database.
pub(crate) fn read(
    reader: Reader,
    endpoint: &str,
    query: &Query,
    vocabularies: &Vocabularies,
) -> Result<Value, ApiError> {
    let sessions = Sessions { reader, logs: None };
    read_sessions(sessions, endpoint, query, vocabularies).map_err(to_api_error)
}

fn read_sessions(
    sessions: Sessions,
    endpoint: &str,
    query: &Query,
    vocabularies: &Vocabularies,
) -> anyhow::Result<Value> {
    match endpoint {
        "list" => sessions.list(query),
        "group" => sessions.group(query),
        "metrics" => Ok(sessions::reward_curve(sessions.reader)?),
        "episode" => Ok(session_episode(sessions.reader, &query.id, vocabularies)?),
        _ => anyhow::bail!("the viewer has no {endpoint:?}"),
    }
}

/// Keeps the status of the gateway's own errors. Any other is reported as something not found.
fn to_api_error(error: anyhow::Error) -> ApiError {
    let error = match error.downcast::<ApiError>() {
        Ok(api_error) => return api_error,
        Err(other) => other,
    };
    match error.downcast::<StoreError>() {
        Ok(store_error) => store_error.into(),
        Err(other) => ApiError::not_found(format!("{other:#}")),
    }
}

/// Describes how a session ended, together with its conversation.
fn session_episode(
    reader: Reader,
    uid: &str,
    vocabularies: &Vocabularies,
) -> Result<Value, ApiError> {
    if reader.session_row(uid)?.is_none() {
        return Err(ApiError::not_found(format!("there is no session {uid:?}")));
    }
    let mut episode = crate::episode::ending(reader, uid)?;
    episode["conversation"] = Conversation::of_session(reader, uid)?.describe(vocabularies);
    Ok(episode)
}
