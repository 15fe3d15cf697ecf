//! Scales a prompt's pictures down to what the API and the providers take.

use std::io::Cursor;

use cavvy_proto::image::{Header, MAX_BYTES, MAX_COUNT};
use image::codecs::jpeg::JpegEncoder;
use image::imageops::FilterType;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, RgbImage};

use crate::Error;
use crate::v1::Image;

/// Anthropic refuses larger pictures once a conversation has many, and the runtimes keep to it too.
const MAX_SIDE: u32 = 2000;
/// Beside the longest prompt, this leaves a message room for the settings.
const ROOM: usize = MAX_BYTES - (256 << 10);
/// The most memory that a picture's pixels may take.
const MAX_DECODED: u64 = 512 << 20;
const JPEG_QUALITY: u8 = 85;

/// Makes pictures fit into one prompt: at most 2,000 pixels a side, and 2.75 MiB together. Those
/// that fit stay as they are. [`Client::run`](crate::Client::run) and
/// [`Client::resume`](crate::Client::resume) do this themselves.
pub async fn fit_images(images: Vec<Image>) -> Result<Vec<Image>, Error> {
    if images.is_empty() {
        return Ok(images);
    }
    let fitted = tokio::task::spawn_blocking(move || fit_all(images)).await;
    fitted
        .unwrap_or_else(|error| Err(format!("cannot scale a picture: {error}")))
        .map_err(Error::Invalid)
}

fn fit_all(mut images: Vec<Image>) -> Result<Vec<Image>, String> {
    if images.len() > MAX_COUNT {
        return Err(format!("a prompt may have {MAX_COUNT} pictures; send fewer"));
    }
    // The small ones go first, and leave the large ones what they do not need of an equal share.
    let mut by_size: Vec<_> = images.iter_mut().zip(1..).collect();
    by_size.sort_by_key(|(image, _)| image.data.len());
    let (mut room, count) = (ROOM, by_size.len());
    for (done, (Image { data, name }, place)) in by_size.into_iter().enumerate() {
        let name = if name.is_empty() { format!("picture {place}") } else { name.clone() };
        let header = Header::of(data).map_err(|unusable| format!("{name} {unusable}"))?;
        let share = room / (count - done);
        if data.len() > share || header.longer_side > MAX_SIDE as usize {
            *data = shrink(data, share, header.media_type == "image/jpeg").map_err(|error| {
                format!("{name} has to be scaled down, but cannot be decoded ({error}); save a smaller copy")
            })?;
        }
        room -= data.len();
    }
    Ok(images)
}

fn shrink(data: &[u8], most: usize, is_jpeg: bool) -> ImageResult<Vec<u8>> {
    let mut decoder = ImageReader::new(Cursor::new(data)).with_guessed_format()?.into_decoder()?;
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(MAX_DECODED);
    limits.reserve(decoder.total_bytes())?;
    // A camera stores a photo as its sensor lay, and the copy loses the tag that says so.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = scaled(DynamicImage::from_decoder(decoder)?, MAX_SIDE);
    picture.apply_orientation(orientation);
    // PNG keeps a screenshot's text sharp.
    if !is_jpeg {
        let mut png = Cursor::new(Vec::new());
        picture.write_to(&mut png, ImageFormat::Png)?;
        if png.get_ref().len() <= most {
            return Ok(png.into_inner());
        }
    }
    let mut picture = on_white(picture);
    loop {
        let mut jpeg = Vec::new();
        picture.write_with_encoder(JpegEncoder::new_with_quality(&mut jpeg, JPEG_QUALITY))?;
        if jpeg.len() <= most {
            return Ok(jpeg);
        }
        let factor = 0.95 * (most as f64 / jpeg.len() as f64).sqrt();
        let side = f64::from(picture.width().max(picture.height())) * factor;
        picture = scaled(picture, side as u32);
    }
}

fn scaled(picture: DynamicImage, side: u32) -> DynamicImage {
    let fits = picture.width().max(picture.height()) <= side;
    if fits { picture } else { picture.resize(side, side, FilterType::Triangle) }
}

/// JPEG has no transparency, and dark lines on nothing would vanish on black.
fn on_white(picture: DynamicImage) -> DynamicImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8().into();
    }
    let picture = picture.into_rgba8();
    let blend = |x, y| {
        let [red, green, blue, alpha] = picture.get_pixel(x, y).0.map(u16::from);
        [red, green, blue].map(|it| (it * alpha / 255 + 255 - alpha) as u8).into()
    };
    RgbImage::from_fn(picture.width(), picture.height(), blend).into()
}
