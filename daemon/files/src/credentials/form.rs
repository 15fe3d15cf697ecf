//! Tells from a file's name and contents whether it holds credentials, and what to show in its place.

use std::path::Path;

use super::settings::{self, Strictness};

/// A larger file is judged by its name alone.
pub const MAX_BYTES: u64 = 1 << 20;
/// A larger file is not taken for a key unless its name says so.
const MAX_KEY_BYTES: u64 = 32 << 10;

/// Names, or ends of paths, of folders in which every file is private.
const FOLDERS: [&str; 30] = [
    ".aws",
    ".azure",
    ".config/BraveSoftware",
    ".config/chromium",
    ".config/doctl",
    ".config/gcloud",
    ".config/gh",
    ".config/github-copilot",
    ".config/glab-cli",
    ".config/google-chrome",
    ".config/hcloud",
    ".config/microsoft-edge",
    ".config/op",
    ".config/rclone",
    ".config/sops",
    ".config/stripe",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".local/share/kwalletd",
    ".mozilla",
    ".oci",
    ".password-store",
    ".pki",
    ".snowflake",
    ".ssh",
    ".subversion/auth",
    ".terraform.d",
    ".thunderbird",
    ".wrangler/config",
];

/// Files with a common name, which hold credentials in these places.
const PLACES: [(&str, SecretFormat); 16] = [
    (".claude/settings.local.json", SecretFormat::Settings(Strictness::Script)),
    (".fly/config.yml", SecretFormat::Whole),
    (".claude.json", SecretFormat::Whole),
    (".codex/auth.json", SecretFormat::Whole),
    (".config/git/credentials", SecretFormat::Whole),
    (".config/hub", SecretFormat::Whole),
    (".docker/config.json", SecretFormat::Whole),
    (".gem/credentials", SecretFormat::Whole),
    ("huggingface/stored_tokens", SecretFormat::Whole),
    ("huggingface/token", SecretFormat::Whole),
    ("opencode/auth.json", SecretFormat::Whole),
    (".bundle/config", SecretFormat::Document),
    (".codex/config.toml", SecretFormat::Document),
    (".m2/settings.xml", SecretFormat::Whole),
    (".m2/settings-security.xml", SecretFormat::Whole),
    ("conda-meta/state", SecretFormat::Document),
];

/// What a file's name says of its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretFormat {
    /// All of it is secret.
    Whole,
    /// It is a private key, unless it is plainly a public one or a certificate.
    Key,
    /// `NAME=VALUE` lines, which are shown without the secret values.
    Settings(Strictness),
    /// A structured file, which is hidden whole if it has a secret value.
    Document,
    /// The same, if it exists to hold secrets, so that a plain word may be one.
    Secrets,
    /// Its name hints at a key, so it is read.
    Likely,
    /// It may be a key under any name. Only so many of these are read.
    Possible,
}

/// What a sandbox gets in place of a file that holds credentials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cover {
    /// A file that cannot be opened, or an empty folder.
    Unreadable,
    /// Its text, with placeholders for the secret values.
    Masked(String),
}

/// Whether `name` in `folder` ends with the path `end`.
fn ends_with(folder: &Path, name: &[u8], end: &str) -> bool {
    // This runs for every name in a tree, so the cheapest test comes first.
    let Some(start) = end.len().checked_sub(name.len()) else { return false };
    let (above, last) = end.as_bytes().split_at(start);
    above.last().is_none_or(|byte| *byte == b'/')
        && last.first() == name.first()
        && last == name
        && (start == 0 || folder.ends_with(&end[..start - 1]))
}

/// Whether the folder `name` in `folder` holds only private files.
pub fn is_private_folder(folder: &Path, name: &[u8]) -> bool {
    FOLDERS.iter().any(|end| ends_with(folder, name, end))
}

/// Whether an absolute path is such a folder, or lies in one.
pub fn is_in_private_folder(path: &Path) -> bool {
    path.ancestors().any(|it| {
        it.parent()
            .zip(it.file_name())
            .is_some_and(|(folder, name)| is_private_folder(folder, name.as_encoded_bytes()))
    })
}

