//! `cavvy events` and the filters of `ls` keep each caller to its own sessions.

use serde_json::json;

use super::Site;
use crate::activity::{follow, outline, read};

cases!(each_follows_what_it_may_see: daemon(Site::daemon()), hub(Site::hub()));
fn each_follows_what_it_may_see(site: Site) {
    let [first, second, viewer] = ["first", "second", "viewer --view"].map(|it| site.token(it));
    let [mut own, mut other, mut all] =
        [&first, &second, &viewer].map(|token| follow(site.cavvy(token, "events")));
    let mut tagged = follow(site.cavvy(&viewer, "events --meta team=b"));

    let mut live = site.asking(&first).args(["--meta", "team=a", "--meta", "job=1"]).live();
    let approval = live.next("approval");
    let session = approval["session"].as_str().unwrap();
    let listed = |token: &str, words: &str| {
        let pair = |it: serde_json::Value| (it["session"].clone(), it["waiting_approvals"].clone());
        site.json(token, words).into_iter().map(pair).collect::<Vec<_>>()
    };
    let later = site.exec(&second, "exit 3").args(["--meta", "team=b"]).turn();
    let waits = [(json!(session), json!(1))];
    for words in ["ls --waiting -n 1", "ls --meta team=a -n 1", "ls --meta team=a --meta job=1"] {
        assert_eq!(listed(&viewer, words), waits, "{words}");
        assert_eq!(listed(&second, words), [], "{words}");
    }
    assert_eq!(listed(&first, &format!("show {session}")), waits);
    assert_eq!(listed(&viewer, "ls --meta team=a --meta job=2"), []);
    assert_eq!(listed(&viewer, "ls --meta team=b"), [(json!(later.session()), json!(0))]);
    assert!(site.cavvy(&first, "ls").output().exited(0).out().contains("  waiting  "));

    // The server filters before it pages: the client would hide it if it did not.
    let filter = cavvy::v1::SessionFilter {
        meta: [("team".into(), "a".into())].into(),
        ..Default::default()
    };
    for filter in [filter, cavvy::v1::SessionFilter { waiting: true, ..Default::default() }] {
        let request = cavvy::v1::ListSessionsRequest {
            page_size: 1,
            filter: Some(filter),
            ..Default::default()
        };
        let page = cavvy_tests::block_on(site.client(&viewer).api().list_sessions(request));
        let page = page.unwrap().into_inner();
        assert_eq!((&*page.sessions[0].id, &*page.next_page), (session, ""));
    }

    site.json(&first, &format!("deny {}", approval["id"].as_str().unwrap()));
    live.finish().ended("denied", 1);
    assert_eq!(listed(&viewer, "ls --waiting"), []);
    let events = read(&mut own, 4);
    assert_eq!(outline(&events, "team"), "started:a approval:a approval_resolved:a done:a");
    for (name, value) in approval.as_object().unwrap() {
        assert_eq!(&events[1][name], value, "{name}");
    }
    assert_eq!(events[1]["creator"], "token:first");
    assert_eq!(
        outline(&read(&mut all, 6), "team"),
        "started:a approval:a started:b done:b approval_resolved:a done:a"
    );
    for stream in [&mut other, &mut tagged] {
        assert_eq!(outline(&read(stream, 2), "team"), "started:b done:b");
    }
}
