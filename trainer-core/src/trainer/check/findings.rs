//! Makes a check's report, with the findings on whether its rollouts can teach the model.

use super::evidence::{Evidence, Fault};
use super::report::{Finding, Report, Severity};
use crate::config::{BackendKind, Credit, SandboxKind, TrainConfig};
use crate::flow::AgentForm;
use crate::metrics::mean;
use crate::rollout::Rollout;
use crate::trainer::stall::{self, Stall};

/// A mean gap between logprobs from here on gets a warning. bf16 alone gives about 0.02.
const NOTABLE_GAP: f64 = 0.05;

/// Warns if what the model has the agent do could reach the answers.
pub(super) fn exposure(agent: &AgentForm, config: &TrainConfig) -> Option<Finding> {
    let fix = match (agent, config.sandbox.kind) {
        (AgentForm::Service, _) | (AgentForm::InProcess, None) => return None,
        (AgentForm::Function, None | Some(SandboxKind::Folder)) => {
            "if it runs the model's commands or code, give --sandbox bubblewrap, and run them \
             with `config.sandbox.run`"
        }
        (_, None | Some(SandboxKind::Folder)) => {
            "if it runs the model's commands or code, give --sandbox bubblewrap"
        }
        _ => return None,
    };
    let text = "the agent is not isolated, so it could read the answers in the dataset or in the \
                run's logs, and change the evaluator";
    Some(Finding::warning("sandbox", text.into(), fix))
}

impl Evidence {
    /// Makes the report for a run with these settings on a dataset of `tasks` tasks.
    pub fn report(&self, config: &TrainConfig, tasks: usize) -> Report {
        let mut findings = vec![self.agent(), self.failures(config)];
        findings.extend(self.agent_errors(config));
        findings.extend(self.overflows());
        if self.replies == 0 {
            return Report { findings };
        }

        findings.push(self.tokens());
        if self.token_fault().is_none() {
            findings.push(self.prefix());
        }
        if let Some(gap) = self.gap(config) {
            findings.push(gap);
        }
        let mut is_stuck = false;
        if let Some(divergence) = self.update.get("teacher_kl") {
            let text =
                format!("the model's logprobs exceed the teacher's by {divergence:.3} a token");
            findings.push(Finding::fine("teacher", text));
        }
        if self.has_rewards() && !config.only_distills() {
            let mut rewards = self.variation(config);
            if config.teacher.model.is_some() && rewards.severity == Severity::Failure {
                rewards.severity = Severity::Warning;
            }
            is_stuck = rewards.severity == Severity::Failure;
            findings.push(rewards);
        }
        findings.push(self.truncation(config, is_stuck));
        findings.push(self.cost(config, tasks));
        Report { findings }
    }

    /// Judges whether the replies can be trained on.
    fn tokens(&self) -> Finding {
        let replies = self.replies;
        if let Some(fault) = self.token_fault() {
            let text = format!(
                "{} of {replies} replies cannot be trained on: {}",
                fault.count, fault.commonest_cause
            );
            let fix = "train with --backend local or remote, or use a worker that returns token \
                       ids and logprobs: vLLM, SGLang or llama.cpp";
            return Finding::failure("tokens", text, fix);
        }
        if let Some(Fault {
            count,
            commonest_cause,
        }) = self.constraint_fault()
        {
            let text = format!("{count} of {replies} replies get no loss: {commonest_cause}");
            let fix = "ask for the format in the prompt, and not with `response_format`, a forced \
                       `tool_choice` or a setting that bans tokens";
            return Finding::warning("tokens", text, fix).fatal_if(count == replies);
        }
        let text = format!("all {replies} replies have whole ids and logprobs");
        Finding::fine("tokens", text)
    }

    /// Judges whether later turns continue the ids of earlier ones, so that they merge into a row.
    fn prefix(&self) -> Finding {
        let turns = self.later_turns;
        if let Some(fault) = self.prefix_fault() {
            let text = format!(
                "the prefix broke in {} of {turns} later turns, most often {}. Each break is a row \
                 of its own",
                fault.count, fault.commonest_cause
            );
            let fix = "only append to the history, and send earlier messages back unchanged: no \
                       rewritten history, no clock in the system prompt";
            return Finding::warning("prefix", text, fix);
        }
        let text = if turns == 0 {
            "no call follows up on another".into()
        } else {
            format!("all {turns} later turns continue their ids")
        };
        Finding::fine("prefix", text)
    }

    /// Judges whether the sampler's logprobs agree with the trainer's, if that was measured.
    fn gap(&self, config: &TrainConfig) -> Option<Finding> {
        let gap = self.update.get("logprob_gap/mean_abs")?;
        let text = format!("sampler and trainer differ by {gap:.1e} in the mean logprob");
        let limit = config.algorithm.max_logprob_gap.unwrap_or(f64::INFINITY);
        if gap < NOTABLE_GAP && gap <= limit {
            return Some(Finding::fine("gap", text));
        }
        let fix = if config.inference.is_used() {
            "start the servers with the same model, without quantized weights or a quantized cache"
        } else {
            "set `algorithm.tis_mode=token`, or `local.dtype=f32`; on a server, see that it \
             samples the model that it trains"
        };
        Some(Finding::warning("gap", text, fix).fatal_if(gap > limit))
    }

