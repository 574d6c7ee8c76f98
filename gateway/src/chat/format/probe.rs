//! Finds what a template takes, by rendering small conversations and looking for markers in them.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::{CallIds, CallInput, Format, SystemMessages, TurnEnds};
use crate::chat::Vocabulary;
use crate::chat::conversation::{Message, Role, ToolCall};
use crate::chat::template::{Template, Turn};

// The markers are words that no template writes itself. Keys are in alphabetical order, since some
// templates sort them.
pub(super) const QUESTION: &str = "zqquestion";
pub(super) const ANSWER: &str = "zqanswer";
pub(super) const THOUGHT: &str = "zqthought";
pub(super) const RESULT: &str = "zqresult";
pub(super) const NAMES: [&str; 2] = ["zqtoola", "zqtoolb"];
pub(super) const IDS: [&str; 2] = ["zqidaaaaa", "zqidbbbbb"];
pub(super) const KEYS: [&str; 2] = ["zqkeya", "zqkeyb"];
pub(super) const VALUES: [&str; 2] = ["zqvaluea", "zqvalueb"];
const DESCRIPTION: &str = "zqdescription";

impl Format {
    /// Tries `template` out. Each step renders with what the earlier steps have found. The error
    /// says that the model's replies could not be read.
    pub fn probe(
        template: &Template,
        vocabulary: &Vocabulary,
        response_template: &Value,
        stop_tokens: Vec<u32>,
    ) -> Result<Self> {
        let mut probe = Probe {
            template,
            vocabulary,
            format: Self {
                reply: Arc::default(),
                turn_ends: TurnEnds::default(),
                thinks: false,
                has_generic_tool_format: false,
                is_append_only: true,
                calls: None,
                shows_tools: true,
                shows_results: true,
                system: SystemMessages::Anywhere,
                reasoning_field: "reasoning_content",
            },
        };
        probe.format.turn_ends.stop_tokens = stop_tokens;
        probe.format.system = probe.system_messages();
        probe.format.shows_tools = probe.shows(vec![question()], DESCRIPTION);
        probe.find_call_input();
        probe.find_reasoning_field();
        probe.format.shows_results = probe.shows(with_results(calling(&[strings()])), RESULT);
        probe.learn_replies(response_template)?;
        probe.format.is_append_only = probe.is_append_only();
        Ok(probe.format)
    }
}

pub(super) struct Probe<'a> {
    pub template: &'a Template,
    pub vocabulary: &'a Vocabulary,
    /// What is known so far. The rest is set to values that leave a conversation as it is.
    pub format: Format,
}

