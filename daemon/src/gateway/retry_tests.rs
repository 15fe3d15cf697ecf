//! Which errors are retried, with which waits, and for how long.

use super::*;

fn after(millis: u64) -> Retry {
    Retry::After(Some(Duration::from_millis(millis)))
}

/// The waits of a call whose every try fails alike.
fn waits(retries: Option<u32>, retry: Retry) -> Vec<Duration> {
    let limit = Duration::from_secs(600);
    let (policy, mut so_far) =
        (RetryPolicy { retries, retry_wait: limit, silence: limit }, Retries::default());
    std::iter::from_fn(|| so_far.next(&policy, retry)).collect()
}

#[test]
fn retry_after_is_read_in_each_of_its_forms() {
    let now = httpdate::parse_http_date("Tue, 01 Dec 2026 10:00:00 GMT").unwrap();
    for (name, value, millis) in [
        ("retry-after", "3", Some(3000)),
        ("retry-after", "Tue, 01 Dec 2026 10:00:07 GMT", Some(7000)),
        ("retry-after", "Tue, 01 Dec 2026 09:00:00 GMT", Some(0)),
        ("retry-after-ms", "250", Some(250)),
        ("retry-after", "-1", None),
        ("retry-after", "soon", None),
    ] {
        let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        assert_eq!(retry_after(&headers, now), millis.map(Duration::from_millis), "{value}");
    }
}

#[test]
fn a_response_is_retried_if_it_may_pass() {
    for (status, body, retry) in [
        (529, "", Retry::After(None)),
        (409, "", Retry::After(None)),
        (429, r#"[{"error":{"details":[{"retryDelay": "37s"}]}}]"#, after(37_000)),
        (429, "Please retry after 7 seconds. Please go here", after(7000)),
        (429, "Please try again in 1m2.5s. Need more?", after(62_500)),
        (429, r#"{"error":{"code":"insufficient_quota"}}"#, Retry::Never),
        (500, "the request exceeds the available context size", Retry::Never),
        (501, "", Retry::Never),
        (400, "try again in 1s", Retry::Never),
    ] {
        let status = StatusCode::from_u16(status).unwrap();
        assert_eq!(Retry::of_response(status, &HeaderMap::new(), body), retry, "{status} {body}");
    }
    for (status, hint, retry) in [(400, "true", Retry::After(None)), (503, "false", Retry::Never)] {
        let hint = [("x-should-retry".parse().unwrap(), hint.parse().unwrap())];
        let status = StatusCode::from_u16(status).unwrap();
        assert_eq!(Retry::of_response(status, &HeaderMap::from_iter(hint), ""), retry);
    }
}

#[test]
fn an_error_in_a_reply_is_retried_unless_it_says_that_it_will_last() {
    for (frame, retry) in [
        (r#"{"code":"rate_limit_exceeded","message":"Please try again in 1.5s."}"#, after(1500)),
        (r#"{"type":"error","error":{"type":"overloaded_error"}}"#, Retry::After(None)),
        (r#"{"error":{"code":502,"message":"invalid upstream reply"}}"#, Retry::After(None)),
        (r#"{"error":{"code":"429","type":"invalid_request_error"}}"#, Retry::After(None)),
        (r#"{"error":"the model runner stopped"}"#, Retry::After(None)),
        (r#"{"error":{"code":"tool_use_failed","status_code":400}}"#, Retry::After(None)),
        ("null", Retry::After(None)),
        (r#"{"error":{"code":402,"message":"overloaded card"}}"#, Retry::Never),
        (r#"{"code":"invalid_prompt"}"#, Retry::Never),
        (r#"{"code":"insufficient_quota"}"#, Retry::Never),
        (r#"{"error":{"type":"authentication_error"}}"#, Retry::Never),
    ] {
        assert_eq!(Retry::of_reply(frame), retry, "{frame}");
    }
}

#[test]
fn retries_fill_their_whole_time_and_no_more() {
    for retry in [Retry::After(None), after(0), after(60_000)] {
        let waits = waits(None, retry);
        assert_eq!(waits.iter().sum::<Duration>(), Duration::from_secs(600), "{retry:?}");
        assert!(waits.len() < 50, "{retry:?}");
    }
    assert_eq!(waits(None, after(600_000)).len(), 1);
    assert_eq!(waits(None, after(600_001)).len(), 0);
    assert_eq!(waits(Some(2), after(4000)), [Duration::from_secs(4); 2]);
    assert_eq!(waits(None, Retry::Never).len(), 0);
}

#[test]
fn silence_counts_as_waiting_from_the_second_try() {
    assert_eq!(waits(None, Retry::AfterSilence(Duration::from_secs(600))).len(), 1);
    assert_eq!(waits(None, Retry::AfterSilence(Duration::from_secs(250))).len(), 3);
}
