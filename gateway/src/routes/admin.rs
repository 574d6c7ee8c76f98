//! The routes under `/admin`.

use serde::Deserialize;
use serde_json::json;

use super::{Result, ok};
use crate::app::App;

/// Finished calls are stored already; this also waits for aborted ones.
pub(super) async fn flush(app: &App) -> Result {
    app.store.write(|_| Ok(())).await?;
    ok(json!({"status": "flushed"}))
}

pub(super) fn weight_version(app: &App) -> Result {
    ok(json!({"weight_version": *app.weight_version.read()}))
}

#[derive(Deserialize)]
pub(super) struct WeightVersion {
    weight_version: i64,
}

pub(super) async fn set_weight_version(app: &App, WeightVersion { weight_version }: WeightVersion) -> Result {
    app.store.write(move |database| database.set_weight_version(weight_version)).await?;
    *app.weight_version.write() = Some(weight_version);
    ok(json!({"weight_version": weight_version}))
}
