//! Reads CSV and TSV as spreadsheets save them.

mod layout;
mod units;

use std::collections::BTreeMap;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use csv::ByteRecord;
use rllm_gateway::internal::row::{REFERENCE_FIELDS, Row, is_same_name, parse_json_text};
use serde_json::Value;

use self::layout::{Layout, reader};
use self::units::UnitsWatch;
use super::json::trim;
use super::numbers::NumberColumn;
use super::{Input, Sink};
use crate::config::DataConfig;

/// This line is read after the file. A quote that is never closed shows by swallowing it.
const END: &str = "\u{1}end of the table\u{1}";
/// This limits a column's name, of which each row gets a copy.
const MAX_NAME_BYTES: usize = 4096;

/// Reads the file twice, since a column's later numbers may show how to read its earlier ones.
pub(super) fn read(input: &Input, config: &DataConfig, sink: &mut Sink) -> Result<()> {
    let layout = Layout::find(input, config)?;
    let table = Table::new(input, layout)?;

    let mut references = BTreeMap::new();
    for (column, name) in table.header.iter().enumerate() {
        if holds_numbers(name, config) {
            references.insert(column, NumberColumn::new(table.layout.separator));
        }
    }
    let mut units = UnitsWatch::default();
    table.for_each_record(&mut |cells| {
        units.add(&cells);
        for (column, cell) in cells.iter().enumerate() {
            if let Some(numbers) = references.get_mut(&column) {
                numbers.learn(cell);
            }
        }
        Ok(())
    })?;
    table.for_each_record(&mut |mut cells| {
        for (column, cell) in cells.iter_mut().enumerate() {
            if let Some(numbers) = references.get_mut(&column) {
                *cell = numbers.read(std::mem::take(cell))?;
            }
        }
        sink(table.row(cells))
    })?;

    if let Some(row) = units.suspect() {
        tracing::warn!(
            "{}: the first row, {:.200}, has text where all others have numbers. It is read as a \
             task, so delete it if it holds units or notes",
            input.path.display(),
            format!("{row:?}")
        );
    }
    for (column, numbers) in references {
        if let Some(warning) = numbers.warning {
            let name = &table.header[column];
            tracing::warn!("{}: in `{name}`, {warning}", input.path.display());
        }
    }
    Ok(())
}

/// Whether the column holds references or rewards, whose numbers follow the file's locale.
fn holds_numbers(column_name: &str, config: &DataConfig) -> bool {
    let last_name = column_name.rsplit('.').next().unwrap_or(column_name);
    let reward = config.fields.get("reward").map_or("reward", String::as_str);
    is_same_name(column_name, "output")
        || config.min_reward.is_some() && is_same_name(column_name, reward)
        || REFERENCE_FIELDS
            .iter()
            .any(|ours| match config.fields.get(*ours) {
                Some(theirs) => is_same_name(column_name, theirs),
                None => is_same_name(last_name, ours),
            })
}

/// The records under a header.
struct Table<'a> {
    input: &'a Input<'a>,
    layout: Layout,
    header: Vec<String>,
}

impl<'a> Table<'a> {
    fn new(input: &'a Input, layout: Layout) -> Result<Self> {
        let mut records = reader(input.text()?, layout.separator).into_byte_records();
        let header = records.nth(layout.header_index);
        let header = cells(&header.context("it has no header")??)?;
        ensure!(
            header.iter().all(|name| name.len() <= MAX_NAME_BYTES),
            "a column's name is longer than {MAX_NAME_BYTES} bytes, or a quote in its header is not \
             closed"
        );
        let mut names: Vec<_> = header.iter().filter(|name| !name.is_empty()).collect();
        names.sort();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("two columns are called `{}`", pair[0]);
        }
        Ok(Self {
            input,
            layout,
            header,
        })
    }

    /// Visits the cells of each record, unless it is empty or repeats the header.
    fn for_each_record(&self, visit: &mut dyn FnMut(Vec<String>) -> Result<()>) -> Result<()> {
        let text = self.input.text()?.chain(Cursor::new(format!("\n{END}\n")));
        let records = reader(text, self.layout.separator).into_byte_records();
        for record in records.skip(self.layout.header_index + 1) {
            let record = record?;
            if record.get(0) == Some(END.as_bytes()) {
                return Ok(());
            }
            let line = record.position().map_or(0, |position| position.line());
            let place = || format!("line {line}");
            let cells = self.checked_cells(&record).with_context(place)?;
            // Joined files repeat their header, and a table from a chat ends in a fence.
            let is_empty = cells.iter().all(String::is_empty);
            if !is_empty && cells != self.header && cells != ["```"] {
                visit(cells).with_context(place)?;
            }
        }
        bail!("a quote in its header is not closed")
    }

    fn checked_cells(&self, record: &ByteRecord) -> Result<Vec<String>> {
        let cells = cells(record)?;
        let swallows_end = cells.last().is_some_and(|cell| cell.ends_with(END));
        ensure!(!swallows_end, "a quote is not closed");
        ensure!(
            cells.iter().skip(self.header.len()).all(String::is_empty),
            "the row has more cells than the header; put quotes around text that holds {:?}",
            char::from(self.layout.separator)
        );
        Ok(cells)
    }

    fn row(&self, cells: Vec<String>) -> Row {
        let mut row = Row::new();
        for (column, (name, cell)) in self.header.iter().zip(cells).enumerate() {
            if !name.is_empty() {
                row.insert(name.clone(), value(cell));
            } else if !cell.is_empty() {
                row.insert(format!("column {}", column + 1), value(cell));
            }
        }
        row
    }
}

fn cells(record: &ByteRecord) -> Result<Vec<String>> {
    let mut cells = Vec::with_capacity(record.len());
    for bytes in record {
        let Ok(text) = str::from_utf8(bytes) else {
            bail!("this is not UTF-8; save the file as CSV UTF-8")
        };
        cells.push(trim(text).replace("\r\n", "\n"));
    }
    Ok(cells)
}

/// A cell stays text, unless it holds a list of messages in JSON.
fn value(cell: String) -> Value {
    match parse_json_text(&cell) {
        Some(messages) if messages[0]["role"].is_string() => messages,
        _ => cell.into(),
    }
}