impl SecretFormat {
    /// The form of the file `name` in the absolute path `folder`. Most names have none.
    pub fn of(folder: &Path, name: &[u8]) -> Option<SecretFormat> {
        let mut lower = String::from_utf8_lossy(name);
        if name.iter().any(u8::is_ascii_uppercase) {
            lower.to_mut().make_ascii_lowercase();
        }
        let mut plain = lower.trim_end_matches('~');
        while let Some((rest, "bak" | "backup" | "old" | "orig" | "save")) = plain.rsplit_once('.')
            && !rest.is_empty()
        {
            plain = rest;
        }
        let (stem, extension) =
            plain.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).unwrap_or((plain, ""));
        if let Some(form) = SecretFormat::of_name(plain, stem, extension) {
            return Some(form);
        } else if let Some((_, form)) = PLACES.iter().find(|it| ends_with(folder, name, it.0)) {
            return Some(*form);
        } else if matches!(extension, "sh" | "fish" | "csh") && folder.ends_with("activate.d") {
            return Some(SecretFormat::Settings(Strictness::Script));
        }
        let is_plain = matches!(extension, "" | "txt");
        let is_in = |end: &str| folder.as_os_str().as_encoded_bytes().ends_with(end.as_bytes());
        let is_in_envs = || folder.parent().is_some_and(|it| it.ends_with(".envs"));
        if is_plain && (plain.starts_with('.') && is_in_envs() || is_in("/.env.d")) {
            return Some(SecretFormat::Settings(Strictness::Strict));
        } else if is_plain
            && (is_in("/secrets") || is_in("/.secrets"))
            && ["pass", "token", "key", "secret"].iter().any(|it| stem.contains(it))
        {
            return Some(SecretFormat::Whole);
        }
        let hints = ["key", "secret", "cred", "priv", "rsa", "ed25519", "account", "adminsdk"];
        let is_hinted = || {
            let (stem, hints) = (stem.as_bytes(), hints.map(str::as_bytes));
            let is_at =
                |at: usize, hint: &[u8]| stem[at] == hint[0] && stem[at..].starts_with(hint);
            (0..stem.len()).any(|at| hints.iter().any(|hint| is_at(at, hint)))
        };
        match extension {
            "asc" | "crt" => Some(SecretFormat::Likely),
            "" | "json" | "txt" if is_hinted() => Some(SecretFormat::Likely),
            "" | "json" | "txt" => Some(SecretFormat::Possible),
            _ => None,
        }
    }

    fn of_name(name: &str, stem: &str, extension: &str) -> Option<SecretFormat> {
        let is_data = matches!(extension, "" | "json" | "yaml" | "yml" | "toml" | "ini" | "csv");
        let is_example = || {
            let words = ["example", "examples", "sample", "template", "tpl", "dist", "defaults"];
            name.split(['.', '-', '_']).any(|word| words.contains(&word))
        };
        let is_env = name.strip_prefix(".env").is_some_and(|rest| {
            !rest.starts_with("iron") && !matches!(extension, "js" | "mjs" | "cjs" | "ts" | "py")
        }) || name.starts_with(".dev.vars")
            || stem == "env"
                && matches!(extension, "local" | "dev" | "development" | "prod" | "production");
        Some(match (name, extension) {
            _ if is_env && matches!(extension, "swp" | "swo" | "json" | "yaml" | "yml") => {
                SecretFormat::Whole
            }
            _ if (is_env || extension == "env") && is_example() => {
                SecretFormat::Settings(Strictness::Example)
            }
            _ if is_env || extension == "env" => SecretFormat::Settings(Strictness::Strict),
            (".flaskenv" | ".secrets" | ".renviron" | ".rbenv-vars", _)
            | (".npmrc" | ".pypirc" | ".yarnrc.yml" | "pip.conf" | ".condarc", _) => {
                SecretFormat::Settings(Strictness::Strict)
            }
            (".bashrc" | ".bash_profile" | ".bash_aliases" | ".profile" | "config.fish", _)
            | (".bashrc.local" | ".zshrc.local" | ".bash_secrets" | ".zsh_secrets", _)
            | (".zshrc" | ".zshenv" | ".zprofile" | ".gitconfig" | ".yarnrc", _)
            | ("gradle.properties" | "local.properties" | "keystore.properties", _)
            | ("key.properties" | "secrets.properties" | "secrets.sh", _)
            | ("activate" | "postactivate" | "preactivate", _)
            | ("activate.csh" | "activate.fish" | "activate.ps1" | "activate.nu", _) => {
                SecretFormat::Settings(Strictness::Script)
            }
            (".netrc" | "_netrc" | ".git-credentials" | ".pgpass" | ".my.cnf" | ".htpasswd", _)
            | (".s3cfg" | ".boto" | ".dockercfg" | ".vault-token" | ".vault_pass", _)
            | (".terraformrc" | "credentials.tfrc.json" | ".credentials.json", _)
            | (".databrickscfg" | ".sentryclirc" | "oauth_creds.json" | "kubeconfig", _)
            | ("application_default_credentials.json" | "credentials.toml" | "kaggle.json", _)
            | (".bash_history" | ".zsh_history" | "fish_history" | ".psql_history", _)
            | (".mysql_history" | ".python_history" | ".node_repl_history", _)
            | ("tfplan", _)
            | (_, "tfstate" | "tfplan" | "kubeconfig" | "kdbx" | "ppk") => SecretFormat::Whole,
            _ if stem.ends_with(".tfstate") => SecretFormat::Whole,
            // These hold certificates to trust, or the key that every Android SDK has.
            (_, "p12" | "pfx" | "jks" | "keystore")
                if stem.contains("trust") || stem == "debug" =>
            {
                return None;
            }
            (_, "p12" | "pfx" | "jks" | "keystore") => SecretFormat::Whole,
            (_, "pem" | "key" | "p8") => SecretFormat::Key,
            (_, "")
                if ["id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"]
                    .iter()
                    .any(|it| name.starts_with(it)) =>
            {
                SecretFormat::Key
            }
            ("auth.json" | ".mcp.json" | "token.json" | "nuget.config", _)
            | ("local.settings.json", _)
            | (_, "tfvars") => SecretFormat::Document,
            _ if (is_data || extension == "txt")
                && matches!(stem, "secrets" | ".secrets" | "secret") =>
            {
                SecretFormat::Secrets
            }
            _ if is_data
                && (stem.starts_with("client_secret")
                    || [".tfvars", "credentials", "accesskeys"]
                        .iter()
                        .any(|it| stem.ends_with(it))) =>
            {
                SecretFormat::Document
            }
            _ => return None,
        })
    }

    /// Whether the name alone makes the file worth a look before every turn.
    pub fn is_named(self) -> bool {
        !matches!(self, SecretFormat::Likely | SecretFormat::Possible)
    }

    /// What to show in place of a file of this form and size, if it holds credentials. A file that is
    /// too large or cannot be read is judged by its name.
    pub fn cover(self, size: u64, read: impl FnOnce() -> Option<Vec<u8>>) -> Option<Cover> {
        let limit = if self.is_named() { MAX_BYTES } else { MAX_KEY_BYTES };
        if size == 0 {
            return None;
        }
        let Some(bytes) = (self != SecretFormat::Whole && size <= limit).then(read).flatten()
        else {
            let is_secret = self.is_named() && !(self == SecretFormat::Key && size > limit);
            return is_secret.then_some(Cover::Unreadable);
        };
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        let is_secret = match self {
            SecretFormat::Settings(strictness) => {
                return settings::mask(&text, strictness).map(Cover::Masked);
            }
            SecretFormat::Whole => true,
            SecretFormat::Key => has_private_key(&text) || !is_harmless(&text),
            SecretFormat::Document => {
                has_private_key(&text) || settings::has_secret(&text, Strictness::Script)
            }
            SecretFormat::Secrets => {
                has_private_key(&text) || settings::has_secret(&text, Strictness::Strict)
            }
            SecretFormat::Likely | SecretFormat::Possible => {
                has_private_key(&text) || is_terraform_output(&text)
            }
        };
        is_secret.then_some(Cover::Unreadable)
    }
}

