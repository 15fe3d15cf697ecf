//! A blocking HTTP client for servers on loopback.

use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// Posts JSON on a new connection and reads the whole response.
pub fn post(address: SocketAddr, path: &str, body: &Value) -> Result<Response<String>> {
    post_with(address, path, &[], body)
}

/// As [`post`], with further headers.
pub fn post_with(
    address: SocketAddr,
    path: &str,
    headers: &[(&str, &str)],
    body: &Value,
) -> Result<Response<String>> {
    crate::block_on(async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = (headers.iter())
            .fold(Request::post(path), |request, (name, value)| request.header(*name, *value))
            .header("host", address.to_string())
            .header("content-type", "application/json")
            .body(Full::new(Bytes::from(body.to_string())))?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await;
        let bytes = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
        Ok(Response::from_parts(head, String::from_utf8(bytes.to_vec())?))
    })
}
