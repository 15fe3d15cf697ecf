//! The value of `--repo`.

use std::str::FromStr;

use cavvy_egress::{SecretRule, Target};
use reqwest::Url;

use super::refusal::Refusal;

const MAX_BYTES: usize = 2048;
/// A longer user is taken for a token, which some servers accept in its place.
const MAX_USER: usize = 24;

/// A repository on a server, and what to check out of it.
#[derive(Debug, Clone)]
pub struct RepoUrl {
    /// Without the revision.
    pub url: Url,
    pub target: Target,
    pub revision: Option<String>,
}

impl RepoUrl {
    /// Whether this entry of `secrets` is a login for the server.
    pub fn takes(&self, secret: &str) -> bool {
        secret.parse::<SecretRule>().is_ok_and(|rule| rule.is_for(&self.target))
    }

    /// What `git clone` would call the folder, if that is a plain name.
    pub fn name(&self) -> &str {
        let last = self.url.path().rsplit('/').find(|name| !["", ".git"].contains(name));
        let name = last.map(|name| name.strip_suffix(".git").unwrap_or(name));
        name.filter(|name| !name.contains('%') && name.len() < 128).unwrap_or("repo")
    }
}

/// No refusal quotes the text, which may hold a login.
impl FromStr for RepoUrl {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let wrong = |why: &str| Refusal::invalid(format!("cannot use that --repo: {why}"));
        if text.len() > MAX_BYTES {
            return Err(wrong("it may have 2,048 bytes"));
        }
        let (url, revision) = text.trim().split_once('#').unwrap_or((text.trim(), ""));
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            wrong(
                "give an https:// or http:// URL, such as https://example.com/team/app.git#main. \
                 SSH cannot leave a sandbox, and a folder of this machine takes -C with --staged",
            )
        })?;
        if url.password().is_some() || url.username().len() > MAX_USER || url.query().is_some() {
            return Err(wrong(
                "a login or a query in the URL would be stored; leave it out, export the token, and \
                 add --secret NAME@HOST",
            ));
        }
        if !revision.is_empty() && !is_plain_revision(revision) {
            return Err(wrong("after the `#` goes one branch, tag, reference or commit"));
        }
        let target =
            url.host_str().and_then(|host| Target::parse(host, url.port_or_known_default()));
        let target = target.ok_or_else(|| wrong("its host is neither a name nor an address"))?;
        Ok(Self { url, target, revision: crate::text::non_empty(revision.into()) })
    }
}

/// Whether git can take it for neither an option nor a refspec.
fn is_plain_revision(text: &str) -> bool {
    !text.starts_with(['-', '+'])
        && !text.contains(|it: char| it.is_control() || " :*^~?[\\".contains(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_has_a_host_a_name_and_a_revision() {
        let repo: RepoUrl = " https://me@Example.com/team/app.git/#fix/#12\n".parse().unwrap();
        assert_eq!(repo.url.as_str(), "https://me@example.com/team/app.git/");
        assert_eq!((repo.name(), repo.revision.as_deref()), ("app", Some("fix/#12")));
        let takes = ["A@example.com", "A@example.com:8443", "A@api.example.com"];
        assert_eq!(takes.map(|secret| repo.takes(secret)), [true, false, false]);
    }

    #[test]
    fn no_refusal_repeats_a_login() {
        let long = format!("https://example.com/{}", "s3cret".repeat(400));
        for text in [
            "https://me:s3cret@example.com/a",
            "https://s3cret0123456789012345678901@example.com/a",
            "https://example.com/a?token=s3cret",
            "git@example.com:s3cret.git",
            "file:///s3cret",
            "ext::sh -c s3cret",
            "https://example.com/a#--upload-pack=s3cret",
            "https://example.com/a#main:s3cret",
            &long,
        ] {
            assert!(!text.parse::<RepoUrl>().unwrap_err().message.contains("s3cret"), "{text}");
        }
    }
}
