//! How far a run has come. A checkpoint stores this, so that a resumed run goes on from there.

mod lineage;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub(crate) use self::lineage::Lineage;

/// How far a run has come.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The last step whose update is in the weights.
    pub step: usize,
    #[serde(flatten)]
    pub source: SourcePosition,
    #[serde(default)]
    pub lineage: Lineage,
}

/// How far the source of a run's rollouts has come.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct SourcePosition {
    /// The number of tasks that were drawn from the dataset, over all epochs.
    pub tasks_drawn: usize,
    /// The draws that no step has taken yet.
    #[serde(default)]
    pub unfinished_draws: Vec<usize>,
    /// The fingerprint of the dataset that the draws count in. Older checkpoints have none.
    #[serde(default)]
    pub dataset: Option<String>,
    /// It is set where the agents run elsewhere.
    #[serde(default)]
    pub feed: Option<FeedPosition>,
}

/// How far a run has read a gateway's feed of ended sessions.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct FeedPosition {
    /// It is `scored` or `closed`, each of which has a feed of its own.
    pub state: String,
    /// The id of the gateway's database, which `cursor` belongs to.
    pub database: Option<String>,
    /// How far the run has read the other databases that the gateway has had.
    #[serde(default)]
    pub other_cursors: BTreeMap<String, i64>,
    /// Every session up to here is trained, skipped, or in `waiting`.
    pub cursor: i64,
    /// The cursor and the id of each session that waits for its group.
    pub waiting: Vec<(i64, String)>,
}

impl SourcePosition {
    /// Starts from the top if the run was last on another dataset.
    pub fn move_to(&mut self, fingerprint: &str) {
        if self
            .dataset
            .as_ref()
            .is_some_and(|last| last != fingerprint)
        {
            tracing::warn!(
                "the checkpoint was trained on another dataset, so this one starts from its top, \
                 and epochs count from 0 again"
            );
            *self = Self::default();
        }
        self.dataset = Some(fingerprint.into());
    }
}
