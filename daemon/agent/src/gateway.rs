//! HTTP to the gateway, with no retries and no time limits: those are the gateway's, and it may
//! hold a request for as long as a person takes to decide.

use bytes::Bytes;
use cavvy_wire::sse::Splitter;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

/// The limit on a body that is not a stream.
const MAX_MESSAGE: usize = 32 << 20;

/// The gateway's response, whose body is still to be read.
pub struct Response {
    pub status: StatusCode,
    pub is_stream: bool,
    body: Incoming,
    events: Splitter,
}

pub async fn post(
    gateway: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: &Value,
) -> Result<Response, String> {
    let address = gateway.trim_start_matches("http://");
    let request = Request::post(path)
        .header(HOST, address)
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
        .header(USER_AGENT, format!("cavvy/{}", crate::VERSION));
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let request = request.body(Full::new(Bytes::from(body.to_string()))).map_err(lost)?;

    // A connection on loopback costs next to nothing, and one that is kept could go stale.
    let stream = TcpStream::connect(address).await.map_err(lost)?;
    stream.set_nodelay(true).map_err(lost)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(lost)?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await.map_err(lost)?.into_parts();
    let kind = head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes()).unwrap_or_default();
    let is_stream = kind.starts_with(b"text/event-stream");
    Ok(Response { status: head.status, is_stream, body, events: Splitter::default() })
}

impl Response {
    pub async fn text(self) -> Result<String, String> {
        let body = Limited::new(self.body, MAX_MESSAGE).collect().await.map_err(lost)?;
        Ok(String::from_utf8_lossy(&body.to_bytes()).into_owned())
    }

    /// The data of the stream's next event, or nothing at its end.
    pub async fn event(&mut self) -> Result<Option<String>, String> {
        loop {
            while let Some(frame) = self.events.frame().map_err(|error| error.to_string())? {
                if let Some(data) = frame.data() {
                    return Ok(Some(String::from_utf8_lossy(&data).trim().into()));
                }
            }
            let Some(piece) = self.body.frame().await else { return Ok(None) };
            self.events.push(piece.map_err(lost)?.data_ref().map_or(&[], |bytes| bytes));
        }
    }
}

fn lost(error: impl std::fmt::Display) -> String {
    format!("the connection to the gateway failed: {error}")
}
