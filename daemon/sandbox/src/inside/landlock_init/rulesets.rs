//! The three nested Landlock domains of a sandbox without namespaces: init's, the broker's and the
//! sandbox's own. Here they are the only barrier, so every feature that they use is required.

use std::error::Error;

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, Scope,
};
use rustix::fs::{FileType, fstat};

use crate::landlock_mode::{PathRules, Right};

const REQUIRED: ABI = ABI::V6;

fn scoped() -> Result<Ruleset, landlock::RulesetError> {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    required.scope(Scope::from_all(REQUIRED))
}

/// Keeps init's signals, and its look into other processes, to the sandbox.
pub(super) fn outer() -> Result<(), Box<dyn Error>> {
    restrict_all_but_files(scoped()?)
}

/// It grants no TCP port, because the broker binds and connects on the sandbox's behalf.
pub(super) fn inner() -> Result<(), Box<dyn Error>> {
    restrict_all_but_files(scoped()?.handle_access(AccessNet::from_all(REQUIRED))?)
}

fn restrict_all_but_files(rules: Ruleset) -> Result<(), Box<dyn Error>> {
    // Once any domain has rules for files, one that does not grant this forbids every move.
    let moves = PathBeneath::new(PathFd::new("/")?, AccessFs::Refer);
    rules.handle_access(AccessFs::Refer)?.create()?.add_rule(moves)?.restrict_self()?;
    Ok(())
}

/// The rights to files, which the broker shares with the sandbox.
pub(super) fn files(grants: &PathRules) -> Result<(), Box<dyn Error>> {
    let all = AccessFs::from_all(REQUIRED);
    let mut rules = scoped()?.handle_access(all)?.create()?;
    for (path, right) in &grants.0 {
        let file = match cavvy_beneath::reach_path(path) {
            Ok(file) => file,
            // It has gone, or has been replaced by a link, and so is granted nothing.
            Err(_) if *right != Right::Write => continue,
            Err(error) => return Err(format!("{}: {error}", path.display()).into()),
        };
        let mut access = match right {
            Right::List => AccessFs::ReadDir.into(),
            Right::Read => AccessFs::from_read(REQUIRED),
            Right::Use => AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev,
            Right::Write => all & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev),
        };
        if FileType::from_raw_mode(fstat(&file)?.st_mode) != FileType::Directory {
            access &= AccessFs::from_file(REQUIRED);
        }
        rules = rules.add_rule(PathBeneath::new(file, access))?;
    }
    rules.restrict_self()?;
    Ok(())
}
