//! The turns of a command session, each with its fault.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cavvy_proto::v1::StopReason::{Cancelled, Done, RuntimeError, Timeout};
use cavvy_proto::v1::{SessionOptions, WatchRequest};
use futures_util::stream;
use tokio::sync::{Barrier, oneshot};

use super::client::{Client, FOREVER, Step};

#[derive(Debug, Clone, Copy)]
enum Fault {
    None,
    LargeInput,
    Orphans,
    Watched,
    Timeout,
    CancelAtOnce,
    CancelInMidTurn,
    CancelNearTheEnd,
    CancelInTheQueue,
    CloseInMidTurn,
    LeaveBeforeTheAnswer,
    DropTheStream,
    HangUp,
    KillTheCommand,
    KillTheSandbox,
}

const FAULTS: [Fault; 14] = [
    Fault::LargeInput,
    Fault::Orphans,
    Fault::Watched,
    Fault::Timeout,
    Fault::CancelAtOnce,
    Fault::CancelInMidTurn,
    Fault::CancelNearTheEnd,
    Fault::CancelInTheQueue,
    Fault::CloseInMidTurn,
    Fault::LeaveBeforeTheAnswer,
    Fault::DropTheStream,
    Fault::HangUp,
    Fault::KillTheCommand,
    Fault::KillTheSandbox,
];

/// A turn that lasts until every command session has one running. Otherwise most of them wait
/// for the processors, and few sandboxes exist at once.
pub fn gather<'a>(client: &'a mut Client<'_>, all: Arc<Barrier>) -> Step<'a> {
    Box::pin(async move {
        client.doing = "gathering".into();
        let (release, released) = oneshot::channel();
        let stdin = stream::once(async { released.await.unwrap_or_default() });
        let mut turn = client.exec_with("echo up; exec cat", client.options(), stdin).await?;
        turn.until_it_says("up").await?;
        all.wait().await;
        let _ = release.send(b"on".to_vec());
        client.finish(&mut turn, &[Done]).await?;
        ensure!(turn.output == "up\non", "it printed {:?}", turn.output);
        Ok(())
    })
}

pub fn turn<'a>(client: &'a mut Client<'_>) -> Step<'a> {
    Box::pin(async move {
        let dice = &mut client.dice;
        let fault =
            if dice.u8(..3) == 0 { Fault::None } else { FAULTS[dice.usize(..FAULTS.len())] };
        client.keep = dice.u8(..4) != 0;
        if dice.u8(..20) == 0 {
            client.close().await?;
            client.session = None;
        }
        let mut options = client.options();
        options.reset = vec!["timeout".into()];
        if client.session.is_none() {
            // These have an overlay and listeners to leak. Nothing connects to the host.
            options.staged = Some(client.dice.u8(..8) == 0);
            options.allow_hosts.extend((client.dice.u8(..8) == 0).then(|| "example.com".into()));
        }
        client.doing = format!("{fault:?}");
        play(client, fault, options).await
    })
}

async fn play(client: &mut Client<'_>, fault: Fault, mut options: SessionOptions) -> Result<()> {
    let word = format!("{:x}", client.dice.u64(..));
    let file = format!("file-{}", client.dice.u8(..4));
    let work = format!("echo {word} > {file}; echo {word} > /tmp/{file}; echo {word}; exit 7");
    let (mut script, mut stdin) = (format!("echo up; exec {FOREVER}"), Vec::new());
    match fault {
        Fault::None | Fault::Watched | Fault::CancelNearTheEnd => script = work,
        Fault::LeaveBeforeTheAnswer => script = work,
        Fault::DropTheStream | Fault::HangUp => script = format!("sleep 0.02; {work}"),
        Fault::Orphans => script = format!("(setsid tail -f /dev/null &); {work}"),
        Fault::LargeInput => {
            stdin = vec![vec![b'x'; 50_000]; 4];
            script = format!("[ $(wc -c) = 200000 ] || exit 1; {work}");
        }
        Fault::Timeout => {
            options.reset.clear();
            options.timeout = Duration::from_millis(client.dice.u64(1..50)).try_into().ok();
        }
        _ => {}
    }
    let mut watch = None;
    if let Fault::Watched = fault {
        let request = WatchRequest { path: options.workdir.clone(), ..Default::default() };
        let stream = watch.insert(client.api().await?.watch(request).await?.into_inner());
        stream.message().await?.context("the watch ended")?;
    }
    if let Fault::LeaveBeforeTheAnswer = fault {
        // Whether or not this is accepted, its key makes the repeat the same turn.
        let patience = Duration::from_micros(client.dice.u64(..5000));
        let (session, key) = (client.session.clone(), client.key.clone());
        let first = client.exec_with(&script, options.clone(), stream::empty());
        tokio::time::timeout(patience, first).await.ok().transpose()?;
        (client.session, client.key) = (session, key);
        client.hang_up();
    }
    let mut turn = client.exec_with(&script, options, stream::iter(stdin)).await?;
    if script.contains(FOREVER) && !matches!(fault, Fault::Timeout | Fault::CancelAtOnce) {
        turn.until_it_says("up").await?;
    }
    let endings: &[_] = match fault {
        Fault::None | Fault::LargeInput | Fault::Orphans | Fault::Watched => &[Done],
        Fault::LeaveBeforeTheAnswer => &[Done],
        Fault::Timeout => &[Timeout],
        Fault::CancelAtOnce | Fault::CancelInMidTurn => {
            client.dawdle(3).await;
            client.cancel(&turn).await?;
            &[Cancelled]
        }
        Fault::CancelNearTheEnd => {
            turn.until_it_says(&word).await?;
            client.cancel(&turn).await?;
            &[Done, Cancelled]
        }
        Fault::CancelInTheQueue => {
            let mut next = client.exec("echo ran").await?;
            client.cancel(&next).await?;
            client.cancel(&turn).await?;
            client.finish(&mut next, &[Cancelled]).await?;
            ensure!(next.output.is_empty(), "a withdrawn turn ran");
            &[Cancelled]
        }
        Fault::CloseInMidTurn => client.close().await.map(|()| &[Cancelled])?,
        Fault::DropTheStream | Fault::HangUp => {
            for _ in 0..client.dice.u8(..3) {
                turn.step().await?;
            }
            if let Fault::HangUp = fault {
                client.hang_up();
            }
            turn = client.reattach(turn).await?;
            &[Done]
        }
        Fault::KillTheCommand | Fault::KillTheSandbox => {
            while client.process("sleep").is_none() {
                client.dawdle(20).await;
            }
            client.kill("sleep", matches!(fault, Fault::KillTheSandbox))?;
            let done = client.finish(&mut turn, &[Done, RuntimeError]).await?;
            let failed = done.exit_code == Some(137) || done.stop_reason() == RuntimeError;
            ensure!(failed, "it looks as if it went well: {done:?}");
            return Ok(());
        }
    };
    let done = client.finish(&mut turn, endings).await?;
    if done.stop_reason() == Done {
        let files: Vec<_> = done.files.iter().map(|change| change.path.as_str()).collect();
        let found = (done.exit_code, turn.output.trim_end(), files);
        ensure!(found == (Some(7), &word, vec![&file]), "its code, output and files are {found:?}");
    }
    Ok(())
}
