//! Who sent a request: its token, its origin, and signing in.

use axum::extract::{FromRequestParts, State};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::Response;

use super::http::{App, query};
use super::response::ok;
use crate::bus::Bus;
use crate::message::{Error, Result};

/// The bus as whoever sent the request. No route that takes this can be reached without a token.
pub(super) struct Caller(pub Bus);

impl FromRequestParts<App> for Caller {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        require_own_origin(parts)?;
        let credentials =
            header_text(parts, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let (_, secret) = credentials
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or(Error::Unauthorized)?;
        let bus = app.bus.authenticated(secret.trim()).await?;
        match query(parts)?.into_iter().find(|(name, _)| name == "namespace") {
            Some((_, namespace)) => bus.namespace(&namespace).map(Self),
            None => Ok(Self(bus)),
        }
    }
}

fn header_text(parts: &Parts, name: header::HeaderName) -> Option<&str> {
    parts.headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Browsers say which page is calling. No other site's may, even one that has come by a token.
fn require_own_origin(parts: &Parts) -> Result<()> {
    match header_text(parts, header::ORIGIN)
        .map(|origin| origin.split_once("://").map(|(_, host)| host))
    {
        Some(host) if host != header_text(parts, header::HOST) => {
            Err(Error::Forbidden("pages from other origins may not use this API".into()))
        }
        _ => Ok(()),
    }
}

pub(super) async fn sign_in(State(app): State<App>, parts: Parts) -> Result<Response> {
    require_own_origin(&parts)?;
    let (_, code) =
        query(&parts)?.into_iter().find(|(name, _)| name == "code").ok_or(Error::Unauthorized)?;
    ok(&app.bus.sign_in(&code).await?)
}
