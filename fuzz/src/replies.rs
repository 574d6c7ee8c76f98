//! However a reply is cut, its parser gives the same, and each call's arguments are an object.

use std::sync::{Arc, LazyLock};

use crate::markup::examples::{self, parse};
use crate::markup::format::ReplyFormat;
use crate::markup::sections::Start;

static FORMATS: LazyLock<Vec<Arc<ReplyFormat>>> = LazyLock::new(examples::all);

/// The input is a letter that picks the format, the size of a chunk, and then the reply.
pub fn check(input: &[u8]) {
    let Some(([letter, size], reply)) = input.split_first_chunk::<2>() else {
        return;
    };
    let format = &FORMATS[usize::from(letter.wrapping_sub(b'a')) % FORMATS.len()];
    let reply = String::from_utf8_lossy(reply);
    let mut count = 0;
    let chunks = reply.split_inclusive(|_| {
        count += 1;
        count % (1 + usize::from(size % 16)) == 0
    });

    let parsed = parse(format, Start::Turn, &["END"], chunks);
    assert_eq!(parsed, parse(format, Start::Turn, &["END"], [&*reply]));
    for (name, arguments) in &parsed.calls {
        assert!(
            arguments.trim_start().starts_with('{'),
            "{name}: {arguments}"
        );
        serde_json::from_str::<serde::de::IgnoredAny>(arguments).unwrap();
    }
}
