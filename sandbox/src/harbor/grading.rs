//! Runs a Harbor task's tests, and reads the reward that they write.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::{Task, settings};
use crate::command::Command;
use crate::sandbox::{Content, Sandbox};

const LOGS: &str = "/logs/verifier";
const KILLED: i32 = 128 + 9;
const MAX_REWARD_BYTES: u64 = 1 << 20;
const KEPT_OUTPUT_BYTES: usize = 16_000;

/// What a task's tests made of a rollout.
pub struct Grade {
    /// The number called `reward`, or the only one.
    pub reward: f64,
    /// The other numbers in `reward.json`.
    pub others: BTreeMap<String, f64>,
    /// The end of what the tests printed.
    pub output: String,
}

impl Task {
    /// Makes the folders that Harbor's tasks count on.
    pub async fn prepare(sandbox: &Sandbox) -> Result<()> {
        for folder in [LOGS, "/logs/agent", "/logs/artifacts"] {
            sandbox.clear(folder).await?;
        }
        Ok(())
    }

    /// Grades what is in the sandbox. As in Harbor, the exit status means nothing, and tests that
    /// write no reward are an error.
    pub async fn grade(&self, sandbox: &Sandbox) -> Result<Grade> {
        sandbox.reveal_tests(&[]).await?;
        sandbox.clear(LOGS).await?;
        let mut allow = Command::new(["chmod", "+x", "/tests/test.sh"]);
        allow.user = Some("0".into());
        sandbox.run(allow).await?;

        let verifier = &self.settings.verifier;
        let timeout = verifier.timeout_sec.unwrap_or_default().0;
        let mut tests = Command::shell("/tests/test.sh 2>&1");
        tests.timeout = Some(timeout);
        tests.user = Some(
            verifier
                .user
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
        );
        for (name, value) in settings::fill(&verifier.env, &sandbox.plan().variables)? {
            tests.variables.insert(name, Some(value));
        }
        let ran = sandbox.run(tests).await?;
        let rewards = read_rewards(sandbox).await;
        // The agent's code may be what hung or took too much, so leaving it out would spare it.
        if ran.has_timed_out || rewards.is_err() && ran.exit_code() == KILLED {
            return Ok(Grade {
                reward: 0.0,
                others: BTreeMap::new(),
                output: format!(
                    "{}\nThe tests were killed at a limit, such as their {timeout:?}.",
                    ran.tail(KEPT_OUTPUT_BYTES)
                ),
            });
        }
        let mut others =
            rewards.with_context(|| format!("the tests' output ends: {}", ran.tail(2000)))?;
        let reward = match others.remove("reward") {
            Some(reward) => reward,
            None if others.len() == 1 => others.values().sum(),
            None => bail!("reward.json needs one number, or one that is called `reward`"),
        };
        ensure!(reward.is_finite(), "the reward is {reward}");
        Ok(Grade {
            reward,
            others,
            output: ran.tail(KEPT_OUTPUT_BYTES),
        })
    }
}

async fn read_rewards(sandbox: &Sandbox) -> Result<BTreeMap<String, f64>> {
    if let Some(text) = read_log(sandbox, "reward.json").await? {
        return serde_json::from_str(&text).context("reward.json must give names to numbers");
    }
    let text = read_log(sandbox, "reward.txt").await?;
    let text = text.with_context(|| format!("there is no reward.json or reward.txt in {LOGS}"))?;
    let reward = text
        .trim()
        .parse()
        .with_context(|| format!("reward.txt holds {:?}", format!("{text:.100}")))?;
    Ok(BTreeMap::from([("reward".into(), reward)]))
}

async fn read_log(sandbox: &Sandbox, name: &str) -> Result<Option<String>> {
    match sandbox
        .read(&format!("{LOGS}/{name}"), MAX_REWARD_BYTES)
        .await?
    {
        Content::Missing => Ok(None),
        Content::TooLarge(bytes) => bail!("{name} has {bytes} bytes"),
        Content::Bytes(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
    }
}
