//! The command line.

mod admin;
mod audit;
mod commit;
mod settings;
mod usage;
mod values;
mod web;

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use cavvy::v1::Phase;
use clap::builder::NonEmptyStringValueParser as NonEmpty;
use clap::{Args, Parser, Subcommand};

pub use self::admin::{RunnersCommand, StorageCommand, TokenCommand};
pub use self::audit::Audit;
pub use self::commit::Commit;
pub use self::settings::*;
pub use self::usage::{Usage, UsageBy};
use self::values::{dollars, pair, phase};
pub use self::web::Web;
use crate::exit::ExitCodes;

/// Runs coding agents in sandboxes.
#[derive(Debug, Parser)]
#[command(name = "cavvy", version)]
pub struct Cli {
    /// Print one JSON object per line
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    /// Use the daemon at this socket, and never start one [env: CAVVY_SOCKET]
    #[arg(long, global = true, value_name = "PATH", help_heading = "Global options")]
    pub socket: Option<PathBuf>,
    /// Use the daemon at https://HOST:PORT, with CAVVY_TOKEN and CAVVY_CA_CERT [env: CAVVY_SERVER]
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    #[arg(conflicts_with = "socket")]
    pub server: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

// The commands of `cavvy`. Building every command's arguments would be a large part of a short
// command's time. They are added late, so a doc comment on an `Args` would replace the description
// of its command.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run one turn of a new session; with -c, of this folder's latest
    Run(Run),
    /// Talk with an agent, in a new session or an existing one
    Chat(Chat),
    /// Open codex's own interface, in the sandbox
    Codex(Interface),
    /// Open Claude Code's own interface, in the sandbox
    Claude(Interface),
    /// Open opencode's own interface, in the sandbox
    Opencode(Interface),
    /// Be an editor's agent: speak the Agent Client Protocol on standard input and output
    Acp(Acp),
    /// Run any command in the sandbox, with no model
    Exec(Exec),
    /// Open your shell in the sandbox
    Shell(Shell),
    /// Run another turn of a session; with -C, of a fork of it in that folder
    #[command(override_usage = "cavvy resume [OPTIONS] <SESSION> <PROMPT>\n       \
                                cavvy resume [OPTIONS] --handle <FILE> <PROMPT>")]
    Resume(Resume),
    /// Replace a session's conversation with a summary, to make room in the context window
    Compact(SessionArg),
    /// Go back to a session's open interface, or else replay its events until the running turn ends
    Attach {
        #[command(flatten)]
        session: SessionArg,
        /// Begin with the event that has this sequence number [default: 1]
        #[arg(long, value_name = "SEQ")]
        from: Option<u64>,
    },
    /// Put a message into a session's running turn
    #[command(override_usage = "cavvy say [OPTIONS] [SESSION] <TEXT>")]
    Say {
        #[command(flatten)]
        session: SessionArg,
        /// What to tell the agent, or - to read it from standard input
        text: Option<String>,
        /// Do not add piped input to the message
        #[arg(long)]
        no_stdin: bool,
    },
    /// List the approvals that wait for an answer
    Approvals {
        /// Only this session's
        #[arg(value_parser = NonEmpty::new())]
        session: Option<String>,
    },
    /// Allow what an approval asks about
    Approve {
        /// The approval's id, from `cavvy approvals`
        #[arg(value_parser = NonEmpty::new())]
        id: String,
        /// Allow the like for the rest of the session too
        #[arg(long)]
        always: bool,
    },
    /// Refuse what an approval asks about
    Deny {
        /// The approval's id, from `cavvy approvals`
        #[arg(value_parser = NonEmpty::new())]
        id: String,
        /// What to tell the model, which then goes on with its turn
        reason: Option<String>,
    },
    /// Work with policy files
    #[command(subcommand)]
    Policy(Policy),
    /// Print a session's stored events
    Log {
        #[command(flatten)]
        session: SessionArg,
        /// Only this turn
        #[arg(long, value_name = "N")]
        turn: Option<NonZeroU32>,
    },
    /// Print what a session changed, as a patch that `git apply` takes
    Diff(Diff),
    /// Print a file as a session has it, also a staged or uploaded one
    #[command(override_usage = "cavvy cat [OPTIONS] [SESSION] <PATH>")]
    Cat {
        #[command(flatten)]
        session: SessionArg,
        /// The file
        path: Option<PathBuf>,
    },
    /// Commit a session's changes on a new branch; the checkout and the index stay as they are
    Commit(Commit),
    /// Put files back as they were before a turn; a second undo takes the first back
    Undo(Undo),
    /// Take the files and the conversation back to the end of a turn
    #[command(after_help = "The later turns are kept, and a rewind to one of them brings it back.")]
    Rewind(Rewind),
    /// Merge your changes into a staged or uploaded session's files, marking the conflicts
    Rebase(SessionArg),
    /// Write a staged or uploaded session's changes to its workdir
    #[command(after_help = "Beside the id of an uploaded session, -C names the folder that gets \
                            its changes, in place of the one that was uploaded.")]
    Apply(Apply),
    /// Drop a staged session's changes
    Discard(SessionArg),
    /// Print the changes to files as they happen, or run a command on them, with no agent
    Watch(Watch),
    /// Describe a session
    Show(SessionArg),
    /// List sessions, the most recently used first
    Ls(Ls),
    /// Print the starts, approvals and ends of all the sessions that you may see, as they happen
    Events {
        /// Only those of sessions that have this tag
        #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
        meta: Vec<(String, String)>,
    },
    /// End a session's running turn, and those that wait behind it
    Cancel {
        #[command(flatten)]
        session: SessionArg,
        /// Only this turn
        #[arg(long, value_name = "N")]
        turn: Option<NonZeroU32>,
    },
    /// Cancel a session's turns and stop its runtime; it stays resumable
    Close(SessionArg),
    /// Print a session's handle, and let it close once its turns have ended
    Detach(SessionArg),
    /// Remove sessions; their workdirs are not touched
    Rm {
        /// The sessions' ids
        #[arg(required = true, value_name = "SESSION", value_parser = NonEmpty::new())]
        sessions: Vec<String>,
        /// Cancel their turns and drop their unapplied changes, instead of refusing
        #[arg(short, long)]
        force: bool,
    },
    /// Show what the state folder holds, by kind and by session
    Storage {
        #[command(subcommand)]
        command: Option<StorageCommand>,
    },
    /// Show what model calls have cost, and the daily budgets
    Usage(Usage),
    /// Write a session to one file
    #[command(override_usage = "cavvy export [OPTIONS] [SESSION] <FILE>")]
    Export {
        #[command(flatten)]
        session: SessionArg,
        /// The file to write, or - for standard output
        file: Option<PathBuf>,
    },
    /// Store an exported file as a new session
    Import {
        /// The file to read, or - for standard input
        file: PathBuf,
        /// The folder in which the session goes on [default: the current folder]
        #[arg(short = 'C', long, value_name = "DIR")]
        workdir: Option<PathBuf>,
        /// On a hub, the runner that has the folder
        #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
        runner: Option<String>,
    },
    /// Open the web console, with a link that signs one browser in
    Web(Web),
    /// List the harnesses and what each can do
    Harnesses,
    /// Fetch the tested version of a harness's runtime
    Install {
        /// A name from `cavvy harnesses`
        harness: String,
    },
    /// Try the sandbox, the runtimes and the keys, and say how to cure what fails
    Doctor,
    /// Admit clients on other machines
    #[command(subcommand)]
    Token(TokenCommand),
    /// List a hub's runners, or drain or revoke one
    Runners {
        #[command(subcommand)]
        command: Option<RunnersCommand>,
    },
    /// Send a folder to a hub, and print its tree's name for another client to use
    Upload(Upload),
    /// List who did what, and who was refused
    Audit(Audit),
    /// Start no new turn, and wait until the running ones have ended
    Drain {
        /// Take turns again
        #[arg(long)]
        undo: bool,
    },
    /// Stop the daemon, interrupting its turns
    Shutdown,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Scale pictures down to fit into one prompt, in place, for the Python SDK
    #[command(hide = true)]
    FitImages { files: Vec<PathBuf> },
}

