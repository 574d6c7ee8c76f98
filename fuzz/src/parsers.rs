//! The parsers, compiled from their own files, so that they can stay private to their crates.

pub(crate) use rllm_trainer_core::config;

pub(crate) use self::flows::evaluators;
pub(crate) use self::gateway::{error, ids, limits, markup, routes, store, wire};
pub(crate) use self::remote::wire as tinker;

#[path = "../../gateway/src"]
mod gateway {
    pub mod error;
    pub mod ids;
    pub mod limits;

    pub mod markup {
        mod answer;
        mod calls;
        pub mod examples;
        pub mod format;
        mod held;
        mod known;
        mod literal;
        mod parser;
        mod pattern;
        mod response_template;
        mod schema;
        pub mod sections;
        mod stop;
        mod tags;
    }

    pub mod wire {
        pub mod json;
        pub mod sse;
    }

    pub mod routes {
        pub mod path;

        type Result<T> = std::result::Result<T, crate::error::ApiError>;
    }

    pub mod store {
        mod delta;

        pub fn encode(earlier: &[u8], later: &[u8]) -> Vec<u8> {
            let earlier = delta::Fingerprint::of(earlier);
            let overlap = delta::Fingerprint::of(later).overlap(&earlier);
            overlap.encode(later)
        }

        pub fn apply(bytes: &mut Vec<u8>, delta: &[u8]) -> Option<()> {
            delta::apply(bytes, delta)
        }
    }
}

/// A path only names a dialect, and the real module would bring most of the gateway with it.
pub(crate) mod dialect {
    #[derive(Debug, Clone, Copy, PartialEq)]
    pub enum Dialect {
        OpenAi,
        Responses,
        Messages,
    }
}

#[path = "../../backend-remote/src"]
mod remote {
    pub mod wire;
}

#[path = "../../flows/src"]
mod flows {
    pub mod evaluators;
}

#[path = "../../trainer-core/src/dataset"]
pub(crate) mod dataset {
    mod format;

    use rllm_gateway::internal::row::Row;

    pub fn read_rows(path: &std::path::Path, visit: &mut dyn FnMut(Row)) -> anyhow::Result<()> {
        format::read_rows(path, &Default::default(), &mut |row| {
            visit(row);
            Ok(())
        })
    }
}
