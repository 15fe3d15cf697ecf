//! The whole `cavvy exec -- true` process against a running daemon, beside bubblewrap and
//! sandbox-runtime.

use super::{Benchmark, Row, Target, peers, rounds, time_of};
use crate::fixture::{Cli, User, World};

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("exec/true", |runs| {
        let world = World::started(User::current());
        let sandboxes = [bwrap, peers::srt, |world: &World| world.cavvy(["exec"])];
        let [bwrap, srt, cavvy] =
            rounds(runs + 1, |side| time_of(sandboxes[side](&world).operands(["--", "true"])).0);
        vec![
            Row::of("/bwrap", &bwrap[1..], &cavvy[1..], Target::Times(1.5)),
            Row::of("/srt", &srt[1..], &cavvy[1..], Target::None),
        ]
    })
}

fn bwrap(world: &World) -> Cli {
    Cli::new(world.command("bwrap"))
        .args(["--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"])
        .option("--bind", world.workdir())
        .args([world.workdir()])
}
