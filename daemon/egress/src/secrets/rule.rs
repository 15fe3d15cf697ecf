//! One entry of a session's list of secrets.

use std::str::FromStr;

use crate::host::{Host, LOOPBACK, Target};
use crate::pattern::HostPattern;

/// Every placeholder begins with this.
pub(super) const PLACEHOLDER: &str = "cavvy-secret-";
const MAX_NAME: usize = 128;

/// A variable of the caller's, and a host that may be sent its value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SecretRule {
    pub name: String,
    /// It has one host, and names its ports.
    pub(crate) pattern: HostPattern,
}

impl SecretRule {
    /// What the variable holds in the sandbox. It is the same in every sandbox, so that a settings
    /// file which has it goes on working.
    pub fn placeholder(&self) -> String {
        format!("{PLACEHOLDER}{}-placeholder", self.name)
    }

    /// The host and port, as `--allow-host` takes them.
    pub fn place(&self) -> String {
        self.pattern.to_string()
    }

    /// The host, with its other spellings if it is this machine.
    pub(crate) fn hosts(&self) -> Vec<Host> {
        match self.pattern.host() {
            Some(host) if host.is_localhost() => {
                [Host::localhost()].into_iter().chain(LOOPBACK.map(Host::Address)).collect()
            }
            Some(host) if host.skips_the_proxy() => vec![host.clone(), Host::localhost()],
            host => host.into_iter().cloned().collect(),
        }
    }

    pub fn is_for(&self, target: &Target) -> bool {
        self.pattern.ports().is_some_and(|ports| ports.contains(&target.port))
            && self.hosts().contains(&target.host)
    }
}

/// No error quotes any part of the text, in which a user may have put the value by mistake.
impl FromStr for SecretRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |why: &str| format!("cannot use that --secret: {why}");
        if text.contains('=') {
            return Err(wrong(
                "it takes no value, which would be stored; export the variable, and write NAME@HOST",
            ));
        }
        let (name, host) = text
            .trim()
            .split_once('@')
            .ok_or_else(|| wrong("name the host that may get it, as in GITHUB_TOKEN@github.com"))?;
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let begins_well = name.starts_with(|first: char| !first.is_ascii_digit());
        if !is_plain || !begins_well || name.len() > MAX_NAME {
            return Err(wrong(
                "before the `@` goes one variable's name, of letters, digits and `_`, with no `$`",
            ));
        }
        if host.contains('*') || host.starts_with('.') || host == "ask" {
            return Err(wrong(
                "a wildcard or `ask` could give it to anyone; repeat --secret for each host and port",
            ));
        }
        if host.contains('/') {
            return Err(wrong("after the `@` goes HOST or HOST:PORT, with no scheme or path"));
        }
        let pattern = host.parse().map_err(|_| {
            wrong(
                "after the `@` goes one host, such as example.com or [::1]:8443; repeat --secret \
                 for another",
            )
        })?;
        Ok(Self { name: name.into(), pattern })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_for_its_host_and_port_alone() {
        for (rule, target, expected) in [
            ("A@Example.com.", "example.com:443", true),
            ("A@example.com", "example.com:8443", false),
            ("A@example.com", "api.example.com:443", false),
            ("A@example.com", "example.com.example.org:443", false),
            ("A@example.com:8443", "example.com:443", false),
            ("A@localhost:81", "[::1]:81", true),
            ("A@127.0.0.1:81", "localhost:81", true),
            ("A@localhost:81", "127.0.0.2:81", false),
            ("A@127.0.0.2:81", "localhost:81", false),
        ] {
            let (parsed, to) = (rule.parse::<SecretRule>().unwrap(), Target::parse(target, None));
            assert_eq!(parsed.is_for(&to.unwrap()), expected, "{rule} {target}");
        }
    }
}
