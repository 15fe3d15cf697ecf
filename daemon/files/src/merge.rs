//! Merges two edits of one text.

use std::ops::Range;

use similar::{MergeResolution, TextMerge};

/// Gives nothing if the edits overlap. Unlike git, it merges those that only touch, as appended lines do.
pub fn merge(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    let (merge, mut merged) = (TextMerge::from_lines(base, ours, theirs), Vec::new());
    for region in merge.regions() {
        let base: Vec<_> = region.base_range().filter_map(|at| merge.base_line(at)).collect();
        let ours: Vec<_> = region.ours_range().filter_map(|at| merge.ours_line(at)).collect();
        let theirs: Vec<_> = region.theirs_range().filter_map(|at| merge.theirs_line(at)).collect();
        let lines = match region.resolution() {
            MergeResolution::Conflict => side_by_side(&base, &ours, &theirs)?,
            MergeResolution::Theirs => theirs,
            _ => ours,
        };
        for line in lines {
            // A last line without an end must not run into another.
            merged.last().is_none_or(|end| b"\r\n".contains(end)).then(|| merged.extend(line))?;
        }
    }
    Some(merged)
}

/// Both edits, if one ends where the other begins, or before.
fn side_by_side<T: Copy + PartialEq>(base: &[T], ours: &[T], theirs: &[T]) -> Option<Vec<T>> {
    let mut edits = [edit(base, ours), edit(base, theirs)];
    edits.sort_by_key(|(replaced, _)| (replaced.start, replaced.end));
    let [(first, first_lines), (second, second_lines)] = edits;
    // Two insertions in one place have no order.
    let between = base.get(first.end..second.start).filter(|_| first != second)?;
    Some([&base[..first.start], first_lines, between, second_lines, &base[second.end..]].concat())
}

/// The lines of the base that a side replaces, and what it has there.
fn edit<'a, T: PartialEq>(base: &[T], side: &'a [T]) -> (Range<usize>, &'a [T]) {
    let start = base.iter().zip(side).take_while(|(a, b)| a == b).count();
    let from_end = base[start..].iter().rev().zip(side[start..].iter().rev());
    let end = from_end.take_while(|(a, b)| a == b).count();
    (start..base.len() - end, &side[start..side.len() - end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edits_are_merged_unless_they_overlap() {
        // A comma stands for a line end.
        let cases = [
            (["a,b,c,", "A,b,c,", "a,b,C,"], Some("A,b,C,")),
            (["a,b,", "A,b,", "a,B,"], Some("A,B,")),
            (["a,u,", "a,", "a,u,b,"], Some("a,b,")),
            (["a,u,", "a,", "a,b,u,"], Some("a,b,")),
            (["a,b,", "A,b,", "x,b,"], None),
            (["u,v,", "", "u,b,v,"], None),
            (["a,", "a,b,", "a,c,"], None),
            (["a,u,", "a", "a,u,b,"], None),
        ];
        let bytes = |text: &str| text.replace(',', "\n").into_bytes();
        for (texts, expected) in cases {
            let [base, ours, theirs] = texts.map(bytes);
            assert_eq!(merge(&base, &ours, &theirs), expected.map(bytes), "{texts:?}");
            assert_eq!(merge(&base, &theirs, &ours), expected.map(bytes), "{texts:?}");
        }
    }
}
