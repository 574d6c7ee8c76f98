//! Reads arguments that are written one by one, as in `<parameter=a>1</parameter>` or `a=1`.

use serde_json::Value;

use crate::markup::format::{CallForm, Pairs, Values};
use crate::markup::literal;
use crate::markup::pattern::{Leading, after, split_key};
use crate::markup::schema::Schema;

/// The most bytes in a key that stands between tags.
const LONGEST_KEY: usize = 256;

/// Reads arguments into a JSON object for as long as there are any. The caller checks what follows.
pub(super) fn read<'a>(
    form: &CallForm,
    pairs: &Pairs,
    schema: Schema,
    text: &'a str,
) -> Option<Leading<'a, String>> {
    let mut members = Vec::new();
    let mut rest = text;
    while let Some(key) = read_key(pairs, rest) {
        let value = read_value(form, pairs, schema.property(key.value), key.rest)?;
        members.push(format!("{}:{}", Value::from(key.value), value.value));
        rest = value.rest;
    }
    Some(Leading {
        value: format!("{{{}}}", members.join(",")),
        rest,
    })
}

/// Reads up to the end of a key.
fn read_key<'a>(pairs: &Pairs, text: &'a str) -> Option<Leading<'a, &'a str>> {
    let text = after(text, &pairs.separator).unwrap_or(text);
    let text = after(text, &pairs.opening)?;
    let assignment = pairs.assignment.trim();
    let (key, rest) = if pairs.opening.trim().is_empty() {
        split_key(text, assignment.chars().next()?)?
    } else {
        let near = &text[..text.floor_char_boundary(LONGEST_KEY)];
        text.split_at(near.find(assignment.chars().next()?)?)
    };
    Some(Leading {
        value: key.trim(),
        rest,
    })
}

/// Reads from the end of a key to the end of its argument, and gives the value as JSON.
fn read_value<'a>(
    form: &CallForm,
    pairs: &Pairs,
    schema: Schema,
    text: &'a str,
) -> Option<Leading<'a, String>> {
    if let Values::Labelled { string_assignment } = &pairs.values
        && let Some(string) = read_text(form, pairs, string_assignment, text)
    {
        return Some(Leading {
            value: Value::from(string.value).to_string(),
            rest: string.rest,
        });
    }
    if let Values::Quoted { quote } = &pairs.values {
        let text = after(text, &pairs.assignment)?;
        let literal = literal::read(text, quote)?;
        return Some(Leading {
            value: literal::to_json(&literal.value, &text[..text.len() - literal.rest.len()]),
            rest: after(literal.rest, &pairs.closing)?,
        });
    }

    let written = read_text(form, pairs, &pairs.assignment, text)?;
    let value = match pairs.values {
        Values::Text => schema.read_text(written.value),
        _ => literal::read_whole(written.value).unwrap_or_else(|| written.value.into()),
    };
    Some(Leading {
        value: literal::to_json(&value, written.value),
        rest: written.rest,
    })
}

/// Reads `assignment` and then text up to the argument's closing, without the layout around it.
fn read_text<'a>(
    form: &CallForm,
    pairs: &Pairs,
    assignment: &str,
    text: &'a str,
) -> Option<Leading<'a, &'a str>> {
    let text = after(text, assignment)?;
    let layout_before = &assignment[assignment.trim_end().len()..];
    let closing = pairs.closing.trim();
    let layout_after = &pairs.closing[..pairs.closing.len() - pairs.closing.trim_start().len()];
    if closing.is_empty() {
        return None;
    }

    // A value may hold the closing tag itself, as a file about this very format does.
    let (end, _) = text
        .match_indices(closing)
        .find(|(end, _)| may_follow_argument(form, pairs, &text[end + closing.len()..]))?;
    let value = &text[..end];
    let value = value.strip_prefix(layout_before).unwrap_or(value);
    Some(Leading {
        value: value.strip_suffix(layout_after).unwrap_or(value),
        rest: &text[end + closing.len()..],
    })
}

fn may_follow_argument(form: &CallForm, pairs: &Pairs, rest: &str) -> bool {
    let mut patterns = [&form.last].into_iter().chain(&form.next);
    read_key(pairs, rest).is_some()
        || patterns.any(|pattern| pattern.strip(rest).is_some())
        || super::is_cut_in_closing(form, rest)
}
