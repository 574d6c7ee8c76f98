//! Learns the form of a tool call by comparing calls that a template has written.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use super::skip_empty_sections;
use crate::chat::format::probe::{IDS, KEYS, NAMES, Probe, VALUES, calling, strings, with_results};
use crate::markup::{
    Arguments, CallForm, Envelope, Object, Pairs, Pattern, ReplyFormat, Values, read_literal, tags,
};

const NUMBERS: [u32; 2] = [7_310_001, 7_310_002];

/// A call's id, or its number within the reply.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static FILLER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(&format!(r"{}|\b[012]\b", IDS.join("|"))).expect("the expression is valid")
});

/// Replies that the template wrote, without the token that ends the turn.
struct Samples {
    /// One call whose arguments are two strings.
    strings: String,
    /// One call whose arguments are two numbers.
    numbers: String,
    /// Two calls like the first, if a turn can have several.
    two_calls: Option<String>,
}

impl Probe<'_> {
    /// Returns the form as the template writes it, and then any looser form that is read too.
    pub(super) fn learn_calls(&mut self, reply: &ReplyFormat) -> Vec<CallForm> {
        let Some(input) = self.format.calls else {
            return Vec::new();
        };
        let write = |arguments: &[Value]| {
            let turn = self.after_question(&[calling(arguments)]);
            skip_empty_sections(turn.reply(), reply).to_owned()
        };
        let one_call = write(&[strings()]);
        let numbers = write(&[json!({KEYS[0]: NUMBERS[0], KEYS[1]: NUMBERS[1]})]);
        let two_calls = (!input.one_call_a_turn).then(|| write(&[strings(), strings()]));

        let end = self.token_after_calls(two_calls.as_ref().unwrap_or(&one_call));
        self.format.turn_ends.stop_tokens.extend(end);
        let samples = Samples {
            strings: self.before_stop_token(&one_call).into(),
            numbers: self.before_stop_token(&numbers).into(),
            two_calls: two_calls.map(|text| self.before_stop_token(&text).into()),
        };
        for calls in [samples.longest(), &samples.strings] {
            if let Some((_, closing)) = calls.rsplit_once(VALUES[1]) {
                let closing = pattern(&self.vocabulary.to_names(closing));
                self.format.turn_ends.after_calls.push(closing);
            }
        }
        samples
            .object_forms()
            .or_else(|| samples.pair_forms())
            .unwrap_or_default()
    }

    /// The token at which a model hands its calls over, if it is not known yet.
    fn token_after_calls(&self, calls: &str) -> Option<u32> {
        let (before, closing) = calls.rsplit_once(VALUES[1])?;
        if self.before_stop_token(closing).len() < closing.len() {
            return None;
        }
        if self.format.turn_ends.last_answer.is_some() {
            // A token that also stands between two calls ends only a call.
            let tag = tags::all(closing).pop()?;
            return self
                .token_of(tag.text)
                .filter(|_| !before.contains(tag.text));
        }
        // This template leaves the end of a turn to the header of the next.
        let answered = self.after_question(&with_results(calling(&[strings()]))[1..]);
        let (_, after) = answered.text.split_once(VALUES[1])?;
        self.token_of(after.strip_prefix(closing)?.trim_start())
    }
}

impl Samples {
    fn longest(&self) -> &str {
        self.two_calls.as_ref().unwrap_or(&self.strings)
    }

    /// The forms of a template that writes the arguments as one object.
    fn object_forms(&self) -> Option<Vec<CallForm>> {
        let text = self.longest();
        let objects = find_objects(text, |object| *object == strings());
        let written = &text[objects.first()?.clone()];
        let object = Object {
            quote: if written.contains('"') { "" } else { "'" }.into(),
            is_compact: !written.contains(' '),
        };
        let mut forms = vec![form_around(text, &objects, Arguments::Object(object))?];

        // Models do not keep the order of an object's keys, and may leave some out.
        let envelopes = find_objects(text, |object| envelope_of(object).is_some());
        if let Some(first) = envelopes.first()
            && let Some(object) = read_literal(&text[first.clone()], "")
            && let Some(envelope) = envelope_of(&object.value)
            && let Some(mut form) = form_around(text, &envelopes, Arguments::Envelope(envelope))
        {
            // Llama puts a semicolon between calls, though its template writes only one.
            if form.is_bare() && form.next.is_none() {
                form.next = Some(Pattern::new(";"));
            }
            forms.push(form);
        }
        Some(forms)
    }

