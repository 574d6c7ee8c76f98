//! Reading what users point us at: text files, settings and models.

pub mod hub;
pub mod settings;
pub mod text;
