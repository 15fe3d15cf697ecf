//! Copies and compares files that may have holes, without reading the holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;

const BLOCK_BYTES: u64 = 64 << 10;

/// Copies the first `size` bytes to an empty file. Holes stay holes.
pub fn copy_data(mut input: &File, mut output: &File, size: u64) -> io::Result<()> {
    let mut end = 0;
    while let start = next_data(input, end, size)?
        && start < size
    {
        end = rustix::fs::seek(input, SeekFrom::Hole(start))?.clamp(start + 1, size);
        input.seek(io::SeekFrom::Start(start))?;
        output.seek(io::SeekFrom::Start(start))?;
        if io::copy(&mut input.take(end - start), &mut output)? < end - start {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    output.set_len(size)
}

/// Where the next data starts, or `size` if only a hole is left.
fn next_data(file: &File, offset: u64, size: u64) -> io::Result<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(size),
        found => Ok(found?.min(size)),
    }
}

/// Whether two files begin with the same `size` bytes.
pub fn same_bytes(files: [&File; 2], size: u64) -> io::Result<bool> {
    let (mut blocks, mut offset) = ([Vec::new(), Vec::new()], 0);
    loop {
        offset = next_data(files[0], offset, size)?.min(next_data(files[1], offset, size)?);
        if offset == size {
            return Ok(true);
        }
        let length = BLOCK_BYTES.min(size - offset);
        for (file, block) in files.iter().zip(&mut blocks) {
            block.resize(length as usize, 0);
            file.read_exact_at(block, offset)?;
        }
        if blocks[0] != blocks[1] {
            return Ok(false);
        }
        offset += length;
    }
}
