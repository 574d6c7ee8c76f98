//! Gives each of libFuzzer's inputs to the target that `FUZZ_TARGET` names.

#![no_main]
#![allow(
    dead_code,
    unused_imports,
    reason = "the parsers' files hold more than is fuzzed"
)]

mod delta;
mod graders;
mod json;
mod parsers;
mod paths;
mod replies;
mod sse;
mod tables;
mod tensors;

use std::env;
use std::sync::LazyLock;

// The parsers' files look for their neighbours under `crate`.
use self::parsers::*;

/// A stretched part grows to about this size.
const STRETCHED_BYTES: usize = 256 << 10;

static TARGET: LazyLock<String> = LazyLock::new(|| env::var("FUZZ_TARGET").unwrap_or_default());
static IS_STRETCHING: LazyLock<bool> = LazyLock::new(|| env::var("FUZZ_STRETCH").is_ok());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let input = &stretched(input);
    match TARGET.as_str() {
        "delta" => delta::check(input),
        "graders" => graders::check(input),
        "json" => json::check(input),
        "paths" => paths::check(input),
        "replies" => replies::check(input),
        "sse" => sse::check(input),
        "tables" => tables::check(input),
        "tensors" => tensors::check(input),
        other => panic!("FUZZ_TARGET is {other:?}, which is no target"),
    }
});

/// With `FUZZ_STRETCH`, repeats the first three parts that stand between two `~`. A fuzzer does not
/// grow inputs long enough by itself to show deep recursion, or a cost that grows with the square.
fn stretched(input: &[u8]) -> Vec<u8> {
    if !*IS_STRETCHING {
        return input.to_vec();
    }
    let mut output = Vec::new();
    for (index, part) in input.splitn(7, |byte| *byte == b'~').enumerate() {
        let is_marked = index % 2 == 1 && !part.is_empty();
        let times = if is_marked {
            STRETCHED_BYTES / part.len()
        } else {
            1
        };
        output.extend(part.repeat(times));
    }
    output
}

/// libFuzzer calls this when an input fails, and the one in GCC's LeakSanitizer can hang.
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_print_stack_trace() {}
