//! Finds the files that an `hf://` address means, and downloads them.
//!
//! After the repository, an address has a file, a glob, or `[CONFIG or FOLDER][/SPLIT]`.

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use rllm_common::hub::{DatasetRepository, Listing};
use rllm_common::text;

use super::card::Card;
use super::splits::{self, Purpose, Splits};
use super::{DataFile, listing};
use crate::dataset::format::DataName;

const CARD: &str = "README.md";
const DOWNLOADS_AT_ONCE: usize = 4;

pub(super) async fn download(address: &str, purpose: Purpose) -> Result<Vec<DataFile>> {
    let repository = DatasetRepository::new(address)?;
    let path = &repository.path;
    if DataName::parse(path).is_some() && !listing::is_glob(path) {
        let path = repository.download(path).await?;
        return Ok(vec![DataFile::new(path, None)]);
    }

    let source = format!("hf://{address}");
    let all = match repository.list().await? {
        Listing::Whole(names) => names,
        Listing::Cached(folder) => {
            tracing::warn!(
                "{source}: the hub is offline, so only the files that were downloaded before are \
                 known; check that those below are the ones you mean"
            );
            listing::walk(&folder, usize::MAX)?
        }
    };
    let names = if all.contains(path) {
        vec![path.clone()]
    } else if listing::is_glob(path) {
        let names = listing::matching(&all, path)?;
        splits::warn_if_merged(&source, names.iter().map(String::as_str));
        names
    } else {
        let request = Request {
            source: &source,
            path,
            purpose,
        };
        request.choose(&all, &read_card(&repository, &all).await?)?
    };
    ensure!(!names.is_empty(), "no file matches it");

    let mut downloads = Vec::new();
    for name in names {
        downloads.push(download_file(&repository, name));
    }
    let downloads = futures::stream::iter(downloads).buffered(DOWNLOADS_AT_ONCE);
    downloads.try_collect().await
}

async fn download_file(repository: &DatasetRepository, name: String) -> Result<DataFile> {
    let downloaded = repository.download(&name).await;
    let path = downloaded.with_context(|| format!("cannot download {name}"))?;
    Ok(DataFile::new(path, Some(name)))
}

async fn read_card(repository: &DatasetRepository, all: &[String]) -> Result<Card> {
    if !all.iter().any(|name| name == CARD) {
        return Ok(Card::default());
    }
    let readme = text::read(&repository.download(CARD).await?)?;
    Card::parse(&readme)
        .context("cannot read the configs in its README.md; name its files with a glob")
}

/// An address that names no file.
struct Request<'a> {
    source: &'a str,
    path: &'a str,
    purpose: Purpose,
}

impl Request<'_> {
    fn choose(&self, all: &[String], card: &Card) -> Result<Vec<String>> {
        if let Some(subset) = Subset::find(self.path, all, card)? {
            let files = subset.splits.for_purpose(self.source, self.purpose)?;
            return self.checked(&subset, files);
        }
        let (parent, split) = self.path.rsplit_once('/').unwrap_or(("", self.path));
        let subset = Subset::find(parent, all, card)?;
        let subset = subset.with_context(|| format!("it has no config or folder `{parent}`"))?;
        self.checked(&subset, subset.splits.named(split)?)
    }

    fn checked(&self, subset: &Subset, files: Vec<String>) -> Result<Vec<String>> {
        if subset.is_declared {
            splits::warn_of_missing_shards(self.source, &files);
        } else {
            splits::check_shards(self.source, &files)?;
        }
        Ok(files)
    }
}

/// A config or a folder, with its splits.
struct Subset {
    splits: Splits,
    /// Whether the card says that its files belong together.
    is_declared: bool,
}

impl Subset {
    fn find(path: &str, all: &[String], card: &Card) -> Result<Option<Self>> {
        let config = match path {
            "" => card.default_config()?,
            name => card.config(name),
        };
        if let Some(config) = config {
            return Ok(Some(Self {
                splits: config.splits(all)?,
                is_declared: true,
            }));
        }

        let folder = format!("{path}/");
        let mut names = all.to_vec();
        names.retain(|name| path.is_empty() || name.starts_with(&folder));
        if names.is_empty() && !path.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            splits: Splits::of(names),
            is_declared: false,
        }))
    }
}
