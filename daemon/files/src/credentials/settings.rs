//! Replaces the secret values in a file of `NAME=VALUE` lines, and keeps the rest as it is.

/// It is long enough for programs that check a secret's length.
pub const PLACEHOLDER: &str = "hidden-by-cavvy-this-is-a-placeholder";
const HIDDEN_LINE: &str = "# a line hidden by cavvy";

/// A name with one of these in it holds a secret.
const SECRET_PARTS: [&str; 14] = [
    "key",
    "secret",
    "token",
    "pass",
    "pwd",
    "credential",
    "auth",
    "private",
    "salt",
    "webhook",
    "mnemonic",
    "cookie",
    "signing",
    "bearer",
];
/// So does one with one of these as a whole word.
const SECRET_WORDS: [&str; 9] = ["pin", "pw", "pat", "sk", "psk", "dsn", "seed", "jwt", "pepper"];
/// A name that ends in one of these holds an ordinary setting, as `TOKEN_TTL` does.
const PLAIN_ENDS: &str = "addr address algorithm author backend bucket database db dir domain driver email enabled endpoint \
    env environment expiry file format host hostname image in lang length level locale method mode model name \
    namespace origin origins path port prefix profile project provider realm region registry rounds \
    schema server tag \
    timeout timezone ttl type tz uri url user username version zone";
/// After a secret's name, one of these only says whose it is, as in `PASSWORD_DB`.
const OWNERS: &str =
    "admin database db dev email local prod production root server staging test user";
const TOKEN_PREFIXES: [&str; 17] = [
    "sk-",
    "sk_",
    "rk_",
    "ghp_",
    "gho_",
    "ghs_",
    "github_pat_",
    "glpat-",
    "xoxb-",
    "xoxp-",
    "AKIA",
    "ASIA",
    "AIza",
    "hf_",
    "npm_",
    "pypi-",
    "whsec_",
];
const QUOTES: [char; 3] = ['"', '\'', '`'];

/// How readily a value is taken for a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strictness {
    /// The file exists to hold secrets, so only what is plainly harmless is shown.
    Strict,
    /// A script or a file of other settings: a literal under a secret's name, or a known token.
    Script,
    /// A template, whose values are meant to be made up: only what looks like a real token.
    Example,
}

/// A line that gives a name a value, in parts that add up to it.
struct Assignment<'a> {
    /// All before the value, with an opening quote.
    head: &'a str,
    name: &'a str,
    /// It spans several lines if its quotes do.
    value: &'a str,
    /// The rest of its last line.
    tail: &'a str,
}

/// The text with placeholders, if it holds a secret.
pub fn mask(text: &str, strictness: Strictness) -> Option<String> {
    let (mut masked, mut rest) = (String::new(), text);
    while !rest.is_empty() {
        let line = first_line(rest);
        let length = match Assignment::at(rest, strictness) {
            Some(Assignment { head, name, value, tail }) => {
                masked += head;
                masked += &mask_value(name, value, strictness);
                // A second assignment, or a remark with the earlier key.
                let may_leak = may_leak(tail, strictness);
                masked +=
                    if may_leak { &tail[..usize::from(tail.starts_with(QUOTES))] } else { tail };
                head.len() + value.len() + tail.len()
            }
            None => {
                masked += if may_leak(line, strictness) { HIDDEN_LINE } else { line };
                line.len()
            }
        };
        let next = rest[length..].trim_start_matches(['\r', '\n']);
        masked += &rest[length..rest.len() - next.len()];
        rest = next;
    }
    (masked != text).then_some(masked)
}

/// Whether a JSON, YAML or similar text holds a secret value.
pub fn has_secret(text: &str, strictness: Strictness) -> bool {
    let entries = text.replace(['{', ','], "\n");
    mask(&entries, strictness).is_some()
        || words(text).any(|word| word.len() >= 16 && is_random(word))
}

fn first_line(text: &str) -> &str {
    text.split(['\r', '\n']).next().unwrap_or_default()
}

