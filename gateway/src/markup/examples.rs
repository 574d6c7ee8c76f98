//! One format of each kind, for the property tests and the fuzzer.

use std::sync::Arc;

use serde_json::{Value, json};

use super::calls::Tools;
use super::format::ReplyFormat;
use super::parser::{Parser, Piece};
use super::sections::Start;
use super::{known, response_template};

/// What a parser has made of a whole reply.
#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub content: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, String)>,
    pub stop: Option<String>,
}

pub fn qwen() -> ReplyFormat {
    ReplyFormat {
        reasoning: vec![known::think()],
        calls: known::tagged_calls(),
        ..ReplyFormat::default()
    }
}

/// A format whose calls are as this field of a `response_template` describes them.
pub fn with_calls(field: Value) -> ReplyFormat {
    let thinking = json!({"open": "<think>", "close": "</think>"});
    let template = json!({"fields": {"thinking": thinking, "tool_calls": field}});
    response_template::translate(&template, &str::to_owned)
        .unwrap()
        .format
}

pub fn llama() -> ReplyFormat {
    let function = json!({"name": "{content.name}", "arguments": "{content.parameters}"});
    with_calls(json!({"content": "json", "transform": {"function": function}}))
}

pub fn all() -> Vec<Arc<ReplyFormat>> {
    let pairs = |opening: &str, closing: &str, tag: &str| {
        with_calls(json!({
            "open_pattern": opening,
            "close": closing,
            "content": "xml-inline",
            "content_args": {"tag_pattern": tag, "value_parser_by": {"group": "string"}},
        }))
    };
    let mut formats = vec![
        qwen(),
        llama(),
        pairs(
            r"<tool_call>\s*<function=(?P<name>\w+)>\s*",
            "</function>\n</tool_call>",
            r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>\s*",
        ),
        pairs(
            r"<tool_call>(?P<name>\w+)",
            "</tool_call>",
            r"<arg_key>(?P<key>\w+)</arg_key><arg_value>(?P<value>.*?)</arg_value>",
        ),
        pairs(
            r#"<invoke name="(?P<name>\w+)">"#,
            "</invoke>",
            r#"<p name="(?P<key>\w+)" string="(?P<string>true|false)">(?P<value>.*?)</p>"#,
        ),
        with_calls(json!({
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"string_delims": [["<|\"|>", "<|\"|>"]]},
        })),
        with_calls(
            json!({"open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\[ARGS\]", "content": "json"}),
        ),
        with_calls(json!({"open": "[TOOL_CALLS]", "content": "json", "transform_each": true})),
    ];
    for family in &known::FAMILIES {
        let mut format = (family.format)(&str::to_owned);
        format.also_read(qwen());
        formats.push(format);
    }
    formats.into_iter().map(Arc::new).collect()
}

pub fn tools() -> Tools {
    let properties = json!({
        "s": {"type": "string"},
        "n": {"type": "integer"},
        "b": {"type": "boolean"},
        "list": {"type": "array"},
        "colour": {"$ref": "#/$defs/colour"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"anyOf": [{"type": "integer"}, {"const": "auto"}]},
        "cycle": {"$ref": "#/properties/cycle"},
    });
    let parameters = json!({"properties": properties, "$defs": {"colour": {"enum": ["1", "red"]}}});
    Tools {
        definitions: vec![json!({"function": {"name": "f", "parameters": parameters}})],
        parallel: true,
    }
}

pub fn parse<'a>(
    format: &Arc<ReplyFormat>,
    start: Start,
    stop: &[&str],
    chunks: impl IntoIterator<Item = &'a str>,
) -> Parsed {
    let stop = stop.iter().map(|text| text.to_string()).collect();
    let mut parser = Parser::new(Arc::clone(format), start, Some(tools()), stop);
    let mut pieces = Vec::new();
    for chunk in chunks {
        pieces.extend(parser.push(chunk));
    }
    pieces.extend(parser.finish());

    let mut parsed = Parsed {
        stop: parser.matched_stop().map(String::from),
        ..Parsed::default()
    };
    for piece in pieces {
        match piece {
            Piece::Reasoning(text) => parsed.reasoning += &text,
            Piece::Text(text) => parsed.content += &text,
            Piece::Calls(calls) => {
                parsed.calls = calls
                    .into_iter()
                    .map(|call| (call.name, call.arguments))
                    .collect();
            }
        }
    }
    parsed
}
