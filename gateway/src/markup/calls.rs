//! Reads tool calls in any [`CallForm`]. A malformed call stays text, so that the agent can see it.

mod pairs;

use serde_json::Value;
use serde_json::value::RawValue;

use super::format::{Arguments, CallForm, Envelope, ReplyFormat};
use super::pattern::{Leading, Prefix, strip_fixed};
use super::schema::Schema;
use super::{literal, tags};
use crate::wire::json;

/// A malformed call may take a pass over all the rest. After this many, the rest is text.
const MAX_MALFORMED_CALLS: usize = 32;

/// What a request lets the model call.
pub(crate) struct Tools {
    /// The request's function tools, as Chat Completions has them.
    pub definitions: Vec<Value>,
    /// Whether a reply may hold more than one call. If not, later ones stay text.
    pub parallel: bool,
}

/// A tool call that was found in a reply.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Call {
    pub name: String,
    /// A JSON object. If the model wrote one, it is spaced as the model wrote it.
    pub arguments: String,
}

/// A reply's text, split into its tool calls and everything else.
pub(super) struct TextAndCalls {
    pub text: String,
    pub calls: Vec<Call>,
    pub malformed: usize,
}

impl Tools {
    /// Adds the well-formed calls of one message to `found`, and the text around them.
    pub(super) fn take_calls(&self, format: &ReplyFormat, message: &str, found: &mut TextAndCalls) {
        let triggers: Vec<&str> = format.calls.iter().filter_map(CallForm::trigger).collect();
        let mut text = String::new();
        let mut rest = message;
        // A call without a tag may only begin the message, or follow another call.
        let mut is_at_start = true;
        while (self.parallel || found.calls.is_empty()) && found.malformed < MAX_MALFORMED_CALLS {
            let forms = format.calls.iter();
            let mut forms = forms.filter(|form| is_at_start || form.trigger().is_some());
            if let Some(list) = forms.find_map(|form| self.read_list(form, rest)) {
                found.text += text.trim_end();
                text.clear();
                found.calls.extend(list.value);
                rest = list.rest;
                is_at_start = true;
                continue;
            }
            found.malformed += usize::from(!is_at_start);
            let Some(start) = next_trigger(rest, &triggers) else {
                break;
            };
            text += &rest[..start];
            rest = &rest[start..];
            is_at_start = false;
        }
        text += rest;
        if found.calls.is_empty() {
            found.text += &text;
        } else {
            found.text += text.trim_end();
        }
    }

    fn read_list<'a>(&self, form: &CallForm, text: &'a str) -> Option<Leading<'a, Vec<Call>>> {
        let mut calls = Vec::new();
        let mut opening = form.first.read(text)?;
        let mut after_first = None;
        let rest = loop {
            let call = self.read_call(form, opening.name, opening.rest)?;
            // Without tags, only a tool's name tells a call from an answer in JSON.
            if form.is_bare() && self.parameters(&call.value.name).is_none() {
                return None;
            }
            calls.push(call.value);
            after_first.get_or_insert(call.rest);

            let after_last = form.last.strip(call.rest);
            let next = form.next.as_ref().and_then(|next| next.read(call.rest));
            match (after_last, next) {
                (Some(rest), _) if rest.len() < call.rest.len() => break rest,
                (_, Some(next)) if next.rest.len() < call.rest.len() => opening = next,
                (Some(rest), _) => break rest,
                (None, _) if is_cut_in_closing(form, call.rest) => break "",
                (None, _) => return None,
            }
        };
        if !self.parallel && calls.len() > 1 {
            calls.truncate(1);
            return Some(Leading {
                value: calls,
                rest: after_first?,
            });
        }
        Some(Leading { value: calls, rest })
    }

    fn read_call<'a>(
        &self,
        form: &CallForm,
        name: Option<&str>,
        text: &'a str,
    ) -> Option<Leading<'a, Call>> {
        let mut call = match &form.arguments {
            Arguments::Envelope(envelope) => read_envelope(envelope, text)?,
            Arguments::Object(object) => named(name?, read_object(text, &object.quote)?),
            Arguments::Pairs(pairs) => {
                let schema = Schema::of(self.parameters(name?).unwrap_or(&Value::Null));
                named(name?, pairs::read(form, pairs, schema, text)?)
            }
        };
        self.give_types(&mut call.value);
        Some(call)
    }

    /// Turns `"12"` into `12` where the schema allows no string.
    fn give_types(&self, call: &mut Call) {
        let Some(parameters) = self.parameters(&call.name) else {
            return;
        };
        let mut members = Vec::new();
        let mut has_changed = false;
        for member in json::members(call.arguments.as_bytes()).unwrap_or_default() {
            let mut value = String::from_utf8_lossy(member.value).into_owned();
            if let Ok(text) = serde_json::from_str::<String>(&value)
                && let Some(typed) = Schema::of(parameters)
                    .property(&member.key)
                    .in_place_of(&text)
            {
                value = literal::to_json(&typed, &text);
                has_changed = true;
            }
            members.push(format!("{}:{value}", Value::from(member.key)));
        }
        if has_changed {
            call.arguments = format!("{{{}}}", members.join(","));
        }
    }

    fn parameters(&self, name: &str) -> Option<&Value> {
        let mut functions = self.definitions.iter().map(|tool| &tool["function"]);
        let function = functions.find(|function| function["name"] == name)?;
        Some(&function["parameters"])
    }
}

