//! A user's message with its pictures, and the limits on both.

use base64::prelude::{BASE64_STANDARD, Engine};
use cavvy_proto::image::{Header, MAX_BYTES, MAX_COUNT, MAX_NAME, MAX_SIDE};
use cavvy_proto::v1;
use cavvy_wire::Image;

use super::refusal::Refusal;
use crate::text::{head, sample};

/// A user's message to an agent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Prompt {
    pub text: String,
    pub images: Vec<Image>,
    /// What the journal calls each of the pictures.
    pub image_names: Vec<String>,
}

impl Prompt {
    /// Refuses pictures that a provider would not take.
    pub fn new(text: String, images: &[v1::Image]) -> Result<Self, Refusal> {
        let encode = |(image, header): (&v1::Image, Header)| Image {
            media_type: header.media_type.into(),
            data: BASE64_STANDARD.encode(&image.data),
        };
        let encoded = images.iter().zip(check_images(images)?).map(encode).collect();
        Ok(Self { text, images: encoded, image_names: image_names(images) })
    }
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

/// Each picture's name, or its place if it has none.
pub fn image_names(images: &[v1::Image]) -> Vec<String> {
    let name = |(image, place): (&v1::Image, u32)| match head(&image.name, MAX_NAME) {
        "" => format!("picture {place}"),
        name => name.into(),
    };
    images.iter().zip(1..).map(name).collect()
}

/// The headers of pictures that are within the limits.
pub fn check_images(images: &[v1::Image]) -> Result<Vec<Header>, Refusal> {
    if images.len() > MAX_COUNT {
        return Err(Refusal::invalid(format!(
            "a prompt may have {MAX_COUNT} pictures; send fewer"
        )));
    }
    if images.iter().map(|image| image.data.len()).sum::<usize>() > MAX_BYTES {
        return Err(Refusal::invalid(format!(
            "a prompt's pictures may have {} MiB together; scale them down, or send them as JPEG",
            MAX_BYTES >> 20
        )));
    }
    let check = |(image, name): (&v1::Image, String)| {
        let problem = match Header::of(&image.data) {
            Ok(header) if header.longer_side <= MAX_SIDE => return Ok(header),
            Ok(_) => format!("has more than {MAX_SIDE} pixels on a side; scale it down"),
            Err(unusable) => unusable.to_string(),
        };
        Err(Refusal::invalid(format!("{} {problem}", sample(&name))))
    };
    images.iter().zip(image_names(images)).map(check).collect()
}
