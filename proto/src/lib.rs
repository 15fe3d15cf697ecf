//! The contract between `cavvyd` and its clients: the `cavvy.v1` gRPC API, how its errors carry
//! a reason, where the daemon is found, and how both decode users' text.

pub mod claude_settings;
pub mod paths;
pub mod status;
mod storage;
pub mod text;

use std::collections::HashSet;
use std::sync::LazyLock;

/// The messages, client and server generated from `cavvy/v1/*.proto`.
#[allow(clippy::large_enum_variant, clippy::too_many_lines)]
pub mod v1 {
    tonic::include_proto!("cavvy.v1");
}

/// The encoded descriptors of the API, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The response header that names the session of an accepted turn.
pub const SESSION_HEADER: &str = "cavvy-session";
/// The response header that holds the number of an accepted turn.
pub const TURN_HEADER: &str = "cavvy-turn";

/// A provider that works with no configuration, and the variables that people keep it in.
#[derive(Debug, Clone, Copy)]
pub struct UsualProvider {
    pub name: &'static str,
    pub key_variable: &'static str,
    pub url_variable: &'static str,
}

/// The providers that a client brings from its environment.
pub const USUAL_PROVIDERS: [UsualProvider; 3] = [
    UsualProvider {
        name: "openai",
        key_variable: "OPENAI_API_KEY",
        url_variable: "OPENAI_BASE_URL",
    },
    UsualProvider {
        name: "anthropic",
        key_variable: "ANTHROPIC_API_KEY",
        url_variable: "ANTHROPIC_BASE_URL",
    },
    UsualProvider {
        name: "litellm_proxy",
        key_variable: "LITELLM_PROXY_API_KEY",
        url_variable: "LITELLM_PROXY_API_BASE",
    },
];

/// Whether a variable says how to reach the network: a proxy, or the certificates to trust.
pub fn is_network_variable(name: &str) -> bool {
    matches!(
        name.to_ascii_uppercase().as_str(),
        "HTTP_PROXY"
            | "HTTPS_PROXY"
            | "ALL_PROXY"
            | "NO_PROXY"
            | "SSL_CERT_FILE"
            | "SSL_CERT_DIR"
            | "NODE_EXTRA_CA_CERTS"
    )
}

/// Whether a variable belongs in `InstallRequest.env`.
pub fn is_npm_variable(name: &str) -> bool {
    is_network_variable(name) || name.to_ascii_lowercase().starts_with("npm_config_")
}

/// Whether a variable of `Caller.env` chooses the language, the time zone or the kind of terminal.
pub fn is_locale_variable(name: &str) -> bool {
    matches!(name, "LANG" | "LANGUAGE" | "TZ" | "TERM") || name.starts_with("LC_")
}

/// Whether a variable of `Caller.env` says where toolchains, their caches or the certificates to
/// trust are, or which version of a tool to use. None of these holds a credential.
pub fn is_toolchain_variable(name: &str) -> bool {
    const NAMES: &str = "\
        HOME XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME \
        CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN \
        NODENV_ROOT NODENV_VERSION NVM_DIR PNPM_HOME VOLTA_HOME YARN_CACHE_FOLDER npm_config_cache \
        PIP_CACHE_DIR PYENV_ROOT PYENV_VERSION PYTHONUSERBASE UV_CACHE_DIR UV_PYTHON_INSTALL_DIR \
        VIRTUAL_ENV CONDA_DEFAULT_ENV CONDA_EXE CONDA_PREFIX MAMBA_ROOT_PREFIX \
        GOCACHE GOENV_ROOT GOENV_VERSION GOMODCACHE GOPATH GOROOT GOTOOLCHAIN \
        GRADLE_USER_HOME JAVA_HOME MAVEN_USER_HOME SDKMAN_DIR DOTNET_ROOT RBENV_ROOT RBENV_VERSION \
        ASDF_DATA_DIR ASDF_DIR HOMEBREW_CELLAR HOMEBREW_PREFIX MISE_DATA_DIR \
        AWS_CA_BUNDLE CARGO_HTTP_CAINFO CURL_CA_BUNDLE GIT_SSL_CAINFO NIX_SSL_CERT_FILE \
        NODE_EXTRA_CA_CERTS PIP_CERT REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE";
    static KNOWN: LazyLock<HashSet<&str>> = LazyLock::new(|| NAMES.split(' ').collect());
    KNOWN.contains(name)
}

/// The word for an enum's value in JSON, logs and metrics: `max_iterations` for
/// `STOP_REASON_MAX_ITERATIONS`.
pub fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_ascii_lowercase()
}

/// Reads a number of bytes such as `512M`, `1.5g` or `2GiB`. Every unit is a power of 1,024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let is_unit = |letter: &&str| ["", "b", "ib"].iter().any(|end| unit == [letter, *end].concat());
    let power = ["", "k", "m", "g", "t"].iter().position(is_unit);
    let number = number.trim().parse().ok().filter(|number: &f64| *number >= 0.0);
    let bytes = number.zip(power).map(|(number, power)| number * (1u64 << (10 * power)) as f64);
    bytes
        .filter(|bytes| *bytes < i64::MAX as f64)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{text:?} is not a size such as 512M or 2G"))
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::FileDescriptorSet;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [("7", 7), ("512M", 512 << 20), ("1.5 GiB", 3 << 29), ("2kb", 2048)] {
            assert_eq!(super::parse_size(text), Ok(bytes));
        }
        for text in ["", "M", "-1G", "2 parsecs", "1e30", "99999999T"] {
            assert!(super::parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn every_part_of_the_api_has_a_comment() {
        let set = FileDescriptorSet::decode(super::DESCRIPTORS).unwrap();
        let mut checked = 0;
        for file in set.file.iter().filter(|file| file.package() == "cavvy.v1") {
            for location in &file.source_code_info.as_ref().unwrap().location {
                // Descriptor paths: 4, 5 and 6 are messages, enums and services; 2 is their
                // fields, values and methods; 8 is a message's oneofs.
                if matches!(location.path[..], [4..=6, _] | [4..=6, _, 2, _] | [4, _, 8, _]) {
                    let line = location.span[0] + 1;
                    assert!(
                        !location.leading_comments().trim().is_empty(),
                        "{}:{line} has no comment",
                        file.name()
                    );
                    checked += 1;
                }
            }
        }
        assert!(checked > 200, "only {checked} declarations were found");
    }
}
