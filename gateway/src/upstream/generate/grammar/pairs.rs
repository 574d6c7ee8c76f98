//! Writes the grammar of arguments that stand one by one, as in `<parameter=a>1</parameter>`.

use serde_json::{Value, json};

use super::lark::{Length, Rules, Sequence};
use super::schemas;
use crate::markup::schema::types_of;
use crate::markup::{Pairs, Values};

/// What only JSON can hold a string to.
const JSON_ONLY_KEYWORDS: [&str; 2] = ["pattern", "format"];
/// What only JSON can hold the arguments as a whole to.
const JSON_ONLY_OBJECT_KEYWORDS: [&str; 6] = [
    "minProperties",
    "maxProperties",
    "patternProperties",
    "propertyNames",
    "dependentRequired",
    "if",
];
const NOTHING: &str = r#""""#;

/// Adds the rules for a function's arguments, and returns the main one.
pub(super) fn rule(rules: &mut Rules, pairs: &Pairs, parameters: &Value) -> String {
    let mut cases = Vec::new();
    for object in schemas::cases(parameters, parameters) {
        cases.push(object_rule(rules, pairs, &object, parameters));
    }
    if cases.is_empty() {
        rules
            .unenforced
            .push("`parameters` that refer only to themselves".into());
        return NOTHING.into();
    }
    rules.add(cases.join(" | "))
}

/// The arguments of one plain schema, in its order.
fn object_rule(rules: &mut Rules, pairs: &Pairs, object: &Value, root: &Value) -> String {
    for keyword in JSON_ONLY_OBJECT_KEYWORDS {
        if !object[keyword].is_null() {
            rules
                .unenforced
                .push(format!("the `{keyword}` of a tool's arguments"));
        }
    }
    let others = &object["additionalProperties"];
    let required = object["required"].as_array().map_or(&[][..], Vec::as_slice);
    let mut properties = object["properties"]
        .as_object()
        .cloned()
        .unwrap_or_default();
    for key in required.iter().filter_map(Value::as_str) {
        properties.entry(key).or_insert_with(|| others.clone());
    }
    let mut separator = rules.sequence();
    separator.markup(&pairs.separator);
    let argument = |key, node| Argument {
        pairs,
        key,
        node,
        root,
    };

    // Going backwards, these match all arguments from the current one on. `later` is for when
    // another has come before, and so puts a separator before each.
    let mut first = NOTHING.to_owned();
    let mut later = NOTHING.to_owned();
    // A schema that lists no key, or that describes the others, takes keys of the model's choice.
    if others.is_object() || *others == true || others.is_null() && object["properties"].is_null() {
        let free = argument(None, others).rule(rules);
        later = rules.add(format!("({separator} {free})*"));
        first = rules.add(format!("({free} {later})?"));
    }
    for (key, node) in properties.iter().rev() {
        let listed = argument(Some(key), node).rule(rules);
        let mut as_first = format!("{listed} {later}");
        let mut as_later = format!("{separator} {listed} {later}");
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
    /// It is `None` if the model chooses the key.
    key: Option<&'a str>,
    node: &'a Value,
    root: &'a Value,
}

impl Argument<'_> {
    fn rule(&self, rules: &mut Rules) -> String {
        let mut values = Vec::new();
        let cases = schemas::cases(self.node, self.root);
        let mut other_types = Vec::new();
        for case in &cases {
            let mut types = types_of(case);
            if types.is_empty() {
                types = vec!["string", "number", "boolean", "null", "array", "object"];
            }
            if types.contains(&"string") {
                self.add_strings(rules, case, &mut values);
            }
            other_types.extend(types.into_iter().filter(|name| *name != "string"));
        }
        other_types.sort_unstable();
        other_types.dedup();
        if !other_types.is_empty() || values.is_empty() {
            values.push(self.json(rules, self.node, &other_types));
        }
        let mut argument = rules.sequence();
        argument.one_of(&values);
        rules.add(argument)
    }

    /// Starts a sequence with all that stands before the value.
    fn begin<'r>(&self, rules: &Rules<'r>, assignment: &str) -> Sequence<'r> {
        let mut sequence = rules.sequence();
        sequence.markup(&self.pairs.opening);
        match self.key {
            Some(key) => sequence.text(key),
            None => sequence.expression("/[A-Za-z_][A-Za-z0-9_]{0,63}/".into()),
        }
        sequence.markup(assignment);
        sequence
    }

    /// A value in JSON that fits `node` and has one of `types`.
    fn json<'r>(&self, rules: &mut Rules<'r>, node: &Value, types: &[&str]) -> Sequence<'r> {
        let mut schema = schemas::standalone(node, self.root);
        schema["type"] = json!(types);
        let mut sequence = self.begin(rules, &self.pairs.assignment);
        sequence.expression(rules.json(&schema));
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
            let key = self.key.unwrap_or("*");
            let note = format!("the `pattern` or `format` of argument {key}");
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
