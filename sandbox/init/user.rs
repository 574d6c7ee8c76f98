//! Finds a user of an image. A static program cannot ask libc for that.

use std::io::{Error, Result};

pub struct User {
    pub id: u32,
    pub group: u32,
    pub home: String,
}

impl User {
    /// Reads `USER` or `USER:GROUP`, each a name or an id. An empty text is no user.
    pub fn find(text: &str) -> Result<Option<Self>> {
        if text.is_empty() {
            return Ok(None);
        }
        let (name, group_name) = text.split_once(':').unwrap_or((text, ""));
        let entry = look_up("/etc/passwd", name);
        let group = match group_name {
            "" => entry.get(3).and_then(|id| id.parse().ok()).unwrap_or(0),
            _ => id_in(&look_up("/etc/group", group_name), group_name)?,
        };
        Ok(Some(Self {
            id: id_in(&entry, name)?,
            group,
            home: entry.get(5).cloned().unwrap_or("/".into()),
        }))
    }
}

/// Returns the fields of the line that has this name or id, or none.
fn look_up(table: &str, name: &str) -> Vec<String> {
    for line in std::fs::read_to_string(table).unwrap_or_default().lines() {
        let fields: Vec<String> = line.split(':').map(String::from).collect();
        if fields.len() > 2 && (fields[0] == name || fields[2] == name) {
            return fields;
        }
    }
    Vec::new()
}

fn id_in(entry: &[String], name: &str) -> Result<u32> {
    let id = match entry.get(2) {
        Some(id) => id,
        None if name == "root" => "0",
        None => name,
    };
    id.parse()
        .map_err(|_| Error::other(format!("the image has no user or group `{name}`")))
}
