//! Reads conversations to learn from, and keeps their token rows in a temporary file.

mod row;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rllm_gateway::ChatTokenizer;
use rllm_gateway::internal::row::Row as Fields;
use rllm_gateway::internal::{ChatSelection, Flaw, Transcript, conversations};
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::Xxh3;

use self::row::ConversationRow;
use super::files::{self, Purpose};
use super::format;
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
    /// Reads a dataset, or runs' folders and trace databases.
    pub async fn open(
        source: &str,
        purpose: Purpose,
        config: &Arc<TrainConfig>,
        tokenizer: &Arc<ChatTokenizer>,
    ) -> Result<Self> {
        let open = async {
            let mut reader = Reader::new(source, Arc::clone(config), Arc::clone(tokenizer))?;
            if let Some(databases) = databases_in(source) {
                let read = move || {
                    for database in &databases {
                        reader.read_database(database)?;
                    }
                    reader.finish()
                };
                return tokio::task::spawn_blocking(read).await?;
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

/// Returns `None` unless the source, or each of its parts between commas, has a trace database.
fn databases_in(source: &str) -> Option<Vec<PathBuf>> {
    if let Some(database) = database_in(Path::new(source)) {
        return Some(vec![database]);
    }
    let paths = source.split(',').map(|part| Path::new(part.trim()));
    paths.map(database_in).collect()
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

/// What the user is told once the data is read. Each text follows a count.
const BELOW_REWARD: &str =
    "conversations are left out, as they lack a `reward` of `data.min_reward`";
const TOO_LONG: &str =
    "conversations are left out, as they pass the model's context or `data.max_prompt_length`";
const NO_REPLY: &str =
    "conversations are left out, as they have no message of the assistant's to learn";
const UNSHOWN_CALLS: &str = "conversations are left out, as they make several calls at once, and \
                             the model's template can write only one";
const UNRENDERED: &str = "recorded conversations are left out, as the model cannot be shown them";
const UNSHOWN_REASONING: &str =
    "replies are learned without their reasoning, which the model's template does not show";
const UNSHOWN_TEXT: &str =
    "replies are learned without the text beside their calls, which the template does not show";
const EMPTY_REPLY: &str = "replies are empty, and teach the model to say nothing";

struct Reader {
    source: String,
    config: Arc<TrainConfig>,
    tokenizer: Arc<ChatTokenizer>,
    file: BufWriter<File>,
    offsets: Vec<u64>,
    /// It takes the rows as they were given, since some templates put the date into their tokens.
    hasher: Xxh3,
    trained_tokens: usize,
    notes: BTreeMap<&'static str, usize>,
}

impl Reader {
    fn new(source: &str, config: Arc<TrainConfig>, tokenizer: Arc<ChatTokenizer>) -> Result<Self> {
        Ok(Self {
            source: source.into(),
            config,
            tokenizer,
            file: BufWriter::new(tempfile::tempfile().context("cannot make a temporary file")?),
            offsets: vec![0],
            hasher: Xxh3::new(),
            trained_tokens: 0,
            notes: BTreeMap::new(),
        })
    }

    fn read_database(&mut self, database: &Path) -> Result<()> {
        let selection = ChatSelection {
            min_reward: self.config.data.min_reward,
            ..ChatSelection::default()
        };
        let counts = conversations(database, &selection, &mut |row| {
            let fields = serde_json::from_value(json!(row))?;
            // Unlike a file's row, a recorded call cannot be mended, so it does not stop the run.
            match self.render(&fields) {
                Ok(rows) => self.store(&fields, &rows),
                Err(error) => {
                    if self.note(UNRENDERED) == 1 {
                        tracing::warn!("session {}: {error:#}", row.session_uid);
                    }
                    Ok(())
                }
            }
        })?;
        tracing::info!("{}: {counts}", database.display());
        Ok(())
    }

    fn add(&mut self, fields: Fields) -> Result<()> {
        let rows = self.render(&fields)?;
        self.store(&fields, &rows)
    }

    /// Returns how often the note has now been made.
    fn note(&mut self, text: &'static str) -> usize {
        let count = self.notes.entry(text).or_default();
        *count += 1;
        *count
    }

    fn leave_out(&mut self, reason: &'static str) -> Result<Vec<StoredRow>> {
        self.note(reason);
        Ok(Vec::new())
    }

    /// A conversation that is left out has no token rows.
    fn render(&mut self, fields: &Fields) -> Result<Vec<StoredRow>> {
        let config = Arc::clone(&self.config);
        let row = ConversationRow {
            fields,
            names: &config.data.fields,
        };
        if let Some(least) = config.data.min_reward
            && row.reward()?.is_none_or(|reward| reward < least)
        {
            return self.leave_out(BELOW_REWARD);
        }

        let mut template_variables = config.sampling.chat_template_kwargs.clone();
        if template_variables.is_empty() {
            template_variables = row.template_variables()?;
        }
        let rendered = self.tokenizer.render_transcript(Transcript {
            messages: &row.messages()?,
            tools: &row.tools()?,
            template_variables,
            token_continuation: config.sampling.token_continuation,
            keep_thinking: config.sampling.keep_thinking,
        })?;

        let mut rows = Vec::new();
        for row in rendered.rows {
            let replies = row.replies.iter().map(|it| it.start..it.start + it.length);
            rows.push(StoredRow {
                replies: replies.collect(),
                tokens: row.tokens,
            });
        }
        if rows.is_empty() {
            return self.leave_out(NO_REPLY);
        }
        if self.is_too_long(&rows) {
            return self.leave_out(TOO_LONG);
        }
        if rendered.flaws.contains(&Flaw::UnshownCalls) {
            return self.leave_out(UNSHOWN_CALLS);
        }
        for flaw in rendered.flaws {
            self.note(match flaw {
                Flaw::UnshownCalls => UNSHOWN_CALLS,
                Flaw::UnshownReasoning => UNSHOWN_REASONING,
                Flaw::UnshownText => UNSHOWN_TEXT,
                Flaw::Empty => EMPTY_REPLY,
            });
        }
        Ok(rows)
    }

    fn is_too_long(&self, rows: &[StoredRow]) -> bool {
        let context = self.tokenizer.model_context().unwrap_or(usize::MAX);
        let longest_prompt = self.config.data.max_prompt_length.unwrap_or(usize::MAX);
        let mut replies = rows.iter().flat_map(|row| &row.replies);
        replies.any(|reply| reply.end > context || reply.start > longest_prompt)
    }

    fn store(&mut self, fields: &Fields, rows: &[StoredRow]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let text = serde_json::to_vec(rows)?;
        self.file
            .write_all(&text)
            .context("cannot write a temporary file")?;
        self.hasher.update(&serde_json::to_vec(fields)?);
        self.offsets
            .push(self.offsets[self.offsets.len() - 1] + text.len() as u64);
        for reply in rows.iter().flat_map(|row| &row.replies) {
            self.trained_tokens += reply.len();
        }
        Ok(())
    }

    fn finish(self) -> Result<Transcripts> {
        let source = &self.source;
        for (note, count) in &self.notes {
            tracing::warn!("{source}: {count} {note}");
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