impl<'a> Assignment<'a> {
    /// Reads `NAME=VALUE` or `NAME: VALUE` at the start of a text, also in a comment or after `export`.
    fn at(text: &'a str, strictness: Strictness) -> Option<Self> {
        let line = first_line(text);
        let start = line.trim_start().trim_start_matches(['#', ';']).trim_start();
        let is_comment = start.len() < line.trim_start().len();
        let spaced = ["set -gx ", "set -Ux ", "set -x ", "setenv "];
        let (name, after) = match spaced.iter().find_map(|word| start.strip_prefix(word)) {
            Some(rest) => rest.split_once(' ')?,
            None => {
                let words = ["export ", "declare -x ", "readonly ", "set ", "$env:", "$env."];
                let rest = words.iter().find_map(|it| start.strip_prefix(it)).unwrap_or(start);
                let ends = [rest.find('='), rest.find(": "), rest.find("\":").map(|at| at + 1)];
                let end = ends.into_iter().flatten().min()?;
                let after = &rest[end + 1..];
                // PHP has `=>`.
                (&rest[..end], after.strip_prefix("> ").unwrap_or(after))
            }
        };
        let name = name.trim().trim_matches(QUOTES);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:@[]".contains(c);
        // A line of a key in Base64 may end in `=`.
        let is_data = name.len() >= 16 && after.trim_matches('=').is_empty() && is_random(name);
        if name.is_empty() || !name.chars().all(is_plain) || is_data || is_token(name) {
            return None;
        }
        let begin = line.len() - after.trim_start().len();
        let rest = &text[begin..];
        let spans_lines = !is_comment && strictness != Strictness::Script;
        let (begin, length) = match rest.chars().next().filter(|c| QUOTES.contains(c)) {
            Some(quote) => {
                let inner = if spans_lines || rest[1..].starts_with("-----") {
                    &rest[1..]
                } else {
                    first_line(&rest[1..])
                };
                (begin + 1, closing(inner, quote).unwrap_or(first_line(inner).len()))
            }
            None => (begin, first_line(rest).split(" #").next()?.trim_end().len()),
        };
        let (head, rest) = text.split_at(begin);
        let (value, rest) = rest.split_at(length);
        Some(Self { head, name, value, tail: first_line(rest) })
    }
}

fn closing(text: &str, quote: char) -> Option<usize> {
    text.match_indices(quote).map(|(at, _)| at).find(|at| !text[..*at].ends_with('\\'))
}

fn mask_value(name: &str, value: &str, strictness: Strictness) -> String {
    let name = name.to_ascii_lowercase();
    let name = name.rsplit(':').next().unwrap_or_default();
    let mut parts = name.rsplit(['_', '-', '.']);
    let last = parts.next().unwrap_or_default();
    let is_owned = |part: &&str| {
        matches!(*part, "key" | "pass" | "password" | "pwd" | "secret" | "token")
            && OWNERS.split(' ').any(|owner| owner == last)
    };
    let last = parts.next().filter(is_owned).unwrap_or(last);
    let is_plain = PLAIN_ENDS.split(' ').any(|end| end == last) && !name.contains("webhook")
        || ["sort_key", "partition_key"].iter().any(|it| name.ends_with(it));
    let is_named = !is_plain && names_a_secret(name);
    if let Some(masked) = mask_url(value, is_named, strictness) {
        return masked;
    }
    let is_number = value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let switches = ["", "true", "false", "yes", "no", "on", "off", "null", "none", "0", "1"];
    let is_secret = match strictness {
        _ if switches.contains(&&*value.to_ascii_lowercase()) || is_reference(value) => false,
        _ if has_token(value) => true,
        Strictness::Strict if is_number => {
            let is_count = value.len() <= 2 || last == "tokens" || name.starts_with("max_");
            (is_named && names_a_secret(last) && !is_count) || (!is_plain && value.len() > 12)
        }
        Strictness::Strict if is_path(value) || is_time(value) => false,
        Strictness::Strict => {
            let is_one_word =
                !value.starts_with("--") && !value.contains([' ', ',', '/', '@', '.']);
            is_named
                || has_bare_login(value)
                || matches!(last, "basic" | "login" | "user" | "username") && has_password(value)
                || may_leak(value, strictness) && (!is_plain || value.contains(['=', '\n']))
                || words(value).any(|word| word.len() >= 20 && is_random(word))
                || !is_plain
                    && is_one_word
                    && (value.len() >= 16 || value.contains(['!', '$', '%', '^', '&', '#']))
        }
        Strictness::Script => {
            let is_literal = !value.starts_with(['/', '~', '$', '('])
                && ![" ", "`", "${", "$(", "/$", ":$"].iter().any(|it| value.contains(it));
            let is_word = value.len() < 12 && value.chars().all(char::is_alphabetic);
            is_named && is_literal && !is_word && value.len() >= 6 || may_leak(value, strictness)
        }
        Strictness::Example => is_named && words(value).any(|it| it.len() >= 12 && is_random(it)),
    };
    if is_secret { placeholder(value) } else { value.to_owned() }
}

