//! The command line.

use std::ffi::OsString;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::exit::Codes;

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
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run one turn of a new session
    Run(Run),
    /// Run any command in the sandbox, with no model
    Exec(Exec),
    /// Run another turn of a session; with -C, of a fork of it in that folder
    #[command(override_usage = "cavvy resume [OPTIONS] <SESSION> <PROMPT>\n       \
                                cavvy resume [OPTIONS] --handle <FILE> <PROMPT>")]
    Resume(Resume),
    /// Replay a session's events, and follow them until the running turn ends
    Attach {
        #[command(flatten)]
        session: Named,
        /// Begin with the event that has this sequence number
        #[arg(long, value_name = "SEQ", default_value_t = 1)]
        from: u64,
    },
    /// Print a session's stored events
    Log {
        #[command(flatten)]
        session: Named,
        /// Only this turn
        #[arg(long, value_name = "N")]
        turn: Option<NonZeroU32>,
    },
    /// Print what a session changed, as a patch that `git apply` takes
    Diff {
        #[command(flatten)]
        session: Named,
        /// Only this turn
        #[arg(long, value_name = "N")]
        turn: Option<NonZeroU32>,
        /// Print a line for each file instead
        #[arg(long)]
        stat: bool,
    },
    /// Put files back as they were before a turn; a second undo redoes it
    Undo {
        #[command(flatten)]
        session: Named,
        /// The turn to take back [default: the last]
        #[arg(long, value_name = "N")]
        turn: Option<NonZeroU32>,
        #[command(flatten)]
        care: Care,
    },
    /// Write a staged session's changes to its workdir
    Apply {
        #[command(flatten)]
        session: Named,
        #[command(flatten)]
        care: Care,
    },
    /// Drop a staged session's changes
    Discard(Named),
    /// Print a folder's file changes as they happen, with no agent
    Watch(Watch),
    /// Describe a session
    Show(Named),
    /// List sessions, the most recently used first
    Ls {
        /// List all of them, as --json does, instead of the latest 20
        #[arg(short, long, conflicts_with = "limit")]
        all: bool,
        /// List at most this many
        #[arg(short = 'n', long, value_name = "N")]
        limit: Option<NonZeroUsize>,
    },
    /// End a session's running turn, and those that wait behind it
    Cancel {
        #[command(flatten)]
        session: Named,
        /// Only this turn
        #[arg(long, value_name = "N")]
        turn: Option<NonZeroU32>,
    },
    /// Cancel a session's turns and stop its runtime; it stays resumable
    Close(Named),
    /// Print a session's handle, and let it close once its turns have ended
    Detach(Named),
    /// Remove sessions; their workdirs are not touched
    Rm {
        /// The sessions' ids
        #[arg(required = true, value_name = "SESSION", value_parser = NonEmpty::new())]
        sessions: Vec<String>,
        /// Cancel their turns instead of refusing
        #[arg(short, long)]
        force: bool,
    },
    /// Write a session to one file
    Export {
        #[command(flatten)]
        session: Named,
        /// The file to write, or - for standard output
        file: PathBuf,
    },
    /// Store an exported file as a new session
    Import {
        /// The file to read, or - for standard input
        file: PathBuf,
        /// The folder in which the session goes on [default: the current folder]
        #[arg(short = 'C', long, value_name = "DIR")]
        workdir: Option<PathBuf>,
    },
    /// List the harnesses and what each can do
    Harnesses,
    /// Fetch the tested version of a harness's runtime
    Install {
        /// A name from `cavvy harnesses`
        harness: String,
    },
    /// Stop the daemon, interrupting its turns
    Shutdown,
}

impl Command {
    pub fn codes(&self) -> Codes {
        if matches!(self, Self::Exec(_)) { Codes::Exec } else { Codes::Usual }
    }
}

#[derive(Debug, Args)]
pub struct Named {
    /// The session's id, or 4 or more of its first characters
    #[arg(value_name = "SESSION", value_parser = NonEmpty::new())]
    pub id: String,
}

/// The options of a command that overwrites files.
#[derive(Debug, Args)]
pub struct Care {
    /// List what would change, and touch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go ahead in spite of conflicts, overwriting the later changes
    #[arg(short, long)]
    pub force: bool,
}

#[derive(Debug, Args)]
pub struct Watch {
    /// The folder to watch
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// Report only paths that match; a pattern as in .gitignore, such as '*.rs'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub include: Vec<String>,
    /// Do not report paths that match
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    pub exclude: Vec<String>,
    /// Enter ignored folders too, such as node_modules
    #[arg(long)]
    pub track_all: bool,
}

#[derive(Debug, Args)]
pub struct Run {
    /// What to ask the agent, or - to read it from standard input
    pub prompt: String,
    #[command(flatten)]
    pub turn: TurnArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
}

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
    #[command(flatten)]
    pub turn: TurnArgs,
    #[command(flatten)]
    pub agent: AgentArgs,
}

