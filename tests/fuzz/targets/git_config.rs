//! The copy of a git configuration says what was read from it, and nothing else.

#![no_main]

use cavvyd::fuzzing::git_config::{parse, write};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut settings = parse(text).unwrap_or_else(|before_the_error| before_the_error);
    let copy = write(&settings);
    // git would end a text at a NUL, so the copy has none.
    for setting in &mut settings {
        for text in setting.subsection.iter_mut().chain(&mut setting.value) {
            text.retain(|character| character != '\0');
        }
    }
    assert_eq!(parse(&copy), Ok(settings));
});