/// A placeholder that a program can parse as it would the value.
fn placeholder(value: &str) -> String {
    let (prefix, data) = value.split_at(if value.starts_with("base64:") { 7 } else { 0 });
    let is_made_of = |allowed: fn(char) -> bool| data.chars().all(allowed);
    let is_base64 = data.len() >= 24
        && data.len() % 4 == 0
        && data.ends_with('=')
        && is_made_of(|c| c.is_ascii_alphanumeric() || "+/-_=".contains(c));
    if is_made_of(|c| c.is_ascii_digit()) {
        "1".repeat(data.len())
    } else if data.len() >= 32 && is_made_of(|c| c.is_ascii_hexdigit() || c == '-') {
        data.replace(|c: char| c != '-', "0")
    } else if is_base64 {
        let length = data.trim_end_matches('=').len();
        let letters = "hiddenByCavvy".chars().chain(std::iter::repeat('A')).take(length);
        format!("{prefix}{}{}", String::from_iter(letters), &data[length..])
    } else if value.starts_with("[\"") && value.ends_with(']') {
        format!("[\"{PLACEHOLDER}\"]")
    } else if value.starts_with("{\"") && value.ends_with('}') {
        "{}".into()
    } else {
        PLACEHOLDER.into()
    }
}

fn is_path(value: &str) -> bool {
    let is_absolute = value.starts_with('/') && value.contains('.');
    (is_absolute || ["./", "../", "~/"].iter().any(|it| value.starts_with(it)))
        && value.chars().all(|c| c.is_alphanumeric() || "/._-~".contains(c))
        && !words(value).any(|word| word.len() >= 20)
}

/// As in `2030-01-31T12:00:00Z`.
fn is_time(value: &str) -> bool {
    value.len() <= 35
        && value.get(4..5) == Some("-")
        && value.get(10..11).is_some_and(|it| it == "T" || it == " ")
        && value.chars().all(|c| c.is_ascii_digit() || "TZ:+-. ".contains(c))
}

/// As in `user:password`, but not in Docker's `1000:1000`.
fn has_password(value: &str) -> bool {
    value
        .split_once(':')
        .is_some_and(|(user, rest)| user != rest && rest.contains(char::is_alphabetic))
}

