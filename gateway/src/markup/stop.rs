//! Finds stop strings in text that arrives in pieces.

use super::held::partial_match;

/// Watches one reply for any of the stop strings of its request.
#[derive(Clone)]
pub(super) struct StopStrings {
    strings: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
    /// The stop string that ended the reply, once one has.
    pub found: Option<String>,
}

impl StopStrings {
    pub fn new(strings: Vec<String>) -> Self {
        Self {
            strings,
            held: String::new(),
            found: None,
        }
    }

    /// Takes in more text, and returns what is now known to stand before any stop string.
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        if let Some((start, string)) = self.first_match() {
            self.found = Some(string.to_owned());
            self.held.truncate(start);
            return self.finish();
        }

        let mut undecided = 0;
        for string in &self.strings {
            undecided = undecided.max(partial_match(&self.held, string));
        }
        self.held.drain(..self.held.len() - undecided).collect()
    }

    /// Ends the reply, and returns the text that was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    /// Finds the stop string that ends first, as if the text had come a character at a time.
    /// Returns where it starts, and the string.
    fn first_match(&self) -> Option<(usize, &str)> {
        self.strings
            .iter()
            .filter_map(|string| Some((self.held.find(string)?, string.as_str())))
            .min_by_key(|(start, string)| (start + string.len(), *start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_split_anywhere_cuts_the_text_at_the_same_place() {
        let text = "é END? no: ENDé. more";
        for (split, _) in text.char_indices() {
            let mut stop = StopStrings::new(vec!["ENDé".into(), "more".into()]);
            let mut kept = stop.push(&text[..split]);
            if stop.found.is_none() {
                kept += &stop.push(&text[split..]);
            }
            assert_eq!(
                (kept.as_str(), stop.found.as_deref()),
                ("é END? no: ", Some("ENDé"))
            );
        }
    }
}
