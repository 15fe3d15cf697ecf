//! Keeps other sites' pages from using a listener through a visitor's browser.

use hyper::Request;
use hyper::header::{HOST, ORIGIN};
use hyper::http::uri::Authority;

use crate::request::{Reason, Refusal};

/// Without TLS, only the name in `Host` shows that a site has made its own name lead to loopback.
/// The port is free, so that a tunnel can have another.
pub fn check<T>(request: &Request<T>, has_tls: bool) -> Result<(), Refusal> {
    let header = |name: &str| request.headers().get(name).map(|it| it.as_bytes());
    let host = request.uri().authority().cloned();
    let host = host.or_else(|| Authority::try_from(header(HOST.as_str())?).ok());
    let is_loopback = |host: &Authority| ["127.0.0.1", "localhost", "[::1]"].contains(&host.host());
    if !has_tls && !host.as_ref().is_some_and(is_loopback) {
        let message =
            "the console answers only as 127.0.0.1 or localhost; open it with `cavvy web`";
        return Err(Refusal::new(Reason::Denied, message));
    }
    let Some(origin) = header(ORIGIN.as_str()) else { return Ok(()) };
    let own = host.map(|host| format!("{}://{host}", if has_tls { "https" } else { "http" }));
    // Only a browser sets the second, and it holds behind a proxy that changes `Host`.
    if own.is_some_and(|own| own.as_bytes().eq_ignore_ascii_case(origin))
        || (has_tls && header("sec-fetch-site") == Some(b"same-origin"))
    {
        return Ok(());
    }
    let message = "a page from another origin may not call cavvy; serve both through one proxy";
    Err(Refusal::new(Reason::Denied, message))
}

/// The socket trusts whoever connects, and a browser can get there through a tunnel.
pub fn refuse_any<T>(request: &Request<T>) -> Result<(), Refusal> {
    if request.headers().contains_key(ORIGIN) {
        return Err(Refusal::new(
            Reason::Denied,
            "no web page may call the socket; use `cavvy web`",
        ));
    }
    Ok(())
}
