//! What an agent with a descriptor gets. It reads the workdir's own instructions by itself.

use super::Instructions;
use super::front_matter::Dialect;
use super::reader::PERSONAL;

/// `file` is its file of instructions in the home, and `skills` are its folders of skills there and
/// in a repository. It finds the copies in the first of those.
pub fn gather(it: &mut Instructions, file: &str, skills: &[&str]) {
    it.add_first(&[PERSONAL.into()], &[file]);
    let mut above = it.reader.scope.folders.clone();
    above.retain(|folder| folder != it.reader.scope.workdir);
    for name in [file.rsplit('/').next().unwrap_or(file), "AGENTS.md"] {
        it.add_first(&above, &[name]);
    }
    for folder in it.personal_and_repository().iter().rev() {
        for from in skills {
            it.add_skills(folder, from, skills[0], Dialect::Plain);
        }
    }
}
