//! Sessions that do nothing for long, or far too much, beside the others.

use anyhow::{Context, ensure};
use cavvy_proto::v1::StopReason::{Cancelled, Done};
use futures_util::stream;
use tokio::time::sleep;

use super::client::{Client, Step};
use super::{Plan, agents};

type Extreme = for<'a, 'b> fn(&'a mut Client<'b>, Plan) -> Step<'a>;

pub const SESSIONS: u32 = 6;
pub const ALL: [(&str, Extreme); SESSIONS as usize] = [
    ("silent-command", silent_command),
    ("paused-sandbox", paused_sandbox),
    ("idle-codex", idle_codex),
    ("flood", flood),
    ("unread-flood", unread_flood),
    ("endless-line", endless_line),
];

fn silent_command<'a>(client: &'a mut Client<'_>, plan: Plan) -> Step<'a> {
    Box::pin(async move {
        let late = stream::once(async move {
            sleep(plan.idle).await;
            b"at last".to_vec()
        });
        let mut turn = client.exec_with("cat", client.options(), late).await?;
        client.finish(&mut turn, &[Done]).await?;
        ensure!(turn.output == "at last", "it printed {:?}", turn.output);
        Ok(())
    })
}

fn paused_sandbox<'a>(client: &'a mut Client<'_>, plan: Plan) -> Step<'a> {
    Box::pin(async move {
        // The child must have become `tail` before it is paused.
        let script = "tail -f /dev/null & echo $! > /tmp/pid
            until grep -qx tail /proc/$!/comm; do :; done";
        let mut turn = client.exec(script).await?;
        client.finish(&mut turn, &[Done]).await?;
        sleep(plan.idle).await;
        let mut turn = client.exec("cat /proc/$(cat /tmp/pid)/comm").await?;
        client.finish(&mut turn, &[Done]).await?;
        ensure!(turn.output == "tail\n", "its process did not last: {:?}", turn.output);
        Ok(())
    })
}

/// When it wakes, its tool prints a long line too.
fn idle_codex<'a>(client: &'a mut Client<'_>, plan: Plan) -> Step<'a> {
    Box::pin(async move {
        let mut turn = client.prompt(&agents::saying("asleep")).await?;
        client.finish(&mut turn, &[Done]).await?;
        let before = client.process("codex").context("it is not warm")?.pid();
        sleep(plan.idle).await;
        let line = format!("head -c {} /dev/zero | tr -c x x", plan.flood / 64);
        let mut turn = client.prompt(&agents::running(&line, "awake")).await?;
        let done = client.finish(&mut turn, &[Done]).await?;
        ensure!(done.text == "awake", "it said {:?}", done.text);
        let after = client.process("codex").map(|process| process.pid());
        ensure!(after == Some(before), "codex was started anew");
        Ok(())
    })
}

fn flood<'a>(client: &'a mut Client<'_>, plan: Plan) -> Step<'a> {
    Box::pin(async move {
        let mut turn = client.exec(&format!("yes | head -c {}", plan.flood)).await?;
        client.finish(&mut turn, &[Done]).await?;
        ensure!(turn.output_bytes == plan.flood, "{} bytes arrived", turn.output_bytes);
        Ok(())
    })
}

/// The caller stops reading, and later leaves. The command has to wait, and then to go on.
fn unread_flood<'a>(client: &'a mut Client<'_>, plan: Plan) -> Step<'a> {
    Box::pin(async move {
        // This is more than all the buffers on the way hold.
        let bytes = (plan.flood / 8).max(32 << 20);
        let script = format!("rm -f end; echo up; head -c {bytes} /dev/zero; touch end");
        let mut turn = client.exec(&script).await?;
        turn.until_it_says("up").await?;
        sleep(plan.idle / 4).await;
        ensure!(!client.workdir.join("end").exists(), "it did not wait for its reader");
        client.hang_up();
        let mut turn = client.reattach(turn).await?;
        client.finish(&mut turn, &[Done]).await?;
        ensure!(client.workdir.join("end").exists(), "it did not reach its end");
        Ok(())
    })
}

fn endless_line<'a>(client: &'a mut Client<'_>, plan: Plan) -> Step<'a> {
    Box::pin(async move {
        let mut turn = client.exec("timeout 900 tr -c x x < /dev/zero").await?;
        turn.until(|turn| turn.output_bytes >= plan.flood / 8).await?;
        client.cancel(&turn).await?;
        client.finish(&mut turn, &[Cancelled]).await.map(drop)
    })
}