/// A text that only names a key's first line, as a manual does, has none.
fn has_private_key(text: &str) -> bool {
    let has_block = ["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"]
        .iter()
        .any(|end| text.matches(end).count() >= if text.starts_with("-----BEGIN") { 1 } else { 2 });
    has_block
        || text.starts_with("PuTTY-User-Key-File")
        || text.lines().any(|line| line.starts_with("AGE-SECRET-KEY-1"))
}

/// Whether a file with a key's name is a public key, a certificate, a Keynote archive or prose.
fn is_harmless(text: &str) -> bool {
    let public = ["CERTIFICATE", "PUBLIC KEY", "PARAMETERS", "X509 CRL", "PKCS7"];
    let mut labels =
        text.split("-----BEGIN").skip(1).filter_map(|it| it.split("-----").next()).peekable();
    if labels.peek().is_some() {
        return labels.all(|label| public.iter().any(|it| label.contains(it)));
    }
    // A wallet's phrase has 12 to 24 words, all in lower case and on one line.
    let is_prose = text.trim().contains('\n')
        && text.split_whitespace().count() > 3
        && !text.contains(['\0', char::REPLACEMENT_CHARACTER])
        && !settings::has_secret(text, Strictness::Script);
    text.starts_with("ssh-") || text.starts_with("PK\x03\x04") || is_prose
}

