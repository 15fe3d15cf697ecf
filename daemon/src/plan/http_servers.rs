//! Checks the MCP servers over HTTP against the host's ceiling, and fills in their headers.

use std::collections::{BTreeSet, HashMap};

use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};

use crate::config::Loaded;
use crate::gateway::{HttpClients, HttpServer};
use crate::request::{Caller, Options, Reason, Refusal};

/// Refuses a URL whose host no sandbox could be allowed to reach.
pub fn within_ceiling(config: &Loaded, url: &str) -> Result<Url, Refusal> {
    let url = Url::parse(url).map_err(Refusal::invalid)?;
    let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default());
    let allow_hosts = vec![format!("{host}:{}", port.unwrap_or_default())];
    config.host.network(&Options { allow_hosts, ..Options::default() })?;
    Ok(url)
}

/// A variable is the caller's, or else the daemon's. No refusal quotes a value. It may block.
pub fn of(
    config: &Loaded,
    caller: &Caller,
    clients: &HttpClients,
) -> Result<Vec<HttpServer>, Refusal> {
    let mut servers = Vec::new();
    for (name, server) in config.mcp_servers() {
        let Some(url) = &server.url else { continue };
        let named = |refusal: Refusal| Refusal {
            message: format!("cannot use the MCP server {name}: {refusal}"),
            ..refusal
        };
        let url = within_ceiling(config, url).map_err(named)?;
        let (mut headers, mut variables, mut missing) =
            (HashMap::new(), Vec::new(), BTreeSet::new());
        for (header, template) in &server.headers {
            let value = expand(template, |variable| {
                let value = caller.env.get(variable).cloned().or(std::env::var(variable).ok());
                let value = value.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
                missing.extend(value.is_none().then(|| variable.to_owned()));
                variables.extend(value.clone());
                value.unwrap_or_default()
            });
            let parsed = header.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok());
            let wrong =
                || named(Refusal::invalid(format!("its header {header} has a control character")));
            let (header, mut value) = parsed.ok_or_else(wrong)?;
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        if !missing.is_empty() {
            let missing = Vec::from_iter(missing);
            let message = format!(
                "its headers need {}; export it, or correct [mcp_servers.{name}]",
                missing.join(", ")
            );
            let mut refusal = Refusal::new(Reason::MissingVariable, message);
            refusal.metadata.insert("variables".into(), missing.join(","));
            return Err(named(refusal));
        }
        let client = clients.for_url(&url).map_err(Refusal::invalid)?;
        servers.push(HttpServer { name: name.into(), url, headers, variables, client });
    }
    Ok(servers)
}

/// Replaces each `${NAME}`.
fn expand(mut template: &str, mut value: impl FnMut(&str) -> String) -> String {
    let mut text = String::new();
    while let Some((before, rest)) = template.split_once("${")
        && let Some((name, rest)) = rest.split_once('}')
    {
        text.extend([before, &value(name)]);
        template = rest;
    }
    text + template
}
