//! Reads a worker's reply, or each event of its stream, in one pass. Token data goes to the
//! record, and the rest to the client.

use http::StatusCode;
use serde_json::Value;

use super::echo::Echo;
use super::token_data::{append_logprobs, replace_ids};
use super::{check, constraint, message};
use crate::call::{Choice, Record};
use crate::config::WorkerKind;
use crate::error::ApiError;
use crate::limits::MAX_CHOICES;
use crate::wire::json::{JsonError, ObjectWriter, Scanner};
use crate::workers::Worker;

type Scanned<T = ()> = Result<T, JsonError>;

/// What the client gets to see.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Visible {
    pub logprobs: bool,
    pub usage: bool,
    pub token_ids: bool,
    pub server_fields: bool,
    /// The reply goes on into Responses or Messages, which have no finish reason for an abort.
    pub is_translated: bool,
}

impl Visible {
    fn shows(self, key: &str) -> bool {
        match key {
            "prompt_token_ids" => self.token_ids || self.server_fields,
            "prompt_logprobs" | "kv_transfer_params" | "weight_version" => self.server_fields,
            "usage" => self.usage,
            _ => true,
        }
    }

    fn shows_in_choice(self, key: &str) -> bool {
        match key {
            "token_ids" | "response_token_ids" | "prompt_token_ids" => {
                self.token_ids || self.server_fields
            }
            "prompt_logprobs" | "stop_reason" | "routing_matrices" | "routed_experts" => {
                self.server_fields
            }
            _ => true,
        }
    }
}

pub(crate) struct Reading {
    visible: Visible,
    expected_choices: usize,
    kind: WorkerKind,
    /// The prompt's ids, where a reply gives them once for all choices, as vLLM's chat replies do.
    shared_prompt: Vec<u32>,
    usage: check::Usage,
    has_bad_ids: bool,
    /// The token data that the gateway's settings kept it from asking for.
    pub not_asked_for: Option<&'static str>,
    pub echo: Echo,
    /// With an echo, each choice's logprobs start with those of its prompt.
    pub has_prompt_logprobs: bool,
    /// The token data of the choice that is being scanned. The buffers are reused for each event.
    ids: Vec<u32>,
    logprobs: Vec<f64>,
}

/// What one event held.
#[derive(Default)]
struct Seen<'a> {
    choices: usize,
    usage: bool,
    error: Option<&'a [u8]>,
}

/// One entry of `choices`. Its `index` may come last, so the rest waits here until it is known.
#[derive(Default)]
struct ScannedChoice<'a> {
    index: usize,
    /// The fields that come whole.
    whole: Choice,
    delta: Option<&'a [u8]>,
    /// The Completions route's text, and where its string starts in the output.
    text: Option<&'a [u8]>,
    text_start: Option<usize>,
}

impl Reading {
    pub fn new(visible: Visible, expected_choices: usize, kind: WorkerKind) -> Self {
        Self {
            visible,
            expected_choices,
            kind,
            shared_prompt: Vec::new(),
            usage: check::Usage::default(),
            has_bad_ids: false,
            not_asked_for: None,
            echo: Echo::default(),
            has_prompt_logprobs: false,
            ids: Vec::new(),
            logprobs: Vec::new(),
        }
    }

    /// Records what `json` holds, and appends what the client may see of it to `out`. That is
    /// nothing for an event that holds only usage which the client did not ask for.
    pub fn read(
        &mut self,
        json: &[u8],
        worker: &Worker,
        record: &mut Record,
        out: &mut Vec<u8>,
    ) -> Result<(), ApiError> {
        let start = out.len();
        let seen = self.scan(json, record, out).map_err(|error| {
            ApiError::upstream(format!(
                "worker {}'s reply cannot be read: {error}",
                worker.id
            ))
        })?;
        if let Some(error) = seen.error {
            let status = status_of(error).unwrap_or(StatusCode::BAD_GATEWAY);
            return Err(worker.error(status, json));
        }
        if seen.choices == 0 && seen.usage && !self.visible.usage {
            out.truncate(start);
        }
        if self.visible.is_translated
            && let Some(fault) = record.choices.iter().find_map(check::abort_fault)
        {
            return Err(ApiError::upstream(fault));
        }
        Ok(())
    }

