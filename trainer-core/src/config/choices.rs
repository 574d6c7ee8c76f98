//! The settings that take one of a few words.

use serde::{Deserialize, Serialize};

/// Declares the words that a key can take.
macro_rules! choice {
    ($(#[doc = $doc:literal])* $name:ident { $($(#[$meta:meta])* $word:ident,)* }) => {
        $(#[doc = $doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meta])* $word,)*
        }
    };
}

choice! {
    /// Servers of the Tinker API.
    ServerKind {
        /// The hosted service, or `rllm-train serve`.
        Tinker,
        /// SkyRL's server, on any of its engines.
        Skyrl,
        /// `verl_tinker`.
        Verl,
    }
}

choice! {
    /// The command's backends.
    BackendKind {
        /// This machine, with libtorch.
        Local,
        /// A server of the Tinker API.
        Remote,
    }
}

choice! {
    /// The places that a rollout can get.
    SandboxKind {
        /// A fresh folder, which isolates nothing.
        Folder,
        /// The same, isolated by bubblewrap.
        Bubblewrap,
        /// A container of Podman's.
        Podman,
        /// A container of Docker's.
        Docker,
    }
}

choice! {
    /// The rollouts whose folders are kept.
    Keep {
        /// No rollout.
        None,
        /// Those whose set-up, agent or evaluator failed or timed out.
        Failed,
        /// Those, and all others that were not correct.
        Wrong,
    }
}

choice! {
    /// Advantage estimators.
    Estimator {
        /// The reward minus the group's mean, divided by the group's standard deviation.
        Grpo,
        /// The reward itself.
        Reinforce,
        /// The reward minus the mean of the group's other rewards.
        Rloo,
        /// The reward minus the group's mean, divided by the batch's standard deviation of that.
        ReinforcePlusPlusBaseline,
        /// The reward minus the batch's mean, divided by the batch's standard deviation.
        Prpo,
    }
}

choice! {
    /// What gets an advantage.
    Credit {
        /// Each trajectory, from its reward.
        Trajectory,
        /// Each step, from its reward among the steps of the same turn in its group.
        Step,
        /// Each step, as the evaluator or a trusted agent gave it.
        Precomputed,
    }
}

choice! {
    /// What becomes of a rollout whose agent fails after the model has replied.
    OnAgentError {
        /// It gets `workflow.error_reward`, and is trained on.
        Score,
        /// It is tried again, like any other failure.
        Retry,
    }
}

choice! {
    /// The kinds of [`Loss`](crate::Loss).
    LossKind {
        /// The importance ratio times the advantage, with no clipping.
        ImportanceSampling,
        /// No gradient past the clip bounds.
        Ppo,
        /// A clipped weight on every token's gradient.
        Cispo,
        /// PPO with one ratio for a sequence, the geometric mean of its tokens'.
        Gspo,
    }
}

choice! {
    /// What a run learns from.
    Objective {
        /// Its agent's rollouts.
        Rl,
        /// Finished conversations.
        Sft,
    }
}

choice! {
    /// Where metrics go.
    Logger {
        /// The terminal, which always gets them.
        Console,
        /// An event file in the run's folder, which is always written.
        Tensorboard,
        /// Weights & Biases.
        Wandb,
        /// An MLflow server.
        Mlflow,
    }
}

choice! {
    /// How token losses add up. A sequence is a trajectory, however many rows it has.
    Aggregation {
        /// The mean over all tokens.
        #[serde(rename = "token-mean")]
        TokenMean,
        /// The mean over sequences of their sums.
        #[serde(rename = "seq-mean-token-sum")]
        SeqMeanTokenSum,
        /// The mean over sequences of their means.
        #[serde(rename = "seq-mean-token-mean")]
        SeqMeanTokenMean,
    }
}

choice! {
    /// What truncated importance sampling takes a ratio over.
    TisMode {
        /// Each token.
        Token,
        /// Each trajectory.
        Sequence,
        /// No correction, also where outside servers sample.
        #[serde(rename = "none")]
        Off,
    }
}

choice! {
    /// Learning rate schedules.
    Schedule {
        /// It stays at `lr`.
        Constant,
        /// It falls in a line, toward 0.
        Linear,
        /// It falls along half a cosine, toward 0.
        Cosine,
    }
}

choice! {
    /// The local backend's CUDA fast paths.
    FastPath {
        /// Fused kernels for decoding and the loss, and several tokens for each wait on
        /// the GPU.
        Kernels,
        /// Decoding replayed from CUDA graphs. It needs `Kernels`.
        Graphs,
        /// One variable-length attention call a layer, for prompts, decoding and training.
        FlashAttention,
        /// Those that pass a self-test on the card. Beside other names, it means nothing.
        Auto,
    }
}

choice! {
    /// Floating-point formats.
    Precision {
        /// 32 bits.
        F32,
        /// 16 bits, with f32's range.
        Bf16,
    }
}
