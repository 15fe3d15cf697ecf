//! The modes that a program has set in a terminal. Each change returns the sequence that makes it.

use std::collections::BTreeSet;

pub const END_LINK: &str = "\x1b]8;;\x1b\\";
pub const ENTER_ALTERNATE: &str = "\x1b[?1049h";
pub const LEAVE_ALTERNATE: &str = "\x1b[?1049l";

/// The private modes that a program may change, apart from those of the alternate screen: cursor
/// keys, reverse video, origin, wrapping, the cursor's blinking and visibility, the mouse, focus,
/// bracketed paste, synchronized output, grapheme clusters and reports of the colour scheme.
const PRIVATE: [u16; 20] = [
    1, 5, 6, 7, 12, 25, 9, 1000, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016, 2004, 2026, 2027,
    2031,
];
const ON_BY_DEFAULT: [u16; 2] = [7, 25];
/// A terminal has one of these at a time.
const MOUSE: [u16; 4] = [9, 1000, 1002, 1003];
const ORIGIN: u16 = 6;
const WRAP: u16 = 7;
const SYNCHRONIZED: u16 = 2026;
/// A further push replaces the top, so the terminal never drops an entry of the user's shell.
const KEYBOARD_DEPTH: usize = 4;

pub fn is_allowed(mode: u16) -> bool {
    PRIVATE.contains(&mode) || mode == 1049
}

/// How a terminal differs from the state in which a shell leaves it to a program.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Modes {
    pub alternate: bool,
    pub styled: bool,
    pub in_link: bool,
    /// Whether the second character set is in use.
    pub shifted: bool,
    /// The private modes that are not as by default.
    private: BTreeSet<u16>,
    /// Which of the two character sets draw lines.
    drawing: [bool; 2],
    /// Whether a saved cursor has come back. It brings its style, character sets and wrapping.
    has_restored: bool,
    insert: bool,
    keypad: bool,
    margins: Option<(u16, u16)>,
    cursor_style: u16,
    /// The level of xterm's modifyOtherKeys.
    other_keys: u16,
    /// The flags of kitty's keyboard protocol, a stack each for the main and the alternate screen.
    keyboard: [Vec<u16>; 2],
    title: Option<String>,
}

fn private(mode: u16, on: bool) -> String {
    format!("\x1b[?{mode}{}", if on { 'h' } else { 'l' })
}

impl Modes {
    pub fn set_private(&mut self, mode: u16, on: bool) -> String {
        match mode {
            47 | 1047 | 1049 if on == self.alternate => String::new(),
            47 | 1047 | 1049 => {
                // The alternate screen's stack could not be reached later.
                let pop = if on { String::new() } else { self.pop_keyboard(KEYBOARD_DEPTH) };
                self.alternate = on;
                self.has_restored |= !on;
                pop + if on { ENTER_ALTERNATE } else { LEAVE_ALTERNATE }
            }
            1048 => if on { "\x1b7" } else { self.restore_cursor() }.into(),
            _ if PRIVATE.contains(&mode) => {
                if on && MOUSE.contains(&mode) {
                    self.private.retain(|other| !MOUSE.contains(other) || *other < mode);
                }
                if on == ON_BY_DEFAULT.contains(&mode) {
                    self.private.remove(&mode);
                } else {
                    self.private.insert(mode);
                }
                private(mode, on)
            }
            _ => String::new(),
        }
    }