/// Keeps where a URL leads, so that a program can still parse it.
fn mask_url(value: &str, is_named: bool, strictness: Strictness) -> Option<String> {
    let (scheme, rest) = value.split_once("://")?;
    let is_scheme = scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+:-".contains(c));
    if !is_scheme || rest.contains("://") || value.contains(char::is_whitespace) {
        return None;
    }
    // A password may hold any character, so the last `@` ends it.
    let (login, rest) = match rest.rsplit_once('@') {
        Some((login, rest)) => (Some(login), rest),
        None => (None, rest),
    };
    let is_real = |secret: &str| match strictness {
        _ if secret.is_empty() || is_reference(secret) => false,
        Strictness::Example => words(secret).any(|word| word.len() >= 12 && is_random(word)),
        Strictness::Strict | Strictness::Script => true,
    };
    let login = login.map(|login| match login.split_once(':') {
        Some((user, password)) if is_real(password) && !has_token(user) && !is_random(user) => {
            format!("{user}:{PLACEHOLDER}@")
        }
        Some((user, password)) if !is_real(password) && !has_token(user) => format!("{login}@"),
        None if !is_real(login) || !(scheme.contains("http") || is_random(login)) => {
            format!("{login}@")
        }
        _ => format!("{PLACEHOLDER}@"),
    });
    let (host, rest) = rest.split_at(rest.find(['/', '?', ';']).unwrap_or(rest.len()));
    let (path, query) = rest.split_at(rest.find(['?', ';']).unwrap_or(rest.len()));
    let is_secret = |part: &str, is_named: bool| {
        has_token(part) || is_real(part) && (is_named || words(part).any(is_random))
    };
    let is_key = is_named && login.is_none();
    let mut path = match path.len() > 1 && is_secret(path, is_key || assigns_a_secret(path)) {
        true => format!("/{PLACEHOLDER}"),
        false => path.to_owned(),
    };
    for parameter in query.split_inclusive(['?', '&', ';']) {
        let text = parameter.trim_end_matches(['?', '&', ';']);
        let (head, value) = text.split_at(text.find('=').map_or(0, |at| at + 1));
        let name = head.trim_end_matches('=').to_ascii_lowercase();
        // A part without a name may be the rest of a password that has one of the separators in it.
        let is_named = is_key
            || matches!(&*name, "" | "sig" | "signature" | "code")
            || names_a_secret(&name) && !matches!(&*name, "authsource" | "authmechanism");
        path += if is_secret(head, false) { "" } else { head };
        path += if is_secret(value, is_named) { PLACEHOLDER } else { value };
        path += &parameter[text.len()..];
    }
    Some(format!("{scheme}://{}{host}{path}", login.unwrap_or_default()))
}

/// As in `user:password@tcp(host)/name`, which has no scheme.
fn has_bare_login(value: &str) -> bool {
    let login = value.split_once('@').and_then(|(login, _)| login.split_once(':'));
    login.is_some_and(|(user, password)| {
        !user.contains(' ') && user != "mailto" && !password.is_empty() && !is_reference(password)
    })
}

/// Whether a value only names another variable.
fn is_reference(value: &str) -> bool {
    let braced = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
    braced.or(value.strip_prefix('$')).is_some_and(|name| {
        !name.starts_with(|c: char| c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
    })
}

fn names_a_secret(name: &str) -> bool {
    SECRET_PARTS.iter().any(|part| name.contains(part))
        || name.ends_with("pw")
        || name.split(['_', '-', '.']).any(|word| SECRET_WORDS.contains(&word))
}

/// Whether free text may give a secret away.
fn may_leak(text: &str, strictness: Strictness) -> bool {
    let has_login = || {
        let mut authorities =
            text.split("://").skip(1).filter_map(|it| it.split(['/', ' ']).next());
        authorities.any(|it| {
            it.split_once('@').is_some_and(|(login, _)| login.contains(':') && !login.contains('$'))
        })
    };
    has_token(text)
        || match strictness {
            Strictness::Strict => {
                has_login()
                    || assigns_a_secret(text)
                    || words(text).any(is_random)
                    || text.contains('\0')
            }
            Strictness::Script => {
                has_login()
                    || assigns_a_secret(text)
                        && words(text).any(|it| it.len() >= 12 && is_random(it))
            }
            Strictness::Example => false,
        }
}

/// As in `Password=x;` of a connection string, or in `old token: x`.
fn assigns_a_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let mut parts = text.split(['=', ':']).peekable();
    while let Some(part) = parts.next() {
        let name = part.trim_end().rsplit([' ', ';', '&', '?', '/']).next().unwrap_or_default();
        if (names_a_secret(name) || name == "sig")
            && parts.peek().is_some_and(|it| !it.trim().is_empty())
        {
            return true;
        }
    }
    false
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric())
}

fn has_token(text: &str) -> bool {
    text.contains("PRIVATE KEY-----")
        || text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_').any(is_token)
}

