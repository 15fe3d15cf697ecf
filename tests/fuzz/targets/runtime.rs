//! No stream of a runtime makes its harness report more than it was told.

#![no_main]

use cavvyd::fuzzing::{Report, message, reports};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|stream: &str| {
    let mut messages = Vec::new();
    for line in stream.lines() {
        let read = message(line);
        if let Ok(json) = serde_json::from_str::<Value>(line) {
            assert_eq!(read, json.is_object().then_some(json), "mending changed good JSON");
        }
        messages.extend(read);
    }
    let all = reports("s", &messages);
    for reports in &all {
        let said = reports.iter().map(|report| match report {
            Report::Text(text) | Report::Reasoning(text) => text.len(),
            Report::ToolResult { output, .. } => output.len() / 4,
            _ => 0,
        });
        assert!(said.sum::<usize>() <= stream.len());
    }
    // opencode restates its status, which must not end the turn twice.
    let after_the_end = all[1].iter().skip_while(|report| !matches!(report, Report::Finished(_)));
    assert!(after_the_end.count() <= 1);
    // Another conversation's words are not this one's.
    let other = "o".repeat(stream.len() + 1);
    for report in reports(&other, &messages)[..3].iter().flatten() {
        assert!(!matches!(report, Report::Text(_) | Report::Reasoning(_)));
    }
});
