//! Counts the user's presses of the keys that can send a prompt. A program can make the user's
//! terminal send it replies, but none of those looks like such a key.

use std::sync::LazyLock;

use regex::bytes::Regex;

/// How many presses are saved up. Prompts can be queued, and are then sent long after their keys.
const MAX_SAVED: usize = 8;

/// Enter and Tab, also as kitty's and xterm's keyboard protocols send them, and a left click.
static KEYS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u)[\r\n\t]|\x1b\[(?:(?:13|9|57414)(?::\d*)*(?:;\d*(?::[12])?(?:;[:0-9]*)?)?u|27;\d+;13~|<0;\d+;\d+M)")
        .expect("a test uses it")
});

/// The presses that no turn has used yet.
#[derive(Default)]
pub(super) struct SubmitKeys(usize);

impl SubmitKeys {
    pub(super) fn count(&mut self, input: &[u8]) {
        self.0 += KEYS.find_iter(input).take(MAX_SAVED - self.0).count();
    }

    pub(super) fn take(&mut self) -> bool {
        self.0.checked_sub(1).map(|left| self.0 = left).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn turns_after(input: &str) -> usize {
        let mut keys = SubmitKeys::default();
        keys.count(input.as_bytes());
        std::iter::from_fn(|| keys.take().then_some(())).count()
    }

    #[test]
    fn keys_allow_turns_and_a_terminals_replies_do_not() {
        assert_eq!(turns_after("hi\r\x1b[13u\x1b[9;1u\x1b[<0;4;5M\x1b[<0;4;5m"), 4);
        assert_eq!(turns_after(&"\r".repeat(100)), MAX_SAVED);
        let replies = "\x1b[13;9R\x1b[?13u\x1b[?62;22c\x1b[I\x1b]11;rgb:0/0/0\x07\x1b[<35;4;5M";
        assert_eq!(turns_after(replies), 0);
    }

    #[test]
    fn other_keys_and_releases_in_kittys_protocol_allow_no_turn() {
        assert_eq!(turns_after("\x1b[99;5u\x1b[97u\x1b[1379u\x1b[13;1:3u"), 0);
        assert_eq!(turns_after("\x1b[13;1:1u\x1b[13::13;129u\x1b[57414;;13u"), 3);
    }
}
