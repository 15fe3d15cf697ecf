//! The proxy that the daemon itself has to go through, if there is one.

use std::sync::Arc;

use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::Matcher;
use serde::Deserialize;

use crate::host::Target;

/// The proxy that the daemon itself uses, from the `[network]` table. Without a `proxy` there, the
/// daemon's own variables decide.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Table")]
pub struct Upstream(Arc<Matcher>);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Table {
    proxy: Option<ProxyUrl>,
    no_proxy: Option<Vec<String>>,
}

/// Empty for no proxy.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct ProxyUrl(String);

/// How to reach a target's proxy.
pub(crate) struct ProxyHop {
    pub proxy: Target,
    pub credentials: Option<HeaderValue>,
}

impl TryFrom<String> for ProxyUrl {
    type Error = &'static str;

    fn try_from(url: String) -> Result<Self, Self::Error> {
        let url = with_plain_user(&url);
        let probe = Uri::from_static("http://example.com");
        let found = Matcher::builder().all(url.clone()).build().intercept(&probe);
        // The message leaves the URL out, because it may hold a password.
        (url.is_empty() || found.is_some_and(|found| address(found.uri()).is_some()))
            .then_some(Self(url))
            .ok_or("the proxy must be http://[USER:PASSWORD@]HOST:PORT, or empty for none")
    }
}

impl From<Table> for Upstream {
    fn from(Table { proxy, no_proxy }: Table) -> Self {
        let variable = |name: &str| {
            let names = [name.to_uppercase(), name.to_owned()];
            names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
        };
        let given = |name| variable(name).unwrap_or_default();
        let matcher = match proxy {
            Some(ProxyUrl(url)) => Matcher::builder().all(url),
            None => Matcher::builder()
                .all(with_plain_user(&given("all_proxy")))
                .http(with_plain_user(&given("http_proxy")))
                .https(with_plain_user(&given("https_proxy"))),
        };
        let direct = no_proxy.map_or_else(|| given("no_proxy"), |list| list.join(","));
        Self(Arc::new(matcher.no(direct).build()))
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Table::default().into()
    }
}

impl Upstream {
    /// No proxy, whatever the variables say.
    pub fn none() -> Self {
        Self(Arc::new(Matcher::builder().build()))
    }

    pub(crate) fn hop(&self, scheme: &str, target: &Target) -> Result<Option<ProxyHop>, String> {
        let url = format!("{scheme}://{target}").parse().map_err(|error| format!("{error}"))?;
        let Some(found) = self.0.intercept(&url).filter(|_| !target.host.is_this_machine()) else {
            return Ok(None);
        };
        // The message goes into the sandbox, so it leaves the URL out.
        let proxy = address(found.uri())
            .ok_or("the daemon's proxy is not an http:// one; set `proxy` under [network]")?;
        Ok(Some(ProxyHop { proxy, credentials: found.basic_auth().cloned() }))
    }
}

/// A user or a password may have characters that would end that part of a URL early.
fn with_plain_user(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let Some((user, host)) = rest.rsplit_once('@') else { return url.into() };
    let escape =
        |user: String, special: char| user.replace(special, &format!("%{:02X}", special as u8));
    format!("{scheme}{}@{host}", ['@', '/', '?', '#'].into_iter().fold(user.into(), escape))
}

fn address(url: &Uri) -> Option<Target> {
    Target::parse(url.authority()?.as_str(), Some(80)).filter(|_| url.scheme_str() == Some("http"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_may_have_the_characters_of_a_url() {
        let table: Table = Table {
            proxy: Some(
                "http://me@example.com:a/b@proxy.example.com:3128".to_owned().try_into().unwrap(),
            ),
            no_proxy: Some(Vec::new()),
        };
        let target = Target::parse("example.org", Some(80)).unwrap();
        let hop = Upstream::from(table).hop("http", &target).unwrap().unwrap();
        assert_eq!(hop.proxy.to_string(), "proxy.example.com:3128");
        assert_eq!(hop.credentials.unwrap(), "Basic bWVAZXhhbXBsZS5jb206YS9i");
    }
}
