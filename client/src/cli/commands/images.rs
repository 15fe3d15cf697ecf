//! Reads the pictures that go with a prompt.

use std::path::PathBuf;

use cavvy::v1::Image;
use tokio::io::AsyncReadExt;

use crate::exit::Failure;
use crate::input;
use crate::terminal::screen::Screen;
use crate::view;
use crate::view::json::Object;

/// The largest file that is read, to be scaled down.
const FILE_LIMIT: u64 = 128 << 20;

/// The files' pictures, scaled down to fit into one prompt.
pub async fn read(files: &[PathBuf]) -> Result<Vec<Image>, Failure> {
    let mut images = Vec::new();
    for file in files {
        let (mut data, name) = (Vec::new(), input::name(file).display().to_string());
        let read = input::open(file).await?.take(FILE_LIMIT + 1).read_to_end(&mut data).await;
        read.map_err(|error| Failure::invalid(format!("cannot read {name}: {error}")))?;
        if data.len() as u64 > FILE_LIMIT {
            let most = FILE_LIMIT >> 20;
            return Err(Failure::invalid(format!(
                "{name} is over {most} MiB; save a smaller copy"
            )));
        }
        images.push(Image { data, name });
    }
    Ok(cavvy::fit_images(images).await?)
}

/// Replaces each file with what a prompt would have of it.
pub(super) async fn fit_in_place(files: Vec<PathBuf>, screen: &mut Screen) -> Result<(), Failure> {
    for (file, image) in files.iter().zip(read(&files).await?) {
        let failed = |error| Failure::invalid(format!("cannot write {}: {error}", file.display()));
        tokio::fs::write(file, image.data).await.map_err(failed)?;
    }
    view::outcome(Object::of_type("fitted"), "The pictures fit.", screen);
    Ok(())
}
