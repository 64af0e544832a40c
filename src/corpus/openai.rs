//! Turns transcripts in OpenAI's chat form into a corpus.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json_path::{JsonPath, PathElement};

use super::{ContextLine, Exchange, Line, Values, Writer};
use crate::message::{ContextChange, ContextRef, Error, Json, Key, Message, Result, Target, kind};

/// The agent that every imported case is handled by.
const ASSISTANT: &str = "assistant";

/// What [`ChatImport::run`] wrote.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Imported {
    /// Transcripts taken.
    pub conversations: u64,
    /// Answered user turns.
    pub cases: u64,
    /// Tool calls made in them.
    pub tool_calls: u64,
}

#[derive(Deserialize)]
#[serde(expecting = "a chat message, which is an object with a `role`")]
struct Turn {
    role: Role,
    #[serde(default)]
    content: Json,
    tool_calls: Option<Vec<ToolCall>>,
    function_call: Option<Function>,
    tool_call_id: Option<String>,
}

/// Any other is refused: passing over a misspelt one would drop its calls from the case.
#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    Function,
}

#[derive(Deserialize)]
struct ToolCall {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    #[serde(default)]
    arguments: Json,
}

/// Where the transcripts are in the input, which to take, and how to tag their cases.
///
/// A transcript's *record* is the object that holds its array of messages, or else that array.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatImport {
    /// A JSONPath to each transcript's array of messages. Without it, a transcript is such an array
    /// or an object with `messages`, and the input is one transcript, a line for each, or an array
    /// of them.
    pub messages_at: Option<String>,
    /// A JSONPath filter that a record must pass, such as `@.reward == 1`.
    pub only: Option<String>,
    /// Tags, each with a JSONPath to its value in the record.
    pub tags: Vec<(String, String)>,
}

/// A transcript, and its record.
type Found = (Json, Json);

fn path(text: &str) -> Result<JsonPath> {
    JsonPath::parse(text).map_err(|error| Error::Invalid(format!("the JSONPath {text:?}: {error}")))
}

impl ChatImport {
    /// Makes each answered user turn a case handled by `assistant`, and each tool call its child.
    pub fn run(&self, input: impl Read + Send + 'static, out: &mut Writer) -> Result<Imported> {
        let messages_at = self.messages_at.as_deref().map(path).transpose()?;
        // In a filter of a list of one, `$` would be the list, which nobody means.
        let only = self.only.as_ref().map(|filter| match filter.trim_start().starts_with('$') {
            true => Err(Error::Invalid(format!(
                "the filter {filter:?} must speak of the record as @, as in '@.reward == 1'"
            ))),
            false => path(&format!("$[?{filter}]")),
        });
        let tags: Vec<(&String, JsonPath)> =
            self.tags.iter().map(|(name, text)| Ok((name, path(text)?))).collect::<Result<_>>()?;
        let (only, mut imported, mut number, mut tagged) =
            (only.transpose()?, Imported::default(), 0, BTreeSet::new());
        for document in Values::new(input, u64::MAX).whole_arrays() {
            let (line, document) = document?;
            let found = messages_at
                .as_ref()
                .map_or_else(|| discover(&document), |path| select(&document, path));
            for (transcript, record) in
                found.map_err(|error| error.within(format_args!("line {line}")))?
            {
                // Those passed over count too, so that a filter changes no case's id.
                number += 1;
                let mut import = || {
                    let record = Value::Array(vec![if only.is_some() || !tags.is_empty() {
                        record.parse()?
                    } else {
                        Value::Null
                    }]);
                    if only.as_ref().is_some_and(|only| only.query(&record).is_empty()) {
                        return Ok(());
                    }
                    let text = |value: &Value| {
                        value.as_str().map_or_else(|| value.to_string(), Into::into)
                    };
                    let tags = tags.iter().filter_map(|(name, path)| {
                        Some(((*name).clone(), text(path.query(&record[0]).first()?)))
                    });
                    let tags: BTreeMap<String, String> = tags.collect();
                    tagged.extend(tags.keys().cloned());
                    import_transcript(&transcript, number, &tags, &mut imported, out)
                };
                import().map_err(|error| {
                    error.within(format_args!("line {line}: transcript {number}"))
                })?;
            }
        }
        Err(Error::Invalid(
            match (
                number,
                imported.conversations,
                imported.cases,
                self.tags.iter().find(|(name, _)| !tagged.contains(name)),
            ) {
                (0, ..) => "the input holds no transcript where one was looked for".into(),
                (_, 0, ..) => format!("none of the {number} transcripts passes the filter"),
                (_, _, 0, _) => "no transcript has a user turn that was answered".into(),
                (.., Some((name, path))) => {
                    format!("no record has anything at {path:?} for the tag {name:?}")
                }
                _ => return Ok(imported),
            },
        ))
    }
}

fn discover(document: &Json) -> Result<Vec<Found>> {
    let records = document
        .items()
        .filter(|items| items.first().is_some_and(|first| first.member("role").is_none()));
    records
        .unwrap_or_else(|| vec![document.clone()])
        .into_iter()
        .map(|record| Ok((messages_of(record.clone())?, record)))
        .collect()
}

fn messages_of(transcript: Json) -> Result<Json> {
    let messages =
        if transcript.is_array() { Some(transcript) } else { transcript.member("messages") };
    messages.ok_or_else(|| Error::Invalid("a transcript has no `messages`; say where they are with --messages-at, such as '$[*].traj'".into()))
}