    pub fn all_choices_ended(&self, record: &Record) -> bool {
        record.choices.len() >= self.expected_choices
            && record
                .choices
                .iter()
                .all(|choice| choice.finish_reason.is_some())
    }

    /// Completes the record once all is read, and marks the choices that cannot be trained on.
    pub fn finish(self, record: &mut Record) {
        let count = record.choices.len();
        // This moves the ids into the last choice, so that a single one needs no copy.
        let prompts = std::iter::repeat_n(self.shared_prompt, count);
        for (choice, shared_prompt) in record.choices.iter_mut().zip(prompts) {
            if choice.prompt_ids.is_empty() {
                choice.prompt_ids = shared_prompt;
            }
            message::finish(&mut choice.message);
            if self.has_prompt_logprobs {
                drop_prompt_logprobs(choice);
            }
        }
        record.usage = Some(self.usage.counts(count));
        record.is_knowingly_untrainable = self.kind == WorkerKind::Openai;
        if record.constraint.is_none() {
            record.constraint = constraint::of_reply(record, self.kind);
        }
        check::mark_untrainable(record, self.usage, self.has_bad_ids);
        if let Some(data) = self.not_asked_for {
            check::blame_the_settings(record, data);
        }
    }

    fn scan<'a>(
        &mut self,
        json: &'a [u8],
        record: &mut Record,
        out: &mut Vec<u8>,
    ) -> Scanned<Seen<'a>> {
        let mut scanner = Scanner::new(json)?;
        let mut object = ObjectWriter::new(out);
        let mut seen = Seen::default();
        scanner.object(|scanner, key| {
            if key == "choices" && scanner.peek() == Some(b'[') {
                seen.choices += self.scan_choices(scanner, record, object.key(&key))?;
                return Ok(());
            }
            let value = scanner.spanning(|scanner| match &*key {
                "prompt_token_ids" => {
                    replace_ids(scanner, &mut self.shared_prompt, &mut self.has_bad_ids)
                }
                _ => scanner.pass(),
            })?;
            match &*key {
                "usage" => {
                    seen.usage = value != b"null";
                    self.usage = parse(value).unwrap_or(self.usage);
                }
                "error" if value != b"null" => seen.error = Some(value),
                "object" if value == br#""error""# => seen.error = Some(json),
                _ => record_field(record, &key, value),
            }
            if self.visible.shows(&key) {
                object.key(&key).extend_from_slice(value);
            }
            Ok(())
        })?;
        object.close();
        scanner.end()?;
        Ok(seen)
    }

    /// Returns how many there were.
    fn scan_choices(
        &mut self,
        scanner: &mut Scanner,
        record: &mut Record,
        out: &mut Vec<u8>,
    ) -> Scanned<usize> {
        let mut count = 0;
        out.push(b'[');
        scanner.array(|scanner| {
            if count > 0 {
                out.push(b',');
            }
            let scanned = self.scan_choice(scanner, count, out)?;
            count += 1;
            if let Some(text_start) = scanned.text_start {
                self.echo.prepend(scanned.index, out, text_start);
            }
            self.record_choice(scanned, record)
        })?;
        out.push(b']');
        Ok(count)
    }

    /// `position` stands in for an `index` that is left out.
    fn scan_choice<'a>(
        &mut self,
        scanner: &mut Scanner<'a>,
        position: usize,
        out: &mut Vec<u8>,
    ) -> Scanned<ScannedChoice<'a>> {
        let mut object = ObjectWriter::new(out);
        let mut scanned = ScannedChoice {
            index: position,
            ..ScannedChoice::default()
        };
        scanner.object(|scanner, key| {
            let value = scanner.spanning(|scanner| match &*key {
                "token_ids" | "response_token_ids" => {
                    replace_ids(scanner, &mut self.ids, &mut self.has_bad_ids)
                }
                "prompt_token_ids" => replace_ids(
                    scanner,
                    &mut scanned.whole.prompt_ids,
                    &mut self.has_bad_ids,
                ),
                "logprobs" => append_logprobs(scanner, &mut self.logprobs),
                _ => scanner.pass(),
            })?;
            scanned.note(&key, value);

            let is_string = value.starts_with(b"\"");
            match &*key {
                "text" if is_string => {
                    let out = object.key(&key);
                    scanned.text_start = Some(out.len());
                    out.extend_from_slice(value);
                }
                // The stored response keeps the stop string that the client is told of.
                "stop_reason" if is_string && self.visible.is_translated => {
                    object.key("matched_stop").extend_from_slice(value);
                }
                "logprobs" if !self.visible.logprobs => object.key(&key).extend_from_slice(b"null"),
                _ if self.visible.shows_in_choice(&key) => {
                    object.key(&key).extend_from_slice(value)
                }
                _ => {}
            }
            Ok(())
        })?;
        object.close();
        Ok(scanned)
    }

    fn record_choice(&mut self, scanned: ScannedChoice, record: &mut Record) -> Scanned {
        if scanned.index >= MAX_CHOICES {
            return Err(JsonError::Expected("a choice's index", 0));
        }
        if record.choices.len() <= scanned.index {
            record
                .choices
                .resize_with(scanned.index + 1, Choice::default);
        }
        let choice = &mut record.choices[scanned.index];
        choice.completion_ids.append(&mut self.ids);
        choice.logprobs.append(&mut self.logprobs);
        message::absorb(choice, scanned.whole);
        if let Some(text) = scanned.text {
            message::append_text(&mut choice.message, text);
        }
        if let Some(delta) = scanned.delta {
            message::append_delta(&mut choice.message, delta)?;
        }
        Ok(())
    }
}

