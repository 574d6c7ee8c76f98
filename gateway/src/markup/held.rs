//! Holds back the end of a growing text for as long as a tag may be beginning there.

/// Text that has arrived and has not been passed on.
#[derive(Clone, Default)]
pub(super) struct Held {
    /// White space that is dropped if a tag follows. It is kept apart so that a long run of it is
    /// not searched again at each token.
    pub spaces: String,
    pub text: String,
}

/// The result of looking for a tag.
pub(super) struct Search<'a> {
    /// The text that is sure to stand before any of the tags.
    pub before: String,
    /// The tag that the held text now starts with.
    pub found: Option<&'a str>,
}

impl Held {
    /// Takes the text before the first of `tags`, without the white space at its end.
    pub fn take_before<'a>(&mut self, tags: &[&'a str]) -> Search<'a> {
        let mut end = self.text.len();
        let mut found = None;
        for tag in tags {
            if let Some(start) = self.text.find(tag)
                && start < end
            {
                end = start;
                found = Some(*tag);
            }
        }
        if found.is_none() {
            let begun = tags.iter().map(|tag| partial_match(&self.text, tag));
            end -= begun.max().unwrap_or(0);
        }

        let certain: String = self.text.drain(..end).collect();
        let (words, spaces) = certain.split_at(certain.trim_end().len());
        let mut before = String::new();
        if !words.is_empty() {
            before = std::mem::take(&mut self.spaces) + words;
        }
        self.spaces += spaces;
        Search { before, found }
    }

    /// Moves the white space that the text starts with into `spaces`.
    pub fn set_spaces_aside(&mut self) {
        let length = self.text.len() - self.text.trim_start().len();
        self.spaces.extend(self.text.drain(..length));
    }

    /// Drops the first bytes of the text, with the white space before them.
    pub fn skip(&mut self, bytes: usize) {
        self.spaces.clear();
        self.text.drain(..bytes);
    }

    pub fn take_all(&mut self) -> String {
        std::mem::take(&mut self.spaces) + &std::mem::take(&mut self.text)
    }
}

/// How many bytes at the end of `text` may be the beginning of an unfinished `marker`.
pub(super) fn partial_match(text: &str, marker: &str) -> usize {
    for (length, _) in marker.char_indices().rev() {
        if text.ends_with(&marker[..length]) {
            return length;
        }
    }
    0
}