    pub fn restore_cursor(&mut self) -> &'static str {
        self.has_restored = true;
        "\x1b8"
    }

    pub fn set_insert(&mut self, on: bool) -> &'static str {
        self.insert = on;
        if on { "\x1b[4h" } else { "\x1b[4l" }
    }

    pub fn set_keypad(&mut self, on: bool) -> &'static str {
        self.keypad = on;
        if on { "\x1b=" } else { "\x1b>" }
    }

    pub fn set_drawing(&mut self, set: usize, on: bool) -> String {
        self.drawing[set] = on;
        format!("\x1b{}{}", ['(', ')'][set], if on { '0' } else { 'B' })
    }

    /// 0 stands for the screen's edge.
    pub fn set_margins(&mut self, top: u16, bottom: u16) -> String {
        let top = top.max(1);
        // A terminal ignores these, and keeps the margins that it has.
        if (1..=top).contains(&bottom) {
            return String::new();
        }
        self.margins = (top > 1 || bottom > 0).then_some((top, bottom));
        match (top, bottom) {
            (1, 0) => "\x1b[r".into(),
            (_, 0) => format!("\x1b[{top}r"),
            _ => format!("\x1b[{top};{bottom}r"),
        }
    }

    /// A terminal does this when its size changes.
    pub fn forget_margins(&mut self) {
        self.margins = None;
    }

    pub fn set_cursor_style(&mut self, style: u16) -> String {
        self.cursor_style = style;
        format!("\x1b[{style} q")
    }

    pub fn set_other_keys(&mut self, level: u16) -> String {
        self.other_keys = level;
        if level == 0 { "\x1b[>4m".into() } else { format!("\x1b[>4;{level}m") }
    }

    /// The first title is set over a saved copy of the user's.
    pub fn set_title(&mut self, title: String) -> String {
        let save = if self.title.is_none() { "\x1b[22;0t" } else { "" };
        format!("{save}\x1b]0;{}\x07", self.title.insert(title))
    }

    pub fn push_keyboard(&mut self, flags: u16) -> String {
        let stack = &mut self.keyboard[usize::from(self.alternate)];
        if stack.len() == KEYBOARD_DEPTH {
            return self.change_keyboard(flags, 1);
        }
        stack.push(flags & 0x1f);
        format!("\x1b[>{}u", flags & 0x1f)
    }

    /// It takes off no more than the program has pushed.
    pub fn pop_keyboard(&mut self, count: usize) -> String {
        let stack = &mut self.keyboard[usize::from(self.alternate)];
        let count = count.min(stack.len());
        stack.truncate(stack.len() - count);
        if count == 0 { String::new() } else { format!("\x1b[<{count}u") }
    }

    /// `how` is 2 to add the flags, 3 to remove them, and otherwise replaces them.
    pub fn change_keyboard(&mut self, flags: u16, how: u16) -> String {
        let Some(top) = self.keyboard[usize::from(self.alternate)].last_mut() else {
            return if how == 3 || flags == 0 { String::new() } else { self.push_keyboard(flags) };
        };
        *top = match how {
            2 => *top | flags,
            3 => *top & !flags,
            _ => flags,
        } & 0x1f;
        format!("\x1b[={top};1u")
    }

    /// Undoes what bears on how text is drawn, and on the cursor keys and the keypad.
    pub fn soft_reset(&mut self) -> String {
        let mut out = String::new();
        // Both of these move the cursor.
        if self.margins.is_some() || self.private.contains(&ORIGIN) {
            let origin = self.private.remove(&ORIGIN);
            out += &format!("\x1b7{}\x1b8", self.set_margins(0, 0));
            out.extend(origin.then(|| private(ORIGIN, false)));
        }
        for mode in [1, 7, 25] {
            if self.private.contains(&mode) {
                out += &self.set_private(mode, ON_BY_DEFAULT.contains(&mode));
            }
        }
        for set in [0, 1] {
            out.extend(self.drawing[set].then(|| self.set_drawing(set, false)));
        }
        out.extend(self.insert.then(|| self.set_insert(false)));
        out.extend(self.keypad.then(|| self.set_keypad(false)));
        out.extend(std::mem::take(&mut self.shifted).then_some("\x0f"));
        out.extend(std::mem::take(&mut self.in_link).then_some(END_LINK));
        out.extend(std::mem::take(&mut self.styled).then_some("\x1b[m"));
        out
    }

    /// What puts a terminal that has these modes back. It is empty if there are none.
    pub fn undo(&self) -> String {
        let mut modes = self.clone();
        let mut out = modes.set_private(1049, false);
        // Terminals differ in what they save with the cursor, and where, so any of it may be set.
        if modes.has_restored {
            (modes.styled, modes.shifted, modes.drawing) = (true, true, [true; 2]);
            modes.private.insert(WRAP);
        }
        out += &modes.pop_keyboard(KEYBOARD_DEPTH);
        out += &modes.soft_reset();
        out.extend(modes.private.iter().map(|&mode| private(mode, false)));
        out.extend((self.cursor_style != 0).then(|| modes.set_cursor_style(0)));
        out.extend((self.other_keys != 0).then(|| modes.set_other_keys(0)));
        out.extend(self.title.is_some().then_some("\x1b[23;0t"));
        out
    }

    /// What sets the keyboard's flags of one screen, while the terminal shows that.
    pub fn redo_keyboard(&self, alternate: bool) -> String {
        self.keyboard[usize::from(alternate)]
            .iter()
            .map(|flags| format!("\x1b[>{flags}u"))
            .collect()
    }

    /// What sets all the others but the alternate screen.
    pub fn redo(&self) -> String {
        let (mut fresh, mut out) = (Self::default(), String::new());
        if let Some((top, bottom)) = self.margins {
            out += &format!("\x1b7{}\x1b8", fresh.set_margins(top, bottom));
        }
        for &mode in self.private.iter().filter(|mode| **mode != SYNCHRONIZED) {
            out += &private(mode, !ON_BY_DEFAULT.contains(&mode));
        }
        for set in [0, 1] {
            out.extend(self.drawing[set].then(|| fresh.set_drawing(set, true)));
        }
        out.extend(self.shifted.then_some("\x0e"));
        out.extend(self.insert.then(|| fresh.set_insert(true)));
        out.extend(self.keypad.then(|| fresh.set_keypad(true)));
        out.extend((self.cursor_style != 0).then(|| fresh.set_cursor_style(self.cursor_style)));
        out.extend((self.other_keys != 0).then(|| fresh.set_other_keys(self.other_keys)));
        out.extend(self.title.clone().map(|title| fresh.set_title(title)));
        out
    }
}
