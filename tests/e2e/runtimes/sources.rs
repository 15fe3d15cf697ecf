//! Each runtime gets the same instructions, skills and definitions as it does without cavvy.

use std::collections::BTreeSet;

use cavvy_tests::fixture::{Cli, KEY, Runtime, User, World};
use cavvy_tests::model::{Item, Reply};
use serde_json::{Value, json};

/// The repository's top and the workdir, from the home.
const LEVELS: [&str; 2] = ["project", "project/app"];

/// A user's files, each with markers of its own.
struct Setup {
    world: World,
    planted: BTreeSet<String>,
}

impl Setup {
    fn marker(&mut self, what: &str) -> String {
        let words = what.to_lowercase().replace("project", "p").replace(".md", "");
        let words: Vec<_> =
            words.split(|c: char| !c.is_alphanumeric()).filter(|it| !it.is_empty()).collect();
        let marker = format!("mk-{}-z", words.join("-"));
        assert!(self.planted.insert(marker.clone()), "{marker} is planted twice");
        marker
    }

    /// Writes a file below the home, with its marker in place of `%`.
    fn plant(&mut self, path: &str, text: &str) {
        let text = text.replace('%', &self.marker(path));
        self.write(path, &text);
    }

    fn write(&self, path: &str, text: &str) {
        self.world.write(self.world.home().join(path), text);
    }

    /// A skill whose name is a marker. So is its body, if the test will call it.
    fn skill(&mut self, folder: &str, is_called: bool) -> String {
        let name = self.marker(folder);
        let body = if is_called { self.marker(&format!("{folder} body")) } else { String::new() };
        let text = format!("---\nname: {name}\ndescription: Does a thing.\n---\nDo it. {body}\n");
        self.write(&format!("{folder}/{name}/SKILL.md"), &text);
        name
    }

    /// The markers in the requests that a command causes.
    fn received(&self, command: Cli, calls: &[(&str, Value)]) -> BTreeSet<String> {
        let model = &self.world.model;
        let before = model.requests().len();
        model
            .script(calls.iter().map(|(name, input)| Reply::of([Item::call(name, input.clone())])));
        model.respond(|_| Reply::text("Done."));
        command.output().exited(0);
        let text: String =
            model.requests()[before..].iter().map(|it| it.body.to_string()).collect();
        self.planted.iter().filter(|marker| text.contains(*marker)).cloned().collect()
    }

    /// The runtime's own command, in the workdir.
    fn alone(&self, runtime: Runtime) -> Cli {
        let mut command = self.world.command(runtime.program());
        command.current_dir(self.world.workdir().join("app"));
        Cli::new(command).env("TMPDIR", self.world.create_folder(self.world.root().join("tmp")))
    }

    /// `personal` is the runtime's folder in the home, which becomes a link into a dotfiles repository.
    fn compare(
        &self,
        runtime: Runtime,
        personal: &str,
        alone: Cli,
        prompt: &str,
        calls: &[(&str, Value)],
    ) {
        self.world.commit_all();
        self.world.shell(&format!(
            "cd; mkdir dotfiles; mv {personal} dotfiles/own; ln -s ~/dotfiles/own {personal}"
        ));
        let under_cavvy = self.received(self.world.run(runtime, prompt).option("-C", "app"), calls);
        let alone = self.received(alone.operands([prompt]), calls);
        let lacks = |found| Vec::from_iter(self.planted.difference(found).cloned());
        assert_eq!(lacks(&alone), [""; 0], "the runtime itself does not load these");
        assert_eq!(lacks(&under_cavvy), [""; 0], "these are lost under cavvy");
    }
}

fn setup(runtime: Runtime) -> Setup {
    let setup = Setup { world: World::with(runtime, User::Unprivileged), planted: BTreeSet::new() };
    setup.write("project/app/sub/read.txt", "A line.\n");
    setup
}

