//! Anthropic's sandbox-runtime, which is installed from npm if the tests' cache lacks it.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::direct;
use crate::fixture::{Cli, World, cache};

const PACKAGE: &str = "@anthropic-ai/sandbox-runtime";
const VERSION: &str = "0.0.78";

/// Its command, with a writable workdir and no network, as cavvy's default has.
pub fn srt(world: &World) -> Cli {
    let settings = json!({
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": [world.workdir()], "denyWrite": []},
    });
    let settings = world.write(world.root().join("srt.json"), settings.to_string());
    Cli::new(world.command(program()))
        .env("PATH", format!("{}:{}", world.path(), direct::ripgrep_folder().display()))
        .option("--settings", settings)
}

fn program() -> PathBuf {
    let prefix = cache::folder(format!("sandbox-runtime/{VERSION}"));
    let _lock = cache::lock(&prefix);
    // npm makes this link last.
    let program = prefix.join("node_modules/.bin/srt");
    if !program.exists() {
        eprintln!("Fetching sandbox-runtime {VERSION} into {}", prefix.display());
        let install = Cli::new(Command::new("npm"))
            .args(["install", "--ignore-scripts", "--no-audit", "--no-fund"])
            .option("--prefix", &prefix)
            .args([format!("{PACKAGE}@{VERSION}")]);
        install.spawn().deadline(cache::INSTALL_DEADLINE).finish().exited(0);
    }
    program
}
