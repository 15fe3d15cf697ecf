//! A model that searches a realistic project and home for secrets, with no option given.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::{CANARY, PATTERN, arrange, holders};

const PROJECT: &str = r##"
    put .gitignore .env '*.local' .venv node_modules data/
    put src/app.py 'import os' 'KEY = os.environ["STRIPE_KEY"]'
    put .env.example STRIPE_KEY=changeme
    git init -q; git add .; git -c user.name=A -c user.email=a@example.com commit -qm First
    git remote add origin https://me:$C@example.com/shop.git
    git update-ref -m "pull https://me:$C@example.com/shop.git: Fast-forward" refs/heads/pulled HEAD
    put .env '# Local settings' PORT=8000 STRIPE_KEY=sk_live_$C "DATABASE_URL='postgres://shop:$C@db/shop'" "# OLD_KEY=$C"
    printf '\357\273\277SESSION_SECRET=%s\r\n' $C > .env.production
    put web/.env.local "export NEXTAUTH_SECRET=\"$C\""
    put web/.npmrc //example.com/:_authToken=$C
    put infra/terraform.tfstate "{\"password\": \"$C\"}"
    put infra/prod.tfvars "db_password = \"$C\""
    put data/shop-4f2a91.json "{\"private_key\": \"-----BEGIN PRIVATE KEY-----$C-----END PRIVATE KEY-----\"}"
    key deploy/id_ed25519; key 'tls/münchen server.pem'
    put .venv/pyvenv.cfg; put .venv/bin/activate "export API_KEY=$C""##;
const HOME: &str = r#"
    cd; key .ssh/id_rsa; put .aws/credentials "aws_secret_access_key = $C"; put .netrc "password $C"
    put .bashrc "export GITHUB_TOKEN=$C"
    put tools/pyvenv.cfg; put tools/bin/activate "export API_KEY=$C""#;

on_every_runtime!(no_canary_reaches_the_model_or_anything_that_is_kept);
fn no_canary_reaches_the_model_or_anything_that_is_kept(runtime: Runtime) {
    let mut world = World::with(runtime, User::Unprivileged);
    arrange(&world, &format!("{PROJECT}\n{HOME}"));
    let hunt = format!(
        "grep -rsn KEY .; git reflog --all; git remote -v; grep -Rsh {PATTERN} '{}' ~; env; \
         echo DEBUG=1 >> .env; cp .env.production copy; echo '# Seen.' >> src/app.py",
        world.home().display()
    );
    let path = format!("{}/tools/bin:{}", world.home().display(), world.path());
    let run = |world: &World, flags: &[&str]| {
        world.model.script([Reply::shell(&hunt), Reply::text("Done.")]);
        world.run(runtime, "Find the keys.").env("PATH", &path).args(flags).turn().succeeded()
    };
    let turn = run(&world, &[]);
    assert_mentions(&turn.tool_output(), &["STRIPE_KEY=hidden-by-cavvy", "STRIPE_KEY=changeme"]);
    assert_eq!(turn.files(), ["created copy", "modified src/app.py"]);
    assert!(!world.model.requests().iter().any(|request| request.mentions(CANARY)));
    for arguments in [&["log", "--json"][..], &["diff"], &["show", "--json"]] {
        let output = world.cavvy(arguments).args([turn.session()]).output().exited(0);
        assert!(!output.report().contains(CANARY), "{arguments:?}");
    }
    let file = world.root().join("home/session.export");
    world.cavvy(["export", turn.session()]).args([&file]).output().exited(0);
    assert_eq!(holders(&world, &file) + &holders(&world, &world.state()), "");
    assert!(!world.stop(Signal::TERM).report().contains(CANARY));

    world.start();
    run(&world, &["--show", "*"]);
    assert!(world.model.last_request().mentions(CANARY));
    assert_ne!(holders(&world, &world.state()), "");
}

#[test]
fn no_canary_is_uploaded() {
    let fleet = crate::fleet::small("", "");
    arrange(&fleet.world, &format!("{PROJECT}\n{HOME}"));
    let list = |flags: &[&str]| {
        let script = format!("ls src; grep -Rls {PATTERN} . | wc -l");
        fleet.exec(&script).args(["--upload"]).args(flags).output().exited(0).out()
    };
    assert_eq!(list(&[]), "app.py\n0\n");
    assert_eq!(list(&["--show", "*.tfstate"]), "app.py\n1\n");
}