    /// The form of a template that writes the arguments one by one.
    fn pair_forms(&self) -> Option<Vec<CallForm>> {
        let (before, rest) = self.numbers.split_once(KEYS[0])?;
        let (assignment, rest) = rest.split_once(&NUMBERS[0].to_string())?;
        let (between, rest) = rest.split_once(KEYS[1])?;
        let (_, after) = rest.split_once(&NUMBERS[1].to_string())?;

        // What stands between two arguments closes the one and opens the other.
        let closing = tags::common_prefix(between, after);
        let between = &between[closing.len()..];
        let opening = tags::common_suffix(between, before);
        let separator = &between[..between.len() - opening.len()];

        let (_, rest) = self.strings.split_once(KEYS[0])?;
        let (string_assignment, rest) = rest.split_once(VALUES[0])?;
        let values = match string_assignment.strip_prefix(assignment) {
            Some("") => Values::Text,
            Some(quote) if rest.starts_with(quote) => Values::Quoted {
                quote: quote.into(),
            },
            _ => Values::Labelled {
                string_assignment: string_assignment.into(),
            },
        };
        let quote_bytes = match &values {
            Values::Quoted { quote } => quote.len(),
            Values::Text | Values::Labelled { .. } => 0,
        };

        let text = self.longest();
        let mut spans = Vec::new();
        let ends = text.match_indices(VALUES[1]);
        for ((key, _), (value, _)) in text.match_indices(KEYS[0]).zip(ends) {
            let end = value + VALUES[1].len() + quote_bytes + closing.len();
            spans.push(key.checked_sub(opening.len())?..end);
        }
        let pairs = Pairs {
            opening: opening.into(),
            assignment: assignment.into(),
            values,
            closing: closing.into(),
            separator: separator.into(),
        };
        Some(vec![form_around(text, &spans, Arguments::Pairs(pairs))?])
    }
}

/// Finds the objects in `text` that pass a test.
fn find_objects(text: &str, is_wanted: impl Fn(&Value) -> bool) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    for (start, _) in text.match_indices('{') {
        // Keys without quotes are no JSON, and are learned as pairs.
        let has_quoted_key = text[start + 1..].trim_start().starts_with(['"', '\'']);
        if has_quoted_key
            && let Some(object) = read_literal(&text[start..], "")
            && is_wanted(&object.value)
        {
            spans.push(start..text.len() - object.rest.len());
        }
    }
    spans
}

/// The keys under which an object holds a call, if it holds one.
fn envelope_of(object: &Value) -> Option<Envelope> {
    let entries = object.as_object()?;
    let is_name = |value: &Value| NAMES.iter().any(|name| value == name);
    let (name, _) = entries.iter().find(|(_, value)| is_name(value))?;
    let (arguments, _) = entries.iter().find(|(_, value)| **value == strings())?;
    Some(Envelope {
        name: name.clone(),
        arguments: arguments.clone(),
    })
}

/// Makes a form from the text around the arguments of one call or two.
fn form_around(text: &str, spans: &[Range<usize>], arguments: Arguments) -> Option<CallForm> {
    let mut next = None;
    if let [first, second] = spans {
        next = Some(pattern(text.get(first.end..second.start)?));
    }
    Some(CallForm {
        first: pattern(text.get(..spans.first()?.start)?),
        arguments,
        next,
        last: pattern(text.get(spans.last()?.end..)?),
    })
}

/// Puts slots in place of the probe's markers.
fn pattern(text: &str) -> Pattern {
    let mut text = FILLER.replace_all(text, Pattern::ANY).into_owned();
    for name in NAMES {
        text = text.replace(name, Pattern::NAME);
    }
    Pattern::new(&text)
}
