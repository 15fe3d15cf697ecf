//! A clean build of a C program on every processor, under `cavvy exec` and outside. Everything
//! that it writes is tracked.

use std::fs;

use super::{Benchmark, Row, Target, rounds, time_of};
use crate::fixture::{Cli, Turn, User, World};

const SOURCES: usize = 100;
const FUNCTIONS: usize = 10;
const MAX_RUNS: usize = 11;
/// With `-pipe`, the sandbox gains nothing from having its temporary folder in memory.
const MAKEFILE: &str = "\
made/program: $(patsubst %.c,made/%.o,$(wildcard *.c))
\tcc -o $@ $^
made/%.o: %.c
\tcc -O2 -pipe -MD -c -o $@ $<
";

pub(super) fn benchmark() -> Benchmark {
    Benchmark::new("build/make", |runs| {
        let world = World::started(User::current());
        world.write("Makefile", MAKEFILE);
        world.write("main.c", "int main(void) { return 0; }\n");
        (1..SOURCES).for_each(|file| drop(world.write(format!("part{file}.c"), source(file))));
        let jobs = format!("-sj{}", std::thread::available_parallelism().map_or(1, usize::from));
        let [outside, inside] = rounds(runs.min(MAX_RUNS) + 1, |side| {
            let made = world.create_folder("made");
            let time = if side == 0 {
                time_of(Cli::new(world.command("make")).args([&jobs])).0
            } else {
                let (time, output) = time_of(world.cavvy(["exec", "--json", "--", "make", &jobs]));
                assert_eq!(Turn::new(output).files().len(), 2 * SOURCES + 1);
                time
            };
            fs::remove_dir_all(made).expect("the world is writable");
            time
        });
        vec![Row::of("", &outside[1..], &inside[1..], Target::Times(1.1))]
    })
}

fn source(file: usize) -> String {
    let function = |number| {
        format!(
            "int f{file}_{number}(const char *text) {{
                int sum = {number};
                for (size_t at = 0; at < strlen(text); at++) sum = sum * 31 + atoi(text + at);
                return printf(\"%d\\n\", sum);
            }}\n"
        )
    };
    let headers = ["stdio", "stdlib", "string"].map(|name| format!("#include <{name}.h>\n"));
    headers.into_iter().chain((0..FUNCTIONS).map(function)).collect()
}