/// The path finds the places in a parsed copy, and the text is then taken from the original.
fn select(document: &Json, path: &JsonPath) -> Result<Vec<Found>> {
    let parsed: Value = document.parse()?;
    let located = path.query_located(&parsed);
    let places: Vec<Vec<&PathElement>> =
        located.locations().map(|location| location.iter().collect()).collect();
    let mut found = Vec::new();
    descend(document, None, &places.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut found);
    Ok(found)
}

fn descend(
    value: &Json,
    holder: Option<&Json>,
    places: &[&[&PathElement]],
    found: &mut Vec<Found>,
) {
    let items = value.items().unwrap_or_default();
    for group in places.chunk_by(|a, b| a.first() == b.first()) {
        let child = match group[0].first() {
            None => {
                found.push((value.clone(), holder.unwrap_or(value).clone()));
                continue;
            }
            Some(PathElement::Index(index)) => items.get(*index).cloned(),
            Some(PathElement::Name(name)) => value.member(name),
        };
        let rest: Vec<_> = group.iter().map(|place| &place[1..]).collect();
        child
            .into_iter()
            .for_each(|child| descend(&child, value.is_object().then_some(value), &rest, found));
    }
}

fn import_transcript(
    transcript: &Json,
    number: u64,
    tags: &BTreeMap<String, String>,
    imported: &mut Imported,
    out: &mut Writer,
) -> Result<()> {
    imported.conversations += 1;
    let (turns, texts): (Vec<Turn>, Vec<Json>) = (transcript.parse()?, transcript.parse()?);
    // The digest keeps the ids of two imported files apart when they are replayed together.
    let digest = Key::of(&[&transcript.canonical()]).halves().0 >> 32;
    let conversation_id = format!("chat-{number}-{digest:08x}");
    let prompt_end = turns
        .iter()
        .position(|turn| !matches!(turn.role, Role::System | Role::Developer))
        .unwrap_or(turns.len());
    let user_turns: Vec<usize> =
        (0..turns.len()).filter(|at| turns[*at].role == Role::User).collect();
    let (mut version, mut in_context) = (0, prompt_end);
    for (nth, &start) in user_turns.iter().enumerate() {
        let answer = &turns[start + 1..user_turns.get(nth + 1).copied().unwrap_or(turns.len())];
        let Some(last_reply) = answer.iter().rfind(|turn| turn.role == Role::Assistant) else {
            continue;
        };
        let earlier = ("messages", Json::of(&&texts[in_context..start]));
        let change = match version {
            0 => ContextChange::State(Json::object([
                ("system", system_prompt(&turns[..prompt_end])),
                earlier,
            ])),
            _ => ContextChange::Append(Json::object([earlier])),
        };
        (version, in_context) = (version + 1, start);
        out.write(Line::Context(ContextLine {
            conversation_id: conversation_id.clone(),
            snapshot_version: version,
            change,
        }))?;

        let mut case = Message::new(Target::agent(ASSISTANT), texts[start].clone())
            .with_id(format!("{conversation_id}/turn-{version}"));
        (case.source, case.tags) = (Some("user".into()), tags.clone());
        case.trace_id = Some(conversation_id.clone());
        case.context_ref = Some(ContextRef {
            conversation_id: conversation_id.clone(),
            snapshot_version: Some(version),
        });
        let calls = tool_calls(&case, answer);
        let result = Json::object([
            ("role", Json::of(&"assistant")),
            ("content", last_reply.content.clone()),
        ]);
        imported.cases += 1;
        imported.tool_calls += calls.len() as u64;
        let case = Exchange {
            handled_by: Some(ASSISTANT.into()),
            result: Some(result),
            ..Exchange::new(case)
        };
        [case]
            .into_iter()
            .chain(calls)
            .try_for_each(|exchange| out.write(Line::Message(Box::new(exchange))))?;
    }
    Ok(())
}

fn system_prompt(turns: &[Turn]) -> Json {
    match turns {
        [] => Json::default(),
        [only] => only.content.clone(),
        several => Json::of(&several.iter().map(|turn| &turn.content).collect::<Vec<_>>()),
    }
}

fn tool_calls(case: &Message, answer: &[Turn]) -> Vec<Exchange> {
    let mut exchanges = Vec::new();
    for (at, turn) in answer.iter().enumerate().filter(|(_, turn)| turn.role == Role::Assistant) {
        // Call ids are reused, so a result is looked for only up to the assistant's next message.
        let following = answer[at + 1..].iter().take_while(|turn| turn.role != Role::Assistant);
        let mut results: Vec<&Turn> =
            following.filter(|turn| matches!(turn.role, Role::Tool | Role::Function)).collect();
        let calls = turn.tool_calls.iter().flatten().map(|call| (call.id.as_ref(), &call.function));
        for (id, function) in
            calls.chain(turn.function_call.iter().map(|function| (None, function)))
        {
            let place = results.iter().position(|result| {
                result.tool_call_id.is_none() || result.tool_call_id.as_ref() == id
            });
            let result = place.map(|place| results.remove(place).content.clone());
            // Arguments are JSON inside a string, unless the model wrote something else there.
            let arguments = function.arguments.parse::<String>().and_then(|text| text.parse());
            let mut call = Message::to(
                &function.name,
                arguments.unwrap_or_else(|_| function.arguments.clone()),
            )
            .with_id(format!("{}/call-{}", case.id, exchanges.len() + 1))
            .with_kind(kind::TOOL_CALL);
            (call.source, call.parent_id, call.trace_id) =
                (Some(ASSISTANT.into()), Some(case.id.clone()), case.trace_id.clone());
            let handled_by = result.as_ref().map(|_| function.name.clone());
            exchanges.push(Exchange { handled_by, result, ..Exchange::new(call) });
        }
    }
    exchanges
}
