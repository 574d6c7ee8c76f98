//! Writes the grammar of a reply that must fit a schema or call a tool, in llguidance's Lark syntax.
//!
//! The grammar allows reasoning, and then calls in the model's own form or an answer in JSON.

mod lark;
mod pairs;
mod schemas;

use serde_json::Value;

use self::lark::{Rules, Sequence};
use super::request::{Request, ToolChoice};
use crate::chat::ChatTokenizer;
use crate::markup::{Arguments, CallForm, Reasoning, Start};

/// A grammar, with what it falls short of.
pub(super) struct Grammar {
    pub text: String,
    /// The parts of a tool's schema that its form of call has no way to enforce.
    pub unenforced: Vec<String>,
}

/// `functions` are the tools that may be called, and `start` is where the prompt leaves the reply.
pub(super) fn write(
    request: &Request,
    functions: &[&Value],
    tokenizer: &ChatTokenizer,
    start: Start,
) -> Grammar {
    let format = tokenizer.reply_format();
    let mut rules = Rules::new(&tokenizer.vocabulary);
    let mut reply = rules.sequence();
    match (start, format.reasoning.first()) {
        (Start::Reasoning(index), _) => think(&mut rules, &mut reply, &format.reasoning[index]),
        (Start::Turn, Some(reasoning)) if tokenizer.thinks() => {
            let mut thinking = rules.sequence();
            thinking.markup(&reasoning.opening);
            think(&mut rules, &mut thinking, reasoning);
            reply.expression(format!("({thinking})?"));
        }
        _ => {}
    }

    let mut alternatives = Vec::new();
    if let Some(form) = format.written_calls()
        && !functions.is_empty()
    {
        let is_named = matches!(request.tool_choice, ToolChoice::Named(_));
        let may_repeat = request.parallel_tool_calls && !is_named;
        alternatives.push(calls(&mut rules, form, functions, may_repeat));
    }
    if let Some(schema) = &request.schema
        && !request.tool_choice.must_call()
    {
        let mut answer = rules.sequence();
        answer.markup(format.answer_opening());
        answer.expression(rules.json(schema));
        answer.markup(tokenizer.after_answer());
        alternatives.push(answer);
    }
    reply.one_of(&alternatives);
    reply.any_token(&tokenizer.stop_tokens);
    rules.finish(&reply)
}

/// Adds free text, and all that closes the reasoning.
fn think(rules: &mut Rules, sequence: &mut Sequence, reasoning: &Reasoning) {
    rules.text_through(sequence, None, &reasoning.end);
    if let Some((_, after_end)) = reasoning.closing.split_once(&reasoning.end) {
        sequence.markup(after_end);
    }
}

fn calls<'a>(
    rules: &mut Rules<'a>,
    form: &CallForm,
    functions: &[&Value],
    may_repeat: bool,
) -> Sequence<'a> {
    let mut first_calls = Vec::new();
    let mut later_calls = Vec::new();
    for function in functions {
        let name = function["name"].as_str().unwrap_or_default();
        let mut parameters = function["parameters"]
            .as_object()
            .cloned()
            .unwrap_or_default();
        parameters.insert("type".into(), "object".into());
        let parameters = Value::from(parameters);
        let arguments = match &form.arguments {
            Arguments::Pairs(pairs) => pairs::rule(rules, pairs, &parameters),
            Arguments::Object(object) if object.is_compact => rules.compact_json(&parameters),
            Arguments::Object(_) | Arguments::Envelope(_) => rules.json(&parameters),
        };
        let call = |pattern| {
            let mut call = rules.sequence();
            call.pattern(pattern, name);
            call.expression(arguments.clone());
            call
        };
        first_calls.push(call(&form.first));
        later_calls.extend(form.next.as_ref().map(call));
    }

    let mut list = rules.sequence();
    list.one_of(&first_calls);
    if may_repeat && !later_calls.is_empty() {
        let mut later = rules.sequence();
        later.one_of(&later_calls);
        list.expression(format!("{later}*"));
    }
    list.pattern(&form.last, "");
    list
}