impl<'a> ScannedChoice<'a> {
    fn note(&mut self, key: &str, value: &'a [u8]) {
        match key {
            "index" => self.index = parse(value).unwrap_or(usize::MAX),
            "message" => self.whole.message = message::parse_object(value),
            "delta" => self.delta = Some(value),
            "text" => self.text = Some(value),
            "finish_reason" => {
                self.whole.finish_reason =
                    parse(value).filter(|reason: &String| !reason.is_empty());
            }
            // These are vLLM's and SGLang's names. A number in their place is a stop token.
            "stop_reason" | "matched_stop" if value.starts_with(b"\"") => {
                self.whole.matched_stop = parse(value)
            }
            "routing_matrices" | "routed_experts" => self.whole.routing_matrices = parse(value),
            _ => {}
        }
    }
}

/// Records a top-level field of a reply, if it is one that a trace keeps.
fn record_field(record: &mut Record, key: &str, value: &[u8]) {
    match key {
        "id" if record.response_id.is_none() => record.response_id = parse(value),
        "model" if record.served_model.is_empty() => {
            record.served_model = parse(value).unwrap_or_default();
            if record.model.is_empty() {
                record.model.clone_from(&record.served_model);
            }
        }
        "weight_version" => record_version(record, &parse(value).unwrap_or_default()),
        "metadata" => record_version(
            record,
            &parse::<Value>(value).unwrap_or_default()["weight_version"],
        ),
        _ => {}
    }
}

fn record_version(record: &mut Record, named: &Value) {
    let version = match named {
        // SGLang's versions are text.
        Value::String(text) => text.parse().ok(),
        other => other.as_i64(),
    };
    record.weight_version = version.or(record.weight_version);
}

/// The HTTP status that an error within a stream gives as its `code`.
fn status_of(error: &[u8]) -> Option<StatusCode> {
    let code = parse::<Value>(error)?["code"].as_u64()?;
    StatusCode::from_u16(code.try_into().ok()?).ok()
}

/// Any other number of logprobs stays, so that the trace is marked for it.
fn drop_prompt_logprobs(choice: &mut Choice) {
    let prompt_tokens = choice.prompt_ids.len();
    if choice.logprobs.len() == prompt_tokens + choice.completion_ids.len() {
        choice.logprobs.drain(..prompt_tokens);
    }
}

/// `None` for null, and for a value of another type.
fn parse<T: serde::de::DeserializeOwned>(value: &[u8]) -> Option<T> {
    if value == b"null" {
        None
    } else {
        serde_json::from_slice(value).ok()
    }
}
