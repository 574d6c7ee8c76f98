//! What the library shares with the program in `init/`. It may use only the standard library.

pub(crate) mod files;
pub(crate) mod messages;