fn is_token(word: &str) -> bool {
    word.len() >= 16
        && TOKEN_PREFIXES.iter().any(|it| word.starts_with(it))
        && words(word).any(is_random)
}

/// Whether letters, digits and cases change more often in a word than in one that a person would make up.
fn is_random(word: &str) -> bool {
    let pairs = || word.bytes().zip(word.bytes().skip(1));
    let digits = pairs().filter(|(a, b)| a.is_ascii_digit() != b.is_ascii_digit()).count();
    let cases = pairs().filter(|(a, b)| a.is_ascii_lowercase() && b.is_ascii_uppercase()).count();
    word.len() >= 32
        || (word.len() >= 16 && digits > 0)
        || (word.len() >= 8 && (digits >= 3 || (digits + cases) * 4 >= word.len() + 4))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `expected`, `*` stands for the placeholder, and nothing for the text as it is.
    fn check(strictness: Strictness, cases: &[(&str, &str)]) {
        for (text, expected) in cases {
            let expected = expected.replace('*', PLACEHOLDER).replace("#!", HIDDEN_LINE);
            assert_eq!(mask(text, strictness).unwrap_or_default(), expected, "{text}");
        }
    }

    #[test]
    fn an_env_file_keeps_its_harmless_settings() {
        let harmless = [
            "PORT=3000\r\n\r\n# The database\r\nDB_HOST=db.example.com\r\n",
            "NODE_ENV=development # or production",
            "AWS_REGION=us-east-1\nMODEL=claude-sonnet-4-5-20250929\nTZ=Europe/Berlin",
            "APP_NAME=\"My Café\"\nAPI_KEY=\nAUTH_ENABLED=true\nMAX_TOKENS=4096\nTOKEN_TTL=3600",
            "NEXTAUTH_URL=http://localhost:3000/api/auth\nKEY_FILE=./tls/server.key",
            "DATABASE_URL=postgres://app@localhost:5432/shop_dev?sslmode=disable",
            "DATABASE_URL=postgres://app:${DB_PASSWORD}@db/shop\nTOKEN=${GITHUB_TOKEN}",
            "SUBJECT=mailto:a@example.com\nREPO=git@example.com:a/b\nAUTH_DB=users\nPASSWORD_MIN=8",
            "NODE_OPTIONS=--max-old-space-size=4096\nSTART=2024-01-01T00:00:00Z\nMAX_TOKEN=4096",
            "BCRYPT_SALT=10\nSORT_KEY=created_at\nSECRET_BACKEND=vault\nDOCKER_USER=1000:1000",
            "GOOGLE_APPLICATION_CREDENTIALS=./sa.json\nTLS_KEY=/etc/tls/server.key",
            "MONGO=mongodb://localhost:27017/app?authSource=admin&retryWrites=true",
            "ALLOWED_HOSTS=localhost,127.0.0.1\nuse flake\nlayout python3",
        ];
        check(Strictness::Strict, &harmless.map(|text| (text, "")));
    }

    #[test]
    fn an_env_file_loses_its_secret_values() {
        check(
            Strictness::Strict,
            &[
                ("PORT=1\nAPI_KEY=abc\n", "PORT=1\nAPI_KEY=*\n"),
                ("export db_password = 'two words' # local", "export db_password = '*' # local"),
                ("PIN=1234\nPASSWORD=a#b\nPASS=$ecret", "PIN=1111\nPASSWORD=*\nPASS=*"),
                (
                    "STRIPE=sk_live_4eC39HqLyjWDarjt\nOTHER=correct-horse-battery",
                    "STRIPE=*\nOTHER=*",
                ),
                ("DB_URL=mysql://me:p@ss/w@db:3306/a", "DB_URL=mysql://me:*@db:3306/a"),
                ("REDIS_URL=redis://:abc@localhost", "REDIS_URL=redis://:*@localhost"),
                ("SENTRY_DSN=https://abc@example.com/1", "SENTRY_DSN=https://*@example.com/1"),
                ("WEBHOOK_URL=https://example.com/a/b", "WEBHOOK_URL=https://example.com/*"),
                ("URL=https://example.com/?token=abc", "URL=https://example.com/?token=*"),
                (
                    "URL=jdbc:mysql://db/a?user=b&password=c&d",
                    "URL=jdbc:mysql://db/a?user=b&password=*&*",
                ),
                ("BASIC=admin:abc\nPROXY_USER=bob:abc\nDBPW=abc", "BASIC=*\nPROXY_USER=*\nDBPW=*"),
                ("  'APP_SECRET' => 'abc',", "  'APP_SECRET' => '*',"),
                ("DATABASE_URL=root:abc@tcp(db:3306)/a", "DATABASE_URL=*"),
                ("DB_URL=jdbc:oracle:thin:me/abc@db", "DB_URL=*"),
                ("PASSWORD_DB=abc\nDB_PASS_PROD=123456", "PASSWORD_DB=*\nDB_PASS_PROD=111111"),
                ("DB=Server=a;User=b;Password=c", "DB=*"),
                ("BROKERS=amqp://a:b@one,amqp://a:b@two", "BROKERS=*"),
                ("# OLD_KEY=abc\n# the admin's password: abc\n", "# OLD_KEY=*\n#!\n"),
                ("PORT=1 # token=abc\nA=\"b\" KEY=c", "PORT=1\nA=\"b\""),
                ("CERT=\"-----BEGIN PRIVATE KEY-----\nabc\n\"\nA=1", "CERT=\"*\"\nA=1"),
                ("K=-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0B==\n", "K=*\n#!\n"),
                ("KEY=\"a\\\"b\"\nTOKEN=\"unclosed\nA=1", "KEY=\"*\"\nTOKEN=\"*\nA=1"),
                ("//example.com/:_authToken=abc", "//example.com/:_authToken=*"),
                ("  npmAuthToken: abc", "  npmAuthToken: *"),
            ],
        );
    }

    #[test]
    fn a_placeholder_has_the_type_of_its_value() {
        let fernet = format!("KEY={}=", "x9-Z".repeat(11).split_at(43).0);
        let same_length = format!("KEY=hiddenByCavvy{}=", "A".repeat(30));
        check(
            Strictness::Strict,
            &[
                (&fernet, &same_length),
                (
                    &fernet.replace("KEY=", "KEY=base64:"),
                    &same_length.replace("KEY=", "KEY=base64:"),
                ),
                (
                    "ID=3f2504e0-4f89-41d3-9a0c-0305e82c3301",
                    "ID=00000000-0000-0000-0000-000000000000",
                ),
                ("KEYS=[\"a\", \"b\"]\nAUTH='{\"a\": 1}'", "KEYS=[\"*\"]\nAUTH='{}'"),
            ],
        );
    }

    #[test]
    fn a_script_keeps_all_but_literal_secrets() {
        check(
            Strictness::Script,
            &[
                ("export API_KEY='0a1b2c3d'\nhash -r", "export API_KEY='*'\nhash -r"),
                ("export DB_PASSWORD='Xk9$mPq(2vL'", "export DB_PASSWORD='*'"),
                ("set -gx TOKEN 0a1b2c3d", "set -gx TOKEN *"),
                (
                    "export INDEX=https://me:pw@example.com/a",
                    "export INDEX=https://me:*@example.com/a",
                ),
                ("SORT_KEY=name\nTOKEN=\"$(pass show a)\"\nif [ \"$a\" = b ]; then", ""),
            ],
        );
    }

    #[test]
    fn any_text_is_masked_without_a_panic_and_loses_a_named_secret() {
        let pieces =
            ["KEY", "=", ":", " ", "\"", "'", "\\", "#", "\n", "\r", "é", "://", "@", "a1"];
        let mut random = fastrand::Rng::with_seed(15);
        for _ in 0..20_000 {
            let noise: String = (0..8).map(|_| pieces[random.usize(..pieces.len())]).collect();
            for strictness in [Strictness::Strict, Strictness::Script] {
                let text = format!("{noise}\nAPI_KEY=c4n4ry0c4n4ry0\n{noise}");
                assert!(!mask(&text, strictness).unwrap().contains("c4n4ry"), "{text:?}");
            }
        }
    }
}
