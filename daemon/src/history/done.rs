//! Builds a turn's `done` event, small enough for any gRPC client.

use std::path::PathBuf;

use cavvy_files::{FolderCount, Outcome};
use cavvy_proto::v1::{self, Done, ListFilesResponse, Usage};
use prost::Message;

use crate::events::file_change;
use crate::journal::{Cost, Page};
use crate::text;
use crate::turn::{Ending, MAX_TEXT, Tally};

/// A page of changes ends with the first one that passes this.
const PAGE_BYTES: usize = 768 << 10;
/// The limits on each of the lists of names in a `done`.
const MAX_NAMED: usize = 1000;
const MAX_NAMED_BYTES: usize = 128 << 10;

/// The `done` of a turn, and the pages of changes that do not fit into it.
pub fn build(
    turn: u32,
    ending: Ending,
    tally: Tally,
    session_cost: Cost,
    changes: Outcome,
) -> (Done, Vec<Page>) {
    let mut pages = vec![ListFilesResponse::default()];
    let mut bytes = 0;
    for change in changes.files.into_iter().map(file_change) {
        if bytes > PAGE_BYTES {
            let next = pages.len();
            pages[next - 1].next_page = next.to_string();
            pages.push(ListFilesResponse::default());
            bytes = 0;
        }
        bytes += change.encoded_len();
        pages.last_mut().expect("there is always one").files.push(change);
    }
    let first = pages.remove(0);
    let Tally { tokens, calls, cost, .. } = tally;
    let done = Done {
        stop_reason: ending.reason.into(),
        text: text::head(&ending.text, MAX_TEXT).into(),
        output_json: ending.output_json,
        files: first.files,
        next_files_page: first.next_page,
        usage: Some(Usage {
            input_tokens: tokens.input,
            cached_input_tokens: tokens.cached_input,
            cache_write_tokens: tokens.cache_write,
            output_tokens: tokens.output,
            calls,
        }),
        cost: cost.total(),
        cost_estimated: cost.is_estimate(),
        session_cost: session_cost.total(),
        session_cost_estimated: session_cost.is_estimate(),
        exit_code: ending.exit_code,
        skipped: names(&changes.skipped),
        unrestorable: names(&changes.unrestorable),
        overlapped: changes.contested || changes.unattributed,
        outside: names(&changes.outside),
        folders: folders(changes.folders),
        peak_memory: tally.peak_memory,
        cpu_seconds: tally.cpu_seconds,
        report_json: ending.report_json,
        tasks: ending.tasks.into_iter().map(v1::Task::from).collect(),
        iterations: tally.iterations,
    };
    let stored =
        |(number, page): (_, ListFilesResponse)| Page { turn, number, body: page.encode_to_vec() };
    (done, (1..).zip(pages).map(stored).collect())
}

fn folders(counts: Vec<FolderCount>) -> Vec<v1::FolderCount> {
    let paths: Vec<_> = counts.iter().map(|count| count.path.clone()).collect();
    let count = |(path, FolderCount { created, modified, deleted, .. })| v1::FolderCount {
        path,
        created,
        modified,
        deleted,
    };
    names(&paths).into_iter().zip(counts).map(count).collect()
}

fn names(paths: &[PathBuf]) -> Vec<String> {
    let mut room = MAX_NAMED_BYTES;
    let fits = |name: &String| room.checked_sub(name.len()).inspect(|left| room = *left).is_some();
    let names = paths.iter().map(|path| path.to_string_lossy().into());
    names.take(MAX_NAMED).take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_names_is_cut_only_past_its_limits() {
        for past in [0, 1] {
            assert_eq!(names(&vec!["a".into(); 1000 + past]).len(), 1000);
            assert_eq!(names(&["x".repeat((128 << 10) + past).into()]).len(), 1 - past);
        }
    }
}
