//! The connection to NATS.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions};

use super::private_nats::PrivateNats;
use crate::config::Hub;
use crate::home::expand;
use crate::random::secret;

/// An event has up to 4 MiB, and a session's record holds the prompts of its waiting turns.
pub const MAX_PAYLOAD: usize = 8_000_000;
const PING_INTERVAL: Duration = Duration::from_secs(2);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub async fn connect(config: &Hub, state: &Path) -> anyhow::Result<(Client, Option<PrivateNats>)> {
    let mut options = ConnectOptions::new()
        .name("cavvy hub")
        .ping_interval(PING_INTERVAL)
        .reconnect_delay_callback(|attempts| RECONNECT_PAUSE * attempts.min(10) as u32);
    let (mut urls, mut private) = (config.nats.clone(), None);
    if urls.is_empty() {
        let token = blake3::Hash::from_bytes(secret()).to_string();
        let (server, port) = PrivateNats::start(config, state.join("nats"), token.clone()).await?;
        private = Some(server);
        (urls, options) = (vec![format!("127.0.0.1:{port}")], options.token(token));
    } else {
        options = with_credentials(options, config)?;
    }
    let client = options.connect(&urls).await.map_err(explain)?;
    let info = client.server_info();
    ensure!(info.jetstream, "NATS has JetStream off; add a `jetstream` block to its configuration");
    ensure!(
        info.max_payload >= MAX_PAYLOAD,
        "NATS takes messages of only {} bytes; set `max_payload: 8MB` on each of its servers",
        info.max_payload
    );
    Ok((client, private))
}

fn explain(error: ConnectError) -> anyhow::Error {
    let keys = match error.kind() {
        ConnectErrorKind::AuthorizationViolation | ConnectErrorKind::Authentication => {
            "`nats_user` and `nats_password_file`"
        }
        // A refused certificate comes as an error of I/O.
        _ => "`nats`, and for TLS `nats_ca`, `nats_cert` and `nats_key`,",
    };
    let cause = anyhow::Error::from(error).root_cause().to_string();
    anyhow!("cannot connect to NATS: {cause}; check {keys} under [hub]")
}

/// The client would report a missing file without its name.
fn readable(file: &Path) -> anyhow::Result<PathBuf> {
    let file = expand(file);
    std::fs::File::open(&file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(file)
}

fn with_credentials(mut options: ConnectOptions, config: &Hub) -> anyhow::Result<ConnectOptions> {
    ensure!(
        !config.nats.iter().any(|url| url.contains('@')),
        "a NATS URL cannot hold a password; use `nats_user` and `nats_password_file` under [hub]"
    );
    match (&config.nats_user, config.nats_password_file.as_deref().map(expand)) {
        (Some(user), Some(file)) => {
            let text = cavvy_proto::text::read(&file)
                .with_context(|| format!("cannot read {}", file.display()))?;
            options = options.user_and_password(user.clone(), text.trim().into());
        }
        (None, None) => {}
        _ => bail!("give both `nats_user` and `nats_password_file` under [hub], or neither"),
    }
    match (&config.nats_cert, &config.nats_key) {
        (Some(cert), Some(key)) => {
            options =
                options.add_client_certificate(readable(cert)?, readable(key)?).require_tls(true);
        }
        (None, None) => {}
        _ => bail!("give both `nats_cert` and `nats_key` under [hub], or neither"),
    }
    Ok(match &config.nats_ca {
        Some(ca) => options.add_root_certificates(readable(ca)?).require_tls(true),
        None => options,
    })
}
