//! The OpenAPI document, generated from the route table and the types themselves.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value, json};

use super::routes::{self, Action, Input, ROUTES, Route};
use crate::bus::Erasure;
use crate::message::{
    Attachment, Command, Data, Grant, Json, LeaseId, NamedStates, Refusal, State, Target,
    TargetKind, Token,
};

const SCHEMAS: &str = "#/components/schemas/";

pub(super) struct Document {
    pub json: Value,
    /// For each route, the query's fields that are numbers.
    pub numeric: Vec<Vec<String>>,
}

pub(super) fn document() -> Document {
    let mut generator = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into())
        .into_generator();
    let (commands, error) =
        (Command::json_schema(&mut generator).to_value(), generator.subschema_for::<Refusal>());
    let (mut paths, mut numeric) = (Map::new(), Vec::new());
    for route in ROUTES {
        let fields = fields(route, &commands, &mut generator);
        let mut operation = operation(route, fields, &mut generator);
        operation["responses"]["default"] = content(
            "An error",
            "application/json",
            json!({"type": "object", "properties": {"error": error}}),
        );
        let parameters = operation["parameters"].as_array().into_iter().flatten();
        let is_numeric = |parameter: &&Value| {
            ["integer", "number", "/Seq"]
                .iter()
                .any(|word| parameter["schema"].to_string().contains(&format!("{word}\"")))
        };
        numeric.push(
            parameters
                .filter(is_numeric)
                .filter_map(|parameter| Some(parameter["name"].as_str()?.to_owned()))
                .collect(),
        );
        paths.entry(route.path).or_insert(json!({}))[route.method] = operation;
    }
    let open = json!({"get": {"summary": "Say whether the bus is serving", "security": [], "responses": {"200": {"description": "It is"}, "503": {"description": "It has stopped"}}}});
    let session = json!({"get": {"summary": "The session protocol, over a WebSocket", "responses": {"101": {"description": "Switching protocols"}, "default": {"description": "An error"}}}});
    let code =
        json!({"name": "code", "in": "query", "required": true, "schema": {"type": "string"}});
    let sign_in = json!({"post": {"summary": "Trade a sign-in link's code for an admin's token, once", "security": [], "parameters": [code], "responses": {"200": content("Done", "application/json", generator.subschema_for::<Token>().to_value()), "default": {"description": "An error"}}}});
    paths.extend([
        ("/healthz".into(), open),
        ("/v1/sign-in".into(), sign_in),
        ("/v1/session".into(), session),
    ]);
    let json = json!({
        "openapi": "3.1.0",
        "info": {"title": "tapebus", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": generator.take_definitions(true), "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    });
    Document { json, numeric }
}

/// The schema of the object that a route's path, query and body make up together.
fn fields(route: &Route, commands: &Value, generator: &mut SchemaGenerator) -> Value {
    let schema = match route.action {
        Action::Command(op) => {
            let mut variants = commands["oneOf"].as_array().into_iter().flatten();
            let own = variants
                .find_map(|variant| variant["properties"].get(op))
                .expect("each route names a command");
            let shared = own["$ref"].as_str().and_then(|reference| {
                generator.definitions().get(reference.strip_prefix(SCHEMAS)?)
            });
            return shared.unwrap_or(own).clone();
        }
        Action::Show => routes::Show::json_schema(generator),
        Action::PutArtifact => routes::PutArtifact::json_schema(generator),
        Action::GetArtifact => routes::GetArtifact::json_schema(generator),
        Action::Events => routes::Events::json_schema(generator),
        Action::Say => routes::Say::json_schema(generator),
        Action::Corpus => routes::Corpus::json_schema(generator),
        Action::Metrics => json_schema!({"properties": {}}),
        Action::CreateToken => Grant::json_schema(generator),
        Action::Erase => Erasure::json_schema(generator),
    };
    schema.to_value()
}

fn operation(route: &Route, mut fields: Value, generator: &mut SchemaGenerator) -> Value {
    let mut parameters = vec![
        json!({"name": "namespace", "in": "query", "description": "Another namespace, for an admin", "schema": {"type": "string"}}),
    ];
    let mut body = (route.action == Action::PutArtifact).then(|| {
        content(
            "The content",
            "application/octet-stream",
            json!({"type": "string", "format": "binary"}),
        )
    });
    let properties = fields["properties"].as_object().cloned().unwrap_or_default();
    for (name, schema) in properties {
        match route.input {
            _ if route.path.contains(&format!("{{{name}}}")) => {
                parameters.push(json!({"name": name, "in": "path", "required": true, "schema": {"type": "string", "minLength": 1}}));
            }
            Input::Body => continue,
            Input::BodyAs(field) if field == name => {
                body = Some(content(field, "application/json", schema))
            }
            _ => parameters.push(json!({"name": name, "in": "query", "schema": schema})),
        }
        fields["properties"].as_object_mut().map(|properties| properties.remove(&name));
        fields
            .get_mut("required")
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|required| required.retain(|field| *field != name));
    }
    let media = route.action.media();
    let is_json = media == "application/json" || route.action == Action::Events;
    let output = if is_json { (route.output)(generator).to_value() } else { json!({}) };
    let mut operation = json!({"summary": route.summary, "parameters": parameters, "responses": {"200": content("Done", media, output)}});
    if let Some(body) = body.or_else(|| {
        (route.input == Input::Body).then(|| content("The fields", "application/json", fields))
    }) {
        operation["requestBody"] = body;
    }
    operation
}

fn content(description: &str, media: &str, schema: Value) -> Value {
    json!({"description": description, "content": {media: {"schema": schema}}})
}

/// For the types that write their own JSON.
macro_rules! schema {
    ($name:ident, |$generator:pat_param| $schema:tt) => {
        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema($generator: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

schema!(Json, |_| {"description": "Any JSON"});
schema!(LeaseId, |_| {"type": "string", "description": "A lease, as a delivery gives it"});
schema!(Data, |_| {"type": "string", "contentEncoding": "base64"});
schema!(NamedStates, |generator| {
    "anyOf": [generator.subschema_for::<State>(), {"type": "string", "const": NamedStates::IN_FLIGHT}]
});
schema!(Attachment, |_| {
    "type": ["string", "object"],
    "description": "store://artifacts/NAME, or that as `ref` with the version and size that were pinned",
    "properties": {"ref": {"type": "string"}, "version": {"type": "string"}, "bytes": {"type": "integer", "minimum": 0}},
    "required": ["ref"],
    "additionalProperties": false
});
schema!(Target, |generator| {
    "type": ["object", "array"],
    "description": "Who should receive a message, or a list of those",
    "properties": {
        "type": generator.subschema_for::<TargetKind>(),
        "name": {"type": "string"},
        "labels": {"type": "object", "additionalProperties": {"type": "string"}},
        "namespace": {"type": "string"}
    },
    "required": ["type", "name"],
    "additionalProperties": false,
    "items": {"type": "object", "properties": {"type": generator.subschema_for::<TargetKind>(), "name": {"type": "string"}}, "required": ["type", "name"]}
});
