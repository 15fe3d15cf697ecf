//! `cavvyd`: runs coding agents in sandboxed workdirs, for clients of its gRPC socket.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use cavvyd::{ActivatedSocket, HubFlags, JoinFlags, Paths};
use clap::{CommandFactory, Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The async threads mostly wait, and each costs memory in an idle daemon.
const MAX_THREADS: usize = 4;

#[global_allocator]
static ALLOCATOR: cavvy_sandbox::Allocator = cavvy_sandbox::Allocator;

/// Runs coding agents in sandboxed workdirs. It stays in the foreground, and logs to standard error.
///
/// An edit of the configuration holds from the next request. SIGTERM gives running turns some time to end. Under systemd
/// it takes the socket that it is passed, and logs to the journal.
#[derive(Parser)]
#[command(name = "cavvyd", version)]
struct Args {
    /// The socket to listen on [default: $XDG_RUNTIME_DIR/cavvy/cavvy.sock]
    #[arg(long, global = true, env = "CAVVY_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The folder for the journal, conversations and runtimes [default: ~/.local/state/cavvy]
    #[arg(long, global = true, env = "CAVVY_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The configuration file [default: ~/.config/cavvy/config.toml]
    #[arg(long, global = true, env = "CAVVY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Register as a runner of the hub that printed this token. Later starts reconnect without it
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// The name to join under [default: `name` under [runner], or the host's]
    #[arg(long, requires = "join")]
    name: Option<String>,
    /// Leave the terminal's session and close inherited descriptors, as when a client starts it
    #[arg(long)]
    detached: bool,
    /// Manage the cgroup that it starts in, which has to be delegated to it alone
    #[arg(long)]
    delegated: bool,
    /// Check the configuration, its defaults, profiles and policies, and exit
    #[arg(long)]
    check: bool,
    /// Print the manual page
    #[arg(long, hide = true)]
    manual: bool,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// Serve the same API for a fleet of runners, and run nothing here
    Hub {
        /// Where clients and runners connect [default: `listen` under [remote]]
        #[arg(long, value_name = "HOST:PORT", value_parser = address)]
        listen: Option<SocketAddr>,
        /// A server of the NATS cluster that hubs share [default: `nats` under [hub], or a private one]
        #[arg(long, value_name = "URL", value_delimiter = ',')]
        nats: Vec<String>,
    },
}

fn address(text: &str) -> std::io::Result<SocketAddr> {
    let mut all: Vec<_> = std::net::ToSocketAddrs::to_socket_addrs(text)?.collect();
    all.sort_by_key(SocketAddr::is_ipv6);
    all.first().copied().ok_or_else(|| std::io::Error::other("the name has no address"))
}

fn main() -> ExitCode {
    cavvy_sandbox::serve_if_helper();
    cavvy_agent::serve_if_agent();
    match run(Args::parse()) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("cavvyd: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { socket, state_dir, config, detached, delegated, check, manual, join, name, role } =
        args;
    anyhow::ensure!(
        role.is_none() || join.is_none(),
        "a hub cannot join another; leave out --join"
    );
    if manual {
        clap_mangen::Man::new(Args::command()).render(&mut std::io::stdout())?;
        return Ok(ExitCode::SUCCESS);
    }
    if check {
        return cavvyd::check(config).map(|()| ExitCode::SUCCESS);
    }
    let activated = if detached { None } else { ActivatedSocket::take()? };
    if detached {
        cavvy_sandbox::close_inherited_descriptors()?;
        // This fails only if the process leads a group already, as it does under a shell.
        let _ = rustix::process::setsid();
        if !delegated && let Some(code) = cavvyd::run_in_scope() {
            return Ok(code.into());
        }
    }
    // Each open session holds about ten descriptors.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    cavvyd::start_logging();
    cavvy_sandbox::Allocator::configure();

    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    // A thread for blocking work stops ten seconds after the last of it.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .on_thread_stop(cavvy_sandbox::release_free_memory)
        .enable_all()
        .build()?;
    let paths = Paths { socket, state_dir, config };
    let outcome = match role {
        None => runtime.block_on(cavvyd::serve(
            paths,
            activated,
            delegated,
            JoinFlags { token: join, name },
        )),
        Some(Role::Hub { listen, nats }) => {
            runtime.block_on(cavvyd::serve_hub(paths, activated, HubFlags { listen, nats }))
        }
    };
    // A scan of a large tree must not hold up the exit.
    runtime.shutdown_background();
    outcome.map(|()| ExitCode::SUCCESS)
}
