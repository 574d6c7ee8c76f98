//! Files as people save them read like clean ones, or the error names the line and the cause.

mod rows;

use serde_json::{Value, json};

use super::*;
use crate::episode::Episode;
use crate::flow::{AgentConfig, EvalOutput};

/// An agent that sends the instruction alone, as the built-in ones do.
struct InstructionOnly;

#[async_trait::async_trait]
impl AgentFlow for InstructionOnly {
    async fn run(&self, _: &Task, _: &AgentConfig) -> Result<Episode> {
        Ok(Episode::default())
    }

    fn reads_only_the_instruction(&self) -> bool {
        true
    }
}

fn mapping(fields: &[(&str, &str)]) -> DataConfig {
    let mut config = DataConfig::default();
    for (ours, theirs) in fields {
        config.fields.insert(ours.to_string(), theirs.to_string());
    }
    config
}

/// Returns each task's id, instruction and answer.
fn read(name: &str, content: impl AsRef<[u8]>, fields: &[(&str, &str)]) -> Result<Vec<Value>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join(name);
    std::fs::write(&path, content)?;
    let config = mapping(fields);
    let usage = Usage {
        purpose: Purpose::Training,
        sandboxes: None,
        python: Vec::new(),
        agent: Some(Arc::new(InstructionOnly)),
        evaluator: None,
    };
    let files = [DataFile::new(path, None)];
    let dataset = Dataset::read(&files, &config, &mut Survey::new(&config, &usage))?;

    let mut tasks = Vec::new();
    for index in 0..dataset.len() {
        let task = dataset.task(index)?;
        tasks.push(json!([task.id, task.instruction, task.metadata["answer"]]));
    }
    Ok(tasks)
}

#[test]
fn every_way_of_saving_gives_the_same_tasks() {
    let expected = [
        json!(["7", "Café, \"x\"\nor y?", "1.5"]),
        json!(["8", "B", "2"]),
    ];
    let lines = "{\"id\": 7, \"question\": \"Café, \\\"x\\\"\\nor y?\", \"answer\": \"1.5\"}\n\
                 {\"id\": \"8\", \"prompt\": \"B\", \"answer\": \"2\"}\n";
    let csv = "id,question,answer\n7,\"Café, \"\"x\"\"\nor y?\",1.5\n8,B,2\n";
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let files: [(&str, Vec<u8>); 12] = [
        ("a.jsonl", lines.into()),
        (
            "a.jsonl",
            format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n\r\n")).into(),
        ),
        (
            "a.json",
            lines
                .replace("\"answer", "\"Answer")
                .replace(": 7", ": 7.0")
                .into(),
        ),
        (
            "a.jsonl",
            lines
                .replace(", \"", ",\n  \"")
                .replace("\"}", "\"\n}")
                .into(),
        ),
        (
            "a.jsonl",
            format!("\n\n\n\n[{}]", lines.replacen('\n', ",", 1)).into(),
        ),
        ("a.jsonl", utf16(lines)),
        ("a.csv", csv.into()),
        (
            "a.CSV",
            format!(
                "\u{feff}My tasks,,\r\n,,\r\n{},,\r\n",
                csv.replace('\n', "\r\n")
            )
            .into(),
        ),
        (
            "a.csv",
            "sep=;\n ID ;Question;ANSWER;\n7;\"Café, \"\"x\"\"\nor y?\";1,5;\n\n8;B;2;".into(),
        ),
        (
            "a.csv",
            csv.replace("8,B", "id,question,answer\n8.0,B").into(),
        ),
        (
            "a.txt",
            utf16(&format!(
                "\u{feff}{}",
                csv.replace(',', "\t").replace("é\t", "é,")
            )),
        ),
        ("a.tsv", csv.replace(',', "\t").replace("é\t", "é,").into()),
    ];
    for (index, (name, content)) in files.into_iter().enumerate() {
        assert_eq!(read(name, content, &[]).unwrap(), expected, "file {index}");
    }
}

