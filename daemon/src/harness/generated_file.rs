//! A file that a runtime needs, and that has to be made from what the runtime itself prints.

use std::time::Duration;

use cavvy_sandbox::{Command, Control};

use super::RuntimeConfig;
use super::command::capture;

const MAX_OUTPUT: usize = 16 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// A file that is made by running the runtime with `args`, and converting what it prints.
#[derive(Debug)]
pub struct GeneratedFile {
    pub(super) args: &'static [&'static str],
    /// The file's path inside the sandbox.
    pub(super) file: String,
    pub(super) convert: fn(&str, &RuntimeConfig) -> Option<String>,
}

impl GeneratedFile {
    /// `runtime` is the command that will start the runtime. Nothing else has run there yet.
    pub async fn run(
        &self,
        sandbox: &Control,
        runtime: &Command,
        setup: &RuntimeConfig,
    ) -> Result<(), String> {
        let run = async |argv: Vec<&str>, input: String| {
            let command =
                Command { argv: argv.into_iter().map(String::from).collect(), ..runtime.clone() };
            let ran = tokio::time::timeout(
                TIME_LIMIT,
                capture(sandbox.clone(), command, input.into(), MAX_OUTPUT),
            );
            let ran = ran.await.map_err(|_| "it took too long")??;
            if ran.code == 0 { Ok(ran.stdout) } else { Err(crate::text::sample(&ran.stderr)) }
        };
        let printed = run([&[&*runtime.argv[0]], self.args].concat(), String::new()).await?;
        let content = (self.convert)(&printed, setup).ok_or("its answer was not understood")?;
        run(vec!["/bin/sh", "-c", r#"/bin/cat > "$0""#, &self.file], content).await.map(drop)
    }
}
