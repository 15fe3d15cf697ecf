//! The programs behind `make test`, `make demo` and `make bench`.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use cavvy_tests::fixture::{LiteLlm, Runtime};
use cavvy_tests::{bench, demo};
use clap::Parser;

/// Works with the cavvy and cavvyd that were built beside this program.
#[derive(Parser)]
enum Task {
    /// Fetch the tested runtimes and LiteLLM into the tests' cache, unless they are there
    Fetch,
    /// Run the real codex in a scratch folder
    Demo {
        /// A real model as PROVIDER/NAME, with its key in the usual variable
        #[arg(long)]
        model: Option<String>,
    },
    /// Compare cavvy with its baselines, and fail if a target is missed
    Bench {
        /// Only the benchmarks whose name holds this text
        #[arg(default_value = "")]
        filter: String,
        /// The number of samples on each side
        #[arg(long, default_value = "15")]
        runs: NonZeroUsize,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Fetch => {
            for runtime in Runtime::ALL {
                println!("{}: {}", runtime.name(), runtime.program().display());
            }
            println!("litellm: {}", LiteLlm::program().display());
        }
        Task::Demo { model } => demo::run(model.as_deref())?,
        Task::Bench { filter, runs } => {
            ensure!(bench::run(&filter, runs.get())?, "a target was missed");
        }
    }
    Ok(())
}
