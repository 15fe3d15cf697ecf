//! Measures cavvy beside a baseline. The two take turns within one run, so that only their
//! difference counts and the machine's mood does not.

mod build;
mod console;
mod exec;
mod files;
mod fleet;
mod many;
mod memory;
mod peers;
mod policies;
mod stored;
mod streams;
mod terminal;
mod translation;
mod turns;
mod watch;

use std::fmt;
use std::time::{Duration, Instant};

use crate::fixture::{Cli, Output};

const PROMPT: &str = "Say hello.";
const ANSWER: &str = "Hello from the scripted model.";
/// The longest that one step may take, even on the largest tree.
const LONG_DEADLINE: Duration = Duration::from_secs(30 * 60);
/// A pause before each sample, in which the other side finishes what it does after a turn.
const SETTLE: Duration = Duration::from_millis(150);

/// One measurement, which gives one or more rows.
struct Benchmark {
    name: String,
    /// Takes the number of runs, which a slow benchmark lowers.
    measure: Box<dyn Fn(usize) -> Vec<Row>>,
}

/// One line of the table.
struct Row {
    /// What follows the benchmark's name.
    part: &'static str,
    baseline: Option<Spread>,
    cavvy: Spread,
    target: Target,
}

/// Both sides of a benchmark, ready to run. Each call takes one sample.
trait Contest {
    fn baseline(&mut self) -> Duration;
    fn cavvy(&mut self) -> Duration;
}

/// What cavvy's median may be, given the baseline's.
#[derive(Debug, Clone, Copy)]
enum Target {
    Times(f64),
    /// The baseline takes at least this many times as long.
    Faster(f64),
    PlusMilliseconds(f64),
    /// An amount and its unit, whatever the baseline.
    AtMost(f64, &'static str),
    AtLeast(f64, &'static str),
    /// The row is only for comparison.
    None,
}

/// The quartiles of some samples. Times are in milliseconds.
#[derive(Debug, PartialEq)]
struct Spread {
    low: f64,
    median: f64,
    high: f64,
    runs: usize,
}

/// Runs the benchmarks whose name holds `filter`, prints a table and returns whether each met
/// its target.
pub fn run(filter: &str, runs: usize) -> anyhow::Result<bool> {
    let all = turns::benchmarks()
        .into_iter()
        .chain([
            policies::benchmark(),
            exec::benchmark(),
            terminal::benchmark(),
            build::benchmark(),
            watch::benchmark(),
        ])
        .chain(many::benchmarks())
        .chain(streams::benchmarks())
        .chain(translation::benchmarks())
        .chain(memory::benchmarks())
        .chain([stored::benchmark(), console::benchmark()])
        .chain(fleet::benchmarks())
        .chain(files::benchmarks(filter));
    let (chosen, others): (Vec<_>, Vec<_>) =
        all.partition(|benchmark| benchmark.name.contains(filter));
    let names: Vec<_> = others.iter().map(|benchmark| benchmark.name.as_str()).collect();
    anyhow::ensure!(!chosen.is_empty(), "no benchmark matches; there are {}", names.join(", "));
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build, so the figures mean little. `make bench` optimises.");
    }
    println!("The median, and the first to the third quartile, in ms or in the target's unit.\n");
    print(["benchmark", "runs", "baseline", "cavvy", "ratio", "added", "target"]);
    let mut all_met = true;
    for Benchmark { name, measure } in chosen {
        for row in measure(runs) {
            row.print(&name);
            all_met &= row.is_met();
        }
    }
    Ok(all_met)
}

fn print([name, runs, baseline, cavvy, ratio, added, target]: [&str; 7]) {
    let line =
        format!("{name:<34}{runs:>4}{baseline:>30}{cavvy:>30}{ratio:>8}{added:>11}  {target}");
    println!("{}", line.trim_end());
}

/// Compares the two sides, after a round that only fills the page cache.
fn alternate(contest: &mut dyn Contest, runs: usize, target: Target) -> Row {
    let [baseline, cavvy] = sample(contest, runs + 1);
    Row::of("", &baseline[1..], &cavvy[1..], target)
}

/// The baseline's samples, and cavvy's.
fn sample(contest: &mut dyn Contest, runs: usize) -> [Vec<Duration>; 2] {
    rounds(runs, |side| if side == 0 { contest.baseline() } else { contest.cavvy() })
}

/// Samples each side once in a round. The sides take turns at going first.
fn rounds<const SIDES: usize, T>(
    runs: usize,
    mut sample: impl FnMut(usize) -> T,
) -> [Vec<T>; SIDES] {
    let mut samples = [const { Vec::new() }; SIDES];
    for round in 0..runs {
        for side in (round..round + SIDES).map(|place| place % SIDES) {
            std::thread::sleep(SETTLE);
            samples[side].push(sample(side));
        }
    }
    samples
}

/// Returns the result too, so that dropping it is not timed.
fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed(), result)
}

