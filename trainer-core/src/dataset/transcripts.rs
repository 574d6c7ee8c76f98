//! Reads conversations to learn from, and keeps their token rows in a temporary file.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rllm_gateway::ChatTokenizer;
use rllm_gateway::internal::row::{Row as Fields, is_blank, lookup, parse_json_text};
use rllm_gateway::internal::{ChatSelection, Transcript, conversations};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::files::{self, Purpose};
use super::{format, row};
use crate::backend::{Row, Target};
use crate::config::TrainConfig;

pub(crate) struct Transcripts {
    file: File,
    /// Where each conversation starts, and where the last one ends.
    offsets: Vec<u64>,
    fingerprint: String,
}

#[derive(Serialize, Deserialize)]
struct StoredRow {
    tokens: Vec<u32>,
    replies: Vec<std::ops::Range<usize>>,
}

impl Transcripts {
    /// Reads a dataset, a run's folder or a trace database.
    pub async fn open(
        source: &str,
        purpose: Purpose,
        config: &Arc<TrainConfig>,
        tokenizer: &Arc<ChatTokenizer>,
    ) -> Result<Self> {
        let open = async {
            let mut reader = Reader::new(source, Arc::clone(config), Arc::clone(tokenizer))?;
            if let Some(database) = database_in(Path::new(source)) {
                return tokio::task::spawn_blocking(move || reader.read_database(&database))
                    .await?;
            }
            let files = files::find(source, purpose, &config.python.program).await?;
            let read = move || {
                let data = reader.config.data.clone();
                for file in &files {
                    let read =
                        format::read_rows(&file.path, &data, &mut |fields| reader.add(fields));
                    match &file.name {
                        Some(name) => read.with_context(|| name.clone())?,
                        None => read?,
                    }
                }
                reader.finish()
            };
            tokio::task::spawn_blocking(read).await?
        };
        open.await
            .with_context(|| format!("cannot read the conversations in {source}"))
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Returns a conversation's rows, in which each of the assistant's tokens has the weight 1.
    pub fn rows(&self, index: usize) -> Result<Vec<Row>> {
        let mut text = vec![0; (self.offsets[index + 1] - self.offsets[index]) as usize];
        self.file.read_exact_at(&mut text, self.offsets[index])?;
        let mut rows = Vec::new();
        for stored in serde_json::from_slice::<Vec<StoredRow>>(&text)? {
            let positions = stored.replies.into_iter().flatten();
            let targets = positions.map(|position| Target::new(position, 0.0, 1.0));
            rows.push(Row::new(stored.tokens, targets.collect()));
        }
        Ok(rows)
    }
}

/// Returns the trace database that a path is, or that it holds as a run's folder.
fn database_in(path: &Path) -> Option<PathBuf> {
    if path.join("run.json").is_file() {
        return Some(path.join("traces.db"));
    }
    let mut opening = [0; 16];
    let mut file = File::open(path.is_file().then_some(path)?).ok()?;
    file.read_exact(&mut opening).ok()?;
    (&opening == b"SQLite format 3\0").then(|| path.into())
}

struct Reader {
    source: String,
    config: Arc<TrainConfig>,
    tokenizer: Arc<ChatTokenizer>,
    min_reward: Option<f64>,
    file: BufWriter<File>,
    offsets: Vec<u64>,
    hasher: Xxh3,
    trained_tokens: usize,
    below_reward: usize,
    too_long: usize,
    unshown_reasoning: usize,
}

impl Reader {
    fn new(source: &str, config: Arc<TrainConfig>, tokenizer: Arc<ChatTokenizer>) -> Result<Self> {
        Ok(Self {
            source: source.into(),
            min_reward: config.data.min_reward,
            config,
            tokenizer,
            file: BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?),
            offsets: vec![0],
            hasher: Xxh3::new(),
            trained_tokens: 0,
            below_reward: 0,
            too_long: 0,
            unshown_reasoning: 0,
        })
    }

    fn read_database(mut self, database: &Path) -> Result<Transcripts> {
        let selection = ChatSelection {
            min_reward: self.min_reward,
            ..ChatSelection::default()
        };
        let counts = conversations(database, &selection, &mut |row| {
            let fields = serde_json::from_value(json!(row))?;
            self.add(fields)
                .with_context(|| format!("session {}", row.session_uid))
        })?;
        tracing::info!("{}: {counts}", self.source);
        self.finish()
    }

