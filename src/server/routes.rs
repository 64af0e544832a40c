//! The HTTP API as a table. The router and the OpenAPI document are both made from it.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use crate::message::{
    AgentProfile, Attachment, Context, Counted, DeadLetter, Happening, Json, Page, Published,
    Receipt, Report, Scope, Stats, Status, Streamed, Token, Trace,
};

pub(super) struct Route {
    pub method: &'static str,
    /// Its parameters are named as the fields that they fill.
    pub path: &'static str,
    pub action: Action,
    pub input: Input,
    pub output: fn(&mut SchemaGenerator) -> Schema,
    pub summary: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    /// The [`Command`](crate::Command) of this name.
    Command(&'static str),
    Show,
    PutArtifact,
    GetArtifact,
    CreateToken,
    Erase,
    Events,
    Say,
    Corpus,
    Metrics,
}

impl Action {
    /// The media type of its answer.
    pub fn media(self) -> &'static str {
        match self {
            Self::GetArtifact => "application/octet-stream",
            Self::Events => "text/event-stream",
            Self::Corpus => "application/jsonl",
            Self::Metrics => super::metrics::MEDIA_TYPE,
            _ => "application/json",
        }
    }
}

/// Where the fields come from that the path does not give.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Input {
    Query,
    Body,
    /// The body is this one field, and the query has any others.
    BodyAs(&'static str),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Show {
    pub id: String,
    /// Waits up to this many seconds for the message to end.
    #[schemars(range(min = 0))]
    pub wait: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PutArtifact {
    pub name: String,
    /// The capabilities and roles that may read it, parted by commas.
    pub access_scope: Option<String>,
    pub scope_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct GetArtifact {
    pub name: String,
    /// The content that a message pinned.
    pub version: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Events {
    /// The cursor to go on from, as the `Last-Event-ID` header also gives it. 0 is the oldest.
    pub after: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Say {
    pub scope_id: String,
    pub text: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Corpus {
    pub id: String,
}

fn of<T: JsonSchema>(generator: &mut SchemaGenerator) -> Schema {
    generator.subschema_for::<T>()
}

macro_rules! routes {
    ($($method:literal $path:literal $action:expr, $input:expr, $output:ty, $summary:literal;)*) => {
        pub(super) const ROUTES: &[Route] = {
            use Action::*;
            use Input::*;
            &[$(Route { method: $method, path: $path, action: $action, input: $input, output: of::<$output>, summary: $summary }),*]
        };
    };
}

routes! {
    "post" "/v1/messages" Command("publish"), BodyAs("message"), Receipt, "Publish a message";
    "get" "/v1/messages" Command("list"), Query, Page, "List messages, a page at a time";
    "post" "/v1/batches" Command("publish_all"), BodyAs("messages"), Published, "Publish messages in order, up to the first that is refused";
    "post" "/v1/requests" Command("request"), BodyAs("message"), Json, "Publish a message and wait for its result";
    "get" "/v1/messages/{id}" Show, Query, Report, "Show a message, its attempts and its result";
    "get" "/v1/messages/{id}/outcome" Command("outcome"), Query, Json, "Wait for a message's result";
    "post" "/v1/messages/{id}/cancel" Command("cancel"), Query, u64, "Cancel a message and its descendants";
    "post" "/v1/messages/{id}/signals/{name}" Command("signal"), BodyAs("payload"), (), "Send a signal that a message's handler waits for, or will";
    "get" "/v1/messages/{id}/text" Command("watch"), Query, Streamed, "Wait for the text that a message's handler streams";
    "post" "/v1/search" Command("find"), Body, Page, "List the messages that pass a filter, a page at a time";
    "post" "/v1/count" Command("count"), Body, Counted, "Count the messages that pass a filter, a part at a time";
    "get" "/v1/traces/{id}" Command("trace"), Query, Trace, "Show a task as a tree, with where its time went";
    "get" "/v1/traces/{id}/corpus" Corpus, Query, (), "Record a trace as a corpus, with credentials masked";
    "post" "/v1/traces/{trace_id}/cancel" Command("cancel_trace"), Query, u64, "Cancel a trace";
    "get" "/v1/dead/{id}" Command("dead_letter"), Query, DeadLetter, "Show a dead letter";
    "post" "/v1/dead/{id}/redrive" Command("redrive"), Query, (), "Queue a dead letter again";
    "delete" "/v1/dead/{id}" Command("discard"), Query, (), "End a dead letter as cancelled";
    "post" "/v1/leases/{lease}/ack" Command("ack"), Body, (), "Note how far an attempt has come";
    "post" "/v1/leases/{lease}/extend" Command("extend"), Body, (), "Extend a lease, and note progress";
    "post" "/v1/leases/{lease}/complete" Command("complete"), Body, (), "Complete an attempt";
    "post" "/v1/leases/{lease}/fail" Command("fail"), Body, (), "Fail an attempt";
    "get" "/v1/leases/{lease}/context" Command("context"), Query, Option<Context>, "Read the snapshot that a message pinned";
    "get" "/v1/contexts/{conversation_id}" Command("read_context"), Query, Context, "Read a conversation's state";
    "post" "/v1/contexts/{conversation_id}" Command("write_context"), Body, u64, "Write a conversation's next version";
    "put" "/v1/contexts/{conversation_id}/access" Command("restrict_context"), Body, (), "Set a conversation's access list";
    "put" "/v1/artifacts/{name}" PutArtifact, Query, Attachment, "Store the request's body as an artifact";
    "get" "/v1/artifacts/{name}" GetArtifact, Query, (), "Fetch an artifact's content";
    "delete" "/v1/artifacts/{name}" Command("delete_artifact"), Query, (), "Free an artifact's name";
    "get" "/v1/scopes" Command("scopes"), Query, Vec<Scope>, "List open scopes";
    "put" "/v1/scopes/{scope_id}" Command("open_scope"), Body, (), "Open a scope";
    "delete" "/v1/scopes/{scope_id}" Command("close_scope"), Query, u64, "Close a scope";
    "get" "/v1/scopes/{scope_id}/messages" Command("scope_messages"), Query, Page, "List a scope's messages, a page at a time";
    "post" "/v1/scopes/{scope_id}/messages" Say, Body, Receipt, "Put a human's message into a scope";
    "put" "/v1/scopes/{scope_id}/members/{agent_id}" Command("join_scope"), Query, (), "Add an agent to a scope";
    "delete" "/v1/scopes/{scope_id}/members/{agent_id}" Command("leave_scope"), Query, (), "Take an agent out of a scope";
    "get" "/v1/agents" Command("agents"), Query, Vec<AgentProfile>, "Ask who offers what";
    "post" "/v1/control" Command("control"), Body, Option<u64>, "Pause, resume, step, drain or terminate";
    "get" "/v1/status" Command("status"), Query, Status, "Count the messages in each state, and say what is wrong";
    "get" "/v1/stats" Command("stats"), Query, Stats, "Show how agents and targets have done since the bus opened";
    "get" "/metrics" Metrics, Query, (), "The status and statistics, for Prometheus";
    "get" "/v1/events" Events, Query, Happening, "Follow what happens, as server-sent events";
    "get" "/v1/settings" Command("settings"), Query, Json, "Show the limits that the bus runs with";
    "post" "/v1/tokens" CreateToken, Body, Token, "Make a token";
    "get" "/v1/tokens" Command("tokens"), Query, Vec<Token>, "List tokens";
    "delete" "/v1/tokens/{id}" Command("revoke_token"), Query, (), "Revoke a token, and end its sessions";
    "post" "/v1/erase" Erase, Body, u64, "Remove a conversation's, trace's or tag's content from the disk";
    "post" "/v1/verify" Command("verify"), Query, Json, "Check every record in the log";
}