/// Times a command that has to succeed.
#[track_caller]
fn time_of(cli: Cli) -> (Duration, Output) {
    timed(|| cli.spawn().deadline(LONG_DEADLINE).finish().exited(0))
}

/// The least time that this share of the samples does not exceed.
fn quantile(samples: &[Duration], share: f64) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort();
    sorted[(sorted.len() as f64 * share).ceil() as usize - 1]
}

impl Benchmark {
    fn new(name: impl Into<String>, measure: impl Fn(usize) -> Vec<Row> + 'static) -> Self {
        Self { name: name.into(), measure: Box::new(measure) }
    }
}

impl Row {
    fn of(part: &'static str, baseline: &[Duration], cavvy: &[Duration], target: Target) -> Self {
        Self { part, baseline: Some(Spread::of(baseline)), cavvy: Spread::of(cavvy), target }
    }

    /// A row that has no baseline.
    fn alone(part: &'static str, samples: impl IntoIterator<Item = f64>, target: Target) -> Self {
        Self { part, baseline: None, cavvy: Spread::new(samples), target }
    }

    fn is_met(&self) -> bool {
        let baseline = self.baseline.as_ref().map(|baseline| baseline.median);
        let limit = match self.target {
            Target::Times(factor) => baseline.map(|baseline| baseline * factor),
            Target::Faster(factor) => baseline.map(|baseline| baseline / factor),
            Target::PlusMilliseconds(allowance) => baseline.map(|baseline| baseline + allowance),
            Target::AtMost(amount, _) => Some(amount),
            Target::AtLeast(amount, _) => return self.cavvy.median >= amount,
            Target::None => return true,
        };
        limit.is_some_and(|limit| self.cavvy.median <= limit)
    }

    fn print(&self, name: &str) {
        let cavvy = self.cavvy.median;
        let [baseline, ratio, added] =
            self.baseline.as_ref().map_or_else(Default::default, |base| {
                let (ratio, added) = (cavvy / base.median, cavvy - base.median);
                let ratio = if ratio < 0.1 {
                    format!("1/{:.0}", 1.0 / ratio)
                } else {
                    format!("{ratio:.3}x")
                };
                [base.to_string(), ratio, format!("{added:+.2}")]
            });
        let verdict = if self.is_met() { "met" } else { "MISSED" };
        let target = match self.target {
            Target::Times(factor) => format!("{factor}x: {verdict}"),
            Target::Faster(factor) => format!("1/{factor}: {verdict}"),
            Target::PlusMilliseconds(allowance) => format!("+{allowance} ms: {verdict}"),
            Target::AtMost(amount, unit) | Target::AtLeast(amount, unit) => {
                format!("{amount} {unit}: {verdict}")
            }
            Target::None => String::new(),
        };
        let (name, runs) = (format!("{name}{}", self.part), self.cavvy.runs.to_string());
        print([&name, &runs, &baseline, &self.cavvy.to_string(), &ratio, &added, &target]);
    }
}

impl Spread {
    fn of(samples: &[Duration]) -> Self {
        Self::new(samples.iter().map(|sample| sample.as_secs_f64() * 1e3))
    }

    fn new(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted = Vec::from_iter(samples);
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let place = share * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Self {
            low: quantile(0.25),
            median: quantile(0.5),
            high: quantile(0.75),
            runs: sorted.len(),
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { low, median, high, .. } = self;
        let digits = [100.0, 10.0].iter().filter(|limit| median < limit).count();
        write!(f, "{median:.digits$} ({low:.digits$}-{high:.digits$})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_lie_between_the_samples() {
        let spread = Spread::of(&[4, 1, 3, 2].map(Duration::from_secs));
        assert_eq!(spread, Spread { low: 1750.0, median: 2500.0, high: 3250.0, runs: 4 });
    }

    #[test]
    fn each_target_is_met_up_to_its_limit() {
        for (target, times) in [
            (Target::Times(1.5), [3000, 3001]),
            (Target::Faster(4.0), [500, 501]),
            (Target::PlusMilliseconds(1e3), [3000, 3001]),
            (Target::AtMost(3e3, "ms"), [3000, 3001]),
            (Target::AtLeast(3e3, "ms"), [3000, 2999]),
        ] {
            let row = |cavvy| Row::of("", &[Duration::from_secs(2)], &[cavvy], target).is_met();
            assert_eq!(times.map(Duration::from_millis).map(row), [true, false]);
        }
    }
}
