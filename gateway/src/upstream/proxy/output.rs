//! The two forms in which a proxied reply goes on: the worker's own JSON, or typed events.

use bytes::Bytes;

use super::request::Request;
use super::restream;
use crate::call::Record;
use crate::error::ApiError;
use crate::reply::{Reply, ReplyEvent, TypedReply};
use crate::upstream::cursor::ChoiceCursor;
use crate::wire::sse;

/// Each method is called once the record holds what was read. `visible` is the worker's JSON
/// without what the client may not see.
pub(crate) trait Output: Default + Send + 'static {
    type Item: Send;
    type Batch: From<Vec<Self::Item>> + Send + 'static;

    /// Whether the reply goes on into Responses or Messages.
    const IS_TRANSLATED: bool;

    /// Passes on one event of a stream.
    fn event(&mut self, visible: &[u8], record: &Record, out: &mut Vec<Self::Item>);

    fn keep_alive(&mut self, out: &mut Vec<Self::Item>);

    /// Ends a stream.
    fn end(&mut self, record: &Record, out: &mut Vec<Self::Item>);

    /// The reply from a worker that answered in one piece, even if the client asked for a stream.
    fn whole(
        request: &Request,
        visible: Bytes,
        record: &Record,
    ) -> Result<Reply<Self::Batch>, ApiError>;
}

/// The worker's own JSON, which keeps the fields that we know nothing of.
#[derive(Default)]
pub(crate) struct Raw;

impl Output for Raw {
    type Item = u8;
    type Batch = Bytes;

    const IS_TRANSLATED: bool = false;

    fn event(&mut self, visible: &[u8], _: &Record, out: &mut Vec<u8>) {
        if !visible.is_empty() {
            sse::push_json(out, visible);
        }
    }

    fn keep_alive(&mut self, out: &mut Vec<u8>) {
        out.extend_from_slice(sse::KEEP_ALIVE);
    }

    fn end(&mut self, _: &Record, out: &mut Vec<u8>) {
        out.extend_from_slice(sse::DONE);
    }

    fn whole(request: &Request, visible: Bytes, _: &Record) -> Result<Reply, ApiError> {
        if !request.stream {
            return Ok(Reply::Whole(visible));
        }
        let events = restream::events(&visible, request.route, request.wants_usage)?;
        Ok(Reply::stream_of(events))
    }
}

/// Typed events for the first choice, which is the only one that Responses and Messages have.
#[derive(Default)]
pub(crate) struct Typed {
    has_started: bool,
    cursor: ChoiceCursor,
}

impl Typed {
    fn start(&mut self, record: &Record, out: &mut Vec<ReplyEvent>) {
        if !self.has_started {
            self.has_started = true;
            out.push(ReplyEvent::Started {
                id: record.response_id.clone().unwrap_or_default(),
                model: record.served_model.clone(),
                prompt_ids: None,
            });
        }
    }
}

impl Output for Typed {
    type Item = ReplyEvent;
    type Batch = Vec<ReplyEvent>;

    const IS_TRANSLATED: bool = true;

    fn event(&mut self, _: &[u8], record: &Record, out: &mut Vec<ReplyEvent>) {
        self.start(record, out);
        if let Some(choice) = record.choices.first() {
            let delta = self.cursor.delta(0, choice);
            if !delta.parts.is_empty() {
                out.push(ReplyEvent::Delta(delta));
            }
        }
    }

    fn keep_alive(&mut self, out: &mut Vec<ReplyEvent>) {
        out.push(ReplyEvent::KeepAlive);
    }

    fn end(&mut self, record: &Record, out: &mut Vec<ReplyEvent>) {
        self.start(record, out);
        if let Some(choice) = record.choices.first() {
            out.push(ReplyEvent::Delta(self.cursor.last_delta(0, choice)));
        }
        out.push(ReplyEvent::Ended {
            usage: record.usage,
        });
    }

    fn whole(request: &Request, _: Bytes, record: &Record) -> Result<TypedReply, ApiError> {
        let mut events = Vec::new();
        Self::default().end(record, &mut events);
        if request.stream {
            Ok(Reply::stream_of(events))
        } else {
            Ok(Reply::Whole(events))
        }
    }
}
