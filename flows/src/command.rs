//! Agents and evaluators that are programs, started once for each rollout.

mod agent;
mod anchor;
mod evaluator;
mod length;
mod line;
pub(crate) mod process;

pub(crate) use self::agent::CommandAgent;
pub(crate) use self::evaluator::CommandEvaluator;
pub(crate) use self::line::CommandLine;
