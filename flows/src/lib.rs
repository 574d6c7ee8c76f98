//! Agents and evaluators: the built-in ones, and adapters for Python functions, and for programs
//! and HTTP services in any language.
//!
//! [`agent`] and [`evaluator`] take what the command's `--agent` and `--evaluator` take.

mod agents;
mod command;
mod episode;
mod evaluator_input;
mod evaluators;
mod graders;
mod http;
mod judge;
mod load;
mod python;
mod size;
mod variables;
mod verdict;

pub use self::load::{agent, evaluator, trainer};
