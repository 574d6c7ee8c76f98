//! Checks each task as it is read, and sums up for the user how the dataset was understood.

mod exposed;
mod unsent;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use rllm_gateway::internal::row::{Instruction, Reference, ReferenceSource, RowTask};
use serde_json::Value;

use self::exposed::Exposed;
use self::unsent::Unsent;
use super::Usage;
use super::row::{field_names, quoted, to_task};
use crate::config::DataConfig;
use crate::episode::Task;
use crate::sandboxes;

pub(super) struct Survey<'a> {
    config: &'a DataConfig,
    usage: &'a Usage,
    /// Whether the agent reads nothing of a task but its instruction.
    needs_instruction: bool,
    tasks: usize,
    first_fields: String,
    /// How many tasks have their instruction from each set of fields.
    instructions: BTreeMap<String, usize>,
    /// How many tasks have their reference from each place.
    references: BTreeMap<String, usize>,
    unsendable: Problem,
    two_references: Problem,
    unmatchable: Problem,
    unsent: Unsent,
    exposed: Exposed,
}

/// Something that is wrong with some of the tasks.
#[derive(Default)]
struct Problem {
    tasks: usize,
    example: String,
}

impl Problem {
    fn add(&mut self, example: &str) {
        if self.tasks == 0 {
            self.example = format!("{example:.400}");
        }
        self.tasks += 1;
    }
}

impl<'a> Survey<'a> {
    pub fn new(config: &'a DataConfig, usage: &'a Usage) -> Self {
        let agent = usage.agent.as_ref();
        Self {
            config,
            usage,
            needs_instruction: agent.is_some_and(|agent| agent.reads_only_the_instruction()),
            tasks: 0,
            first_fields: String::new(),
            instructions: BTreeMap::new(),
            references: BTreeMap::new(),
            unsendable: Problem::default(),
            two_references: Problem::default(),
            unmatchable: Problem::default(),
            unsent: Unsent::default(),
            exposed: Exposed::default(),
        }
    }

    /// Takes the next row. It fails if the run could not use the row's task.
    pub fn add(&mut self, mut read: RowTask) -> Result<()> {
        if self.tasks == 0 {
            self.first_fields = field_names(&read.metadata);
        }
        let fault = fault_of(&read);
        let sent_fields = read.instruction.fields.clone();
        self.count_instruction(&read.instruction);
        let reference = read.reference.take();
        let task = to_task(read, self.tasks);
        self.tasks += 1;

        if let Some(fault) = fault {
            if self.needs_instruction {
                bail!(fault);
            }
            self.unsendable.add(&format!("task {}: {fault}", task.id));
        }
        if let Some(reference) = &reference {
            self.count_reference(reference, &task);
        }
        if let Some(agent) = &self.usage.agent {
            sandboxes::check(self.usage.sandboxes.as_deref(), &task)?;
            agent.check(&task)?;
        }
        if let Some(evaluator) = &self.usage.evaluator {
            evaluator.check(&task)?;
            if let Some(warning) = evaluator.warning(&task) {
                self.unmatchable.add(&warning);
            }
        }
        if self.needs_instruction {
            self.unsent.add(&task, &sent_fields, self.config);
        } else if let Some(reference) = &reference
            && self.usage.agent.is_some()
        {
            self.exposed.add(&task, &reference.value, self.config);
        }
        Ok(())
    }

    fn count_instruction(&mut self, instruction: &Instruction) {
        if instruction.fields.is_empty() {
            return;
        }
        let fields = instruction.fields.iter();
        let names: Vec<_> = fields.map(|name| self.own_name(name)).collect();
        *self.instructions.entry(names.join(" + ")).or_default() += 1;
    }

    fn count_reference(&mut self, reference: &Reference, task: &Task) {
        let place = match &reference.source {
            ReferenceSource::Field(name) => self.own_name(name),
            message => message.to_string(),
        };
        let is_chosen = match &reference.source {
            ReferenceSource::Field(name) => self.config.fields.contains_key(name),
            ReferenceSource::LastMessage(_) => false,
        };
        if !is_chosen
            && let Some(other) = Reference::of_other_trainer(&task.metadata)
            && plain_text(&other.value) != plain_text(&reference.value)
        {
            let cause = format!("task {} uses {place}, and not {}", task.id, other.source);
            self.two_references.add(&cause);
        }
        *self.references.entry(place).or_default() += 1;
    }

    /// Returns the name that one of our fields has in the dataset.
    fn own_name(&self, ours: &str) -> String {
        quoted(self.config.fields.get(ours).map_or(ours, String::as_str))
    }

    /// Says which fields became the instruction and the reference.
    pub fn summary(&self) -> String {
        let noun = if self.tasks == 1 { "task" } else { "tasks" };
        let instruction = match self.places(&self.instructions) {
            Some(places) => format!("the instruction is {places}"),
            None => format!(
                "there is no instruction, so the agent must build one from {}",
                self.first_fields
            ),
        };
        let reference = match self.places(&self.references) {
            Some(places) => format!("the reference is {places}"),
            None => "there is no reference".into(),
        };
        let purpose = self.usage.purpose;
        format!(
            "{} {purpose} {noun}; {instruction}; {reference}",
            self.tasks
        )
    }

    /// Lists places, each with its count unless it is the place in all tasks.
    fn places(&self, counts: &BTreeMap<String, usize>) -> Option<String> {
        let mut places = Vec::new();
        for (place, count) in counts {
            if *count == self.tasks {
                return Some(place.clone());
            }
            places.push(format!("{place} in {count}"));
        }
        (!places.is_empty()).then(|| places.join(", "))
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        // A dataset that has no instruction at all is for an agent that builds its own.
        if !self.instructions.is_empty() {
            let what = "have no instruction that a model could be sent";
            warnings.extend(self.describe(&self.unsendable, what));
        } else if self.tasks == 1 {
            warnings.push(
                "it is one task with no instruction; if that object wraps the rows, save them as \
                 a JSON list or as JSON lines"
                    .into(),
            );
        }
        let what = "have two references; choose one with `data.fields.answer`";
        warnings.extend(self.describe(&self.two_references, what));
        let what = "have a reference that the evaluator may never match";
        warnings.extend(self.describe(&self.unmatchable, what));
        warnings.extend(self.unsent.warning());
        warnings.extend(self.exposed.warning());
        warnings
    }

    fn describe(&self, problem: &Problem, what: &str) -> Option<String> {
        let Problem { tasks, example } = problem;
        (*tasks > 0).then(|| {
            format!(
                "{tasks} of {} tasks {what}. For example, {example}",
                self.tasks
            )
        })
    }
}

/// Says why the row's instruction could not be sent to a model.
fn fault_of(read: &RowTask) -> Option<String> {
    if read.instruction.fields.is_empty() {
        return Some(format!(
            "the row has no `instruction`, `question`, `prompt`, `problem` or `messages` with text \
             in it; its fields are {}. To use another, set `data.fields.instruction`",
            field_names(&read.metadata)
        ));
    }
    read.instruction.fault.clone()
}

/// Returns a value as text, so that `42` and `"42"` are the same answer.
fn plain_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    }
}
