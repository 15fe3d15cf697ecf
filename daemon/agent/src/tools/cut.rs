//! Shortens output, and says so where it does.

/// The limit on any tool's result.
pub const MAX_RESULT: usize = 50_000;
/// What the agent's own tools fill, which leaves room for their notes.
pub const MAX_OUTPUT: usize = 40_000;
/// The most that is shown of one line of a file.
pub const MAX_LINE: usize = 2000;

/// Keeps the beginning and the end of a stream of any length.
pub struct Ends {
    half: usize,
    head: Vec<u8>,
    tail: Vec<u8>,
    length: u64,
}

impl Ends {
    pub fn new(limit: usize) -> Self {
        Self { half: limit / 2, head: Vec::new(), tail: Vec::new(), length: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        self.tail.drain(..self.tail.len().saturating_sub(self.half));
    }

    pub fn text(self) -> String {
        let left_out = self.length - (self.head.len() + self.tail.len()) as u64;
        if left_out == 0 {
            return String::from_utf8_lossy(&[self.head, self.tail].concat()).into_owned();
        }
        let (head, tail) =
            (String::from_utf8_lossy(&self.head), String::from_utf8_lossy(&self.tail));
        let broken = char::REPLACEMENT_CHARACTER;
        let (head, tail) = (head.trim_end_matches(broken), tail.trim_start_matches(broken));
        format!("{head}\n[{left_out} of {} bytes are left out here]\n{tail}", self.length)
    }
}

/// About `limit` bytes of a text, without its middle.
pub fn to(text: &str, limit: usize) -> String {
    let mut ends = Ends::new(limit);
    ends.push(text.as_bytes());
    ends.text()
}

/// At most `limit` bytes of a line, around the byte at `focus`.
pub fn line(line: &[u8], focus: usize, limit: usize) -> String {
    let start = focus.saturating_sub(limit / 2).min(line.len().saturating_sub(limit));
    let end = line.len().min(start + limit);
    let note = |cut: bool| if cut { "[line cut]" } else { "" };
    format!(
        "{}{}{}",
        note(start > 0),
        String::from_utf8_lossy(&line[start..end]),
        note(end < line.len())
    )
}
