//! A descriptor's `tools`: what each of an agent's tools is, in cavvy's terms.

use std::collections::BTreeMap;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Deserializer};

use crate::harness::NativeToolKind;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Role {
    Bash,
    Read,
    Write,
    Edit,
    Glob,
    Grep,
    Web,
    Agent,
    /// Reads what a command in the background has printed.
    BashOutput,
    Harmless,
    Off,
}

/// One tool, written as its role alone or as a table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub(super) struct ToolEntry {
    is: Role,
    /// Our name for each argument that has another. An empty one leaves it out.
    #[serde(default)]
    pub arguments: BTreeMap<String, String>,
    /// Whether it looks elsewhere for a relative path that does not exist.
    #[serde(default)]
    pub searches_path: bool,
}

impl ToolEntry {
    pub(super) fn is_off(&self) -> bool {
        self.is == Role::Off
    }

    /// Its name for `--disable-tool`.
    pub(super) fn our_name(&self) -> Option<&'static str> {
        Some(match self.is {
            Role::Bash | Role::BashOutput => "bash",
            Role::Read => "read",
            Role::Write => "write",
            Role::Edit => "edit",
            Role::Glob => "glob",
            Role::Grep => "grep",
            Role::Web => "web",
            Role::Agent => "agent",
            Role::Harmless | Role::Off => return None,
        })
    }

    /// A tool that is off has none, so a call to it is asked about.
    pub(super) fn kind(&self) -> Option<NativeToolKind> {
        Some(match self.is {
            Role::Bash => NativeToolKind::Shell("command".into()),
            Role::BashOutput => NativeToolKind::Stdin,
            Role::Harmless => NativeToolKind::Inert,
            Role::Web | Role::Agent => NativeToolKind::Plain(self.our_name()?.into()),
            _ => NativeToolKind::File(self.our_name()?.into()),
        })
    }
}

// An untagged enum would do, but its errors name neither the mistake nor the valid values.
impl<'de> Deserialize<'de> for ToolEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = ToolEntry;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str("a name such as \"bash\", or a table with `is` and `arguments`")
            }

            fn visit_str<E: de::Error>(self, role: &str) -> Result<ToolEntry, E> {
                let is = Role::deserialize(role.into_deserializer())?;
                Ok(ToolEntry { is, arguments: BTreeMap::new(), searches_path: false })
            }

            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<ToolEntry, M::Error> {
                ToolEntry::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}
