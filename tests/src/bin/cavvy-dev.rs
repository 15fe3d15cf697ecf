//! The programs behind `make test` and its kin, `make demo`, `make bench` and `make soak`.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use cavvy_tests::fixture::{
    AcpAgent, LiteLlm, Runtime, acp_python, acp_schema, acpx, node, official_sdks, pnpm_versions,
    py_spy,
};
use cavvy_tests::{bench, demo, projects, real, released, soak};
use clap::Parser;

/// Works with the cavvy and cavvyd that were built beside this program.
#[derive(Parser)]
enum Task {
    /// Fetch the tested runtimes, LiteLLM, the SDKs and pnpm into the tests' cache, unless they are there
    Fetch,
    /// Run the real codex in a scratch folder
    Demo {
        /// A real model as PROVIDER/NAME, with its key in the usual variable
        #[arg(long)]
        model: Option<String>,
    },
    /// Draw a real run as an SVG picture, for the README
    Picture { file: std::path::PathBuf },
    /// Add what a release stores and prints to tests/pinned
    Pin {
        /// The release's version or commit
        name: String,
        /// The folder of its cavvy and cavvyd, which every user can read
        binaries: std::path::PathBuf,
    },
    /// Run tool calls, a policy and an overflow against llama.cpp's server
    Real {
        #[command(flatten)]
        server: real::Server,
        /// Only the checks whose name holds this text
        #[arg(default_value = "")]
        filter: String,
    },
    /// Run the tests of well-known projects outside and inside a sandbox, and compare the results
    Projects {
        /// Only the projects whose ecosystem or name holds this text
        #[arg(default_value = "")]
        filter: String,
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
    /// Load one daemon with turns and faults, and fail if it loses or leaks anything
    Soak {
        /// What the clients' choices follow from [default: a random one]
        #[arg(long)]
        seed: Option<u64>,
        #[arg(long, default_value = "10000")]
        turns: u32,
        /// The command sessions that are open at once
        #[arg(long, default_value = "200")]
        commands: u32,
        /// The codex sessions that are open at once
        #[arg(long, default_value = "10")]
        agents: u32,
        /// How long the idle sandboxes are left alone, in seconds
        #[arg(long, default_value = "180")]
        idle: u64,
        /// The size of the largest flood of output, in MiB
        #[arg(long, default_value = "2048")]
        flood: u64,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Fetch => {
            println!("node: {}", node().display());
            for runtime in Runtime::ALL {
                println!("{}: {}", runtime.name(), runtime.program().display());
            }
            for agent in AcpAgent::SHIPPED.into_iter().chain([AcpAgent::Goose]) {
                println!("{}: {}", agent.name(), agent.prefix().display());
            }
            println!("litellm: {}", LiteLlm::program().display());
            println!("openai and anthropic: {}", official_sdks().display());
            println!("acpx: {}", acpx().display());
            println!("ACP's Python SDK: {}", acp_python().display());
            println!("ACP's schema: {}", acp_schema().display());
            println!("pnpm: {:?}", pnpm_versions());
            println!("py-spy: {}", py_spy().display());
        }
        Task::Real { server, filter } => real::run(&server, &filter)?,
        Task::Projects { filter } => projects::run(&filter)?,
        Task::Demo { model } => demo::run(model.as_deref())?,
        Task::Picture { file } => std::fs::write(file, demo::picture())?,
        Task::Pin { name, binaries } => released::pin(&name, &binaries.canonicalize()?),
        Task::Bench { filter, runs } => {
            ensure!(bench::run(&filter, runs.get())?, "a target was missed");
        }
        Task::Soak { seed, turns, commands, agents, idle, flood } => {
            let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
            let (idle, flood) = (Duration::from_secs(idle), flood << 20);
            soak::run(soak::Plan { seed, turns, commands, agents, idle, flood })?;
        }
    }
    Ok(())
}