/// Where the next call may begin, after the place at the start of `text` that has been tried.
fn next_trigger(text: &str, triggers: &[&str]) -> Option<usize> {
    let tried = text.len() - text.trim_start().len();
    let mut starts = text.char_indices().map(|(start, _)| start);
    starts
        .find(|start| *start > tried && triggers.iter().any(|tag| text[*start..].starts_with(tag)))
}

/// Whether the reply ends within what closes its calls, as when a stop string is the closing tag.
fn is_cut_in_closing(form: &CallForm, rest: &str) -> bool {
    // Pairs have no end of their own, so some of the closing must show that none is missing.
    let is_whole = match form.arguments {
        Arguments::Pairs(_) => {
            let rest = rest.trim_end();
            rest.ends_with(['>', ')', '}']) || rest.ends_with(tags::is_symbol)
        }
        Arguments::Object(_) | Arguments::Envelope(_) => true,
    };
    is_whole && strip_fixed(rest, form.last.lead()) == Prefix::Unfinished
}

fn named<'a>(name: &str, arguments: Leading<'a, String>) -> Leading<'a, Call> {
    Leading {
        value: Call {
            name: name.into(),
            arguments: arguments.value,
        },
        rest: arguments.rest,
    }
}

/// Reads a JSON object, which keeps its spacing.
fn read_json_object(text: &str) -> Option<Leading<'_, String>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let object = values.next()?.ok()?.get();
    json::members(object.as_bytes()).ok()?;
    Some(Leading {
        value: object.into(),
        rest: &text[values.byte_offset()..],
    })
}

fn read_object<'a>(text: &'a str, quote: &str) -> Option<Leading<'a, String>> {
    if let Some(object) = read_json_object(text) {
        return Some(object);
    }
    // Where the format is JSON, anything else is the model's mistake, which must not be mended.
    if quote.is_empty() {
        return None;
    }
    let object = literal::read(text, quote)?;
    object.value.is_object().then(|| Leading {
        value: object.value.to_string(),
        rest: object.rest,
    })
}

fn read_envelope<'a>(envelope: &Envelope, text: &'a str) -> Option<Leading<'a, Call>> {
    let object = read_json_object(text)?;
    let members = json::members(object.value.as_bytes()).ok()?;
    let name: String = serde_json::from_slice(json::find(&members, &envelope.name)?).ok()?;

    let keys = [envelope.arguments.as_str(), "arguments", "parameters"];
    let written = keys.iter().find_map(|key| json::find(&members, key));
    let written = written.filter(|value| value != b"null").unwrap_or(b"{}");
    // Some models put the object into a string.
    let arguments = match serde_json::from_slice::<String>(written) {
        Ok(inner) => inner,
        Err(_) => String::from_utf8_lossy(written).into_owned(),
    };
    json::members(arguments.as_bytes()).ok()?;
    Some(Leading {
        value: Call { name, arguments },
        rest: object.rest,
    })
}
