//! Gathers what the model is told beside the prompt.
//!
//! A runtime that is set to ignore a repository's configuration ignores its `AGENTS.md` too, so
//! the daemon reads that and passes it on as text. Skills are listed here as well, which makes
//! them work alike on every runtime. Everything in this module may block.

use std::io;
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use cavvy_files::Secrets;
use cavvy_proto::paths::up_to_repository;
use cavvy_sandbox::{Mount, OWN};

use crate::dir_tree;
use crate::request::Refusal;

/// The limit on one instruction file or `SKILL.md`.
const MAX_FILE: u64 = 256 << 10;

/// The text that the model gets beside the prompt, and the mounts that the text refers to.
#[derive(Debug, Default)]
pub struct Instructions {
    parts: Vec<String>,
    /// Why files were left out.
    pub warnings: Vec<String>,
    pub mounts: Vec<Mount>,
    secrets: Secrets,
}

impl Instructions {
    pub fn hiding(secrets: Secrets) -> Self {
        Self { secrets, ..Self::default() }
    }

    pub fn add(&mut self, text: impl Into<String>) {
        self.parts.push(text.into());
    }

    pub fn text(&self) -> String {
        self.parts.join("\n\n")
    }

    /// Adds one file from each allowed folder between the repository's top and the workdir, unless
    /// it is a link to something that is hidden from the sandbox.
    pub fn add_repository(
        &mut self,
        workdir: &Path,
        names: &[impl AsRef<str>],
        hidden: &[PathBuf],
        allowed: impl Fn(&Path) -> bool,
    ) {
        let secrets = self.secrets.clone();
        let is_hidden = |real: &Path| {
            // git's own files can hold credentials.
            let mut inner = real.ancestors().take_while(|above| !workdir.starts_with(above));
            dir_tree::any_holds(hidden, real)
                || real.strip_prefix(workdir).is_ok_and(|path| secrets.contains(path, false))
                || inner.any(|it| it.ends_with(".git"))
        };
        for folder in up_to_repository(workdir).into_iter().rev().filter(|folder| allowed(folder)) {
            for name in names.iter().map(AsRef::as_ref) {
                let place =
                    if folder == workdir { "the working directory" } else { "a folder above it" };
                match read(folder, name, is_hidden) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                    Err(error) => {
                        let file = folder.join(name);
                        self.warnings.push(format!("{} was not read: {error}", file.display()));
                    }
                    Ok(text) => self.add(format!(
                        "# The repository's instructions: {name} in {place}\n\n{text}"
                    )),
                }
                break;
            }
        }
    }

    /// Lists skills by name and description, and shows their folders in the sandbox. `follow` makes
    /// a path canonical.
    pub fn add_skills<'a>(
        &mut self,
        skills: impl Iterator<Item = (&'a str, PathBuf)>,
        follow: impl Fn(&Path) -> io::Result<PathBuf>,
    ) -> Result<(), Refusal> {
        let mut list = String::new();
        for (name, path) in skills {
            let load = || -> io::Result<_> {
                let folder = follow(&path)?;
                Ok((read(&folder, "SKILL.md", |_| false)?, folder))
            };
            let (text, folder) = load().map_err(|error| {
                let file = path.join("SKILL.md");
                Refusal::invalid(format!(
                    "cannot read {}: {error}; correct `path` under [skills.{name}]",
                    file.display()
                ))
            })?;
            let inside = format!("{OWN}/skills/{name}");
            list += &format!("\n- {name} ({inside}/SKILL.md): {}", description(&text));
            self.mounts.push(Mount::read_only(folder, inside));
        }
        if !list.is_empty() {
            self.add(format!("# Skills\n\nWhen a task fits one of these, read its file first and follow it.\n{list}"));
        }
        Ok(())
    }
}

fn read(folder: &Path, name: &str, is_hidden: impl Fn(&Path) -> bool) -> io::Result<String> {
    let file = beneath::open_linked_file(beneath::reach_root(folder)?, name.as_bytes())?;
    let real = std::fs::read_link(beneath::proc_path(&file))?;
    if is_hidden(&real) {
        return Err(io::Error::other("it is hidden, or a link to a file of git's or the daemon's"));
    }
    Ok(cavvy_proto::text::decode_lossy(&beneath::read_all(file, MAX_FILE)?))
}

/// The `description` of a skill's front matter, which may go on over indented lines.
fn description(skill: &str) -> String {
    let mut lines = skill.lines().map(str::trim_end).skip_while(|line| line.is_empty());
    if lines.next() != Some("---") {
        return String::new();
    }
    let mut front = lines.take_while(|line| *line != "---");
    let first = front.find_map(|line| line.strip_prefix("description:")).unwrap_or_default();
    let first = first.trim().trim_start_matches(['>', '|', '-']);
    let rest = front.take_while(|line| line.is_empty() || line.starts_with([' ', '\t']));
    let words: Vec<_> =
        std::iter::once(first).chain(rest).flat_map(str::split_whitespace).collect();
    words.join(" ").trim_matches(['"', '\'']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_is_read_in_each_of_yamls_usual_forms() {
        for skill in [
            "---\nname: a\ndescription: Makes a release.\n---\ndescription: no",
            "---\r\ndescription: \"Makes a release.\"\r\n---\r\n",
            "\n---\ndescription: >-\n  Makes a\n  release.\nname: a\n---",
        ] {
            assert_eq!(description(skill), "Makes a release.");
        }
    }

    #[test]
    fn files_are_read_from_the_top_of_the_repository_and_never_through_a_link_out() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        let workdir = root.join("repo/a/b");
        std::fs::create_dir_all(&workdir).unwrap();
        for (name, text) in [
            ("AGENTS.md", "outside"),
            ("repo/.git", ""),
            ("repo/AGENTS.md", "top"),
            ("repo/a/b/x", "inner"),
        ] {
            std::fs::write(root.join(name), text).unwrap();
        }
        std::os::unix::fs::symlink("../../AGENTS.md", root.join("repo/a/AGENTS.md")).unwrap();
        std::os::unix::fs::symlink("x", workdir.join("AGENTS.md")).unwrap();

        let mut instructions = Instructions::default();
        instructions.add_repository(&workdir, &["CLAUDE.md", "AGENTS.md"], &[], |_| true);
        let texts: Vec<_> =
            instructions.parts.iter().map(|part| part.lines().last().unwrap()).collect();
        assert_eq!(texts, ["top", "inner"]);
        assert!(
            matches!(&instructions.warnings[..], [only] if only.ends_with("a link that leaves the folder"))
        );

        let mut instructions = Instructions::default();
        instructions.add_repository(&workdir, &["AGENTS.md"], &[workdir.join("x")], |_| true);
        assert!(instructions.text().ends_with("top") && instructions.warnings.len() == 2);

        let mut instructions = Instructions::default();
        instructions.add_repository(&workdir, &["AGENTS.md"], &[], |folder| folder == workdir);
        assert!(matches!(&instructions.parts[..], [only] if only.ends_with("inner")));
    }

    #[test]
    fn a_skill_may_have_256_kib() {
        let folder = tempfile::tempdir().unwrap();
        let fits = |size| {
            std::fs::write(folder.path().join("SKILL.md"), "x".repeat(size)).unwrap();
            let skills = [("a", folder.path().to_owned())].into_iter();
            Instructions::default().add_skills(skills, Path::canonicalize).is_ok()
        };
        assert_eq!([256 << 10, (256 << 10) + 1].map(fits), [true, false]);
    }
}