impl Probe<'_> {
    /// Renders a conversation, and opens a turn unless it ends with the assistant's. The text is
    /// empty if the template refuses it.
    pub fn render(&self, messages: Vec<Message>) -> String {
        let turn = match messages.last() {
            Some(last) if last.role == Role::Assistant => Turn::Closed,
            _ => Turn::Opened,
        };
        let input = self.format.adapt(messages, tools(), self.vocabulary);
        self.template
            .render(&input.messages, &input.tools, &Map::new(), turn)
            .unwrap_or_default()
    }

    fn shows(&self, messages: Vec<Message>, marker: &str) -> bool {
        self.render(messages).contains(marker)
    }

    fn system_messages(&self) -> SystemMessages {
        let render = |messages| {
            let input = self.format.adapt(messages, Vec::new(), self.vocabulary);
            let prompt = self
                .template
                .render(&input.messages, &[], &Map::new(), Turn::Opened);
            prompt.unwrap_or_default()
        };
        let [first, second] = VALUES;
        let one_system = vec![message(Role::System, first), question()];
        let mut two_systems = one_system.clone();
        two_systems.extend([message(Role::System, second), question()]);

        let prompt = render(two_systems);
        if prompt.contains(first) && prompt.contains(second) {
            SystemMessages::Anywhere
        } else if render(one_system).contains(first) {
            SystemMessages::FirstOnly
        } else {
            SystemMessages::Nowhere
        }
    }

    /// Tries the ways of giving a call until the template shows one.
    fn find_call_input(&mut self) {
        for ids in [CallIds::Any, CallIds::NineCharacters, CallIds::Named] {
            for (arguments_as_text, null_content) in
                [(false, false), (true, false), (false, true), (true, true)]
            {
                let mut input = CallInput {
                    arguments_as_text,
                    null_content,
                    ids,
                    ..CallInput::default()
                };
                self.format.calls = Some(input);
                if self.shows_a_call() {
                    let two_calls = calling(&[json!({}), strings()]);
                    input.one_call_a_turn = !self.shows(vec![question(), two_calls], VALUES[0]);
                    self.format.calls = Some(input);
                    return;
                }
            }
        }
        self.format.calls = None;
    }

    fn shows_a_call(&self) -> bool {
        let mut reply = calling(&[strings()]);
        reply.tool_calls[0].id = "call_with_a_long_id".into();
        let text = self.render(vec![question(), reply]);
        let turn = text.rsplit(QUESTION).next().unwrap_or_default();
        turn.contains(NAMES[0]) && turn.contains(VALUES[0])
    }

    fn find_reasoning_field(&mut self) {
        let usual = self.format.reasoning_field;
        for field in [usual, "thinking", "reasoning", "thought"] {
            self.format.reasoning_field = field;
            let mut replies = thinking_replies().into_iter();
            if replies.any(|reply| self.shows(vec![question(), reply], THOUGHT)) {
                self.check_content_with_reasoning();
                return;
            }
        }
        self.format.reasoning_field = usual;
    }

    fn check_content_with_reasoning(&mut self) {
        let reply = Message {
            content: ANSWER.into(),
            reasoning: THOUGHT.into(),
            ..calling(&[strings()])
        };
        let is_refused = self.render(vec![question(), reply]).is_empty();
        if let Some(input) = &mut self.format.calls {
            input.refuses_content_with_reasoning = is_refused;
        }
    }

    /// Whether the text up to the tool's description or the first question, whichever comes first,
    /// is the same one turn later.
    fn is_append_only(&self) -> bool {
        let mut messages = vec![message(Role::System, "Be brief."), question()];
        let first = self.render(messages.clone());
        messages.extend([answer(), message(Role::User, "And then?")]);
        let second = self.render(messages);

        let markers = [DESCRIPTION, QUESTION].into_iter();
        let ends = markers.filter_map(|marker| Some(first.find(marker)? + marker.len()));
        ends.min()
            .is_some_and(|end| second.starts_with(&first[..end]))
    }
}

pub(super) fn message(role: Role, content: &str) -> Message {
    Message::new(role, content.into())
}

pub(super) fn question() -> Message {
    message(Role::User, QUESTION)
}

pub(super) fn answer() -> Message {
    message(Role::Assistant, ANSWER)
}

/// An answer and a call with reasoning. Some templates show it only with a call.
pub(super) fn thinking_replies() -> [Message; 2] {
    [answer(), calling(&[strings()])].map(|reply| Message {
        reasoning: THOUGHT.into(),
        ..reply
    })
}

/// Arguments that are both strings.
pub(super) fn strings() -> Value {
    json!({KEYS[0]: VALUES[0], KEYS[1]: VALUES[1]})
}

/// A reply with one call for each of at most two sets of arguments.
pub(super) fn calling(arguments: &[Value]) -> Message {
    let mut reply = message(Role::Assistant, "");
    for (index, arguments) in arguments.iter().enumerate() {
        reply.tool_calls.push(ToolCall {
            id: IDS[index].into(),
            name: NAMES[index].into(),
            arguments: arguments.clone(),
        });
    }
    reply
}

/// The question, a reply, and a result for each of its calls.
pub(super) fn with_results(reply: Message) -> Vec<Message> {
    let mut results = Vec::new();
    for call in &reply.tool_calls {
        let mut result = message(Role::Tool, RESULT);
        result.labels.insert("tool_call_id".into(), call.id.clone());
        results.push(result);
    }
    [vec![question(), reply], results].concat()
}

pub(super) fn tools() -> Vec<Value> {
    let property = json!({"type": "string", "description": "A word."});
    let parameters = json!({
        "type": "object",
        "properties": {KEYS[0]: property, KEYS[1]: property},
        "required": KEYS,
    });
    let tool = |name| {
        let function = json!({"name": name, "description": DESCRIPTION, "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    NAMES.map(tool).into()
}
