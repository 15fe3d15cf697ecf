//! Serves the console's files, which are built from `daemon/web`.

use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use hyper::{Request, Response, StatusCode};
use tonic::body::Body;

macro_rules! files {
    ($($name:literal: $kind:literal,)*) => {
        &[$(($name, $kind, include_bytes!(concat!("../../../web/dist/", $name))),)*]
    };
}

const FILES: &[(&str, &str, &[u8])] = files! {
    "index.html": "text/html; charset=utf-8",
    "app.js": "text/javascript; charset=utf-8",
    "highlight.js": "text/javascript; charset=utf-8",
    "app.css": "text/css; charset=utf-8",
    "icon.svg": "image/svg+xml",
    "licenses.txt": "text/plain; charset=utf-8",
};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; worker-src 'none'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-cache"),
];

fn find(path: &str) -> Option<&'static (&'static str, &'static str, &'static [u8])> {
    let name = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    FILES.iter().find(|file| file.0 == name)
}

pub fn exists(path: &str) -> bool {
    find(path).is_some()
}

pub fn serve<T>(request: &Request<T>) -> Option<Response<Body>> {
    let &(_, kind, content) = find(request.uri().path())?;
    let tag = format!("\"{}\"", blake3::hash(content));
    let is_cached = request.headers().get(IF_NONE_MATCH).is_some_and(|known| *known == tag);
    let head = Response::builder().header(CONTENT_TYPE, kind).header(ETAG, tag);
    let head = HEADERS.iter().fold(head, |head, (name, value)| head.header(*name, *value));
    let response = if is_cached {
        head.status(StatusCode::NOT_MODIFIED).body(Body::empty())
    } else {
        head.body(Body::new(Full::new(bytes::Bytes::from_static(content))))
    };
    response.ok()
}