#[test]
fn claude_code_gets_every_source() {
    let mut it = setup(Runtime::Claude);
    it.plant(".claude/CLAUDE.md", "% @beside.md @~/notes/far.md");
    it.plant(".claude/settings.json", r#"{"outputStyle": "terse", "language": "%"}"#);
    it.plant(".claude/output-styles/terse.md", "---\nname: terse\n---\n%");
    it.plant("notes/far.md", "% @farther.md");
    it.plant("project/app/CLAUDE.md", "% @docs/style.md");
    it.plant("project/app/sub/CLAUDE.md", "% @more.md");
    for path in [
        ".claude/beside.md",
        "notes/farther.md",
        "CLAUDE.md",
        "project/CLAUDE.md",
        "project/app/docs/style.md",
        "project/app/sub/more.md",
        "project/app/sub/.claude/rules/all.md",
    ] {
        it.plant(path, "%");
    }
    for level in LEVELS {
        it.plant(&format!("{level}/CLAUDE.local.md"), "%");
        it.plant(&format!("{level}/.claude/CLAUDE.md"), "%");
    }
    let (mut skill, mut agent) = (String::new(), String::new());
    for (level, paths) in
        [(".", "**/*.txt"), ("project", "app/sub/*.txt"), ("project/app", "sub/*")]
    {
        it.plant(&format!("{level}/.claude/rules/all.md"), "%");
        it.plant(
            &format!("{level}/.claude/rules/some.md"),
            &format!("---\npaths:\n  - \"{paths}\"\n---\n%"),
        );
        let command = it.marker(&format!("{level} command"));
        it.write(&format!("{level}/.claude/commands/{command}.md"), "Do it.");
        agent = it.marker(&format!("{level} agent"));
        let body = if level == "project/app" { it.marker("agent body") } else { String::new() };
        let text = format!("---\nname: {agent}\ndescription: Helps.\n---\nHelp. {body}");
        it.write(&format!("{level}/.claude/agents/{agent}.md"), &text);
        skill = it.skill(&format!("{level}/.claude/skills"), level == "project/app");
    }
    it.skill("project/app/sub/.claude/skills", false);
    it.plant(".claude/commands/git/ship.md", "---\ndescription: Ships.\n---\n% $ARGUMENTS");

    let calls = [
        ("Read", json!({"file_path": it.world.workdir().join("app/sub/read.txt")})),
        ("Skill", json!({"skill": skill})),
        ("Agent", json!({"description": "Help", "prompt": "Help.", "subagent_type": agent})),
    ];
    let alone = it
        .alone(Runtime::Claude)
        .args([
            "--print",
            "--permission-mode=bypassPermissions",
            "--model",
            Runtime::Claude.model_name(),
        ])
        .env("ANTHROPIC_BASE_URL", it.world.model.origin())
        .env("ANTHROPIC_AUTH_TOKEN", KEY)
        .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
        .env("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1");
    it.compare(Runtime::Claude, ".claude", alone, "/git:ship now", &calls);
}

#[test]
fn codex_gets_every_source() {
    let mut it = setup(Runtime::Codex);
    let config = format!(
        "model = {:?}\nmodel_provider = 'own'\nanalytics.enabled = false\n\
         model_instructions_file = 'base.md'\nproject_doc_fallback_filenames = ['TEAM.md']\n\
         features = {{ plugins = false, apps = false, model_catalog_lookup = false }}\n\
         model_providers.own = {{ name = 'own', base_url = {:?}, wire_api = 'responses' }}\n\
         projects.{:?}.trust_level = 'trusted'",
        Runtime::Codex.model_name(),
        it.world.model.url(),
        it.world.workdir(),
    );
    it.write(".codex/config.toml", &config);
    it.plant("project/.codex/config.toml", "developer_instructions = '%'");
    for path in
        [".codex/base.md", ".codex/AGENTS.md", "project/TEAM.md", "project/app/AGENTS.override.md"]
    {
        it.plant(path, "%");
    }
    let mut prompt = "Use".to_owned();
    for level in [".", "project", "project/app"] {
        it.skill(&format!("{level}/.codex/skills"), false);
        prompt += &format!(" ${}", it.skill(&format!("{level}/.agents/skills"), true));
    }
    it.compare(Runtime::Codex, ".codex", it.alone(Runtime::Codex).args(["exec"]), &prompt, &[]);
}

#[test]
fn opencode_gets_every_source() {
    let mut it = setup(Runtime::Opencode);
    let agent = |name: String| json!({name: {"mode": "subagent", "description": "Helps.", "prompt": "Help."}});
    let own =
        json!({"instructions": ["~/notes/*.md"], "agent": agent(it.marker("own listed agent"))});
    it.write(".config/opencode/opencode.jsonc", &format!("// The user's.\n{own}"));
    let shared = json!({"instructions": ["docs/*.md"], "agent": {"build": {"prompt": "{file:./build.txt}"}}});
    it.write("project/app/opencode.json", &shared.to_string());
    for path in [
        ".config/opencode/AGENTS.md",
        "notes/far.md",
        "project/AGENTS.md",
        "project/app/AGENTS.md",
        "project/app/build.txt",
        "project/app/docs/style.md",
        "project/app/sub/CLAUDE.md",
    ] {
        it.plant(path, "%");
    }
    let (mut skill, mut agent) = (String::new(), String::new());
    let lock = json!({"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}});
    for own in [".config/opencode", "project/.opencode", "project/app/.opencode"] {
        let is_called = own.starts_with("project/app");
        skill = it.skill(&format!("{own}/skills"), is_called);
        agent = it.marker(&format!("{own} agent"));
        let body = if is_called { it.marker("agent body") } else { String::new() };
        let text = format!("---\nmode: subagent\ndescription: Helps.\n---\nHelp. {body}");
        it.write(&format!("{own}/agents/{agent}.md"), &text);
        // With these it does not ask npm for its plugin package.
        it.write(&format!("{own}/package-lock.json"), &lock.to_string());
        it.write(&format!("{own}/node_modules/.keep"), "");
    }
    for level in [".", "project", "project/app"] {
        it.skill(&format!("{level}/.claude/skills"), false);
        it.skill(&format!("{level}/.agents/skills"), false);
    }

    let calls = [
        ("read", json!({"filePath": it.world.workdir().join("app/sub/read.txt")})),
        ("skill", json!({"name": skill})),
        ("task", json!({"description": "Help", "prompt": "Help.", "subagent_type": agent})),
    ];
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": it.world.model.url(), "apiKey": KEY},
        "models": {"m": {"id": Runtime::Opencode.model()}},
    });
    let config = json!({"provider": {"own": provider}, "model": "own/m", "agent": {"title": {"disable": true}}});
    let ripgrep = cavvy_tests::direct::ripgrep_folder();
    let alone = it
        .alone(Runtime::Opencode)
        .args(["run"])
        .env("PATH", format!("{}:{}", ripgrep.display(), it.world.path()))
        .env("OPENCODE_CONFIG_CONTENT", config.to_string())
        .env("OPENCODE_MODELS_PATH", it.world.write("../models.json", "{}"));
    let alone = ["MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "FFF"]
        .into_iter()
        .fold(alone, |alone, name| alone.env(&format!("OPENCODE_DISABLE_{name}"), "1"));
    it.compare(Runtime::Opencode, ".config/opencode", alone, "Go.", &calls);
}
