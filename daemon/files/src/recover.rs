//! The result of a recording that a crash cut short.
//!
//! A turn's log has what it touched. One from a store of format 1 has a whole index, which is compared with a scan.

use std::os::fd::AsFd;
use std::sync::Arc;

use crate::ledger::{Ledger, Sieve};
use crate::outcome::{Renderer, Summary};
use crate::rules::Rules;
use crate::scan::{self, Listener, Scan};
use crate::store::log::{Baseline, Log, Record};
use crate::tree::Tree;
use crate::watcher::Hints;
use crate::{Bookmark, Entry, Error, Outcome, Shared};

struct Differences {
    sieve: Sieve,
    ledger: Ledger,
    /// It names both sides of each change, so that a collection keeps them.
    log: Log,
}

pub fn recover(shared: &Arc<Shared>, bookmark: &Bookmark) -> Result<Outcome, Error> {
    std::thread::scope(|scope| {
        let thread = scan::thread().spawn_scoped(scope, || compare(shared, bookmark));
        thread
            .map_err(Error::io("start a recovery from", shared.store.dir()))?
            .join()
            .map_err(|_| Error::Stopped)?
    })
}

fn compare(shared: &Arc<Shared>, bookmark: &Bookmark) -> Result<Outcome, Error> {
    let _lease = shared.store.lease();
    let baseline = shared.store.baseline(bookmark)?;
    let folders = [baseline.workdir.clone()];
    if baseline.is_of_turn {
        let summary = crate::keeper::recover(shared, baseline.into_turn()?)?;
        return Ok(Renderer::new(shared, &folders).outcome(summary));
    }
    let Baseline { workdir, sources, mut tree, log, .. } = baseline;
    let mut outcome = match crate::stage::recover_staged(shared, &workdir) {
        Some(outcome) => outcome?,
        None => {
            let (rules, hidden) = (Arc::new(Rules::new(sources)), shared.hidden.within(&workdir)?);
            let log = Log::create(&shared.store, &workdir, &Tree::default())?;
            let mut differences = Differences {
                sieve: Sieve::new(Arc::clone(&rules)),
                ledger: Ledger::default(),
                log,
            };
            let root = scan::open_workdir(&workdir)?;
            let mut scan = Scan::new(
                shared,
                &workdir,
                &hidden,
                root.as_ref().map(AsFd::as_fd),
                &mut differences,
            );
            scan.run(&mut tree, std::slice::from_ref(&rules), &Hints::default(), true)?;
            differences.log.flush()?;
            let (edits, skipped) = (differences.ledger.into_edits(), tree.skipped(rules.id));
            let summary =
                Summary { edits, skipped, log: Some(differences.log), ..Summary::default() };
            Outcome { unattributed: true, ..Renderer::new(shared, &folders).outcome(summary) }
        }
    };
    outcome.logs.push(log);
    Ok(outcome)
}

impl Listener for Differences {
    fn edit(
        &mut self,
        path: &[u8],
        before: Option<Entry>,
        after: Option<Entry>,
    ) -> Result<(), Error> {
        if !self.sieve.admits(path, before.or(after)) {
            return Ok(());
        }
        self.ledger.add(path, before, after);
        [before, after].into_iter().try_for_each(|entry| self.log.write(&Record::Set(path, entry)))
    }

    fn progress(&mut self, _seen: usize) -> Result<(), Error> {
        Ok(())
    }
}
