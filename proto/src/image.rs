//! The pictures that a prompt may have, and how their type and size are read.

use imagesize::ImageType;

/// The most pictures in one prompt.
pub const MAX_COUNT: usize = 20;
/// The most bytes that they have together, which leaves a message room for the prompt.
pub const MAX_BYTES: usize = 3 << 20;
/// The most pixels on a side, which is Anthropic's limit.
pub const MAX_SIDE: usize = 8000;
/// The most bytes in a picture's name.
pub const MAX_NAME: usize = 255;

/// What the beginning of a picture's file says of it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    /// Such as `image/png`.
    pub media_type: &'static str,
    /// The width or the height in pixels, whichever is more.
    pub longer_side: usize,
}

/// Why a file cannot be sent as a picture. The message follows the file's name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("is not a PNG, JPEG, GIF or WebP picture; convert it to one of those")]
    UnknownType,
    #[error("is damaged, so that its size cannot be read; save it again")]
    Damaged,
}

impl Header {
    /// Reads a header, and decodes no pixel.
    pub fn of(data: &[u8]) -> Result<Self, Unusable> {
        let media_type = match imagesize::image_type(data) {
            Ok(ImageType::Png) => "image/png",
            Ok(ImageType::Jpeg) => "image/jpeg",
            Ok(ImageType::Gif) => "image/gif",
            // The crate takes any RIFF file for one.
            Ok(ImageType::Webp) if data.get(8..12) == Some(b"WEBP") => "image/webp",
            _ => return Err(Unusable::UnknownType),
        };
        let size = imagesize::blob_size(data).ok().filter(|it| it.width > 0 && it.height > 0);
        let size = size.ok_or(Unusable::Damaged)?;
        Ok(Self { media_type, longer_side: size.width.max(size.height) })
    }
}
