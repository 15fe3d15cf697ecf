//! The contract between `cavvyd` and its clients: the `cavvy.v1` gRPC API, how its errors carry
//! a reason, where the daemon is found, which variables it gets, and how both decode users' text.

pub mod claude_settings;
pub mod image;
pub mod json;
pub mod paths;
pub mod status;
mod storage;
pub mod text;
pub mod user_config;
mod variables;
pub mod words;

pub use variables::*;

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