    fn add(&mut self, fields: Fields) -> Result<()> {
        let field = |ours: &str| {
            let theirs = self
                .config
                .data
                .fields
                .get(ours)
                .map_or(ours, String::as_str);
            lookup(&fields, theirs).filter(|value| !is_blank(value))
        };
        if let Some(least) = self.min_reward {
            let reward = field("reward")
                .map(structured)
                .and_then(|reward| reward.as_f64());
            if reward.is_none_or(|reward| reward < least) {
                self.below_reward += 1;
                return Ok(());
            }
        }

        let messages = match (
            field("messages").or(field("conversations")),
            field("prompt"),
            field("completion"),
        ) {
            (Some(messages), _, _) => messages_in(messages, None)?,
            (None, Some(prompt), Some(completion)) => {
                let mut messages = messages_in(prompt, Some("user"))?;
                messages
                    .iter_mut()
                    .for_each(|message| message["weight"] = 0.into());
                messages.extend(messages_in(completion, Some("assistant"))?);
                messages
            }
            _ => bail!(
                "a row needs `messages`, or `prompt` and `completion`, but it has only {}",
                row::field_names(&fields)
            ),
        };
        let tools = field("tools").map(structured).unwrap_or(json!([]));
        let tools: Vec<Value> = serde_json::from_value(tools).context("`tools` must be a list")?;
        let variables = field("chat_template_kwargs")
            .map(structured)
            .unwrap_or(json!({}));
        let mut template_variables: Fields =
            serde_json::from_value(variables).context("`chat_template_kwargs`")?;
        let sampling = &self.config.sampling;
        template_variables.extend(sampling.chat_template_kwargs.clone());

        let rendered = self.tokenizer.render_transcript(Transcript {
            messages: &messages,
            tools: &tools,
            template_variables,
            token_continuation: sampling.token_continuation,
            keep_thinking: sampling.keep_thinking,
        })?;
        ensure!(
            !rendered.rows.is_empty(),
            "it has no message of the assistant's to learn"
        );
        self.unshown_reasoning += rendered.unshown_reasoning;
        let stored = rendered.rows.into_iter().map(|row| StoredRow {
            tokens: row.tokens,
            replies: row
                .replies
                .iter()
                .map(|it| it.start..it.start + it.length)
                .collect(),
        });
        self.store(&stored.collect::<Vec<_>>())
    }

    fn store(&mut self, rows: &[StoredRow]) -> Result<()> {
        let context = self.tokenizer.model_context().unwrap_or(usize::MAX);
        let longest_prompt = self.config.data.max_prompt_length.unwrap_or(usize::MAX);
        let mut replies = rows.iter().flat_map(|row| &row.replies);
        let tokens: usize = replies.clone().map(ExactSizeIterator::len).sum();
        if replies.any(|reply| reply.end > context || reply.start > longest_prompt) {
            self.too_long += 1;
            return Ok(());
        }
        let text = serde_json::to_vec(rows)?;
        self.file
            .write_all(&text)
            .context("cannot write a temporary file")?;
        self.hasher.update(&text);
        self.offsets
            .push(self.offsets[self.offsets.len() - 1] + text.len() as u64);
        self.trained_tokens += tokens;
        Ok(())
    }

    fn finish(self) -> Result<Transcripts> {
        let source = &self.source;
        let notes = [
            (
                self.below_reward,
                "conversations are left out, as they lack a `reward` of `data.min_reward`",
            ),
            (
                self.too_long,
                "conversations are left out, as they pass the model's context or `data.max_prompt_length`",
            ),
            (
                self.unshown_reasoning,
                "replies are learned without their reasoning, which the model's template does not show",
            ),
        ];
        for (count, note) in notes {
            if count > 0 {
                tracing::warn!("{source}: {count} {note}");
            }
        }
        let count = self.offsets.len() - 1;
        ensure!(count > 0, "there is none to learn from");
        tracing::info!(
            "{source}: {count} conversations have {} tokens with a loss",
            self.trained_tokens
        );
        Ok(Transcripts {
            file: self.file.into_inner()?,
            offsets: self.offsets,
            fingerprint: format!("{:032x}", self.hasher.digest128()),
        })
    }
}

/// A table holds lists, objects and numbers as text.
fn structured(value: Value) -> Value {
    let parsed = value
        .as_str()
        .and_then(|text| serde_json::from_str(text).ok());
    parsed.unwrap_or(value)
}

/// Reads a list of messages, also in ShareGPT's form. Plain text is one message of `role`, if given.
fn messages_in(value: Value, role: Option<&str>) -> Result<Vec<Value>> {
    let list = value
        .as_str()
        .and_then(parse_json_text)
        .unwrap_or(value.clone());
    let is_message = |item: &Value| item["role"].is_string() || item["from"].is_string();
    match (list, role) {
        (Value::Array(items), _) if items.iter().all(is_message) && !items.is_empty() => {
            Ok(items.into_iter().map(from_share_gpt).collect())
        }
        (_, Some(role)) => {
            let text = value
                .as_str()
                .map_or_else(|| value.to_string(), String::from);
            Ok(vec![json!({"role": role, "content": text})])
        }
        _ => bail!("`messages` must be a list of messages, each with a `role`"),
    }
}

fn from_share_gpt(mut message: Value) -> Value {
    if message["role"].is_null() {
        message["role"] = match message["from"].as_str() {
            Some("human") => "user".into(),
            Some("gpt") => "assistant".into(),
            _ => message["from"].take(),
        };
        message["content"] = message["value"].take();
    }
    message
}
