//! The Tinker protocol.
