//! Tells whether a line waits on purpose.

use super::ShellLine;
use super::word::Word;

/// Their subcommand `wait` waits.
const CLIENTS: &[&str] =
    &["argo", "argocd", "aws", "az", "docker", "gcloud", "kubectl", "oc", "podman"];
const INTERPRETERS: &[&str] = &["bun", "node", "perl", "php", "python", "ruby"];

/// Whether a line runs `sleep`, `wait`, a command such as `kubectl wait`, or an inline script that
/// sleeps. It may compute for seconds on a hostile line.
pub fn waits(text: &str) -> bool {
    let has_duration = |rest: &str| {
        let duration = rest.trim_start_matches([' ', '(']);
        duration.len() < rest.len()
            && duration.starts_with(|c: char| c.is_ascii_digit() || ".$".contains(c))
    };
    let script_sleeps = text.split("sleep").skip(1).any(has_duration);
    let is_waiting = |words: &Vec<Word>| {
        let Some((first, args)) = words.split_first() else { return false };
        match first.program().unwrap_or_default() {
            "sleep" => !args.is_empty(),
            "wait" => true,
            name if CLIENTS.contains(&name) => args.iter().any(|word| word.is("wait")),
            name => {
                let name = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
                // Without an operand its script is a here-document.
                let is_inline = args.iter().all(|word| word.text.starts_with('-'))
                    || args.iter().any(|word| ["-c", "-e", "-r"].iter().any(|it| word.is(it)));
                script_sleeps && is_inline && INTERPRETERS.contains(&name)
            }
        }
    };
    (text.contains("sleep") || text.contains("wait"))
        && ShellLine::analyse(text).commands.iter().any(is_waiting)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_only_mentions_sleep_does_not_wait() {
        for line in [
            "sleep 5; cat log",
            "curl example.com || /bin/sleep .5",
            "sleep \"$PAUSE\"",
            "timeout 9 sh -c 'until test -f a; do sleep 1; done'",
            "make & wait",
            "python -c 'import time; time.sleep(2)'",
            "python3 - <<END\nimport time\ntime.sleep(2)\nEND",
            "kubectl wait pod/a",
        ] {
            assert!(waits(line), "{line}");
        }
        for line in [
            "grep -rn sleep .",
            "cat sleep.log",
            "pytest test_sleep2.py",
            "rg await",
            "grep -r wait .",
            "echo sleep 5",
            "git commit -m 'sleep 5; wait'",
            "ls # wait",
            "python a.py | grep 'sleep(2)'",
        ] {
            assert!(!waits(line), "{line}");
        }
    }
}
