//! Reshapes JSON schemas for the grammar.

use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

/// References can form a cycle, so a schema is taken apart in at most this many steps.
const MAX_STEPS: usize = 256;
const COMBINERS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// The plain schemas that `node` offers. Each has the keywords of all that it was combined from.
pub(super) fn cases(node: &Value, root: &Value) -> Vec<Value> {
    let mut plain = Vec::new();
    let mut pending = vec![node.as_object().cloned().unwrap_or_default()];
    for _ in 0..MAX_STEPS {
        let Some(mut case) = pending.pop() else {
            break;
        };
        if let Some(reference) = case.shift_remove("$ref") {
            pending.push(merged(
                case,
                target(&reference, root).unwrap_or(&Value::Null),
            ));
        } else if let Some(Value::Array(members)) = case.shift_remove("allOf") {
            let resolved = members
                .iter()
                .map(|member| target(&member["$ref"], root).unwrap_or(member));
            pending.push(resolved.fold(case, merged));
        } else if let Some(Value::Array(members)) =
            case.shift_remove("anyOf").or(case.shift_remove("oneOf"))
        {
            pending.extend(
                members
                    .iter()
                    .rev()
                    .map(|member| merged(case.clone(), member)),
            );
        } else {
            plain.push(case.into());
        }
    }
    plain
}

fn target<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

fn merged(mut schema: Object, other: &Value) -> Object {
    for (keyword, value) in other.as_object().into_iter().flatten() {
        match (keyword.as_str(), schema.get_mut(keyword), value) {
            ("$defs" | "definitions", _, _) => {}
            ("properties", Some(Value::Object(known)), Value::Object(more)) => {
                known.extend(more.clone())
            }
            ("required", Some(Value::Array(known)), Value::Array(more)) => {
                known.extend(more.clone())
            }
            _ => drop(schema.insert(keyword.clone(), value.clone())),
        }
    }
    schema
}

/// A part of `root` as a schema of its own, which holds just the definitions that it needs.
pub(super) fn standalone(node: &Value, root: &Value) -> Value {
    let mut references = Vec::new();
    let mut schema = Value::from(node.as_object().cloned().unwrap_or_default());
    renumber(&mut schema, &mut references);
    let mut definitions = Map::new();
    while let Some(reference) = references.get(definitions.len()) {
        // llguidance refuses a reference that leads nowhere, and names it.
        let Some(mut definition) = target(reference, root).cloned() else {
            return json!({"$ref": reference});
        };
        renumber(&mut definition, &mut references);
        definitions.insert(definitions.len().to_string(), definition);
    }
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    schema
}

/// Makes each reference point to the definition that is named by its place in `references`.
fn renumber(schema: &mut Value, references: &mut Vec<Value>) {
    let Value::Object(keywords) = schema else {
        return;
    };
    keywords.retain(|keyword, _| keyword != "$defs" && keyword != "definitions");
    if let Some(reference) = keywords.get_mut("$ref") {
        let known = references.iter().position(|known| known == reference);
        let place = known.unwrap_or(references.len());
        let old = std::mem::replace(reference, format!("#/$defs/{place}").into());
        references.extend(known.is_none().then_some(old));
    }
    for part in parts(schema) {
        renumber(part, references);
    }
}

/// The schemas that stand directly within one.
fn parts(schema: &mut Value) -> Vec<&mut Value> {
    let mut parts = Vec::new();
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => {
                parts.extend(named.values_mut());
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(listed)) => {
                parts.extend(listed)
            }
            ("items" | "additionalProperties", single) => parts.push(single),
            _ => {}
        }
    }
    parts
}

/// A schema allows keys that it does not list, and a model can make them up for ever. So each
/// object that lists its keys gets no others.
pub(super) fn close_objects(schema: &mut Value) {
    // The members of an `allOf` may each list only some keys, wherever they are defined.
    let goes_deeper = !schema.to_string().contains(r#""allOf""#);
    let mut pending = vec![schema];
    while let Some(node) = pending.pop() {
        let is_combined = COMBINERS.iter().any(|keyword| !node[keyword].is_null());
        if let Some(listed) = node["properties"].as_object() {
            if is_combined {
                continue;
            }
            let mut required = node["required"].as_array().into_iter().flatten();
            let lists_all =
                required.all(|key| key.as_str().is_some_and(|key| listed.contains_key(key)));
            if lists_all && node["additionalProperties"].is_null() {
                node["additionalProperties"] = false.into();
            }
        }
        if goes_deeper {
            pending.extend(parts(node));
        }
    }
}
