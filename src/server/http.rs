//! Routes a request, reads it and carries it out on the bus.

use std::io::{self, Seek};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, Query, RawPathParams, Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use axum::response::sse::{self, Sse};
use axum::routing::{MethodFilter, get, on, post};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::sync::CancellationToken;

use super::caller::{Caller, sign_in};
use super::response::{answer, json_response, ok, unsniffed};
use super::routes::{self, Action, Input, ROUTES, Route};
use crate::bus::Bus;
use crate::corpus;
use crate::message::{Artifact, Attachment, Command, Error, Filter, Json, Result, from_json};

type Fields = Vec<(String, Json)>;

#[derive(Clone)]
pub(super) struct App {
    pub bus: Bus,
    pub serving: CancellationToken,
    /// Memory for request bodies, in bytes, shared by all connections.
    body_room: Arc<Semaphore>,
}

pub(super) fn router(bus: Bus, serving: CancellationToken) -> Router {
    let (document, settings) = (super::openapi::document(), bus.settings());
    let body_room = Arc::new(Semaphore::new(
        settings.max_session_bytes.max(settings.max_frame_bytes()) as usize,
    ));
    let mut router = Router::new();
    for (route, numeric) in ROUTES.iter().zip(document.numeric) {
        let method = Method::from_bytes(route.method.to_uppercase().as_bytes())
            .ok()
            .and_then(|method| MethodFilter::try_from(method).ok());
        let numeric: Arc<[String]> = numeric.into();
        let handler = async move |State(app): State<App>, Caller(bus): Caller, request: Request| {
            let ended = app.ended(&bus);
            tokio::select! {
                biased;
                response = app.respond(bus, route, &numeric, request) => response,
                why = ended => Err(why),
            }
        };
        // An artifact's name may hold slashes.
        router = router.route(
            &route.path.replace("{name}", "{*name}"),
            on(method.expect("the table has real methods"), handler),
        );
    }
    let document = Bytes::from(document.json.to_string());
    super::panel::with_files(router)
        .route("/v1/session", get(super::socket::upgrade))
        .route("/v1/sign-in", post(sign_in))
        .route("/openapi.json", get(async move || json_response(StatusCode::OK, document)))
        .route(
            "/healthz",
            get(async |State(app): State<App>| {
                app.bus.call(Command::Settings {}).await.map(|_| "ok\n")
            }),
        )
        .fallback(async || Error::NotFound("the route".into()))
        .method_not_allowed_fallback(async || {
            (
                StatusCode::METHOD_NOT_ALLOWED,
                Error::Invalid("the route does not take this method".into()),
            )
        })
        .with_state(App { bus, serving, body_room })
}

pub(super) fn query(parts: &Parts) -> Result<Vec<(String, String)>> {
    Query::try_from_uri(&parts.uri)
        .map(|Query(pairs)| pairs)
        .map_err(|error| Error::Invalid(error.body_text()))
}

impl App {
    /// Resolves once this caller is to be served no longer.
    pub fn ended(&self, bus: &Bus) -> impl Future<Output = Error> + use<> {
        let ended = self.serving.clone().run_until_cancelled_owned(bus.ended());
        async { ended.await.unwrap_or(Error::Closed) }
    }