/// What `terraform show -json` prints has the sensitive values too.
fn is_terraform_output(text: &str) -> bool {
    text.contains("\"terraform_version\"") && text.contains("\"root_module\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "-----BEGIN EC PRIVATE KEY-----\nMHcCAQEE\n-----END EC PRIVATE KEY-----\n";
    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n";

    #[test]
    fn a_file_is_secret_by_its_name_and_contents() {
        let account = format!("{{\"type\": \"service_account\", \"private_key\": {KEY:?}}}");
        for (path, text, expected) in [
            (".env", "API_KEY=abc", true),
            (".env.production.local", "API_KEY=abc", true),
            (".env.bak", "API_KEY=abc", true),
            ("docker/Prod.ENV", "API_KEY=abc", true),
            (".env", "PORT=3000\nDEBUG=true", false),
            (".env.example", "API_KEY=your-key-here", false),
            (".env.example", "API_KEY=sk-proj-4f9aK2mQ7xL0pZ3vB8nR", true),
            (".environment.ts", "API_KEY=abc", false),
            (".npmrc", "//example.com/:_authToken=abc", true),
            (".npmrc", "//example.com/:_authToken=${NPM_TOKEN}\nfund=false", false),
            ("tls/server.pem", KEY, true),
            ("tls/ca.pem", CERTIFICATE, false),
            ("vpn/ta.key", "-----BEGIN OpenVPN Static key V1-----\n0a1b", true),
            ("dns/rndc.key", "key \"a\" {\n secret \"c2VjcmV0c2VjcmV0MTIz\";\n};", true),
            ("i18n/en.key", "Sign in\nSign out\n", false),
            ("talk.key", "PK\x03\x04slides", false),
            ("prod.tfplan", "PK\x03\x04state", true),
            ("plan.json", r#"{"terraform_version":"1","planned_values":{"root_module":{}}}"#, true),
            (".claude/settings.local.json", "{\n\"API_KEY\": \"0a1b2c3d4e\"\n}", true),
            (".claude/settings.local.json", "{\"allow\": [\"Bash(npm test:*)\"]}", false),
            ("env.local", "API_KEY=abc", true),
            (".env.d/prod", "API_KEY=abc", true),
            ("secrets.txt", "password: sunshine", true),
            ("config/master.key", "0123456789abcdef", true),
            ("id_ed25519", KEY, true),
            ("id_ed25519.pub", "ssh-ed25519 AAAA", false),
            ("deploy", KEY, true),
            ("shop-4f2a91.json", &account, true),
            ("README", "A key begins with -----BEGIN PRIVATE KEY-----.", false),
            ("main.rs", KEY, false),
            ("infra/terraform.tfstate.backup", "{}", true),
            ("infra/prod.tfvars", "db_password = \"hunter2!\"", true),
            ("infra/prod.tfvars", "db_password = \"Xk9$mPq(2vL\"", true),
            ("secrets.yaml", "password: sunshine", true),
            ("secrets.yaml", "db:\n  password: |\n    two words", true),
            ("secrets.yaml", "password: ${PASSWORD}\nport: 1", false),
            ("secrets/db_password.txt", "abc", true),
            ("secrets/requirements.txt", "abc", false),
            (".envs/.local/.postgres", "POSTGRES_PASSWORD=abc", true),
            (".dev.vars.production", "API_KEY=abc", true),
            ("local.settings.json", "{\"Values\": {\"API_KEY\": \"0a1b2c3d4e\"}}", true),
            ("infra/prod.tfvars", "region = \"eu-west-1\"", false),
            ("auth.json", "{\"github-oauth\": {\"example.com\": \"ghp_a1b2c3d4e5f6\"}}", true),
            (
                "locales/auth.json",
                "{\n\"password\": \"Password\",\n\"token\": \"A token\"\n}",
                false,
            ),
            (".docker/config.json", "{}", true),
            ("app/config.json", "{}", false),
            ("bin/activate", "export API_KEY=0a1b2c3d4e", true),
            ("bin/activate", "export VIRTUAL_ENV=/a/b\nexport PATH=\"$VIRTUAL_ENV:$PATH\"", false),
        ] {
            let path = Path::new("/project").join(path);
            let form = SecretFormat::of(
                path.parent().unwrap(),
                path.file_name().unwrap().as_encoded_bytes(),
            );
            let cover = form.and_then(|it| it.cover(text.len() as u64, || Some(text.into())));
            assert_eq!(cover.is_some(), expected, "{path:?}: {text}");
        }
    }

    #[test]
    fn an_env_file_is_masked_in_any_encoding_and_unreadable_past_1_mib() {
        let form = SecretFormat::Settings(Strictness::Strict);
        let utf16 = "\u{feff}PORT=1\r\nTOKEN=abc\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        let bytes: Vec<_> = utf16.collect();
        let masked = format!("PORT=1\r\nTOKEN={}\r\n", settings::PLACEHOLDER);
        assert_eq!(form.cover(1 << 20, || Some(bytes.clone())), Some(Cover::Masked(masked)));
        assert_eq!(form.cover((1 << 20) + 1, || Some(bytes)), Some(Cover::Unreadable));
    }
}
