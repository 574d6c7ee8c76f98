//! The model that on-policy distillation learns from. It only scores what the student has sampled.

mod server;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rllm_gateway::ChatTokenizer;
use rllm_gateway::internal::TokenizerFiles;

use self::server::Server;
use crate::backend::{Backend, BackendProvider, Batch, Logprobs, Row, Weights};
use crate::config::{BackendKind, TrainConfig};
use crate::saved_model::Resolved;

pub(crate) enum Teacher {
    Local(Box<dyn Backend>),
    Server(Server),
}

impl Teacher {
    /// Returns `None` if the run has no teacher. `student` has its model resolved.
    pub async fn open(
        student: &TrainConfig,
        tokenizer: &ChatTokenizer,
        provider: &dyn BackendProvider,
    ) -> Result<Option<Self>> {
        let Some(name) = &student.teacher.model else {
            return Ok(None);
        };
        let opening = async {
            let vocabulary = vocabulary_of(files_of(student).await?).await?;
            if name.starts_with("http://") || name.starts_with("https://") {
                let server = Server::connect(name, tokenizer, &vocabulary).await?;
                warn_if_shorter(server.context, student, tokenizer);
                return Ok(Self::Server(server));
            }
            Self::load(name, student, tokenizer, &vocabulary, provider).await
        };
        if student.data.val.is_some() && !student.validates_as_it_trains() {
            tracing::warn!(
                "there will be no `val/teacher_kl`, since validation has sampling settings of its own"
            );
        }
        let teacher = opening
            .await
            .with_context(|| format!("cannot use the teacher {name}"))?;
        Ok(Some(teacher))
    }

    async fn load(
        name: &str,
        student: &TrainConfig,
        students_tokenizer: &ChatTokenizer,
        students_tokens: &HashMap<String, u32>,
        provider: &dyn BackendProvider,
    ) -> Result<Self> {
        let mut config = TrainConfig::default();
        config.model.name = name.into();
        // The smallest adapter changes nothing. A checkpoint brings a rank of its own.
        config.model.lora_rank = Some(1);
        config.data = student.data.clone();
        if student.backend == BackendKind::Local {
            config.local = student.local.clone();
        }
        let config = Resolved::new(&config).await?.config;

        let files = files_of(&config).await?;
        warn_if_shorter(files.context_length(), student, students_tokenizer);
        let own_tokens = vocabulary_of(files).await?;
        let differing = students_tokens
            .iter()
            .filter(|(token, id)| own_tokens.get(*token) != Some(id));
        if let Some((token, id)) = differing.min_by_key(|(_, id)| **id) {
            bail!("it has another tokenizer than the model: their token {id}, {token:?}, differs");
        }
        provider.check(&config).await?;
        Ok(Self::Local(
            provider
                .open(&config, config.model.start.as_deref())
                .await?,
        ))
    }

    /// Scores the rows' targets at temperature 1, whatever they were sampled at.
    pub async fn score(&self, rows: Vec<Row>) -> Result<Logprobs> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let scored = match self {
            Self::Local(backend) => {
                backend
                    .forward(Arc::new(Batch::new(rows, 1.0)), Weights::Current)
                    .await
            }
            Self::Server(server) => server.score(&rows).await,
        };
        scored.context("the teacher cannot score the rollouts")
    }

    pub async fn close(&self) {
        if let Self::Local(backend) = self {
            backend.close().await;
        }
    }
}

/// Most tasks never fill a context, so a teacher with a shorter one is not refused.
fn warn_if_shorter(context: Option<usize>, student: &TrainConfig, tokenizer: &ChatTokenizer) {
    let longest_prompt = student.data.max_prompt_length.unwrap_or(usize::MAX);
    let longest_row = longest_prompt
        .saturating_add(student.data.max_response_length)
        .min(tokenizer.model_context().unwrap_or(usize::MAX));
    if let Some(context) = context
        && context < longest_row
    {
        tracing::warn!(
            "the teacher takes only {context} tokens, and a longer rollout will stop the run; keep \
             `data.max_prompt_length` plus --max-tokens below that"
        );
    }
}

async fn files_of(config: &TrainConfig) -> Result<TokenizerFiles> {
    TokenizerFiles::load_adapted(&config.model.name, config.model.start.as_deref()).await
}

async fn vocabulary_of(files: TokenizerFiles) -> Result<HashMap<String, u32>> {
    tokio::task::spawn_blocking(move || files.token_ids()).await?
}
