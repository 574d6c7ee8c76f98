//! Turns a dataset's row into a task, whether it comes from a file or with a session's end.

pub(crate) mod fields;
pub(crate) mod instruction;
pub(crate) mod messages;
pub(crate) mod reference;

use serde_json::{Value, json};

use self::fields::{Row, respell};
use self::instruction::{FieldChoices, Instruction};
use self::reference::{REFERENCE_FIELDS, Reference};

/// A task's metadata has these fields in this spelling, as it has [`REFERENCE_FIELDS`].
const RESPELT_FIELDS: [&str; 6] = [
    "instruction",
    "question",
    "prompt",
    "problem",
    "messages",
    "id",
];

/// The fields of a task as an agent gets it.
const TASK_FIELDS: [&str; 3] = ["id", "instruction", "metadata"];

/// The task that a dataset's row stands for.
pub struct RowTask {
    /// The row's `id` as text, if it has one.
    pub id: Option<String>,
    /// What the row asks.
    pub instruction: Instruction,
    /// The row's right answer, if it has one.
    pub reference: Option<Reference>,
    /// The whole row, with the reference in one of [`REFERENCE_FIELDS`].
    pub metadata: Row,
}

impl RowTask {
    /// Reads a row. Reading the `metadata` of the result gives the same task again.
    pub fn read(mut row: Row, choices: &FieldChoices) -> Self {
        for name in RESPELT_FIELDS.into_iter().chain(REFERENCE_FIELDS) {
            respell(&mut row, name);
        }
        let reference = Reference::of(&row);
        if let Some(reference) = &reference {
            reference.copy_into(&mut row);
        }
        Self {
            id: row.get("id").and_then(id_as_text),
            instruction: Instruction::of(&row, choices),
            reference,
            metadata: row,
        }
    }
}

/// Spreadsheets and data frames turn the id 7 into 7.0, which this turns back.
fn id_as_text(id: &Value) -> Option<String> {
    match id {
        Value::Null => None,
        Value::String(text) if text.is_empty() => None,
        Value::String(text) => match text.strip_suffix(".0") {
            Some(whole) if whole.parse::<u64>().is_ok() => Some(whole.to_owned()),
            _ => Some(text.clone()),
        },
        Value::Number(number) if number.is_f64() => number.as_f64().map(|id| id.to_string()),
        other => Some(other.to_string()),
    }
}

/// Returns an episode's `task`, from the `task_id` and `task` that its session ended with.
///
/// `given` may be a dataset's row, a whole task, or only an instruction.
pub(crate) fn describe(task_id: &Value, given: &Value) -> Value {
    let stated_id = match task_id {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        number => Some(number.to_string()),
    };
    let Value::Object(fields) = given else {
        return json!({"id": stated_id, "instruction": given, "metadata": {}});
    };

    let task = RowTask::read(fields.clone(), &FieldChoices::default());
    // A row may have a column called `metadata` too, but then it has others beside it.
    let is_whole_task = fields.keys().all(|key| TASK_FIELDS.contains(&key.as_str()));
    let metadata = match fields.get("metadata") {
        Some(metadata) if is_whole_task => metadata.clone(),
        _ => task.metadata.into(),
    };
    let instruction = task.instruction.value;
    json!({"id": stated_id.or(task.id), "instruction": instruction, "metadata": metadata})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task_of(given: &Value) -> Value {
        describe(&Value::Null, given)
    }

    #[test]
    fn a_row_that_ends_a_session_is_read_as_a_row_of_a_dataset_is() {
        let messages = json!([{"role": "user", "content": "Why?"}]);
        let cases = [
            (
                json!({"id": 7.0, "messages": messages}),
                json!("7"),
                messages,
            ),
            (
                json!({"id": "7.0", "instruction": " ", "prompt": "Why?"}),
                json!("7"),
                json!("Why?"),
            ),
            (
                json!({"id": "", "question": null, "problem": 12}),
                json!(null),
                json!("12"),
            ),
            (
                json!({"instruction": "Why?", "answer": 4, "metadata": {"level": 3}}),
                json!(null),
                json!("Why?"),
            ),
            (
                json!({"question": "Why?", "answer": 4, "metadata": {}}),
                json!(null),
                json!("Why?"),
            ),
        ];
        for (row, id, instruction) in cases {
            let expected = json!({"id": id, "instruction": instruction, "metadata": row});
            assert_eq!(task_of(&row), expected);
        }
    }

    #[test]
    fn a_whole_task_or_a_bare_instruction_stays_as_it_is() {
        let whole = json!({"id": "a", "instruction": "Why?", "metadata": {"answer": 4}});
        assert_eq!(task_of(&whole), whole);
        let expected = json!({"id": null, "instruction": "Why?", "metadata": {}});
        assert_eq!(task_of(&json!("Why?")), expected);
    }

    #[test]
    fn a_stated_task_id_wins_over_the_id_of_the_row() {
        assert_eq!(describe(&json!(3), &json!({"id": "a"}))["id"], "3");
    }
}