    /// Judges whether the rewards vary enough to give any token an advantage.
    fn variation(&self, config: &TrainConfig) -> Finding {
        let varied = self.varied_groups;
        let groups = self.rollouts.len() / config.algorithm.group_size;
        let mean = mean(self.rewards()).unwrap_or_default();
        let text =
            format!("rewards vary within {varied} of {groups} groups, around a mean of {mean:.3}");

        let is_constant =
            self.rewards().min_by(f64::total_cmp) == self.rewards().max_by(f64::total_cmp);
        let lacks_contrast =
            varied == 0 && is_constant && config.algorithm.credit != Credit::Precomputed;
        if !lacks_contrast && self.has_signal() {
            return Finding::fine("rewards", text);
        }

        let vary_rewards = "check the evaluator on a right and a wrong answer; then use a warm \
                            start with `rllm-train sft`, tasks that the model sometimes solves, a \
                            reward for partial progress, or a larger --group-size";
        if config.algorithm.length_penalty_start.is_some() && self.has_signal() {
            let text = format!("{text}, so the model learns only from the length penalty");
            return Finding::warning("rewards", text, vary_rewards);
        }
        let constant =
            format!("the reward is constant: {mean} in every rollout of {groups} groups");
        let rollouts: Vec<&Rollout> = self.rollouts.iter().collect();
        match stall::diagnose(&rollouts, &config.algorithm) {
            Stall::ConstantReward(_) => {
                let text = format!("{constant}, so there is nothing to learn from");
                Finding::failure("rewards", text, vary_rewards)
            }
            Stall::SameFate { circumstance, .. } => {
                let text = format!("{constant}, and {circumstance}");
                let fix = "let some rollouts run to their end; if the reward stays constant, check \
                           the evaluator on a right and a wrong answer";
                Finding::failure("rewards", text, fix)
            }
            Stall::UniformGroups if varied == 0 => {
                let text = format!("{text}, so every advantage is 0");
                Finding::failure("rewards", text, vary_rewards)
            }
            stall => {
                let text = format!("{text}, but no token has an advantage: {stall}");
                Finding::failure(
                    "rewards",
                    text,
                    "change the agent or the setting that this names",
                )
            }
        }
    }

    /// Tells whether any token has an advantage. Without an update, it goes by the rewards.
    fn has_signal(&self) -> bool {
        if self.update_time.is_none() {
            return self.varied_groups > 0;
        }
        stall::has_advantage(&Vec::from_iter(&self.rollouts))
    }

    /// Judges how many replies are cut off. `is_stuck` says that the rewards teach nothing.
    fn truncation(&self, config: &TrainConfig, is_stuck: bool) -> Finding {
        let truncated = self.cuts.len();
        let replies = self.replies;
        let share = if truncated == replies {
            "every reply was".into()
        } else {
            format!("{truncated} of {replies} replies were")
        };

        let limit = config.data.max_response_length;
        let mut below_limit = Vec::from_iter(&self.cuts);
        below_limit.retain(|cut| cut.tokens < limit);
        let by_agent = below_limit
            .iter()
            .filter(|cut| cut.asked_limit == Some(cut.tokens))
            .count();
        let by_context = below_limit.len() - by_agent;
        let by_run = truncated - below_limit.len();
        let (cause, fix) = if by_run >= by_agent.max(by_context) {
            (
                format!("`max_tokens`, which is at most {limit}"),
                "raise --max-tokens, and the agent's own `max_tokens`, unless you want the model \
                 to learn to be brief",
            )
        } else if by_agent >= by_context {
            (
                "the agent's own `max_tokens`".into(),
                "raise the limit in the agent's requests",
            )
        } else {
            (
                "the end of the model's context".into(),
                "shorten the prompts, or use a model with a longer context",
            )
        };

        let text = format!("{share} cut off by {cause}");
        if 2 * truncated <= replies {
            return Finding::fine("truncation", text);
        }
        Finding::warning("truncation", text, fix).fatal_if(is_stuck && truncated == replies)
    }

    /// Estimates the tokens and the time of a step, and the time of the whole run.
    fn cost(&self, config: &TrainConfig, tasks: usize) -> Finding {
        let batch_size = config.data.train_batch_size;
        let scale = (batch_size * config.algorithm.group_size) as f64 / self.rollouts.len() as f64;
        let tokens = scale * self.sampled_tokens as f64;
        let rollout_seconds = scale * self.rollout_time.as_secs_f64();
        let update_seconds = self.update_time.map(|time| scale * time.as_secs_f64());

        let steps_in_epochs = (tasks * config.training.total_epochs).div_ceil(batch_size);
        let steps = config.training.total_steps.unwrap_or(steps_in_epochs);
        let minutes = steps as f64 * (rollout_seconds + update_seconds.unwrap_or(0.0)) / 60.0;

        let in_update = match update_seconds {
            Some(seconds) if config.backend == BackendKind::Local => {
                format!(" and {seconds:.1} s of update")
            }
            Some(seconds) => format!(" and {seconds:.1} s for the update's forward pass"),
            None => String::new(),
        };
        let text = format!(
            "scaled from these rollouts, a step samples {tokens:.0} tokens and takes \
             {rollout_seconds:.1} s of rollouts{in_update}; {steps} steps take {minutes:.0} min"
        );
        Finding::fine("cost", text)
    }
}
