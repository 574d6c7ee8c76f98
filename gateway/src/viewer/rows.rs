//! The rows of the viewer's lists: what they hold, which of them a query wants, and their groups.

use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use super::Query;
use crate::store::CallCounts;

/// The number of rows on a page of a list.
pub(super) const PAGE: usize = 50;
/// The number of rollouts on a page of a group.
const GROUP_PAGE: usize = 16;
const PREVIEW_CHARACTERS: usize = 200;

/// An episode or a session, as a list shows it.
#[derive(Clone, Default, Serialize)]
pub struct Row {
    /// The id of the episode, which is also that of its session.
    pub id: String,
    /// The run's log that holds the episode.
    pub log: Option<String>,
    /// The id of its task.
    pub task_id: Option<String>,
    /// The task's whole text, which is searched. The page gets only its start.
    #[serde(serialize_with = "serialize_preview")]
    pub task: Arc<str>,
    /// When the session was made.
    pub time: Option<f64>,
    /// Its score, if it has one.
    pub reward: Option<f64>,
    /// Whether it was scored as correct.
    pub is_correct: bool,
    /// The advantage of each trajectory that has one.
    pub advantages: Vec<f64>,
    /// The numbers of its calls.
    pub calls: CallCounts,
    /// The start of its answer.
    pub answer: Option<String>,
    /// The start of the error that it ended in, or of the reason why it was skipped.
    pub note: Option<String>,
}

/// Returns as much of `text` as a list shows.
pub fn preview(text: &str) -> String {
    match text.char_indices().nth(PREVIEW_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

fn serialize_preview<S: Serializer>(text: &Arc<str>, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&preview(text))
}

/// How an episode or a session ended.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Right,
    Wrong,
    Unscored,
    /// Its agent or its evaluator failed, whether or not that left it a score.
    Error,
}

/// A kind of call that needs a look.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mark {
    Failed,
    Untrainable,
    Branched,
}

impl Row {
    pub(super) fn is_of(&self, task: Option<&str>) -> bool {
        task.is_none() || self.task_id.as_deref() == task
    }

    pub(super) fn has_outcome(&self, outcome: Option<Outcome>) -> bool {
        match outcome {
            None => true,
            Some(Outcome::Right) => self.reward.is_some() && self.is_correct,
            Some(Outcome::Wrong) => self.reward.is_some() && !self.is_correct,
            Some(Outcome::Unscored) => self.reward.is_none(),
            Some(Outcome::Error) => self.note.is_some(),
        }
    }

    pub(super) fn has_mark(&self, mark: Option<Mark>) -> bool {
        match mark {
            None => true,
            Some(Mark::Failed) => self.calls.failed > 0,
            Some(Mark::Untrainable) => self.calls.untrainable > 0,
            Some(Mark::Branched) => self.calls.branched > 0,
        }
    }
}

/// Text to look for in rows, in any letter case.
pub(super) struct Search(String);

impl Search {
    pub fn new(text: &str) -> Self {
        Self(fold_case(text.trim()))
    }

    pub fn finds(&self, row: &Row) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let task_id = row.task_id.as_deref().unwrap_or_default();
        [&row.id, task_id, &row.task]
            .iter()
            .any(|text| fold_case(text).contains(&self.0))
    }
}

/// Lower case alone would keep `ß` apart from `SS`, and a final `ς` from `σ`.
fn fold_case(text: &str) -> String {
    text.to_lowercase().to_uppercase()
}

/// What a group's figures need of one rollout.
#[derive(Serialize)]
pub(super) struct Member {
    pub id: String,
    pub reward: Option<f64>,
    pub is_correct: bool,
}

impl From<&Row> for Member {
    fn from(row: &Row) -> Self {
        Self {
            id: row.id.clone(),
            reward: row.reward,
            is_correct: row.is_correct,
        }
    }
}

/// Returns the figures of a whole group, and a page of its rollouts with the best first.
pub(super) fn describe_group(mut members: Vec<Member>, query: &Query) -> Value {
    let rank = |member: &Member| member.reward.unwrap_or(f64::NEG_INFINITY);
    members.sort_by(|first, second| rank(second).total_cmp(&rank(first)));

    let rewards: Vec<f64> = members.iter().filter_map(|member| member.reward).collect();
    let mean = (!rewards.is_empty()).then(|| rewards.iter().sum::<f64>() / rewards.len() as f64);
    let from = query.offset().min(members.len());
    let end = members.len().min(from + GROUP_PAGE);
    json!({
        "total": members.len(),
        "scored": rewards.len(),
        "correct": members.iter().filter(|member| member.is_correct).count(),
        "mean": mean,
        "rows": members[from..end],
        "next": (end < members.len()).then_some(end),
    })
}
