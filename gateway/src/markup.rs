//! The markup of a model's replies: a description of it, and the parser that follows one.
//!
//! No model has code of its own here. A [`ReplyFormat`] is data, which is learned from the chat
//! template or translated from a `response_template`.

mod answer;
mod calls;
#[cfg(test)]
mod examples;
mod format;
mod held;
pub(crate) mod known;
mod literal;
mod parser;
mod pattern;
pub(crate) mod response_template;
pub(crate) mod schema;
mod sections;
mod stop;
pub(crate) mod tags;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use self::calls::{Call, Tools};
pub(crate) use self::format::{
    Arguments, CallForm, Envelope, Object, Pairs, Reasoning, ReplyFormat, Values,
};
pub(crate) use self::literal::read as read_literal;
pub(crate) use self::parser::{Parser, Piece};
pub(crate) use self::pattern::{Pattern, Slot};
pub(crate) use self::sections::Start;
pub(crate) use self::write::Written;
