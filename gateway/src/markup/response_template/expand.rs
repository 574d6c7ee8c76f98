//! Lists the texts that a regular expression matches, with slots for what varies.

use anyhow::{Context, Result, ensure};
use regex_syntax::hir::{Class, Hir, HirKind, Repetition};

use crate::markup::pattern::Pattern;

const MAX_TEXTS: usize = 32;

/// `slots` has the slot that stands for each named group. Any other part that varies becomes
/// [`Pattern::ANY`]. The fullest text comes first.
pub(super) fn expand(expression: &str, slots: &[(&str, &str)]) -> Result<Vec<String>> {
    let parsed = regex_syntax::parse(&without_lookaround(expression));
    let parsed = parsed.with_context(|| format!("cannot read the expression `{expression}`"))?;
    texts_of(&parsed, slots)
}

/// Renames each lookahead and lookbehind into a group that is then left out, since Rust's parser
/// does not know them.
fn without_lookaround(expression: &str) -> String {
    let mut renamed = expression.replace(r"\Z", "$");
    for (kind, opening) in ["(?=", "(?!", "(?<=", "(?<!"].into_iter().enumerate() {
        for count in 0..renamed.matches(opening).count() {
            renamed = renamed.replacen(opening, &format!("(?P<lookaround{kind}_{count}>"), 1);
        }
    }
    renamed
}

fn texts_of(part: &Hir, slots: &[(&str, &str)]) -> Result<Vec<String>> {
    let texts = match part.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(literal) => vec![String::from_utf8_lossy(&literal.0).into_owned()],
        HirKind::Class(_) if is_white_space(part) => vec![" ".into()],
        HirKind::Class(_) => vec![Pattern::ANY.into()],
        HirKind::Repetition(repetition) => repeated(repetition, slots)?,
        HirKind::Capture(group) => {
            let name = group.name.as_deref();
            match slots.iter().find(|(wanted, _)| Some(*wanted) == name) {
                Some((_, slot)) => vec![slot.to_string()],
                None if name.is_some_and(|name| name.starts_with("lookaround")) => {
                    vec![String::new()]
                }
                None => texts_of(&group.sub, slots)?,
            }
        }
        HirKind::Alternation(branches) => {
            let mut texts = Vec::new();
            for branch in branches {
                texts.extend(texts_of(branch, slots)?);
            }
            texts
        }
        HirKind::Concat(parts) => joined(parts, slots)?,
    };
    Ok(texts)
}

fn repeated(repetition: &Repetition, slots: &[(&str, &str)]) -> Result<Vec<String>> {
    // Patterns are read whatever the white space, and templates mostly write a line break.
    if is_white_space(&repetition.sub) {
        let layout = if repetition.min == 0 { "\n" } else { " " };
        return Ok(vec![layout.into()]);
    }
    if repetition.max != Some(1) {
        return Ok(vec![Pattern::ANY.into()]);
    }
    let mut texts = texts_of(&repetition.sub, slots)?;
    texts.push(String::new());
    Ok(texts)
}

fn joined(parts: &[Hir], slots: &[(&str, &str)]) -> Result<Vec<String>> {
    let mut texts = vec![String::new()];
    for part in parts {
        let endings = texts_of(part, slots)?;
        ensure!(
            texts.len() * endings.len() <= MAX_TEXTS,
            "an expression has more than {MAX_TEXTS} alternatives"
        );
        let mut longer = Vec::new();
        for start in &texts {
            longer.extend(endings.iter().map(|ending| format!("{start}{ending}")));
        }
        texts = longer;
    }
    Ok(texts)
}

fn is_white_space(part: &Hir) -> bool {
    match part.kind() {
        HirKind::Literal(literal) => literal.0.trim_ascii().is_empty(),
        HirKind::Class(Class::Unicode(class)) => {
            let mut characters = class.iter().flat_map(|range| range.start()..=range.end());
            characters.all(char::is_whitespace)
        }
        _ => false,
    }
}
