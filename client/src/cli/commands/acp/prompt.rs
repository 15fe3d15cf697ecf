//! Turns the blocks of an editor's prompt into text and pictures.

use std::path::Path;

use base64::Engine;
use cavvy::v1::Image;
use serde::Deserialize;

use crate::exit::Failure;
use crate::input::TEXT_LIMIT;
use crate::view::acp::Folder;

/// The parameters of `session/prompt`.
#[derive(Deserialize)]
pub struct Prompt {
    prompt: Vec<Block>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Text { text: String },
    Image { data: String },
    ResourceLink { uri: String },
    Resource { resource: Resource },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Resource {
    Text { uri: String, text: String },
    Blob { uri: String, blob: String },
}

impl Prompt {
    /// A resource is named where it stands in the text, and its contents follow at the end. No file
    /// is read for a link: the agent opens it in the sandbox, if it may.
    pub fn into_parts(self, folder: &Folder) -> Result<(String, Vec<Image>), Failure> {
        let (mut prompt, mut attached, mut images) = (String::new(), String::new(), Vec::new());
        let (mut follows_text, mut follows_link) = (false, false);
        for block in self.prompt {
            let is_text = matches!(block, Block::Text { .. });
            let is_link = matches!(block, Block::ResourceLink { .. } | Block::Resource { .. });
            if is_link && follows_link {
                prompt.push(' ');
            }
            match block {
                Block::Text { text } if follows_text => prompt += &format!("\n{text}"),
                Block::Text { text } => prompt += &text,
                Block::Image { data } => {
                    images.push(image(format!("picture {}", images.len() + 1), &data)?);
                }
                Block::ResourceLink { uri } => {
                    let (name, part) = name(&uri, folder);
                    prompt += &format!("`{name}`{part}");
                }
                Block::Resource { resource: Resource::Text { uri, text } } => {
                    let (name, part) = name(&uri, folder);
                    prompt += &format!("`{name}`{part}");
                    let name = name + &part;
                    let text = text.strip_suffix('\n').unwrap_or(&text);
                    attached += &format!("\n\n<attachment name={name:?}>\n{text}\n</attachment>");
                }
                // Pictures are the only binary data that a model is sent. Any other is refused.
                Block::Resource { resource: Resource::Blob { uri, blob } } => {
                    let (name, _) = name(&uri, folder);
                    prompt += &format!("`{name}`");
                    images.push(image(name.rsplit('/').next().unwrap_or_default().into(), &blob)?);
                }
            }
            (follows_text, follows_link) = (is_text, is_link);
        }
        if prompt.trim().is_empty() && !images.is_empty() {
            // The API takes no prompt without text.
            prompt = Vec::from_iter(images.iter().map(|it| format!("[{}]", it.name))).join(" ");
        }
        if prompt.len() + attached.len() > TEXT_LIMIT {
            return Err(Failure::invalid(
                "the prompt and its attached text are longer than the limit of 1 MiB; attach less, \
                 or type a file's path, so that the agent reads it",
            ));
        }
        Ok((prompt + &attached, images))
    }
}

fn image(name: String, encoded: &str) -> Result<Image, Failure> {
    match base64::engine::general_purpose::STANDARD.decode(encoded) {
        Ok(data) => Ok(Image { data, name }),
        Err(error) => Err(Failure::invalid(format!("{name} is not in base64: {error}"))),
    }
}

/// A file's path, from the workdir if it is in there, or else the URI. With it comes the part of
/// the file that is meant, which Zed gives as `?symbol=main#L3:9`.
fn name(uri: &str, folder: &Folder) -> (String, String) {
    let Some(path) = uri.strip_prefix("file://") else { return (uri.into(), String::new()) };
    let decoded =
        |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (path, lines) = path.split_once("#L").unwrap_or((path, ""));
    let (path, symbol) = path.split_once("?symbol=").unwrap_or((path, ""));
    let (path, lines) = (decoded(path), lines.replace(':', "-"));
    let part = match (decoded(symbol).as_str(), lines.as_str()) {
        ("", "") => String::new(),
        (symbol, "") => format!(" ({symbol})"),
        ("", lines) => format!(" (lines {lines})"),
        (symbol, lines) => format!(" ({symbol}, lines {lines})"),
    };
    match Path::new(&path).strip_prefix(&folder.shown) {
        Ok(inside) if inside != "" => (inside.display().to_string(), part),
        _ => (path, part),
    }
}