// The arguments that name a session.
#[derive(Debug, Args)]
pub struct SessionArg {
    /// The session's id, or 4 or more of its first characters [default: this folder's latest agent
    /// session]
    #[arg(value_name = "SESSION", value_parser = NonEmpty::new())]
    pub named: Option<String>,
    /// Take the latest agent session of this folder [default: the current folder]
    #[arg(short = 'C', long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// The session that these stand for. It is filled in before the command runs.
    #[arg(skip)]
    pub id: String,
}

// The arguments of `cavvy ls`.
#[derive(Debug, Args)]
pub struct Ls {
    /// List all of them, as --json does, instead of the agents' latest 20
    #[arg(short, long, conflicts_with = "limit")]
    pub all: bool,
    /// List at most this many
    #[arg(short = 'n', long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    /// List only this folder's, or else those of the nearest folder around it that has any
    #[arg(long)]
    pub here: bool,
    /// As --here, for another folder
    #[arg(short = 'C', long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// List the sessions of `exec` and `shell` too
    #[arg(long)]
    pub exec: bool,
    /// List only those that have this tag
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub meta: Vec<(String, String)>,
    /// List only those in which an approval waits for an answer
    #[arg(long)]
    pub waiting: bool,
}

// The arguments of `cavvy upload`.
#[derive(Debug, Args)]
pub struct Upload {
    /// The folder to send
    #[arg(value_name = "DIR", default_value = ".")]
    pub folder: PathBuf,
    /// Leave out matching files; a pattern as in .gitignore, such as 'private/'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub hide: Vec<String>,
    /// Send matching secrets too, which are left out by default
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub show: Vec<String>,
    /// Leave out what this session hides too
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    pub session: Option<String>,
}

