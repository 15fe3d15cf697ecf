//! Things for a shell to try, so that the same attempt can be made where it must be refused and
//! where it must be allowed.

use cavvy_tests::model::quote;

/// Named shell commands.
#[derive(Default)]
pub struct Probes(Vec<(&'static str, String)>);

impl Probes {
    pub fn with(mut self, name: &'static str, command: impl Into<String>) -> Self {
        self.0.push((name, command.into()));
        self
    }

    /// A script that tries each, and prints how it went.
    pub fn script(&self) -> String {
        let line = |(name, command): &(&str, String)| {
            let [command, allowed, refused] =
                [command, &format!("{name}: allowed"), &format!("{name}: refused")]
                    .map(|text| quote(text));
            format!("sh -c {command} >/dev/null && echo {allowed} || echo {refused}\n")
        };
        self.0.iter().map(line).collect()
    }

    #[track_caller]
    pub fn assert_allowed(&self, output: &str) {
        self.assert_all("allowed", output);
    }

    #[track_caller]
    pub fn assert_refused(&self, output: &str) {
        self.assert_all("refused", output);
    }

    #[track_caller]
    fn assert_all(&self, outcome: &str, output: &str) {
        let mut others: Vec<_> = self.0.iter().map(|(name, _)| name).collect();
        others.retain(|name| !output.lines().any(|line| line == format!("{name}: {outcome}")));
        assert!(others.is_empty(), "not {outcome}: {others:?}\n{output}");
    }
}

/// A shell command that runs Python with `os`, `socket` and `sys` imported.
pub fn python(code: &str) -> String {
    format!("python3 -Ic {}", quote(&format!("import os, socket, sys\n{code}")))
}
