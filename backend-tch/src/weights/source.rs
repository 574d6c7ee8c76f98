//! A model's files, with those of the adapter that was given with it. It reads and writes them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rllm_gateway::internal::TokenizerFiles;
use rllm_trainer_core::internal::{ADAPTER_SETTINGS, ADAPTER_WEIGHTS};
use serde_json::Value;

use super::{Parameters, SavedAdapter, model_file};
use crate::models::{EMBEDDING, HEAD, ModelConfig, PEFT_PREFIX, TextPart, weight_of};
use crate::placement::Placement;
use crate::tensors::{self, Index, Tensors};

pub(super) const MODEL_FILE: &str = "model.safetensors";

/// The configuration and the tokenizer, which make a folder of weights a model. They are held in
/// memory, since the model may be a checkpoint that its own run will delete.
pub(crate) struct SideFiles {
    /// The content of `config.json`.
    pub config: Value,
    pub others: BTreeMap<&'static str, Vec<u8>>,
}

/// A model whose files are on this machine.
pub(crate) struct ModelSource {
    name: String,
    pub config: ModelConfig,
    /// The model's tensors, with the adapter's replacements in place.
    stored: Index,
    /// The tensors of parts that we do not run, such as a vision tower. A saved model takes them
    /// along.
    other_parts: Index,
    side_files: SideFiles,
    /// Whether `config.json` ties the head to the embedding, though the files hold another head.
    pub has_false_tie: bool,
    pub(super) adapter: Option<SavedAdapter>,
    /// The tensors that the adapter replaces whole. Every adapter that is saved takes them along.
    replaced: Index,
    /// It is set if the adapter has tokenizer files, which are taken along too.
    own_tokenizer: Option<TokenizerFiles>,
}

impl ModelSource {
    pub fn new(
        name: &str,
        config: ModelConfig,
        weight_files: &[PathBuf],
        side_files: SideFiles,
    ) -> Result<Self> {
        let mut stored = tensors::index(weight_files)?;
        let other_parts = model_file::take_other_parts(&mut stored, &config)?;
        let mut source = Self {
            name: name.into(),
            stored: model_file::with_our_names(stored, &config)?,
            other_parts,
            config,
            side_files,
            has_false_tie: false,
            adapter: None,
            replaced: Index::new(),
            own_tokenizer: None,
        };
        if source.config.tied {
            source.settle_tie()?;
        }
        Ok(source)
    }

    /// As in `transformers`, either tensor stands in for the other if that is missing, and two
    /// that differ are both used.
    fn settle_tie(&mut self) -> Result<()> {
        let names = [weight_of(EMBEDDING), weight_of(HEAD)];
        let Some(present) = names.iter().find_map(|name| self.stored.get(name)).cloned() else {
            return Ok(());
        };
        for name in names {
            self.stored.entry(name).or_insert_with(|| present.clone());
        }
        if !self.is_head_the_embedding()? {
            tracing::warn!(
                "model `{}` has an `lm_head` of its own, which is used although its config.json \
                 sets `tie_word_embeddings`",
                self.name
            );
            self.config.tied = false;
            self.has_false_tie = true;
        }
        Ok(())
    }

    fn is_head_the_embedding(&self) -> Result<bool> {
        let head = self.stored.get(&weight_of(HEAD));
        match (self.stored.get(&weight_of(EMBEDDING)), head) {
            (Some(embedding), Some(head)) => embedding.equals(head),
            _ => Ok(false),
        }
    }

    /// Puts the adapter in `folder` over the model.
    pub async fn add_adapter(&mut self, folder: &Path) -> Result<()> {
        let adapter = SavedAdapter::read(folder, &self.config)?;
        if let Some(first) = adapter.unfilled_targets.first() {
            tracing::warn!(
                "the adapter in {} has no tensors for {} of the modules that it targets, such as \
                 {first}; they stay as in the base model",
                folder.display(),
                adapter.unfilled_targets.len()
            );
        }
        self.replace_tensors(&adapter)?;
        self.adapter = Some(adapter);

        if TokenizerFiles::NAMES
            .iter()
            .any(|name| folder.join(name).is_file())
        {
            let files = TokenizerFiles::load_adapted(&self.name, Some(folder)).await?;
            self.own_tokenizer = Some(files);
        }
        Ok(())
    }

    fn replace_tensors(&mut self, adapter: &SavedAdapter) -> Result<()> {
        let ends = [weight_of(EMBEDDING), weight_of(HEAD)];
        self.replaced = adapter.replacements(self.config.tied);
        ensure!(
            adapter.vocabulary == self.config.vocabulary
                || ends.iter().all(|name| self.replaced.contains_key(name)),
            "the adapter has a vocabulary of {} tokens and its base model one of {}, so it must \
             hold both {EMBEDDING} and {HEAD}",
            adapter.vocabulary,
            self.config.vocabulary
        );
        self.config.vocabulary = adapter.vocabulary;
        self.stored.extend(self.replaced.clone());
        if !self.config.tied {
            return Ok(());
        }

        // Both are saved, so that a reader cannot take one of them for the two.
        if ends.iter().any(|name| self.replaced.contains_key(name)) {
            for name in ends {
                let stored = self.stored.get(&name).cloned();
                let stored = stored.with_context(|| format!("the tensor {name} is missing"))?;
                self.replaced.insert(name, stored);
            }
        }
        // LoRA changes only one of the two, so a merged model needs both.
        let adapts_one = adapter.layout.adapts(EMBEDDING) || adapter.layout.adapts(HEAD);
        self.config.tied = !adapts_one && self.is_head_the_embedding()?;
        Ok(())
    }

