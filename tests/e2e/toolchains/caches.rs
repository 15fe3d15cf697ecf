//! A session can read the user's package caches, and what it writes there is its own.

use cavvy_tests::fixture::{User, World, eventually};

use super::{arrange, exec, out};

/// Each cache in the user's home, and as its package manager finds it in a sandbox.
const CACHES: [(&str, &str); 8] = [
    (".cargo/registry", "$CARGO_HOME/registry"),
    (".npm/_cacache", "~/.npm/_cacache"),
    (".cache/pip", "$PIP_CACHE_DIR"),
    ("moved", "$UV_CACHE_DIR"),
    ("go/pkg/mod", "$GOMODCACHE"),
    (".cache/go-build", "$GOCACHE"),
    (".m2/repository", "~/.m2/repository"),
    (".gradle/caches/modules-2", "~/.gradle/caches/modules-2"),
];

as_both_users!(a_session_changes_only_its_own_view_of_a_cache);
fn a_session_changes_only_its_own_view_of_a_cache(user: User) {
    let world = World::started(user);
    let (users, inside): (Vec<_>, Vec<_>) = CACHES.into_iter().unzip();
    let (users, inside) = (users.join(" "), inside.join(" "));
    arrange(
        &world,
        &format!(
            "for name in cargo go uv java; do tool bin/$name true; done
        for cache in {users}; do file $cache/a/package good; file $cache/old old; done"
        ),
    );
    let turn = |script: &str| {
        exec(&world, &["bin"], script).env("UV_CACHE_DIR", world.home().join("moved"))
    };
    let look = |caches: &str| {
        format!("for cache in {caches}; do echo $(ls $cache; cat $cache/a/package); done")
    };
    let each = |line: &str| line.repeat(CACHES.len());

    // The user has no cache of cargo's for git, so that one starts empty.
    let poison = format!(
        "set -e; mkdir $CARGO_HOME/git/db
        for cache in {inside}; do echo evil >$cache/a/package; rm $cache/old; touch $cache/new; done
        chmod 0 $GOMODCACHE /.cavvy/cache"
    );
    let first = turn(&poison).turn().succeeded();
    let look_inside = format!("{}; ls $CARGO_HOME/git/", look(&inside));
    assert_eq!(world.shell(&format!("cd; {}", look(&users))), each("a old good\n"));
    assert_eq!(out(turn(&look_inside)), each("a old good\n"));
    let again = turn(&look_inside).option("--session", first.session());
    assert_eq!(out(again), each("a new evil\n") + "db\n");

    let stored = || std::fs::read_dir(world.state().join("caches")).unwrap().count();
    eventually("only the session that wrote has a folder", || stored() == 1);
    world.cavvy(["rm", first.session()]).output().exited(0);
    assert_eq!(stored(), 0);
}
