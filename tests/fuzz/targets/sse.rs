//! However a stream is split, it has the same events, and no byte is lost.

#![no_main]

use cavvy_wire::sse::Splitter;

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let whole = events(stream, stream.len().max(1));
    for size in [1, 2, 7] {
        assert_eq!(events(stream, size), whole, "in pieces of {size}");
    }
});

fn events(stream: &[u8], size: usize) -> Vec<Vec<u8>> {
    let (mut splitter, mut frames) = (Splitter::default(), Vec::new());
    for piece in stream.chunks(size) {
        splitter.push(piece);
        frames.extend(std::iter::from_fn(|| splitter.frame().expect("the input is small")));
    }
    let mut passed: Vec<u8> = frames.iter().flat_map(|frame| frame.0.to_vec()).collect();
    assert!(stream.starts_with(&passed));
    if let Some(rest) = splitter.rest() {
        passed.extend(&rest.0);
        assert_eq!(passed, [stream, b"\n\n"].concat());
        frames.push(rest);
    }
    frames.iter().filter_map(|frame| frame.data()).collect()
}