    /// Returns the content of `tokenizer.json`, if there is one.
    pub fn tokenizer(&self) -> Option<Vec<u8>> {
        match &self.own_tokenizer {
            Some(files) => Some(files.tokenizer_json.clone().into_bytes()),
            None => self.side_files.others.get("tokenizer.json").cloned(),
        }
    }

    /// Lists the tensors of a file that we have saved, under our names.
    pub(super) fn index(&self, file: &Path) -> Result<Index> {
        let mut stored = tensors::index(&[file.into()])?;
        model_file::take_other_parts(&mut stored, &self.config)?;
        model_file::with_our_names(stored, &self.config)
    }

    /// Reads the model's tensors.
    pub(super) fn read(&self, placement: Placement) -> Result<Tensors> {
        self.read_from(&self.stored, placement)
    }

    /// Reads the tensors of a model like this one.
    pub(super) fn read_from(&self, stored: &Index, placement: Placement) -> Result<Tensors> {
        model_file::read(stored, &self.config, placement)
    }

    /// Writes this model with other weights, in f32 and in the layout that it came in.
    pub(super) fn save_model(&self, weights: &Tensors, folder: &Path) -> Result<()> {
        std::fs::write(folder.join("config.json"), self.saved_config()?)?;
        for (name, content) in &self.side_files.others {
            std::fs::write(folder.join(name), content)?;
        }
        self.save_own_tokenizer(folder)?;
        let mut weights = tensors::share(weights);
        if model_file::has_separate_experts(&self.stored) {
            weights = model_file::separate_experts(weights)?;
        }
        let mut weights = model_file::with_saved_names(weights, &self.config);
        for (name, stored) in &self.other_parts {
            weights.insert(name.clone(), stored.read_as_stored()?);
        }
        tensors::save(&folder.join(MODEL_FILE), &weights)
    }

    fn saved_config(&self) -> Result<Vec<u8>> {
        let mut config = self.side_files.config.clone();
        let update = |settings: &mut Value| {
            // `transformers` loads in the precision named here, and the original's would round the
            // training away.
            settings["dtype"] = "float32".into();
            settings["torch_dtype"] = "float32".into();
            settings["tie_word_embeddings"] = self.config.tied.into();
        };
        update(&mut config);
        let text = match self.config.text_part {
            TextPart::Nested => &mut config["text_config"],
            TextPart::Whole | TextPart::Extracted => &mut config,
        };
        update(text);
        text["vocab_size"] = self.config.vocabulary.into();
        Ok(serde_json::to_vec_pretty(&config)?)
    }

    /// Writes an adapter that PEFT loads over the base model, with all that was replaced in that.
    pub(super) fn save_adapter(&self, adapter: &Parameters, folder: &Path) -> Result<()> {
        let mut weights = tensors::share(&adapter.tensors);
        let mut modules_to_save = BTreeSet::new();
        for (name, stored) in &self.replaced {
            let (module, part) = name.rsplit_once('.').unwrap_or_default();
            let peft_name = if adapter.layout.adapts(module) {
                format!("{PEFT_PREFIX}{module}.base_layer.{part}")
            } else {
                modules_to_save.insert(self.config.saved_name(module));
                format!("{PEFT_PREFIX}{name}")
            };
            weights.insert(peft_name, stored.read_as_stored()?);
        }

        // A model that is a folder gets an absolute path, which holds wherever the adapter is used.
        let base_model = match std::fs::canonicalize(&self.name) {
            Ok(path) => path.to_string_lossy().into_owned(),
            Err(_) => self.name.clone(),
        };
        let mut settings = adapter.layout.peft_config(&self.config, &base_model);
        if !modules_to_save.is_empty() {
            settings["modules_to_save"] = Value::from_iter(modules_to_save);
        }
        let settings = serde_json::to_vec_pretty(&settings)?;
        std::fs::write(folder.join(ADAPTER_SETTINGS), settings)?;
        let weights = model_file::with_saved_names(weights, &self.config);
        tensors::save(&folder.join(ADAPTER_WEIGHTS), &weights)
    }

    /// Writes the tokenizer that came with the adapter, if one did.
    pub(super) fn save_own_tokenizer(&self, folder: &Path) -> Result<()> {
        match &self.own_tokenizer {
            Some(files) => files.write(folder),
            None => Ok(()),
        }
    }
}
