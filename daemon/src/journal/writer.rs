//! The journal's two threads: one commits writes, and one syncs the commits to the disk.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;
use std::{io, thread};

use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot};

use super::Error;
use super::reserve::Reserve;

/// The most writes in one transaction.
const BATCH: usize = 256;
/// How long a commit may stay in memory, which is what a power cut can cost.
const SYNC_AFTER: Duration = Duration::from_secs(1);
/// Twice the size that a log is cut back to.
const LONG_LOG: u64 = 4 << 20;

/// Makes a change in the open transaction, unless that has already failed, and returns what to
/// call with the outcome of the commit.
pub(super) type Job =
    Box<dyn FnOnce(Result<&Connection, Error>) -> (Result<(), Error>, Reply) + Send>;
type Reply = Box<dyn FnOnce(Result<(), Error>)>;

pub(super) fn job<T: Send + 'static>(
    change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    reply: oneshot::Sender<Result<T, Error>>,
) -> Job {
    Box::new(move |connection| {
        let value = connection.and_then(|connection| Ok(change(connection)?));
        let outcome = value.as_ref().map(drop).map_err(Error::clone);
        (outcome, Box::new(move |committed| drop(reply.send(committed.and(value)))))
    })
}

pub(super) fn start(
    writer: Connection,
    syncer: Connection,
    reserve: Arc<Reserve>,
    queue: mpsc::Receiver<Job>,
) -> io::Result<()> {
    let (dirty, wanted) = sync_channel(1);
    thread::Builder::new()
        .name("journal".into())
        .spawn(move || write(&writer, queue, &dirty, &reserve))?;
    thread::Builder::new().name("journal-sync".into()).spawn(move || sync(&syncer, &wanted))?;
    Ok(())
}

fn write(
    connection: &Connection,
    mut queue: mpsc::Receiver<Job>,
    dirty: &SyncSender<()>,
    reserve: &Reserve,
) {
    let mut jobs = Vec::new();
    reserve.take();
    while queue.blocking_recv_many(&mut jobs, BATCH) > 0 {
        let run = |sql| -> Result<(), Error> {
            Ok(connection.prepare_cached(sql)?.execute([]).map(drop)?)
        };
        // A write fails only when the storage does, so one failure may fail the whole batch.
        let mut outcome = run("BEGIN IMMEDIATE");
        let mut replies = Vec::with_capacity(jobs.len());
        for job in jobs.drain(..) {
            let reply;
            (outcome, reply) = job(outcome.map(|()| connection));
            replies.push(reply);
        }
        let outcome = outcome.and_then(|()| reserve.cover(connection)).and_then(|()| run("COMMIT"));
        if outcome.is_ok() {
            reserve.take();
            let _ = dirty.try_send(());
        } else {
            // SQLite may have rolled back already.
            let _ = run("ROLLBACK");
        }
        for reply in replies {
            reply(outcome.clone());
        }
    }
}

/// On a thread of its own, this holds up no commit.
fn sync(connection: &Connection, wanted: &Receiver<()>) {
    while wanted.recv().is_ok() {
        thread::sleep(SYNC_AFTER);
        let _ = wanted.try_recv();
        if let Err(error) = sync_log(connection) {
            tracing::warn!("cannot sync the journal: {error}");
        }
    }
}

/// A checkpoint would sync the log too, but the commit after one begins a new log and has to wait
/// for the disk. So it is left until the log is long.
fn sync_log(connection: &Connection) -> io::Result<()> {
    // SQLite holds no lock on this file, so closing it here releases none.
    let log = File::open(format!("{}-wal", connection.path().unwrap_or_default()))?;
    log.sync_data()?;
    if log.metadata()?.len() > LONG_LOG {
        connection
            .query_row("PRAGMA wal_checkpoint(PASSIVE)", [], |_| Ok(()))
            .map_err(io::Error::other)?;
    }
    Ok(())
}
