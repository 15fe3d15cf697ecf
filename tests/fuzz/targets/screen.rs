//! However a program's output is split, the same passes, with no string but the allowed ones, and
//! the screen can be drawn again.

#![no_main]

use cavvy_screen::{Filter, Screen, Size};

libfuzzer_sys::fuzz_target!(|output: &[u8]| {
    let whole = Filter::default().feed(output);
    let mut screen = Screen::new(Size::new(4, 7), 2);
    let pieces: Vec<u8> = output.chunks(3).flat_map(|piece| screen.feed(piece)).collect();
    assert_eq!(pieces, whole);
    screen.resize(Size::new(2, 3));
    for shown in [whole, screen.draw_anew(), screen.leave()] {
        check(str::from_utf8(&shown).expect("it is UTF-8"));
    }
});

fn check(shown: &str) {
    let is_allowed = |it: char| !it.is_control() || matches!(it, '\x07'..='\x0f' | '\x1b');
    assert!(shown.chars().all(is_allowed), "{shown:?}");
    for sequence in shown.split('\x1b').skip(1) {
        let number = sequence.strip_prefix(']').map(|rest| rest.split(';').next().map(str::parse));
        assert!(matches!(number, None | Some(Some(Ok(0u8 | 4 | 8 | 10..=19)))), "{sequence:?}");
        assert!(sequence.starts_with(|first| "[]\\78M=>()".contains(first)), "{sequence:?}");
    }
}
