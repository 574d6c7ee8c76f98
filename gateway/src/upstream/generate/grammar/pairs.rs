//! Writes the grammar of arguments that stand one by one, as in `<parameter=a>1</parameter>`.

use serde_json::{Map, Value, json};

use super::lark::{Length, Rules, Sequence};
use crate::markup::schema::{Schema, types_of};
use crate::markup::{Pairs, Values};

/// What only JSON can hold a string to.
const JSON_ONLY_KEYWORDS: [&str; 2] = ["pattern", "format"];

/// Adds the rules for a function's arguments, in its schema's order, and returns the main one.
pub(super) fn rule(rules: &mut Rules, pairs: &Pairs, function: &Value) -> String {
    let schema = Schema::of(&function["parameters"]);
    let object = schema
        .alternatives()
        .first()
        .copied()
        .unwrap_or(&Value::Null);
    let no_properties = Map::new();
    let properties = object["properties"].as_object().unwrap_or(&no_properties);
    let required = object["required"].as_array().map_or(&[][..], Vec::as_slice);
    let mut separator = rules.sequence();
    separator.markup(&pairs.separator);

    // Going backwards, these match all arguments from the current one on. `later` is for when
    // another has come before, and so puts a separator before each.
    let mut first = String::from("\"\"");
    let mut later = first.clone();
    for (key, node) in properties.iter().rev() {
        let argument = Argument {
            pairs,
            key,
            schema: Schema { node, ..schema },
        };
        let argument = argument.rule(rules);
        let mut as_first = format!("{argument} {later}");
        let mut as_later = format!("{separator} {argument} {later}");
        if !required.iter().any(|name| name == key) {
            as_first += &format!(" | {first}");
            as_later += &format!(" | {later}");
        }
        first = rules.add(as_first);
        later = rules.add(as_later);
    }
    first
}

struct Argument<'a> {
    pairs: &'a Pairs,
    key: &'a str,
    schema: Schema<'a>,
}

impl Argument<'_> {
    fn rule(&self, rules: &mut Rules) -> String {
        let mut values = Vec::new();
        for node in self.schema.alternatives() {
            let mut types = types_of(node);
            if types.is_empty() || types.contains(&"string") {
                self.add_strings(rules, node, &mut values);
            }
            let is_untyped = types.is_empty();
            types.retain(|name| *name != "string");
            if is_untyped || !types.is_empty() {
                values.push(self.json(rules, node, &types));
            }
        }
        let mut argument = rules.sequence();
        argument.one_of(&values);
        rules.add(argument)
    }

    /// Starts a sequence with all that stands before the value.
    fn begin<'r>(&self, rules: &Rules<'r>, assignment: &str) -> Sequence<'r> {
        let mut sequence = rules.sequence();
        sequence.markup(&self.pairs.opening);
        sequence.text(self.key);
        sequence.markup(assignment);
        sequence
    }

    /// A value of one of `types`, none of which is the string.
    fn json<'r>(&self, rules: &mut Rules<'r>, node: &Value, types: &[&str]) -> Sequence<'r> {
        let mut schema = node.as_object().cloned().unwrap_or_default();
        if !types.is_empty() {
            schema.insert("type".into(), json!(types));
        }
        if node.to_string().contains("$ref") {
            for name in ["$defs", "definitions"] {
                if let Some(definitions) = self.schema.root.get(name) {
                    schema.insert(name.into(), definitions.clone());
                }
            }
        }
        let mut sequence = self.begin(rules, &self.pairs.assignment);
        sequence.expression(rules.json(&schema.into()));
        sequence.markup(&self.pairs.closing);
        sequence
    }

    fn add_strings<'r>(&self, rules: &mut Rules<'r>, node: &Value, values: &mut Vec<Sequence<'r>>) {
        let Pairs {
            assignment,
            closing,
            ..
        } = self.pairs;
        let listed = node["enum"].as_array().map(Vec::as_slice);
        let listed = listed.or(node.get("const").map(std::slice::from_ref));
        let is_narrowed = JSON_ONLY_KEYWORDS
            .iter()
            .any(|keyword| !node[keyword].is_null());
        let (assignment, quote) = match &self.pairs.values {
            // A form with quotes is read whichever quotes it has.
            Values::Quoted { quote } if is_narrowed || quote == "\"" => {
                return values.push(self.json(rules, node, &["string"]));
            }
            Values::Quoted { quote } => (assignment, quote.as_str()),
            Values::Labelled { string_assignment } => (string_assignment, ""),
            Values::Text => (assignment, ""),
        };
        let opening = format!("{assignment}{quote}");
        let closing = format!("{quote}{closing}");
        if is_narrowed {
            let note = format!("the `pattern` or `format` of argument {}", self.key);
            rules.unenforced.push(note);
        }

        if let Some(listed) = listed {
            for text in listed.iter().filter_map(Value::as_str) {
                let mut sequence = self.begin(rules, &opening);
                match quote {
                    "'" => sequence.text(&text.replace('\\', r"\\").replace('\'', r"\'")),
                    _ => sequence.text(text),
                }
                sequence.markup(&closing);
                values.push(sequence);
            }
            return;
        }
        let mut sequence = self.begin(rules, &opening);
        add_free_text(rules, &mut sequence, length_of(node), &closing);
        values.push(sequence);
    }
}

fn add_free_text(
    rules: &mut Rules,
    sequence: &mut Sequence,
    length: Option<Length>,
    closing: &str,
) {
    if closing.starts_with('\'') {
        let count = length.map_or("*".into(), Length::quantifier);
        sequence.expression(format!(r#"/([^'\\\n]|\\[\\'"nrt]){count}/"#));
        return sequence.markup(closing);
    }
    // White space before the closing tag is part of the text, unless the text's length counts.
    let tag = closing.trim_end();
    let end = if length.is_some() {
        tag
    } else {
        tag.trim_start()
    };
    rules.text_through(sequence, length, end);
    sequence.markup(&closing[tag.len()..]);
}

fn length_of(node: &Value) -> Option<Length> {
    let least = node["minLength"].as_u64();
    let most = node["maxLength"].as_u64();
    (least.is_some() || most.is_some()).then_some(Length {
        least: least.unwrap_or(0),
        most,
    })
}