// The subcommands of `cavvy policy`.
#[derive(Debug, Subcommand)]
pub enum Policy {
    /// Validate policy files, and try them on a sample
    #[command(after_help = "Exit codes: 0 for valid files and for allow, 1 for deny, 2 for a \
                            wrong file, 3 for ask.")]
    Check(PolicyCheck),
}

// The arguments of `cavvy policy check`.
#[derive(Debug, Args)]
pub struct PolicyCheck {
    /// Files of [[policy]] tables, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// Judge a sample: input, tool_call:NAME, tool_result:NAME, output, files or network
    #[arg(long, visible_alias = "phase", value_name = "PHASE[:TOOL]", value_parser = phase)]
    pub on: Option<(Phase, String)>,
    /// The sample's text, such as a command for bash, or - for standard input
    #[arg(long, requires = "on", allow_hyphen_values = true)]
    pub text: Option<String>,
    /// A label that the session has
    #[arg(long, requires = "on", value_name = "NAME=VALUE", value_parser = pair)]
    pub label: Vec<(String, String)>,
    /// What the turn has cost so far
    #[arg(long, requires = "on", value_name = "USD", value_parser = dollars)]
    pub cost: Option<f64>,
}

// The arguments of `cavvy diff`.
#[derive(Debug, Args)]
pub struct Diff {
    #[command(flatten)]
    pub session: SessionArg,
    /// Only this turn
    #[arg(long, value_name = "N")]
    pub turn: Option<NonZeroU32>,
    /// Print a line for each file instead
    #[arg(long)]
    pub stat: bool,
    /// Ignored and generated folders too
    #[arg(long)]
    pub all: bool,
    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

// The arguments of `cavvy undo`.
#[derive(Debug, Args)]
pub struct Undo {
    #[command(flatten)]
    pub session: SessionArg,
    /// The turn to take back, or the undo to redo [default: the last that changed something]
    #[arg(long, value_name = "N")]
    pub turn: Option<NonZeroU32>,
    /// An uploaded session's apply to take back, by the number that it printed
    #[arg(long, value_name = "N", conflicts_with = "turn")]
    pub apply: Option<NonZeroU32>,
    /// Take back all the turns after this one; 0 is the session's start
    #[arg(long, value_name = "N", conflicts_with_all = ["turn", "apply", "no_turn"])]
    pub to: Option<u32>,
    /// Leave the undo of a turn to the caller, which is the Python SDK
    #[arg(long, hide = true, conflicts_with = "turn")]
    pub no_turn: bool,
    #[command(flatten)]
    pub overwrite: OverwriteArgs,
}

// The arguments of `cavvy rewind`.
#[derive(Debug, Args)]
pub struct Rewind {
    #[command(flatten)]
    pub session: SessionArg,
    /// The turn to go back to; 0 is the session's start
    #[arg(long, value_name = "N")]
    pub to: u32,
    #[command(flatten)]
    pub overwrite: OverwriteArgs,
}

// The arguments of `cavvy apply`.
#[derive(Debug, Args)]
pub struct Apply {
    #[command(flatten)]
    pub session: SessionArg,
    #[command(flatten)]
    pub overwrite: OverwriteArgs,
    /// Generated folders too, such as node_modules
    #[arg(long)]
    pub all: bool,
    /// What happens when a policy asks [default: wait on a terminal, else deny]
    #[arg(long)]
    pub on_ask: Option<OnAsk>,
    /// Only these files and folders; the other changes wait for a later apply
    #[arg(last = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

// The options of a command that overwrites files.
#[derive(Debug, Args)]
pub struct OverwriteArgs {
    /// List what would change, and touch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go ahead in spite of conflicts, overwriting the later changes
    #[arg(short, long)]
    pub force: bool,
}

// The arguments of `cavvy watch`.
#[derive(Debug, Args)]
pub struct Watch {
    /// The files and folders to watch
    #[arg(required = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Run this at the start and after changes, outside any sandbox, with the changes as lines of
    /// JSON on its input
    #[arg(last = true)]
    pub command: Vec<OsString>,
    /// Merge changes until there has been none for this long [default: 50ms with a command]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub debounce: Option<Duration>,
    /// Begin with what has changed since the event that had this cursor
    #[arg(long, value_name = "CURSOR", value_parser = NonEmpty::new())]
    pub since: Option<String>,
    /// On a change, stop the command if it is running and start it again
    #[arg(short, long, requires = "command")]
    pub restart: bool,
    /// Do not run the command before the first change
    #[arg(short, long, requires = "command")]
    pub postpone: bool,
    /// Leave out ignored files and editors' swap files, as is done with a command
    #[arg(long, conflicts_with = "track_all")]
    pub skip_ignored: bool,
    /// Make no diffs and copy no file, as is done with a command
    #[arg(long)]
    pub no_diffs: bool,
    /// Report only paths that match; a pattern as in .gitignore, such as '*.rs'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub include: Vec<String>,
    /// Do not report paths that match
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub exclude: Vec<String>,
    /// Enter ignored folders too, such as node_modules
    #[arg(long)]
    pub track_all: bool,
    /// On a hub, the runner that has the folder
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub runner: Option<String>,
}

// The arguments of `cavvy run`.
#[derive(Debug, Args)]
pub struct Run {
    /// What to ask the agent, or - to read it from standard input
    pub prompt: String,
    /// Go on with this folder's latest agent session, or its latest of --harness
    #[arg(short, long = "continue")]
    pub continues: bool,
    /// Make this many staged tries at once, which share the cost limits, and compare them
    #[arg(long, value_name = "N", conflicts_with = "continues")]
    pub attempts: Option<u32>,
    /// The session that --continue stands for. It is filled in before the command runs.
    #[arg(skip)]
    pub session: Option<String>,
    /// Send this picture with the prompt: a PNG, JPEG, GIF or WebP file, scaled down if need be
    #[arg(short, long = "image", value_name = "FILE")]
    pub images: Vec<PathBuf>,
    /// Do not add piped input to the prompt
    #[arg(long)]
    pub no_stdin: bool,
    #[command(flatten)]
    pub turn: TurnArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
}

// The arguments of `cavvy resume`.
#[derive(Debug, Args)]
pub struct Resume {
    /// The session's id, unless --handle is given
    #[arg(value_name = "SESSION")]
    pub first: Option<String>,
    /// What to ask the agent, or - to read it from standard input
    #[arg(value_name = "PROMPT")]
    pub second: Option<String>,
    /// Resume from a handle that `cavvy detach` printed; - reads standard input
    #[arg(long, value_name = "FILE")]
    pub handle: Option<PathBuf>,
    /// First merge your changes into the session's files, so that the agent can resolve conflicts
    #[arg(long, conflicts_with_all = ["handle", "workdir", "upload"])]
    pub rebase: bool,
    /// Send this picture with the prompt: a PNG, JPEG, GIF or WebP file, scaled down if need be
    #[arg(short, long = "image", value_name = "FILE")]
    pub images: Vec<PathBuf>,
    /// Do not add piped input to the prompt
    #[arg(long)]
    pub no_stdin: bool,
    #[command(flatten)]
    pub turn: TurnArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
}

// The arguments of `cavvy exec`.
#[derive(Debug, Args)]
pub struct Exec {
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<String>,
    /// Run it as another turn of this session, on its files; an agent's keeps its own options
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    pub session: Option<String>,
    /// Run it on a terminal, as an interactive program needs
    #[arg(short, long)]
    pub tty: bool,
    #[command(flatten)]
    pub turn: TurnArgs,
}

// The arguments of `cavvy shell`.
#[derive(Debug, Args)]
#[command(mut_arg("detach", |detach| detach.hide(true)))]
pub struct Shell {
    /// Run it as another turn of this session, on its files; an agent's keeps its own options
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    pub session: Option<String>,
    #[command(flatten)]
    pub turn: TurnArgs,
}

// The arguments of `cavvy chat`.
#[derive(Debug, Args)]
pub struct Chat {
    /// The session to go on with [default: a new one]
    #[arg(value_parser = NonEmpty::new())]
    pub session: Option<String>,
    /// The first message; it needs no SESSION before it, unless it looks like an id
    #[arg(value_parser = NonEmpty::new())]
    pub prompt: Option<String>,
    /// Go on with this folder's latest agent session, or its latest of --harness
    #[arg(short, long = "continue")]
    pub continues: bool,
    /// Send this picture with the first prompt: a PNG, JPEG, GIF or WebP file, scaled down if need be
    #[arg(short, long = "image", value_name = "FILE")]
    pub images: Vec<PathBuf>,
    #[command(flatten)]
    pub settings: SettingArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
}

// The arguments of `cavvy acp`.
#[derive(Debug, Args)]
#[command(mut_arg("workdir", |it| it.help("The workdir [default: the folder that the editor names]")))]
#[command(mut_arg("on_ask", |it| it.help("What happens when a policy asks [default: wait]")))]
pub struct Acp {
    #[command(flatten)]
    pub settings: SettingArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
    /// Be the process that cancels the turns of a `cavvy acp` that has died
    #[arg(long, hide = true)]
    pub watcher: bool,
}

// The arguments of `cavvy codex`, `cavvy claude` and `cavvy opencode`.
#[derive(Debug, Args)]
pub struct Interface {
    /// A prompt to begin with
    pub prompt: Option<String>,
    /// Send this picture with that prompt: a PNG, JPEG, GIF or WebP file, scaled down if need be
    #[arg(short, long = "image", value_name = "FILE", requires = "prompt")]
    pub images: Vec<PathBuf>,
    /// Go on with this folder's latest session of this harness
    #[arg(short = 'c', long = "continue", conflicts_with = "session")]
    pub latest: bool,
    /// Go on with this session
    #[arg(short = 'r', long, visible_alias = "resume", value_name = "ID", value_parser = NonEmpty::new())]
    pub session: Option<String>,
    #[command(flatten)]
    pub settings: SettingArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
}

/// What can still be told from a command line that does not parse: how to report the error.
#[derive(Debug, PartialEq)]
pub struct UsageContext {
    pub json: bool,
    pub codes: ExitCodes,
}

impl UsageContext {
    pub fn of(arguments: &[OsString]) -> Self {
        let mut words = arguments.iter().skip(1).take_while(|word| *word != "--");
        let json = words.clone().any(|word| word == "--json");
        let mut codes = ExitCodes::Usual;
        while let Some(word) = words.next() {
            if word == "--socket" || word == "--server" || word == "-C" {
                words.next();
            } else if !word.as_encoded_bytes().starts_with(b"-") {
                codes = if word == "exec" || word == "shell" {
                    ExitCodes::Exec
                } else {
                    ExitCodes::Usual
                };
                break;
            }
        }
        Self { json, codes }
    }
}

#[cfg(test)]
pub fn parse(line: &str) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(std::iter::once("cavvy").chain(line.split(' ')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        <Cli as clap::CommandFactory>::command().debug_assert();
    }

    #[test]
    fn its_arguments_leave_a_commands_description_alone() {
        let mut cli = <Cli as clap::CommandFactory>::command();
        let before = cli.clone();
        cli.build();
        for command in before.get_subcommands() {
            let built = cli.find_subcommand(command.get_name()).unwrap();
            assert_eq!(built.get_about(), command.get_about());
        }
    }

    #[test]
    fn options_after_the_program_are_the_programs() {
        for line in ["exec --keep -- ls --json -l", "exec --keep ls --json -l"] {
            let cli = parse(line).unwrap();
            let Command::Exec(exec) = cli.command else { panic!("not exec") };
            assert_eq!((cli.json, exec.turn.keep), (false, true));
            assert_eq!(exec.command, ["ls", "--json", "-l"]);
        }
    }

    #[test]
    fn bad_values_are_refused_and_their_twins_are_not() {
        for (bad, good) in [
            ("run --timeout 30 hi", "run --timeout 30s hi"),
            ("run --timeout 0s hi", "run --timeout 1ms hi"),
            ("run --max-cost NaN hi", "run --max-cost 0.5 hi"),
            ("run --max-cost=-1 hi", "run --max-cost=1 hi"),
            ("run --option effort hi", "run --option effort= hi"),
            ("run --permissions some hi", "run --permissions read-only hi"),
            ("run --idempotency-key= hi", "run --idempotency-key=k hi"),
            ("exec --model p/m -- ls", "exec --timeout 1s -- ls"),
            ("exec --session= -- ls", "exec --session=abcd -- ls"),
            ("log abcd --turn 0", "log abcd --turn 1"),
            ("undo abcd --turn 0", "undo abcd --turn 1 --dry-run --force"),
            ("apply abcd --turn 1", "apply abcd --dry-run --force"),
            ("watch . --include=", "watch . --include=a --include=b --exclude=c"),
            ("policy check p --on tool_call", "policy check p q --phase tool_call:bash"),
            ("policy check p --on input:bash", "policy check p --on input --text -x --cost 1"),
            ("policy check p --text hi", "policy check p"),
            ("exec --goal -- ls", "exec --on-ask wait --policy p -- ls"),
            ("run --label gpu hi", "run --label gpu=yes --runner r hi"),
            ("exec --upload --staged ls", "exec --upload ls"),
            ("runners drain", "runners drain r --undo"),
            ("ls --all --limit 3", "ls --limit 3"),
        ] {
            assert!(parse(bad).is_err(), "{bad}");
            assert!(parse(good).is_ok(), "{good}");
        }
    }

    #[test]
    fn a_usage_error_still_knows_exec_and_json() {
        let check = |line: &str, json, codes| {
            let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
            assert_eq!(UsageContext::of(&arguments), UsageContext { json, codes }, "{line}");
        };
        check("cavvy --socket s --json exec --bad", true, ExitCodes::Exec);
        check("cavvy exec --bad -- ls --json", false, ExitCodes::Exec);
        check("cavvy --socket exec run exec --bad", false, ExitCodes::Usual);
    }
}
