//! Measures cavvy beside a baseline. The two take turns within one run, so that only their
//! difference counts and the machine's mood does not.

mod turns;

use std::fmt;
use std::time::Duration;

/// A pause before each sample, in which the other side finishes what it does after a turn.
const SETTLE: Duration = Duration::from_millis(150);

/// One comparison.
struct Benchmark {
    name: String,
    target: Target,
    set_up: Box<dyn Fn() -> Box<dyn Contest>>,
}

/// Both sides of a benchmark, ready to run. Each call takes one sample.
trait Contest {
    fn baseline(&mut self) -> Duration;
    fn cavvy(&mut self) -> Duration;
}

/// The most that cavvy's median may be, given the baseline's.
#[derive(Debug, Clone, Copy)]
enum Target {
    Times(f64),
    PlusMilliseconds(f64),
}

/// The quartiles of some samples, in milliseconds.
#[derive(Debug, PartialEq)]
struct Spread {
    low: f64,
    median: f64,
    high: f64,
}

fn all() -> Vec<Benchmark> {
    turns::benchmarks()
}

/// Runs the benchmarks whose name holds `filter`, prints a table and returns whether each met
/// its target.
pub fn run(filter: &str, runs: usize) -> anyhow::Result<bool> {
    let (chosen, others): (Vec<_>, Vec<_>) =
        all().into_iter().partition(|benchmark| benchmark.name.contains(filter));
    let names: Vec<_> = others.iter().map(|benchmark| benchmark.name.as_str()).collect();
    anyhow::ensure!(!chosen.is_empty(), "no benchmark matches; there are {}", names.join(", "));
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build, so the figures mean little. `make bench` optimises.");
    }
    println!("Milliseconds: the median of {runs} runs, and the first to the third quartile.\n");
    row(["benchmark", "baseline", "cavvy", "ratio", "added", "target"]);
    let mut all_met = true;
    for Benchmark { name, target, set_up } in chosen {
        let (baseline, cavvy) = alternate(set_up().as_mut(), runs);
        let met = target.is_met(baseline.median, cavvy.median);
        all_met &= met;
        row([
            &name,
            &baseline.to_string(),
            &cavvy.to_string(),
            &format!("{:.2}x", cavvy.median / baseline.median),
            &format!("{:+.1}", cavvy.median - baseline.median),
            &format!("{target}: {}", if met { "met" } else { "MISSED" }),
        ]);
    }
    Ok(all_met)
}

fn row([name, baseline, cavvy, ratio, added, target]: [&str; 6]) {
    println!("{name:<22}{baseline:>26}{cavvy:>26}{ratio:>8}{added:>9}  {target}");
}

fn alternate(contest: &mut dyn Contest, runs: usize) -> (Spread, Spread) {
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=runs {
        // Each side goes first in every other round.
        for side in [round % 2, 1 - round % 2] {
            std::thread::sleep(SETTLE);
            samples[side].push(if side == 0 { contest.baseline() } else { contest.cavvy() });
        }
    }
    // The first round only fills the page cache.
    (Spread::of(&samples[0][1..]), Spread::of(&samples[1][1..]))
}

impl Target {
    fn is_met(self, baseline: f64, cavvy: f64) -> bool {
        match self {
            Self::Times(factor) => cavvy <= baseline * factor,
            Self::PlusMilliseconds(allowance) => cavvy <= baseline + allowance,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Times(factor) => write!(f, "{factor}x"),
            Self::PlusMilliseconds(allowance) => write!(f, "+{allowance} ms"),
        }
    }
}

impl Spread {
    fn of(samples: &[Duration]) -> Self {
        let mut sorted: Vec<_> = samples.iter().map(|sample| sample.as_secs_f64() * 1e3).collect();
        sorted.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            let place = share * (sorted.len() - 1) as f64;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Self { low: quantile(0.25), median: quantile(0.5), high: quantile(0.75) }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.1} ({:.1}-{:.1})", self.median, self.low, self.high)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_lie_between_the_samples() {
        let spread = Spread::of(&[4, 1, 3, 2].map(Duration::from_secs));
        assert_eq!(spread, Spread { low: 1750.0, median: 2500.0, high: 3250.0 });
    }
}
