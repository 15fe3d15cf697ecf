//! Turns `--memory`, `--pids` and `--cpus` into a sandbox's limits, or refuses them.

use cavvy_sandbox::{Controller, Factory, Limits, Obstacle};

use crate::config::{Config, MAX_PIDS};
use crate::request::{Options, Reason, Refusal};

/// With less, the sandbox itself might not be built.
const MIN_MEMORY: u64 = 16 << 20;
/// The kernel's least quota is a hundredth of its period, and it supports no more processors.
const CPUS: std::ops::RangeInclusive<f64> = 0.01..=8192.0;

/// The options have passed [`check`].
pub fn limits(sandboxes: &Factory, config: &Config, options: &Options) -> Result<Limits, Refusal> {
    let asked = [
        ("--memory", Controller::Memory, options.memory.is_some()),
        ("--pids", Controller::Pids, options.pids.is_some()),
        ("--cpus", Controller::Cpu, options.cpus.is_some()),
    ];
    for (flag, controller, _) in asked.into_iter().filter(|(.., given)| *given) {
        sandboxes.enforces(controller).map_err(|Obstacle { cause, remedy }| {
            let message = format!("cannot enforce {flag}: {cause}; {remedy}");
            Refusal::new(Reason::SandboxUnavailable, message)
        })?;
    }
    let usual = config.resources.limits();
    Ok(Limits {
        memory: options.memory.map(|size| size.0),
        pids: options.pids.unwrap_or(usual.pids),
        millicpus: options.cpus.map(|cpus| (cpus * 1000.0).round() as u32),
        ..usual
    })
}

/// Refuses numbers that no machine can take.
pub fn check(options: &Options) -> Result<(), Refusal> {
    let sizes = MIN_MEMORY..=i64::MAX.cast_unsigned();
    let problem = if options.memory.is_some_and(|size| !sizes.contains(&size.0)) {
        "--memory must be a size of 16M or more, such as 2G".into()
    } else if options.pids.is_some_and(|pids| !(1..=MAX_PIDS).contains(&pids)) {
        format!("--pids must be from 1 to {MAX_PIDS}")
    } else if options.cpus.is_some_and(|cpus| !CPUS.contains(&cpus)) {
        format!("--cpus must be from {} to {}", CPUS.start(), CPUS.end())
    } else {
        return Ok(());
    };
    Err(Refusal::invalid(problem))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::Size;

    #[test]
    fn each_number_has_its_range() {
        let memory =
            |bytes| check(&Options { memory: Some(Size(bytes)), ..Options::default() }).is_ok();
        let pids = |pids| check(&Options { pids: Some(pids), ..Options::default() }).is_ok();
        let cpus = |cpus| check(&Options { cpus: Some(cpus), ..Options::default() }).is_ok();
        assert_eq!([(16 << 20) - 1, 16 << 20].map(memory), [false, true]);
        assert_eq!([0, 1, 4_194_303, 4_194_304].map(pids), [false, true, true, false]);
        assert_eq!([0.009, 0.01, 8192.0, 8192.1].map(cpus), [false, true, true, false]);
    }
}
