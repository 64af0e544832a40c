//! From an answer or an error to a response.

use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use super::routes::Action;
use crate::message::{Error, Json, Refusal, Result};

pub(super) fn answer(action: Action, body: impl Into<Body>) -> Response {
    unsniffed(([(header::CONTENT_TYPE, action.media())], body.into()))
}

pub(super) fn ok(value: &impl Serialize) -> Result<Response> {
    let text = serde_json::to_string(value)
        .map_err(|error| Error::io("write the answer", error.into()))?;
    Ok(json_response(StatusCode::OK, text + "\n"))
}

pub(super) fn json_response(status: StatusCode, text: impl Into<Body>) -> Response {
    unsniffed((status, [(header::CONTENT_TYPE, "application/json")], text.into()))
}

/// Users' text stays text: no browser may take it for a page.
pub(super) fn unsniffed(response: impl IntoResponse) -> Response {
    ([(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")], response)
        .into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Timeout(_) => StatusCode::REQUEST_TIMEOUT,
            Self::Conflict(_)
            | Self::LeaseLost
            | Self::StaleContext { .. }
            | Self::Deadlock { .. } => StatusCode::CONFLICT,
            Self::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Failed(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::Busy { .. } => StatusCode::TOO_MANY_REQUESTS,
            Self::Closed | Self::Stopped(_) | Self::OutcomeUnknown(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let refusal = Refusal { details: None, ..Refusal::from(&self) };
        let mut response = json_response(status, format!("{{\"error\":{}}}\n", Json::of(&refusal)));
        response.headers_mut().extend(match self {
            Self::Busy { retry_after, .. } => {
                Some((header::RETRY_AFTER, (retry_after.as_secs_f64().ceil() as u64).into()))
            }
            Self::Unauthorized => {
                Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")))
            }
            _ => None,
        });
        response
    }
}
