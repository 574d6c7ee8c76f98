//! Writes a database's traces as JSON lines. `chat` makes conversations of them.

pub(crate) mod chat;
mod rewards;

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::store::{self, TraceFilter};
use crate::trace::Trace;

/// Writes the traces of `sessions`, oldest first, or those of every session if none is named.
/// A gateway may be running on the database. What it stores after the export began is left out.
pub fn export(
    database: &Path,
    sessions: Vec<String>,
    since: Option<f64>,
    all_statuses: bool,
    mut output: impl Write,
) -> Result<()> {
    store::inspect(database, |reader| {
        let is_everything = sessions.is_empty();
        let mut whole = Vec::new();
        let mut damaged = Vec::new();
        for uid in sessions {
            match reader.check_session(&uid) {
                Err(error) if error.is_damage() => damaged.push(uid),
                checked => {
                    checked?;
                    ensure!(
                        reader.session_row(&uid)?.is_some(),
                        "there is no session {uid:?}"
                    );
                    whole.push(uid);
                }
            }
        }

        let mut cursor = reader.traces(TraceFilter {
            sessions: (!is_everything).then_some(whole),
            since,
            all_statuses,
            ..TraceFilter::default()
        })?;
        loop {
            let page = cursor.next_page(reader)?;
            if page.is_empty() {
                break;
            }
            for trace in &page {
                write_line(&mut output, trace)?;
            }
        }
        output.flush()?;

        damaged.extend_from_slice(cursor.damaged_sessions());
        ensure!(
            damaged.is_empty(),
            "the database is damaged, so these sessions are left out: {damaged:?}. \
             All others were written"
        );
        Ok(())
    })
}

fn write_line(output: &mut impl Write, trace: &Trace) -> Result<()> {
    let mut line = serde_json::to_vec(trace)?;
    // Raw bodies keep their line breaks. In JSON those can only be white space, so they can go.
    line.retain(|byte| !matches!(byte, b'\n' | b'\r'));
    line.push(b'\n');
    output.write_all(&line)?;
    Ok(())
}
