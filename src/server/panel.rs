//! The web panel's files. They hold no data, and so need no token.

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::http::App;
use super::response::unsniffed;

/// Nothing is loaded from elsewhere, no text can become markup, and no other page may frame this one.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! files {
    ($($media:literal: $($name:literal)+;)*) => {
        [$($((concat!("/panel/", $name), $media, include_str!(concat!("../../tools/panel/", $name))),)+)*]
    };
}

pub(super) fn with_files(router: Router<App>) -> Router<App> {
    let page = ("/", "text/html; charset=utf-8", include_str!("../../tools/panel/index.html"));
    let parts = files! {
        "text/css; charset=utf-8": "panel.css";
        "image/svg+xml": "icon.svg";
        "text/javascript; charset=utf-8": "agents.js" "api.js" "dead.js" "dom.js" "graph.js" "main.js"
            "message.js" "messages.js" "overview.js" "parts.js" "scopes.js" "trace.js";
    };
    parts.into_iter().chain([page]).fold(router, |router, (path, media, text)| {
        let headers = [
            (header::CONTENT_TYPE, media),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::REFERRER_POLICY, "no-referrer"),
        ];
        router.route(path, get(async move || unsniffed((headers, text))))
    })
}