    async fn respond(
        &self,
        bus: Bus,
        route: &Route,
        numeric: &[String],
        request: Request,
    ) -> Result<Response> {
        let (mut parts, body) = request.into_parts();
        let path = RawPathParams::from_request_parts(&mut parts, &())
            .await
            .map_err(|error| Error::Invalid(error.body_text()))?;
        let mut fields: Fields =
            path.iter().map(|(name, value)| (name.into(), Json::of(&value))).collect();
        for (name, text) in query(&parts)?.into_iter().filter(|(name, _)| name != "namespace") {
            let number = numeric.contains(&name).then(|| text.parse().ok()).flatten();
            fields.push((name, number.unwrap_or_else(|| Json::of(&text))));
        }
        if route.action == Action::PutArtifact {
            return self.put_artifact(&bus, parsed(fields)?, &parts, body).await;
        }
        let _room = match route.input {
            Input::Query => None,
            input => self.read_fields(input, &parts, body, &mut fields).await?,
        };
        match route.action {
            Action::Command(op) => ok(&bus
                .call(self.with_bounded_wait(
                    Command::from_parts(op, &fields).map_err(|error| error.without(op))?,
                ))
                .await?),
            Action::Show => self.show(&bus, parsed(fields)?).await,
            Action::GetArtifact => self.get_artifact(bus, parsed(fields)?).await,
            Action::CreateToken => ok(&bus.create_token(parsed(fields)?).await?),
            Action::Erase => ok(&bus.erase(&parsed(fields)?).await?),
            Action::Events => self.events(bus, parsed(fields)?, &parts).await,
            Action::Say => {
                let routes::Say { scope_id, text } = parsed(fields)?;
                ok(&bus.say(&scope_id, &text).await?)
            }
            Action::Corpus => Ok(answer(route.action, corpus_of(&bus, parsed(fields)?).await?)),
            Action::Metrics => Ok(answer(route.action, super::metrics::scrape(&bus).await?)),
            Action::PutArtifact => unreachable!("it streams its body, above"),
        }
    }

    /// A wait holds a connection, so none may outlast the bus's own `request_timeout`.
    fn with_bounded_wait(&self, mut command: Command) -> Command {
        if let Command::Request { timeout_seconds: Some(wait), .. }
        | Command::Outcome { timeout_seconds: Some(wait), .. } = &mut command
        {
            *wait = wait.min(self.bus.settings().request_timeout.as_secs_f64());
        }
        command
    }

    async fn read_fields(
        &self,
        input: Input,
        parts: &Parts,
        body: Body,
        fields: &mut Fields,
    ) -> Result<Option<OwnedSemaphorePermit>> {
        let limit = self.bus.settings().max_frame_bytes();
        let too_large = |actual| Error::TooLarge {
            what: "the size of the body".into(),
            actual,
            limit,
            setting: "twice max_completion_bytes".into(),
        };
        declared_length(parts)
            .filter(|length| *length > limit)
            .map_or(Ok(()), |length| Err(too_large(length)))?;
        let (mut chunks, mut bytes, mut room) =
            (std::pin::pin!(self.chunks(body)), Vec::new(), None::<OwnedSemaphorePermit>);
        while let Some(chunk) = chunks.try_next().await.map_err(broken_off)? {
            if (bytes.len() + chunk.len()) as u64 > limit {
                return Err(too_large((bytes.len() + chunk.len()) as u64));
            }
            let more = self.body_room.clone().try_acquire_many_owned(chunk.len() as u32);
            let more = more.map_err(|_| Error::Busy {
                what: "the server".into(),
                retry_after: Duration::from_secs(1),
            })?;
            match &mut room {
                Some(room) => room.merge(more),
                None => room = Some(more),
            }
            bytes.extend_from_slice(&chunk);
        }
        let text = str::from_utf8(&bytes)
            .map_err(|error| Error::Invalid(format!("the body is not UTF-8: {error}")))?
            .trim_start_matches('\u{feff}');
        let json: Json = if text.trim().is_empty() { "{}" } else { text }
            .parse()
            .map_err(|error: Error| error.within("the body"))?;
        match input {
            Input::BodyAs(field) => fields.push((field.into(), json)),
            _ => fields.extend(
                json.members()
                    .ok_or_else(|| Error::Invalid("the body: expected an object".into()))?,
            ),
        }
        Ok(room)
    }

