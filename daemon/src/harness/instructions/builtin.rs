//! What the built-in agent gets: the instructions and skills that were written for the other runtimes.

use super::Instructions;
use super::front_matter::Dialect;
use super::reader::PERSONAL;

pub fn gather(it: &mut Instructions) {
    let personal = [".codex/AGENTS.md", ".config/opencode/AGENTS.md", ".claude/CLAUDE.md"];
    it.add_first(&[PERSONAL.into()], &personal);
    it.add_first(&it.reader.scope.folders.clone(), &["AGENTS.md", "CLAUDE.md"]);
    for folder in it.personal_and_repository().iter().rev() {
        for skills in [".agents/skills", ".claude/skills"] {
            it.add_skills(folder, skills, skills, Dialect::Plain);
        }
    }
    it.list_skills();
}