#[test]
fn fields_can_be_mapped_and_a_prompt_can_be_messages() {
    let mapping = [("instruction", "Task"), ("answer", "gold.value")];
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let row = json!({"task": messages, "gold": {"value": 4}}).to_string();
    assert_eq!(
        read("a.jsonl", row, &mapping).unwrap(),
        [json!(["0", messages, 4])]
    );
    let table = format!(
        "task,answer\n\"{}\",4",
        messages.to_string().replace('"', "\"\"")
    );
    assert_eq!(
        read("a.csv", table, &mapping[..1]).unwrap(),
        [json!(["0", messages, "4"])]
    );
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let cases: [(&str, &[u8], &str); 9] = [
        (
            "a.jsonl",
            b"{\"question\": \"a\"}\n\n{\"question\": oops}\n",
            "line 3, column 14: this is not JSON",
        ),
        (
            "a.jsonl",
            b"{\"question\": \"a\"}\n{\"question\": \"b\"\n{\"question\": \"c\"}\n",
            "line 2: the row is not closed",
        ),
        (
            "a.jsonl",
            b"{\"question\": \"a\"}\n{\"text\": \"b\"}\n",
            "line 2: the row has no `instruction`",
        ),
        (
            "a.jsonl",
            b"{\"question\": \"caf\xe9\"}\n",
            "line 1 is not UTF-8",
        ),
        ("a.jsonl", b"\n", "no rows"),
        (
            "a.csv",
            b"question,answer\na,1\nb, c,2\n",
            "line 3: the row has more cells",
        ),
        (
            "a.csv",
            b"question,answer\na,\"1\nb,2\n",
            "line 2: a quote is not closed",
        ),
        (
            "a.csv",
            b"question;answer\na;1,234\n",
            "line 2: the comma in 1,234",
        ),
        ("a.csv", b"text,answer\na,1\n", "data.fields.instruction"),
    ];
    for (name, content, cause) in cases {
        let error = format!("{:#}", read(name, content, &[]).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn pythons_numbers_are_read_without_touching_text() {
    let cases = [
        ("NaN", json!(null)),
        ("-Infinity", json!("-Infinity")),
        ("[Infinity,NaN, 1e3]", json!(["Infinity", null, 1000.0])),
        ("18446744073709551615", json!(u64::MAX)),
        ("18446744073709551616", json!("18446744073709551616")),
    ];
    for (written, answer) in cases {
        let row = format!(r#"{{"question": "\"NaN\" or NaN \\", "answer": {written}}}"#);
        let expected = [json!(["0", r#""NaN" or NaN \"#, answer])];
        assert_eq!(read("a.jsonl", &row, &[]).unwrap(), expected);
        assert_eq!(read("a.json", format!("[{row}]"), &[]).unwrap(), expected);
    }
}

#[test]
fn a_columns_other_numbers_settle_its_decimal_mark() {
    let cases: [(char, &[&str], &[&str]); 9] = [
        ('\t', &["1.250", "1.234,5"], &["1250", "1234.5"]),
        (';', &["1.250", "2,5", "1,250"], &["1250", "2.5", "1.250"]),
        (';', &["1.250", "2.5", "1,250"], &["1.250", "2.5", "1250"]),
        (';', &["1.234.567", "-1 234,5"], &["1234567", "-1234.5"]),
        (
            '\t',
            &["−3", "２．５", "２個", "(3)"],
            &["-3", "2.5", "２個", "(3)"],
        ),
        (';', &["12,5 %", "1,5E-03"], &["12.5 %", "1.5E-03"]),
        (
            ';',
            &["1, 2", "1,2,3", "(1,5)"],
            &["1, 2", "1,2,3", "(1,5)"],
        ),
        ('\t', &["1'250.5", "1\u{a0}250"], &["1250.5", "1250"]),
        ('\t', &["2,5", "1 250", "1,250"], &["2,5", "1 250", "1,250"]),
    ];
    for (separator, written, expected) in cases {
        let mut table = format!("question{separator}answer\n");
        for cell in written {
            table.push_str(&format!("q{separator}{cell}\n"));
        }
        let tasks = read("a.csv", table, &[]).unwrap();
        let answers: Vec<_> = tasks.iter().map(|task| &task[2]).collect();
        assert_eq!(answers, expected);
    }
}

#[test]
fn a_name_that_each_row_would_copy_must_be_short() {
    let table = |bytes| format!("question,answer,{}\na,1,b\n", "x".repeat(bytes));
    assert!(read("a.csv", table(4096), &[]).is_ok());
    let error = read("a.csv", table(4097), &[]).unwrap_err();
    assert!(format!("{error:#}").contains("longer than 4096 bytes"));
}

/// An evaluator that can match only numbers.
struct NumbersOnly;

#[async_trait::async_trait]
impl Evaluator for NumbersOnly {
    async fn evaluate(&self, _: &Task, _: &Episode) -> Result<EvalOutput> {
        Ok(false.into())
    }

    fn warning(&self, task: &Task) -> Option<String> {
        let answer = &task.metadata["answer"];
        (!answer.is_number()).then(|| format!("task {}: {answer} is no number", task.id))
    }
}

#[test]
fn an_evaluators_warnings_become_one_with_a_count_and_an_example() {
    let config = DataConfig::default();
    let usage = Usage {
        purpose: Purpose::Training,
        sandboxes: None,
        python: Vec::new(),
        agent: None,
        evaluator: Some(Arc::new(NumbersOnly)),
    };
    let mut survey = Survey::new(&config, &usage);
    for answer in [json!(1), json!("two"), json!("three")] {
        let fields = serde_json::from_value(json!({"question": "?", "answer": answer})).unwrap();
        survey.add(row::read(fields, &config).unwrap()).unwrap();
    }
    let expected = "2 of 3 tasks have a reference that the evaluator may never match. For \
                    example, task 1: \"two\" is no number";
    assert_eq!(survey.warnings(), [expected]);
}