    /// A body, which fails if it pauses for too long.
    fn chunks(&self, body: Body) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let patience = self.bus.settings().idle_timeout;
        stream::try_unfold(body.into_data_stream(), move |mut body| async move {
            let chunk =
                tokio::time::timeout(patience, body.try_next()).await?.map_err(io::Error::other)?;
            Ok(chunk.map(|chunk| (chunk, body)))
        })
    }

    async fn show(&self, bus: &Bus, routes::Show { id, wait }: routes::Show) -> Result<Response> {
        if let Some(wait) = wait.filter(|wait| *wait != 0.0) {
            match bus
                .call(self.with_bounded_wait(Command::Outcome {
                    id: id.clone(),
                    timeout_seconds: Some(wait),
                }))
                .await
            {
                Ok(_) | Err(Error::Failed(_) | Error::Timeout(_)) => {}
                Err(error) => return Err(error),
            }
        }
        ok(&bus.show(&id).await?)
    }

    async fn put_artifact(
        &self,
        bus: &Bus,
        request: routes::PutArtifact,
        parts: &Parts,
        body: Body,
    ) -> Result<Response> {
        bus.settings().check_artifact_size(declared_length(parts).unwrap_or(0))?;
        let access_scope = request
            .access_scope
            .iter()
            .flat_map(|names| names.split(','))
            .map(Into::into)
            .collect();
        let artifact = Artifact { name: request.name, access_scope, scope_id: request.scope_id };
        match bus.put_artifact(artifact, StreamReader::new(Box::pin(self.chunks(body)))).await {
            Err(Error::Io { cause, .. }) => Err(broken_off(cause)),
            stored => ok(&stored?),
        }
    }

    async fn get_artifact(&self, bus: Bus, request: routes::GetArtifact) -> Result<Response> {
        let first = bus
            .read_part(Attachment { version: request.version, ..Attachment::new(&request.name) }, 0)
            .await?;
        let (pinned, bytes) = (first.artifact, first.data.0);
        let headers = [
            (header::CONTENT_TYPE, Action::GetArtifact.media().into()),
            (header::CONTENT_LENGTH, pinned.bytes.unwrap_or_default().to_string()),
        ];
        let rest = stream::iter(1..first.parts).then(move |number| {
            let (bus, pinned) = (bus.clone(), pinned.clone());
            async move { bus.read_part(pinned, number).await.map(|part| part.data.0) }
        });
        Ok(unsniffed((headers, Body::from_stream(stream::iter([Ok(bytes)]).chain(rest)))))
    }

    async fn events(&self, bus: Bus, request: routes::Events, parts: &Parts) -> Result<Response> {
        let last_seen =
            parts.headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
        let (after, ended) = (last_seen.or(request.after), self.ended(&bus));
        // A bad cursor is an error now, but a good one with nothing after it must not hold up the headers.
        let head = bus.events(None).await?;
        let first = if after.is_some_and(|after| after != head.cursor) {
            bus.events(after).await?
        } else {
            head
        };
        let later = stream::try_unfold((bus, first.cursor), async |(bus, cursor)| {
            let page = bus.follow(cursor).await?;
            Ok::<_, Error>(Some((stream::iter(page.events).map(Ok), (bus, page.cursor))))
        });
        let events = stream::iter(first.events).map(Ok::<_, Error>).chain(later.try_flatten());
        let events = events.map_ok(|event| {
            sse::Event::default().id(event.cursor.to_string()).data(Json::of(&event).as_str())
        });
        Ok(unsniffed(Sse::new(events.take_until(ended)).keep_alive(sse::KeepAlive::new())))
    }
}

/// It goes by way of a nameless file, as a trace with its artifacts may not fit in memory.
async fn corpus_of(bus: &Bus, request: routes::Corpus) -> Result<Body> {
    let failed = |error| Error::io("write the corpus", error);
    let filter =
        Filter { trace_id: Some(bus.trace(&request.id).await?.trace_id), ..Filter::default() };
    let mut file = tempfile::tempfile().map_err(failed)?;
    let mut writer = corpus::Writer::new(file.try_clone().map_err(failed)?)?;
    corpus::record(bus, &filter, &mut writer).await?;
    writer.finish()?;
    file.rewind().map_err(failed)?;
    Ok(Body::from_stream(ReaderStream::new(tokio::fs::File::from_std(file))))
}

fn parsed<T: DeserializeOwned>(fields: Fields) -> Result<T> {
    from_json(Json::object(fields).as_str())
}

fn declared_length(parts: &Parts) -> Option<u64> {
    parts.headers.get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

fn broken_off(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the body could not be read: {cause}"))
}
