//! Tests of the filter and the model.

use std::num::NonZeroU16;

use crate::{Filter, Screen, Size};

fn filtered(input: &[u8]) -> String {
    String::from_utf8(Filter::default().feed(input)).unwrap()
}

/// What a reset has once a saved cursor has come back, whatever was saved with it.
const SAVED: &str = "\x1b[?7h\x1b(B\x1b)B\x0f\x1b[m";

/// Sequences that a terminal would act on, and of which nothing may pass.
const FORBIDDEN: &[&str] = &[
    "\x1b]52;c;aGk=\x07",
    "\x1b]52;c;?\x1b\\",
    "\x1b]052;c;aGk=\x07",
    "\x1b]5\n2;c;aGk=\x07",
    "\x1b]5522;type=read\x1b\\",
    "\x1b]1337;File=name=eA==:aGk=\x07",
    "\x1b]5113;ac=send\x1b\\",
    "\x1b]7;file:///etc\x07",
    "\x1b]50;?\x07",
    "\x1b]4;1;#000\x07",
    "\x1b]4;x;?\x07",
    "\x1b]10;#000\x07",
    "\x1b]9;4;1;50\x07",
    "\x1bP@kitty-cmd{}\x1b\\",
    "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
    "\x1bP1000p\x1b\\",
    "\x1bP$qm\x1b\\",
    "\x1bP+q544e\x1b\\",
    "\x1bP0;1|17/6c73\x1b\\",
    "\x1b_Gt=f;L2V0Yw==\x1b\\",
    "\x1b^private\x1b\\",
    "\x1bXstring\x1b\\",
    "\x1b[21t",
    "\x1b[20t",
    "\x1b[3;0;0t",
    "\x1b[8;1;1t",
    "\x1b[18;21t",
    "\x1b[5i",
    "\x1b[?5i",
    "\x1b[1;1;1;1;9;9*y",
    "\x1b[?3h",
    "\x1b[?2l",
    "\x1b[?1001h",
    "\x1b[1;2;3;4;5T",
    "\x1b[2h",
    "\x1b[12l",
    "\x1b[3g",
    "\x1b[<9u",
    "\x1b%@",
    "\x1b G",
    "\x1bZ",
    "\x05",
    "\x7f",
    "\u{9b}",
    "\u{9d}",
    "\u{90}",
];

/// What vim, less and the runtimes' interfaces send, in the form that the filter writes.
const NEEDED: &[&str] = &[
    "text, é, 漢字 and 🙂\r\n\t\x08\x07",
    "\x1b[1;38;2;1;2;3m\x1b[4:3m\x1b[m",
    "\x1b[5;7H\x1b[2J\x1b[3J\x1b[K\x1b[3A\x1b[2L\x1b[4S\x1b[9b\x1bM\x1b7\x1b8",
    "\x1b[2;9r\x1b[r\x1b(0\x1b(B\x1b=\x1b>\x1b[4h\x1b[4l\x1b[5 q",
    "\x1b[?1049h\x1b[?2004h\x1b[?1004h\x1b[?1003h\x1b[?1006h\x1b[?25l\x1b[?2026h\x1b[?2026l",
    "\x1b[>7u\x1b[?u\x1b[<1u\x1b[>4;2m",
    "\x1b[6n\x1b[c\x1b[>c\x1b[>0q\x1b[?2026$p\x1b[14t\x1b]11;?\x07\x1b]4;0;?\x1b\\",
    "\x1b]8;id=1;https://example.com/a;b\x1b\\link\x1b]8;;\x1b\\",
];

#[test]
fn what_reaches_beyond_the_screen_is_dropped_and_the_rest_passes() {
    for sequence in FORBIDDEN {
        assert_eq!(filtered(format!("a{sequence}b").as_bytes()), "ab", "{sequence:?}");
    }
    for sequence in NEEDED {
        assert_eq!(filtered(sequence.as_bytes()), *sequence);
    }
}