#[derive(Debug, Args)]
pub struct Exec {
    /// The program and its arguments; no shell reads them
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<String>,
    /// Run it as another turn of this session, which exec must have started
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    pub session: Option<String>,
    #[command(flatten)]
    pub turn: TurnArgs,
}

/// The options of every turn, whether an agent or a command runs it.
#[derive(Debug, Args)]
pub struct TurnArgs {
    /// The workdir [default: the current folder, or an existing session's own]
    #[arg(short = 'C', long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// What may be done in the workdir
    #[arg(long)]
    pub permissions: Option<Permissions>,
    /// Work on an overlay, and leave the workdir untouched until `cavvy apply`
    #[arg(long)]
    pub staged: bool,
    /// Track changes in ignored folders too, such as node_modules
    #[arg(long)]
    pub track_all: bool,
    /// How long a turn may run, such as 30s or 1h30m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Return once the turn has started; it goes on
    #[arg(long)]
    pub detach: bool,
    /// Keep the runtime warm after the turn
    #[arg(long)]
    pub keep: bool,
    /// Let a warm sandbox's processes run between turns
    #[arg(long)]
    pub background: bool,
    /// Drop a stored or default setting, such as timeout or max-cost
    #[arg(long, value_name = "NAME", value_parser = setting)]
    pub reset: Vec<String>,
    /// Make a repeat with the same key show the same turn, and run nothing
    #[arg(long, value_name = "KEY", value_parser = NonEmpty::new())]
    pub idempotency_key: Option<String>,
}

/// The options of a turn that talks to a model.
#[derive(Debug, Args)]
#[command(next_help_heading = "Agent options")]
pub struct AgentArgs {
    /// A name from `cavvy harnesses`
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    pub harness: Option<String>,
    /// The model, such as openai/gpt-5.5
    #[arg(long, value_name = "PROVIDER/NAME", value_parser = NonEmpty::new())]
    pub model: Option<String>,
    /// Text added to the agent's instructions
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub instructions: Option<String>,
    /// Do not offer this tool to the model
    #[arg(long, value_name = "NAME")]
    pub disable_tool: Vec<String>,
    /// Let the provider run this tool on its side, such as web_search
    #[arg(long, value_name = "NAME")]
    pub provider_tool: Vec<String>,
    /// How many model calls a turn may make
    #[arg(long, value_name = "N")]
    pub max_iterations: Option<u32>,
    /// The cost after which a turn makes no further model call
    #[arg(long, value_name = "USD", value_parser = dollars)]
    pub max_cost: Option<f64>,
    /// The same, for all the session's turns together
    #[arg(long, value_name = "USD", value_parser = dollars)]
    pub max_session_cost: Option<f64>,
    /// A JSON Schema that the answer must match
    #[arg(long, value_name = "FILE")]
    pub output_schema: Option<PathBuf>,
    /// An option of the runtime's own, such as reasoning_effort=high
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    pub option: Vec<(String, String)>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
pub enum Permissions {
    /// The kernel refuses every change
    ReadOnly,
    /// Anything, inside the sandbox
    Full,
}

fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration.is_zero() => {
            Err("it must be more than 0; `--reset timeout` drops the limit".into())
        }
        Ok(duration) => Ok(duration),
        Err(error) => Err(format!("{error}; write it as 30s, 10m or 1h30m")),
    }
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    let amount = text.parse().ok().filter(|amount: &f64| amount.is_finite() && *amount >= 0.0);
    amount.ok_or("write an amount of US dollars, such as 0.50")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

/// The API's name for a setting, which may be given by the name of its option.
fn setting(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(match text.replace('-', "_").as_str() {
        "disable_tool" => "disable_tools".into(),
        "provider_tool" => "provider_tools".into(),
        "option" => "native_options".into(),
        name => name.into(),
    })
}

/// What can be told from a command line that does not parse.
#[derive(Debug, PartialEq)]
pub struct Intent {
    pub json: bool,
    pub codes: Codes,
}

impl Intent {
    pub fn of(arguments: &[OsString]) -> Self {
        let mut words = arguments.iter().skip(1).take_while(|word| *word != "--");
        let json = words.clone().any(|word| word == "--json");
        let mut codes = Codes::Usual;
        while let Some(word) = words.next() {
            if word == "--socket" || word == "-C" {
                words.next();
            } else if !word.as_encoded_bytes().starts_with(b"-") {
                codes = if word == "exec" { Codes::Exec } else { Codes::Usual };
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
            assert_eq!(Intent::of(&arguments), Intent { json, codes }, "{line}");
        };
        check("cavvy --socket s --json exec --bad", true, Codes::Exec);
        check("cavvy exec --bad -- ls --json", false, Codes::Exec);
        check("cavvy --socket exec run exec --bad", false, Codes::Usual);
    }
}
