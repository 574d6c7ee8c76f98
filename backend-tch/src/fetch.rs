//! Finds a model's files, on this machine or on the hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rllm_common::hub::ModelFiles;

use crate::models::{ModelConfig, TextPart};
use crate::weights::{ModelSource, SideFiles};

/// The files beside the weights and `config.json` that a saved model takes along.
const SIDE_FILES: [&str; 4] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
];
/// Servers also want these of a model that reads images.
const PROCESSOR_FILES: [&str; 3] = [
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
];

pub(crate) async fn model_config(files: &ModelFiles) -> Result<ModelConfig> {
    files.require("config.json").await?;
    ModelConfig::parse(&files.json("config.json").await?)
        .with_context(|| format!("cannot run model `{}`", files.name()))
}

/// Finds a model's files, and downloads those that are not on this machine.
pub(crate) async fn fetch(name: &str, adapter: Option<&Path>) -> Result<ModelSource> {
    let files = ModelFiles::new(name)?;
    let config = model_config(&files).await?;
    let mut side_files = SideFiles {
        config: files.json("config.json").await?,
        others: BTreeMap::new(),
    };
    let mut wanted = SIDE_FILES.to_vec();
    if config.text_part == TextPart::Nested {
        wanted.extend(PROCESSOR_FILES);
    }
    for file in wanted {
        if let Some(path) = files.find(file).await? {
            let content =
                std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            side_files.others.insert(file, content);
        }
    }
    let mut source = ModelSource::new(name, config, &weight_files(&files).await?, side_files)
        .with_context(|| format!("cannot load model `{name}`"))?;
    if let Some(folder) = adapter {
        source.add_adapter(folder).await?;
    }
    Ok(source)
}

async fn weight_files(files: &ModelFiles) -> Result<Vec<PathBuf>> {
    if let Some(single) = files.find("model.safetensors").await? {
        return Ok(vec![single]);
    }
    let index = files.json("model.safetensors.index.json").await?;
    let mut shards = BTreeSet::new();
    if let Some(weight_map) = index["weight_map"].as_object() {
        shards.extend(weight_map.values().filter_map(|shard| shard.as_str()));
    }
    ensure!(
        !shards.is_empty(),
        "model `{}` has no weights in the safetensors format",
        files.name()
    );
    let mut paths = Vec::new();
    for shard in shards {
        ensure!(
            !shard.contains('/'),
            "model `{}` names a shard outside its folder: {shard}",
            files.name()
        );
        paths.push(files.require(shard).await?);
    }
    Ok(paths)
}
