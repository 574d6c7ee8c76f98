//! Translates a `response_template`, in which `transformers` describes a model's replies.
//!
//! Its regular expressions are not run. They look ahead to the end of a reply, which a stream does
//! not have yet, and they cannot write a forced call. Each becomes the fixed texts that it allows.

mod expand;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use self::expand::expand;
use super::format::{Arguments, CallForm, Envelope, Object, Pairs, Reasoning, ReplyFormat, Values};
use super::known::{self, ToSymbols};
use super::pattern::Pattern;

const KEY: &str = "{key}";
const VALUE: &str = "{value}";

/// What a `response_template` says.
#[derive(Debug, Default)]
pub(crate) struct Translation {
    pub format: ReplyFormat,
    /// The texts that end a turn.
    pub turn_ends: Vec<String>,
}

#[derive(Deserialize)]
struct Template {
    version: Option<u32>,
    start_anchor: Option<Value>,
    fields: BTreeMap<String, Field>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Field {
    open: Texts,
    open_pattern: Option<String>,
    close: Texts,
    close_pattern: Option<String>,
    content: Option<String>,
    content_args: ContentArguments,
    transform: Value,
    transform_each: bool,
}

#[derive(Default, Deserialize)]
#[serde(untagged)]
enum Texts {
    #[default]
    None,
    One(String),
    Several(Vec<String>),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContentArguments {
    string_delims: Vec<[String; 2]>,
    tag_pattern: String,
    value_parser: Value,
    value_parser_by: Value,
}

pub(crate) fn translate(template: &Value, symbols: ToSymbols) -> Result<Translation> {
    let template: Template = serde_path_to_error::deserialize(template)?;
    let version = template.version.unwrap_or(1);
    ensure!(
        version == 1,
        "its version is {version}, and only 1 is known"
    );

    let mut translation = Translation::default();
    for (name, field) in &template.fields {
        let added = translation.add(name, field, symbols);
        added.with_context(|| format!("its field `{name}`"))?;
    }
    // Where the answer is one message of several, each starts as the turn does.
    if let Some(Value::String(header)) = &template.start_anchor
        && !translation.format.answer_openings.is_empty()
    {
        translation.format.message_header = symbols(header);
    }
    Ok(translation)
}

impl Translation {
    fn add(&mut self, name: &str, field: &Field, symbols: ToSymbols) -> Result<()> {
        let openings = alternatives(&field.open, &field.open_pattern, field, symbols)?;
        let closings = alternatives(&field.close, &field.close_pattern, field, symbols)?;
        let format = &mut self.format;
        match name {
            "reasoning_content" | "reasoning" | "thinking" => {
                let closing = closings.first().filter(|text| !text.trim().is_empty());
                let closing = closing.context("it has no end")?;
                // An opening that is empty stands for one that the prompt writes.
                for opening in fixed_only(openings) {
                    format.reasoning.push(Reasoning {
                        opening,
                        end: closing.trim().into(),
                        closing: closing.clone(),
                    });
                }
            }
            "content" => {
                let closings = fixed_only(closings).map(|text| text.trim().to_owned());
                format.answer_openings.extend(fixed_only(openings));
                if format.answer_openings.is_empty() {
                    self.turn_ends.extend(closings);
                } else {
                    format.message_ends.extend(closings);
                }
            }
            "tool_calls" => {
                for opening in &openings {
                    for closing in &closings {
                        format
                            .calls
                            .extend(field.call_forms(opening, closing, symbols)?);
                    }
                }
            }
            _ => bail!("a reply has only reasoning, content and tool calls"),
        }
        Ok(())
    }
}

/// The texts that open or close a field, with a slot for each group.
fn alternatives(
    texts: &Texts,
    expression: &Option<String>,
    field: &Field,
    symbols: ToSymbols,
) -> Result<Vec<String>> {
    let texts = match (texts, expression) {
        (Texts::One(text), _) => vec![text.clone()],
        (Texts::Several(texts), _) => texts.clone(),
        (Texts::None, Some(expression)) => {
            let name_group = field.source_of("name").unwrap_or("name");
            expand(expression, &[(name_group, Pattern::NAME)])?
        }
        (Texts::None, None) => vec![String::new()],
    };
    Ok(texts.iter().map(|text| symbols(text)).collect())
}

fn fixed_only(texts: Vec<String>) -> impl Iterator<Item = String> {
    let is_fixed = |text: &String| !text.trim().is_empty() && !text.contains(Pattern::ANY);
    texts.into_iter().filter(is_fixed)
}

impl Field {
    /// Where the transform takes a part of a call from: a group, or `content.KEY`.
    fn source_of(&self, part: &str) -> Option<&str> {
        let placeholder = self.transform["function"][part].as_str()?;
        placeholder.strip_prefix('{')?.strip_suffix('}')
    }

