//! Calls of file tools, and their diffs.

use serde_json::json;

use super::*;

fn call(mut input: Value) -> Call {
    input["path"] = input.get("path").cloned().unwrap_or("f".into());
    Call { names: vec!["edit".into()], input, paths: vec!["f".into()], ..Call::default() }
}

fn patch(body: &str) -> Value {
    json!({"patch": format!("*** Begin Patch\n{body}\n*** End Patch\n")})
}

fn diff(input: Value, earlier: &[Call]) -> Option<String> {
    let read = |path: &str| match path.trim_start_matches("/w/") {
        "f" => FileText::Text("one\ntwo\none\n".into()),
        "dos" => FileText::Text("a\r\nb\r\n".into()),
        "book" => FileText::Text(r#"{"cells": [{"id": "c", "source": ["x\n", "y"]}]}"#.into()),
        "key" => FileText::Withheld("it is hidden"),
        _ => FileText::Absent,
    };
    let diff = call(input).diff(earlier, "/w".as_ref(), &read)?;
    Some(diff.split_inclusive('\n').filter(|line| !line.starts_with("diff --git ")).collect())
}

#[test]
fn each_tool_is_shown_against_the_file() {
    let second = "--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n one\n-two\n+2\n one\n";
    let gone = "--- a/f\n+++ /dev/null\n@@ -1,3 +0,0 @@\n-one\n-two\n-one\n";
    for (input, expected) in [
        (json!({"path": "/w/f", "content": "one\n2\none\n"}), second),
        (json!({"old_string": "two", "new_string": "2"}), second),
        (json!({"oldString": "two", "newString": "2", "replaceAll": false}), second),
        (patch("*** Update File: f\n@@\n-two\n+2"), second),
        (patch("*** Add File: f\n+one\n+2\n+one"), second),
        (patch("*** Delete File: f"), gone),
        (
            patch("*** Update File: f\n@@ two\n-one\n+3"),
            "--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n one\n two\n-one\n+3\n",
        ),
        (
            patch("*** Update File: f\n*** Move to: key"),
            "--- a/key\n+++ /dev/null\n@@ the file is not shown, since it is hidden @@\n\
             --- a/f\n+++ b/key\n",
        ),
        (
            json!({"old_string": "one", "new_string": "1", "replace_all": true}),
            "--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n-one\n+1\n two\n-one\n+1\n",
        ),
        (
            json!({"path": "dos", "old_string": "a\nb", "new_string": "a\nc"}),
            "--- a/dos\n+++ b/dos\n@@ -1,2 +1,2 @@\n a\r\n-b\r\n+c\r\n",
        ),
        (
            json!({"path": "a\nb", "content": "x\n"}),
            "--- /dev/null\n+++ \"b/a\\nb\"\n@@ -0,0 +1 @@\n+x\n",
        ),
        (
            json!({"path": "book", "cell_id": "c", "new_source": "z"}),
            "--- a/book\n+++ b/book\n@@ replace the cell \"c\" @@\n-x\n-y\n+z\n",
        ),
    ] {
        assert_eq!(diff(input.clone(), &[]).as_deref(), Some(expected), "{input}");
    }
}

#[test]
fn what_cannot_be_compared_says_why() {
    for (input, expected) in [
        (json!({"path": "key", "content": "x"}), "since it is hidden @@\n+x\n"),
        (json!({"old_string": "tw0", "new_string": "2"}), "similar lines @@\n-tw0\n+2\n"),
        (json!({"old_string": "one", "new_string": "1"}), "more than once @@\n-one\n+1\n"),
        (patch("*** Update File: f\n@@ one\n- two\n+2"), "similar lines @@ one\n- two\n+2\n"),
    ] {
        let diff = diff(input, &[]).unwrap();
        assert!(diff.ends_with(expected), "{diff}");
    }
}

#[test]
fn a_call_that_is_not_wholly_understood_has_no_diff() {
    for input in [
        json!({"content": "x", "mode": "755"}),
        json!({"old_string": "two", "new_string": "2", "newString": "3"}),
        json!({"old_string": "one", "new_string": "1", "replace_all": "true"}),
        patch("*** Update File: f\n@@\n-two\n+2\n *** Delete File: dos"),
        patch("*** Add File: g\n+x\n*** End Patch\n*** Begin Patch\n*** Delete File: f"),
    ] {
        assert_eq!(diff(input.clone(), &[]), None, "{input}");
    }
}

#[test]
fn an_edit_follows_the_earlier_ones_of_its_reply() {
    let earlier = [call(json!({"old_string": "two", "new_string": "2"}))];
    let diff = diff(json!({"old_string": "2", "new_string": "II"}), &earlier).unwrap();
    assert!(diff.ends_with("@@ -1,3 +1,3 @@\n one\n-2\n+II\n one\n"), "{diff}");
}
