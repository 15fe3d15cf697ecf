//! `cavvyd`: runs coding agents in sandboxed workdirs, for clients of its gRPC socket.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The async threads mostly wait, and each costs memory in an idle daemon.
const MAX_THREADS: usize = 4;

/// Runs coding agents in sandboxed workdirs. It stays in the foreground, and logs to standard error.
#[derive(Parser)]
#[command(name = "cavvyd", version)]
struct Args {
    /// The socket to listen on [default: $XDG_RUNTIME_DIR/cavvy/cavvy.sock]
    #[arg(long, env = "CAVVY_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The folder for the journal, conversations and runtimes [default: ~/.local/state/cavvy]
    #[arg(long, env = "CAVVY_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The configuration file [default: ~/.config/cavvy/config.toml]
    #[arg(long, env = "CAVVY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Leave the terminal's session and close inherited descriptors, as when a client starts it
    #[arg(long)]
    detached: bool,
}

fn main() -> ExitCode {
    cavvy_sandbox::serve_if_helper();
    match run(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("cavvyd: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(Args { socket, state_dir, config, detached }: Args) -> anyhow::Result<()> {
    if detached {
        cavvy_sandbox::close_inherited_descriptors()?;
        // This fails only if the process leads a group already, as it does under a shell.
        let _ = rustix::process::setsid();
    }
    // Each open session holds about ten descriptors.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();

    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(cavvyd::serve(cavvyd::Paths { socket, state_dir, config }));
    // A scan of a large tree must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