    fn call_forms(
        &self,
        opening: &str,
        closing: &str,
        symbols: ToSymbols,
    ) -> Result<Vec<CallForm>> {
        let mut form = CallForm {
            first: Pattern::new(opening),
            arguments: Arguments::Envelope(self.envelope()),
            next: None,
            last: Pattern::new(closing),
        };
        let has_name = opening.contains(Pattern::NAME);
        match self.content.as_deref().unwrap_or("text") {
            "python-call-list" => form = known::python_calls(opening, closing),
            "json" if has_name => {
                let quotes = self.content_args.string_delims.first();
                let quote = quotes.map(|[quote, _]| symbols(quote)).unwrap_or_default();
                form.arguments = Arguments::Object(Object {
                    quote,
                    ..Object::default()
                });
            }
            "json" if self.transform_each => {
                form.first = Pattern::new(&format!("{opening}["));
                form.next = Some(Pattern::new(", "));
                form.last = Pattern::new(&format!("]{closing}"));
                return Ok(vec![
                    self.laid_out(&format!("{opening}["), &format!("]{closing}")),
                    form,
                ]);
            }
            "json" => return Ok(vec![self.laid_out(opening, closing), form]),
            "xml-inline" if has_name => form.arguments = Arguments::Pairs(self.pairs(symbols)?),
            other => bail!("calls whose content is `{other}` cannot be read in this form"),
        }
        Ok(vec![form])
    }

    fn envelope(&self) -> Envelope {
        let key = |part: &str| {
            let source = self.source_of(part).unwrap_or(part);
            source.trim_start_matches("content.").to_owned()
        };
        Envelope {
            name: key("name"),
            arguments: key("arguments"),
        }
    }

    /// The envelope as Python prints one, which is how a call is written.
    fn laid_out(&self, opening: &str, closing: &str) -> CallForm {
        let Envelope { name, arguments } = self.envelope();
        CallForm {
            first: Pattern::new(&format!(
                r#"{opening}{{"{name}": "{{name}}", "{arguments}": "#
            )),
            arguments: Arguments::Object(Object::default()),
            next: None,
            last: Pattern::new(&format!("}}{closing}")),
        }
    }

    fn pairs(&self, symbols: ToSymbols) -> Result<Pairs> {
        let arguments = &self.content_args;
        let label_group = arguments.value_parser_by["group"].as_str().unwrap_or("");
        let groups = [("key", KEY), ("value", VALUE), (label_group, Pattern::NAME)];
        let texts = expand(&arguments.tag_pattern, &groups)?;
        let text = symbols(texts.first().context("it has no `tag_pattern`")?);
        let missing = "its `tag_pattern` needs a `key` and then a `value`";
        let (opening, after_key) = text.split_once(KEY).context(missing)?;
        let (assignment, closing) = after_key.split_once(VALUE).context(missing)?;

        let mut pairs = Pairs {
            opening: opening.into(),
            assignment: assignment.into(),
            closing: closing.into(),
            ..Pairs::default()
        };
        if assignment.contains(Pattern::NAME) {
            // DeepSeek's `string="true"` says that a value is text.
            let string_assignment = assignment.replace(Pattern::NAME, "true");
            pairs.values = Values::Labelled { string_assignment };
            pairs.assignment = assignment.replace(Pattern::NAME, "false");
        } else if closing.trim().is_empty() {
            let quote = arguments.value_parser["args"]["string_delims"][0][0].as_str();
            pairs.values = Values::Quoted {
                quote: symbols(quote.unwrap_or("\"")),
            };
            pairs.separator = ", ".into();
        }
        Ok(pairs)
    }
}