#[test]
fn some_sequences_pass_in_a_harmless_form() {
    for (input, output) in [
        (&b"\x9d52;c;aGk=\x9c"[..], "\u{fffd}52;c;aGk=\u{fffd}"),
        (b"\x1b]52;c;aGk=\x1b[1mb", "\x1b[1mb"),
        (b"\x1b]52;c;aGk=", ""),
        (b"\x1b[?25;3;1h", "\x1b[?25h\x1b[?1h"),
        (b"\x1b]2;a\xc2\x9bb\x07", "\x1b[22;0t\x1b]0;ab\x07"),
        (b"\x1b]8;;file:///bin/sh\x07", "\x1b]8;;\x1b\\"),
        (b"\x1b]9;Done\x07", "\x07"),
        (b"\x1b[?1h\x1bc", "\x1b[?1h\x1b[?1l\x1b[H\x1b[2J"),
        (b"\x1b[=3;1u", "\x1b[>3u"),
        (b"\x1b[65535b", "\x1b[1000b"),
    ] {
        assert_eq!(filtered(input), output, "{}", input.escape_ascii());
    }
}

#[test]
fn a_string_without_end_is_dropped_up_to_its_end() {
    let mut filter = Filter::default();
    assert_eq!(filter.feed(b"\x1b]2;"), b"");
    assert_eq!(filter.feed(&vec![b'x'; 1 << 20]), b"");
    assert_eq!(filter.feed(b"\x07after"), b"after");
}

#[test]
fn a_reset_undoes_each_mode_that_was_set_and_no_other() {
    for (input, undo) in [
        ("text\x1b[1m\x1b[m\x1b[?25l\x1b[?25h", ""),
        ("\x1b[?25l\x1b[?7l\x1b[31m", "\x1b[?7h\x1b[?25h\x1b[m"),
        ("\x1b[?1002;1006;1004;2004h", "\x1b[?1002l\x1b[?1004l\x1b[?1006l\x1b[?2004l"),
        ("\x1b[>1u\x1b[?1049h\x1b[>1u\x1b[>3u", &format!("\x1b[<2u\x1b[?1049l\x1b[<1u{SAVED}")),
        ("\x1b[>4;2m\x1b[3 q\x1b]0;t\x07", "\x1b[0 q\x1b[>4m\x1b[23;0t"),
        ("\x1b[2;5r\x1b(0\x0e\x1b=\x1b[4h", "\x1b7\x1b[r\x1b8\x1b(B\x1b[4l\x1b>\x0f"),
    ] {
        let mut filter = Filter::default();
        filter.feed(input.as_bytes());
        assert_eq!(String::from_utf8(filter.reset()).unwrap(), undo, "{input:?}");
    }
}

/// Whole sequences, cut ones and stray bytes.
fn noise(random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..random.usize(..40) {
        let list = if random.bool() { FORBIDDEN } else { NEEDED };
        let piece = list[random.usize(..list.len())].as_bytes();
        match random.u8(..5) {
            0 => bytes.push(random.u8(..)),
            1 => bytes.extend(&piece[..random.usize(..piece.len())]),
            2 => bytes.extend(&piece[random.usize(..piece.len())..]),
            _ => bytes.extend(piece),
        }
    }
    bytes
}

#[test]
fn any_split_of_any_input_gives_the_same_harmless_output() {
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let input = noise(&mut random);
        let whole = filtered(&input);
        let (mut screen, mut joined, mut rest) =
            (Screen::new(Size::new(5, 9), 3), String::new(), &input[..]);
        while !rest.is_empty() {
            let piece = rest.split_off(..random.usize(1..=rest.len().min(9))).unwrap();
            joined += str::from_utf8(&screen.feed(piece)).unwrap();
        }
        assert_eq!(joined, whole, "seed {seed}");
        for sequence in FORBIDDEN {
            assert!(!whole.contains(sequence), "seed {seed} passed {sequence:?}");
        }
        for string in whole.split("\x1b]").skip(1) {
            let number = string.split(';').next().unwrap().parse().unwrap();
            assert!(matches!(number, 0 | 4 | 8 | 10..=19), "seed {seed} passed OSC {number}");
        }
        // The client filters what the daemon has filtered.
        assert_eq!(filtered(whole.as_bytes()), whole, "seed {seed}");
        let mut second = Filter::default();
        second.feed(&[screen.draw_anew(), screen.undo_modes()].concat());
        let left = String::from_utf8(second.reset()).unwrap().replace(SAVED, "");
        assert!(matches!(&*left, "" | "\x1b[23;0t"), "seed {seed}");
    }
}

