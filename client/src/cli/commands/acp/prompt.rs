//! Turns the blocks of an editor's prompt into text and pictures.

use std::path::Path;

use base64::Engine;
use cavvy::v1::Image;
use serde::Deserialize;

use crate::exit::Failure;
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
        let mut follows_text = false;
        for block in self.prompt {
            let is_text = matches!(block, Block::Text { .. });
            match block {
                Block::Text { text } if follows_text => prompt += &format!("\n{text}"),
                Block::Text { text } => prompt += &text,
                Block::Image { data } => {
                    images.push(image(format!("picture {}", images.len() + 1), &data)?);
                }
                Block::ResourceLink { uri } => prompt += &format!("`{}`", name(&uri, folder)),
                Block::Resource { resource: Resource::Text { uri, text } } => {
                    let name = name(&uri, folder);
                    prompt += &format!("`{name}`");
                    let text = text.strip_suffix('\n').unwrap_or(&text);
                    attached += &format!("\n\n<attachment name={name:?}>\n{text}\n</attachment>");
                }
                // Pictures are the only binary data that a model is sent. Any other is refused.
                Block::Resource { resource: Resource::Blob { uri, blob } } => {
                    let name = name(&uri, folder);
                    prompt += &format!("`{name}`");
                    images.push(image(name.rsplit('/').next().unwrap_or_default().into(), &blob)?);
                }
            }
            follows_text = is_text;
        }
        if prompt.trim().is_empty() && !images.is_empty() {
            // The API takes no prompt without text.
            prompt = Vec::from_iter(images.iter().map(|it| format!("[{}]", it.name))).join(" ");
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

/// A file's path, from the workdir if it is in there, or else the URI.
fn name(uri: &str, folder: &Folder) -> String {
    let Some(path) = uri.strip_prefix("file://") else { return uri.into() };
    let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
    match Path::new(&*path).strip_prefix(&folder.shown) {
        Ok(inside) if inside != "" => inside.display().to_string(),
        _ => path.into(),
    }
}
