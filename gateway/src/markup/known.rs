//! Forms that models write though their templates do not show them.
//!
//! Many templates leave thinking out of earlier turns, and so cannot teach its form. Some models
//! also write a call otherwise than their template does.

use super::format::{Arguments, CallForm, Envelope, Object, Pairs, Reasoning, ReplyFormat, Values};
use super::pattern::Pattern;

/// The tags of the most usual form. Clients and prompts write them too, so they are always text.
pub(crate) const PLAIN_TAGS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

/// Turns the names of special tokens in a text into their symbols.
pub(crate) type ToSymbols<'a> = &'a dyn Fn(&str) -> String;

/// A form that applies to every model with a certain token.
pub(crate) struct Family {
    pub token: &'static str,
    pub format: fn(ToSymbols) -> ReplyFormat,
}

pub(crate) const FAMILIES: [Family; 4] = [
    Family {
        token: "<|channel|>",
        format: harmony,
    },
    Family {
        token: "<|channel>",
        format: gemma,
    },
    Family {
        token: "[THINK]",
        format: mistral,
    },
    Family {
        token: "<|tool_call_start|>",
        format: lfm,
    },
];

/// `<think>`, which any model may write.
pub(crate) fn think() -> Reasoning {
    Reasoning {
        opening: "<think>\n".into(),
        end: "</think>".into(),
        closing: "\n</think>\n\n".into(),
    }
}

/// JSON or XML between `<tool_call>` tags. Qwen's models write either, whichever their template
/// has. The first is also the form that we teach a model whose template has none.
pub(crate) fn tagged_calls() -> Vec<CallForm> {
    let opening = "<tool_call>\n{\"name\": \"{name}\", \"arguments\": ";
    let closing = "}\n</tool_call>";
    let json = CallForm {
        first: Pattern::new(opening),
        arguments: Arguments::Object(Object::default()),
        next: Some(Pattern::new(&format!("{closing}\n{opening}"))),
        last: Pattern::new(closing),
    };
    let json_in_any_order = CallForm {
        first: Pattern::new("<tool_call>"),
        arguments: Arguments::Envelope(Envelope {
            name: "name".into(),
            arguments: "arguments".into(),
        }),
        next: None,
        last: Pattern::new("</tool_call>"),
    };
    let xml = CallForm {
        first: Pattern::new("<tool_call>\n<function={name}>\n"),
        arguments: Arguments::Pairs(Pairs {
            opening: "<parameter=".into(),
            assignment: ">\n".into(),
            closing: "\n</parameter>\n".into(),
            ..Pairs::default()
        }),
        next: None,
        last: Pattern::new("</function>\n</tool_call>"),
    };
    vec![json, json_in_any_order, xml]
}

/// `[f(a='x'), g()]`, between `opening` and `closing`.
pub(super) fn python_calls(opening: &str, closing: &str) -> CallForm {
    CallForm {
        first: Pattern::new(&format!("{opening}[{{name}}(")),
        arguments: Arguments::Pairs(Pairs {
            assignment: "=".into(),
            values: Values::Quoted { quote: "'".into() },
            separator: ", ".into(),
            ..Pairs::default()
        }),
        next: Some(Pattern::new("), {name}(")),
        last: Pattern::new(&format!(")]{closing}")),
    }
}

/// gpt-oss names a tool after the channel as often as before it, and comments between its calls.
fn harmony(symbols: ToSymbols) -> ReplyFormat {
    let call = |opening: &str| CallForm {
        first: Pattern::new(&symbols(opening)),
        arguments: Arguments::Object(Object::default()),
        next: None,
        last: Pattern::default(),
    };
    ReplyFormat {
        reasoning: vec![Reasoning {
            opening: symbols("<|channel|>analysis<|message|>"),
            end: symbols("<|end|>"),
            closing: symbols("<|end|><|start|>assistant"),
        }],
        answer_openings: vec![
            symbols("<|channel|>final<|message|>"),
            symbols("<|channel|>final json<|message|>"),
            symbols("<|channel|>commentary<|message|>"),
        ],
        message_ends: vec![symbols("<|end|>")],
        message_header: symbols("<|start|>assistant"),
        calls: vec![
            call(" to=functions.{name}<|channel|>commentary json<|message|>"),
            call(" to=functions.{name}<|channel|>{any}<|message|>"),
            call("<|channel|>commentary to=functions.{name}{any}<|message|>"),
            call("<|channel|>analysis to=functions.{name}{any}<|message|>"),
        ],
        ..ReplyFormat::default()
    }
}

fn gemma(symbols: ToSymbols) -> ReplyFormat {
    ReplyFormat {
        reasoning: vec![Reasoning {
            opening: symbols("<|channel>thought\n"),
            end: symbols("<channel|>"),
            closing: symbols("\n<channel|>"),
        }],
        ..ReplyFormat::default()
    }
}

fn mistral(symbols: ToSymbols) -> ReplyFormat {
    ReplyFormat {
        reasoning: vec![Reasoning {
            opening: symbols("[THINK]"),
            end: symbols("[/THINK]"),
            closing: symbols("[/THINK]"),
        }],
        ..ReplyFormat::default()
    }
}

/// LFM2's first templates show tools, and expect a call to be in its message's text already.
fn lfm(symbols: ToSymbols) -> ReplyFormat {
    let opening = symbols("<|tool_call_start|>");
    ReplyFormat {
        calls: vec![python_calls(&opening, &symbols("<|tool_call_end|>"))],
        ..ReplyFormat::default()
    }
}
