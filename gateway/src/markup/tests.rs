use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use serde_json::{Value, json};

use super::examples::{self, Parsed, parse};
use super::{ReplyFormat, Start, Written, known, response_template};
use crate::testing::seeded;

static FORMATS: LazyLock<Vec<Arc<ReplyFormat>>> = LazyLock::new(examples::all);

fn harmony() -> ReplyFormat {
    (known::FAMILIES[0].format)(&str::to_owned)
}

fn expected(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Parsed {
    let calls = calls
        .iter()
        .map(|(name, arguments)| (name.to_string(), arguments.to_string()));
    Parsed {
        reasoning: reasoning.into(),
        content: content.into(),
        calls: calls.collect(),
        stop: None,
    }
}

fn assert_parses(format: ReplyFormat, text: &str, expected: Parsed) {
    let format = Arc::new(format);
    let stop = Vec::from_iter(expected.stop.as_deref());
    for (split, _) in text.char_indices() {
        let parsed = parse(
            &format,
            Start::Turn,
            &stop,
            [&text[..split], &text[split..]],
        );
        assert_eq!(parsed, expected, "split at {split}");
    }
}

#[test]
fn json_calls_keep_their_spacing_whatever_the_order_of_their_keys() {
    let text = "<think>\nHm é.\n</think>\n\nSure.\n<tool_call>\n\
                {\"arguments\": {\"s\":  \"</tool_call>\"}, \"name\": \"f\"}\n\
                </tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>";
    let calls = [("f", r#"{"s":  "</tool_call>"}"#), ("g", "{}")];
    assert_parses(examples::qwen(), text, expected("Hm é.", "Sure.", &calls));
}

#[test]
fn arguments_get_the_types_of_their_schema() {
    let values = [
        ("s", " 12\n"),
        ("n", "3.0"),
        ("b", "False"),
        ("list", "['a', None]"),
        ("colour", "1"),
        ("maybe", "None"),
        ("cycle", "2"),
    ];
    let values = values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    let xml = format!(
        "<tool_call>\n<function=f>\n{}</function>\n</tool_call>",
        values.concat()
    );
    let typed =
        r#"{"s":" 12\n","n":3,"b":false,"list":["a",null],"colour":"1","maybe":null,"cycle":2}"#;
    assert_parses(examples::qwen(), &xml, expected("", "", &[("f", typed)]));

    let json = r#"{"name": "f", "parameters": {"n": "12", "s": "12", "b": "maybe"}}"#;
    let typed = r#"{"n":12,"s":"12","b":"maybe"}"#;
    assert_parses(examples::llama(), json, expected("", "", &[("f", typed)]));
}

#[test]
fn a_value_is_changed_no_more_than_its_type_needs() {
    let long = "123456789012345678901234567890";
    let values = [("n", long), ("level", "5"), ("unlisted", "'a' + 'b'")];
    let values = values.map(|(key, value)| format!("<parameter={key}>{value}</parameter>"));
    let xml = format!(
        "<tool_call><function=f>{}</function></tool_call>",
        values.concat()
    );
    let typed = format!(r#"{{"n":{long},"level":5,"unlisted":"'a' + 'b'"}}"#);
    assert_parses(examples::qwen(), &xml, expected("", "", &[("f", &typed)]));

    let lfm = (known::FAMILIES[3].format)(&str::to_owned);
    let python = "<|tool_call_start|>[f(first name={a b: 1}, s='''x\ny''')]<|tool_call_end|>";
    let calls = [("f", r#"{"first name":{"a b":1},"s":"x\ny"}"#)];
    assert_parses(lfm, python, expected("", "", &calls));
}

#[test]
fn a_value_may_hold_the_tag_that_closes_it() {
    let xml = "<tool_call><function=f><parameter=s>a</parameter>b</parameter></function>";
    let calls = [("f", r#"{"s":"a</parameter>b"}"#)];
    assert_parses(examples::qwen(), xml, expected("", "", &calls));
}

#[test]
fn what_only_looks_like_markup_stays_text() {
    let broken = "So\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1,\n</tool_call>";
    let cut = "<tool_call><function=f><parameter=n>1</parameter>";
    for text in [broken, cut, " a <think> b <tool", "<thin", "  \n"] {
        assert_parses(examples::qwen(), text, expected("", text, &[]));
    }
    for text in [
        r#"{"name": "Ada", "age": 36}"#,
        r#"Use {"name": "f", "parameters": {}}"#,
    ] {
        assert_parses(examples::llama(), text, expected("", text, &[]));
    }
}

#[test]
fn a_reply_of_several_messages_is_read_to_its_end() {
    let text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant\
                <|channel|>commentary<|message|>One moment.<|end|><|start|>assistant\
                <|channel|>commentary to=functions.f json<|message|>{\"n\":1}";
    assert_parses(
        harmony(),
        text,
        expected("Hm.", "One moment.", &[("f", r#"{"n":1}"#)]),
    );
}

#[test]
fn a_stop_string_ends_the_answer_and_not_the_reasoning() {
    let parsed = Parsed {
        stop: Some("END".into()),
        ..expected("Say END.", "Done ", &[])
    };
    assert_parses(
        examples::qwen(),
        "<think>Say END.</think>Done END more",
        parsed,
    );
}

#[test]
fn a_response_template_that_cannot_be_followed_names_the_field() {
    let calls = json!({"open": "<call>", "content": "kv-lines"});
    let template = json!({"fields": {"tool_calls": calls}});
    let error = response_template::translate(&template, &str::to_owned).unwrap_err();
    assert_eq!(
        format!("{error:#}"),
        "its field `tool_calls`: calls whose content is `kv-lines` cannot be read in this form"
    );
}

/// Cuts a text after each character for which `cuts` says so.
fn chunks<'a>(text: &'a str, cuts: &[bool]) -> Vec<&'a str> {
    let mut cuts = cuts.iter().cycle();
    text.split_inclusive(|_| cuts.next() == Some(&true))
        .collect()
}

/// Whole tags of a format, parts of tags, and other text.
fn fragments(format: &ReplyFormat) -> Vec<String> {
    let other = [
        "<", "{", "}", "/", " ", "\n", "é", "word", "END", "f", "\"", "'", "1", "{}", ",",
    ];
    let mut fragments: Vec<String> = other.map(String::from).into();
    fragments.push(format.message_header.clone());
    fragments.extend(
        format
            .answer_openings
            .iter()
            .chain(&format.message_ends)
            .cloned(),
    );
    for reasoning in &format.reasoning {
        fragments.extend([reasoning.opening.clone(), reasoning.closing.clone()]);
    }
    for form in &format.calls {
        let call = Written {
            name: "f",
            arguments: &json!({"n": 1}),
        };
        fragments.push(form.write(&[call], Value::to_string));
        form.with_texts(&mut |text| {
            fragments.push(text.into());
            String::new()
        });
    }
    fragments
}

fn arguments() -> impl Strategy<Value = Value> {
    let text = r#"(word|é|🙂|[ \n<>{}\[\]"'\\,=1]){0,8}"#;
    (text, any::<i32>(), any::<bool>(), text, 0..16_u8).prop_map(|(s, n, b, item, kept)| {
        let all = [
            ("s", json!(s)),
            ("n", json!(n)),
            ("b", json!(b)),
            ("list", json!([item, {"k": null}])),
        ];
        let some = all
            .into_iter()
            .enumerate()
            .filter(|(bit, _)| kept >> bit & 1 == 1);
        some.map(|(_, entry)| entry).collect()
    })
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_reply_parses_the_same_in_any_chunks(
        picks in prop::collection::vec(any::<prop::sample::Index>(), 0..14),
        cuts in prop::collection::vec(any::<bool>(), 1..40),
        start in prop::sample::select(&[Start::Turn, Start::Reasoning(0), Start::Answer]),
    ) {
        for format in FORMATS.iter() {
            let fragments = fragments(format);
            let text: String = picks.iter().map(|pick| pick.get(&fragments).as_str()).collect();
            let whole = parse(format, start, &["END"], [text.as_str()]);
            prop_assert_eq!(parse(format, start, &["END"], chunks(&text, &cuts)), whole, "{:?}", text);
        }
    }

    #[test]
    fn a_reply_that_is_written_in_any_format_is_read_back(
        thought in "[a-z][a-z \n<]{0,8}[a-z]",
        all_arguments in prop::collection::vec(arguments(), 1..4),
        cuts in prop::collection::vec(any::<bool>(), 1..40),
    ) {
        for format in FORMATS.iter() {
            let reasoning = &format.reasoning[0];
            let calls = all_arguments.iter().map(|arguments| Written { name: "f", arguments });
            let calls = format.written_calls().unwrap().write(&Vec::from_iter(calls), Value::to_string);
            let text = format!("{}{thought}{}{calls}", reasoning.opening, reasoning.closing);

            let parsed = parse(format, Start::Turn, &[], chunks(&text, &cuts));
            let read = parsed.calls.iter().map(|(_, text)| serde_json::from_str(text).unwrap());
            prop_assert_eq!(&read.collect::<Vec<Value>>(), &all_arguments, "{:?}", text);
            prop_assert_eq!((&parsed.reasoning, parsed.content.as_str()), (&thought, ""));
        }
    }
}
