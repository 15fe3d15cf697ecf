//! Carries the bytes of a CONNECT request, once the first of them agree with its host.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use crate::connector::Connector;
use crate::host::Target;
use crate::preface::TunnelPreface;

/// How long a preface may take from its first byte.
const PREFACE_LIMIT: Duration = Duration::from_secs(60);
/// A partial preface is parsed anew each time, so bytes that trickle in are gathered.
const GATHER: Duration = Duration::from_millis(5);
const LONGEST_GATHER: Duration = Duration::from_millis(500);
const CHUNK: usize = 16 << 10;

/// A connection that carries bytes in both directions.
pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) async fn carry(
    connector: &Connector,
    target: &Target,
    client: impl Stream,
    server: impl Stream,
) -> io::Result<()> {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let out = async {
        let preface = checked_preface(connector, target, &mut from_client).await?;
        copy_and_shut(preface.as_slice().chain(from_client), &mut to_server).await
    };
    // In some protocols the server speaks first, so this direction does not wait for the other.
    tokio::try_join!(out, copy_and_shut(&mut from_server, &mut to_client)).map(drop)
}

async fn copy_and_shut(
    from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(CHUNK, from), to).await?;
    to.shutdown().await
}

async fn checked_preface(
    connector: &Connector,
    target: &Target,
    client: &mut (impl AsyncRead + Unpin),
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(CHUNK);
    if client.read_buf(&mut bytes).await? == 0 {
        return Ok(bytes);
    }
    let whole = async {
        // All the bytes are parsed each time, so those that trickle in get ever fewer tries.
        let mut gather = GATHER;
        loop {
            match TunnelPreface::read(&bytes) {
                TunnelPreface::Partial => {
                    sleep(gather).await;
                    gather = LONGEST_GATHER.min(gather * 2);
                }
                TunnelPreface::Names(names) => return Ok::<_, io::Error>(Some(names)),
                TunnelPreface::Unreadable => return Ok(None),
            }
            if client.read_buf(&mut bytes).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    };
    let Some(names) = timeout(PREFACE_LIMIT, whole).await?? else {
        let reason = format!("a connection to {target} began with TLS or HTTP that is not valid");
        return Err(io::Error::other(connector.refuse(target, reason).await.reason));
    };
    for name in names {
        connector
            .check_name(target, name)
            .await
            .map_err(|denial| io::Error::other(denial.reason))?;
    }
    Ok(bytes)
}