/// A terminal of 5 rows and 20 columns that has been shown these bytes.
fn terminal(bytes: &[&[u8]]) -> vt100::Parser {
    let [rows, columns] = [5, 20].map(|cells| NonZeroU16::new(cells).unwrap());
    let mut terminal = vt100::Parser::new(rows, columns, 100);
    terminal.process(&bytes.concat());
    terminal
}

fn state(terminal: &vt100::Parser) -> (String, bool) {
    (terminal.screen().state_formatted(), terminal.screen().alternate_screen())
}

#[test]
fn a_redrawn_terminal_goes_on_as_one_that_saw_everything() {
    let main = "1\r\n2\r\n3\r\n4\r\n5\r\n\x1b[31m6\x1b[?2004h\x1b[2;4r\x1b[3;3H";
    let alternate = format!("{main}\x1b[r\x1b[?1049h\x1b[?1002;1006h\x1b[1mfull\x1b[?25l\x1b=");
    for (output, more) in [(main, "x\n\n\ny"), (&alternate, "x"), (&alternate, "\x1b[?1049l")] {
        let mut screen = Screen::new(Size::new(5, 20), 10);
        let (shown, more) = (screen.feed(output.as_bytes()), more.as_bytes());
        let expected = terminal(&[&shown, more]);
        let anew = terminal(&[b"$ cavvy\r\n", &screen.draw_anew(), more]);
        assert_eq!(state(&anew), state(&expected), "{output:?}");
        let cover = b"\x1b[?1049hcover\x1b[?1049l";
        let covered = terminal(&[&shown, &screen.undo_modes(), cover, &screen.uncover(), more]);
        assert_eq!(state(&covered), state(&expected), "{output:?}");
        if more != b"\x1b[?1049l" {
            let back = terminal(&[&shown, &screen.leave(), b"$ fg\r\n", &screen.come_back(), more]);
            assert_eq!(state(&back), state(&expected), "{output:?}");
        }
    }
}

#[test]
fn a_new_terminal_keeps_its_own_lines_and_gets_the_history() {
    let mut screen = Screen::new(Size::new(5, 20), 2);
    assert_eq!(screen.draw_anew(), b"");
    screen.feed(b"1\r\n2\r\n3\r\n4\r\n5\r\n6\r\n7\r\n8");
    let mut anew = terminal(&[b"$ cavvy\r\n", &screen.draw_anew()]);
    anew.screen_mut().set_scrollback(100);
    assert_eq!(anew.screen().contents(), "$ cavvy\n2\n3\n4\n5");
}

#[test]
fn a_flood_leaves_its_last_lines_in_the_style_that_it_began_with() {
    let mut screen = Screen::new(Size::new(5, 20), 0);
    let lines: String = (0..100_000).map(|line| format!("{line}\r\n")).collect();
    let flood = format!("\x1b[1mbold\x1b[m\x1b[32m{lines}end");
    flood.as_bytes().chunks(4096).for_each(|piece| drop(screen.feed(piece)));
    assert_eq!(state(&terminal(&[&screen.draw_anew()])), state(&terminal(&[flood.as_bytes()])));
}

#[test]
fn queries_are_answered_as_of_their_place_in_the_output() {
    let mut screen = Screen::new(Size::new(5, 20), 0);
    screen.feed(b"one\r\ntw");
    screen.feed(b"o\x1b[6n\r\n\x1b[6n\x1b[18t\x1b[?u\x1b[c");
    assert_eq!(screen.answers(), b"\x1b[2;4R\x1b[3;1R\x1b[8;5;20t\x1b[?62;22c");
    screen.feed(b"more");
    assert_eq!(screen.answers(), b"");
}

#[test]
fn a_screen_has_at_most_500_rows_of_1000_columns() {
    for (asked, got) in
        [((0, 0), "24;80"), ((500, 1000), "500;1000"), ((501, u32::MAX), "500;1000")]
    {
        let mut screen = Screen::new(Size::new(asked.0, asked.1), 0);
        screen.feed(b"\x1b[999;9999H\x1b[6n");
        assert_eq!(screen.answers(), format!("\x1b[{got}R").as_bytes());
    }
}
