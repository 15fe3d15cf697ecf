//! A key's echo and a flood of output under `cavvy exec -t`, beside a bare pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Benchmark, Row, Target, quantile, rounds, timed};
use crate::DEADLINE;
use crate::fixture::{Cli, User, World, open_terminal};

const KEYS: usize = 100;
/// Long enough for every thread on the way to fall asleep, as between a typist's keys.
const KEY_PAUSE: Duration = Duration::from_millis(5);
const FLOOD_BYTES: usize = 16 << 20;
/// Each script ends what it has to say with this.
const MARK: u8 = b'#';

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("terminal", |runs| {
        let world = World::started(User::current());
        let mut echoing =
            [0, 1].map(|side| Program::start(&world, side, "stty raw -echo; printf '#'; exec cat"));
        let [bare, cavvy] = rounds(runs, |side| {
            let key = |_| {
                std::thread::sleep(KEY_PAUSE);
                echoing[side].answer_to(&[MARK])
            };
            quantile(&(0..KEYS).map(key).collect::<Vec<_>>(), 0.5)
        });
        let mut rows = vec![Row::of("/echo", &bare, &cavvy, Target::PlusMilliseconds(2.0))];
        drop(echoing);
        let text = "   Compiling a-crate-with-a-name v1.2.3 (/home/user/project/crates/a-crate)\n";
        let coloured = text.replace("Compiling", "\x1b[1;32mCompiling\x1b[0m");
        for (part, line) in [("/output", text), ("/coloured-output", &coloured)] {
            world.write("flood", line.repeat(FLOOD_BYTES / line.len()) + "#");
            let script = "printf '#'; while read _; do cat flood; done";
            let mut flooding = [0, 1].map(|side| Program::start(&world, side, script));
            let [bare, cavvy] = rounds(runs, |side| flooding[side].answer_to(b"\r"));
            rows.push(Row::of(part, &bare, &cavvy, Target::Times(2.0)));
        }
        rows
    })
}

/// A script on a terminal whose output is only counted. Dropping it hangs it up.
struct Program {
    master: Option<File>,
    child: Child,
}

impl Program {
    /// Side 0 is without cavvy.
    fn start(world: &World, side: usize, script: &str) -> Self {
        let bare = || Cli::new(world.command("/usr/bin/setsid")).args(["--ctty", "--"]);
        let cli = if side == 0 { bare() } else { world.cavvy_on_terminal(["exec", "-t", "--"]) };
        let mut command = cli.args(["sh", "-c", script]).into_command();
        let master = Some(open_terminal(&mut command).expect("a pseudo-terminal opens"));
        let mut program = Self { master, child: command.spawn().expect("it starts") };
        program.answer_to(b"");
        program
    }

    /// The time from these keys to the next mark.
    fn answer_to(&mut self, keys: &[u8]) -> Duration {
        let (mut master, mut buffer) =
            (self.master.as_ref().expect("it is open"), vec![0; 64 << 10]);
        let limit = Timespec::try_from(DEADLINE).expect("the limit is small");
        let exchange = || {
            master.write_all(keys).expect("the terminal takes keys");
            loop {
                let ready = poll(&mut [PollFd::new(master, PollFlags::IN)], Some(&limit));
                assert_eq!(ready, Ok(1), "the program is silent");
                let count = master.read(&mut buffer).expect("the program runs");
                if buffer[..count].ends_with(&[MARK]) {
                    break;
                }
            }
        };
        timed(exchange).0
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.master = None;
        let _ = self.child.wait();
    }
}
