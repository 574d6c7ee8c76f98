//! Gives each rollout a place of its own: a folder, a bubblewrap sandbox or a container.
//!
//! All three have the same first process, built from `init/`, which runs commands and ends them.
//! This crate is internal to the workspace: any release may change it.

mod bubblewrap;
mod command;
mod container;
mod gate;
pub mod harbor;
mod image;
mod init;
mod layout;
mod plan;
mod program;
mod sandbox;
mod sandboxes;
mod shared;
mod view;

pub use self::command::{Command, Output};
pub use self::image::{Engine, ImageSource};
pub use self::init::Lost;
pub use self::plan::{Files, Kind, Limits, Plan};
pub use self::program::files_of_program;
pub use self::sandbox::{Content, Sandbox, Session};
pub use self::sandboxes::Sandboxes;
