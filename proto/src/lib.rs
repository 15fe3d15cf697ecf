//! The contract between `cavvyd` and its clients: the `cavvy.v1` gRPC API, how its errors carry
//! a reason, and where the daemon is found.

pub mod paths;
pub mod status;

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

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::FileDescriptorSet;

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
