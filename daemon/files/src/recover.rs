//! The result of a recording that a crash cut short.
//!
//! A turn's log has what it touched. One from a store of format 1 has a whole index, which is compared with a scan.

use std::sync::Arc;

use crate::file_index::FileIndex;
use crate::file_state::Sides;
use crate::net_edits::{NetEdits, ScopeFilter};
use crate::outcome::{Renderer, Summary};
use crate::rules::ScopeRules;
use crate::scan::{self, Scan, ScanListener};
use crate::store::log::{Baseline, Log, LogRecord};
use crate::watcher::Hints;
use crate::{Error, Outcome, RecoveryPoint, Shared};

struct Differences {
    scope_filter: ScopeFilter,
    net_edits: NetEdits,
    /// It names both sides of each change, so that a collection keeps them.
    log: Log,
}

pub fn recover(shared: &Arc<Shared>, recovery_point: &RecoveryPoint) -> Result<Outcome, Error> {
    std::thread::scope(|scope| {
        let thread = scan::thread().spawn_scoped(scope, || compare(shared, recovery_point));
        let thread = thread.map_err(Error::io("start a recovery from", shared.store.dir()))?;
        thread.join().map_err(|_| Error::Stopped)?
    })
}

fn compare(shared: &Arc<Shared>, recovery_point: &RecoveryPoint) -> Result<Outcome, Error> {
    let _lease = shared.store.lease();
    let baseline = shared.store.baseline(recovery_point)?;
    let folders = [baseline.workdir.clone()];
    if baseline.is_of_turn {
        let summary = crate::recorder::recover(shared, baseline.into_turn()?)?;
        return Ok(Renderer::new(shared, &folders).outcome(summary));
    }
    let Baseline { workdir, sources, mut tree, log, .. } = baseline;
    let mut outcome = match crate::stage::recover_staged(shared, &workdir) {
        Some(outcome) => outcome?,
        None => {
            let (rules, hidden) =
                (Arc::new(ScopeRules::new(sources)), shared.hidden.within(&workdir)?);
            let log = Log::create(&shared.store, &workdir, &FileIndex::default())?;
            let mut differences = Differences {
                scope_filter: ScopeFilter::new(Arc::clone(&rules)),
                net_edits: NetEdits::default(),
                log,
            };
            let root = scan::open_workdir(&workdir)?;
            let mut scan = Scan::new(shared, &workdir, &hidden, root.as_ref(), &mut differences);
            scan.run(&mut tree, std::slice::from_ref(&rules), &Hints::default(), true)?;
            differences.log.flush()?;
            let (edits, skipped) = (differences.net_edits.into_edits(), tree.skipped(rules.id));
            let summary =
                Summary { edits, skipped, log: Some(differences.log), ..Summary::default() };
            Outcome { unattributed: true, ..Renderer::new(shared, &folders).outcome(summary) }
        }
    };
    outcome.logs.push(log);
    Ok(outcome)
}

impl ScanListener for Differences {
    fn edit(&mut self, path: &[u8], (before, after): Sides) -> Result<(), Error> {
        if !self.scope_filter.admits(path, before.or(after)) {
            return Ok(());
        }
        self.net_edits.add(path, before, after);
        self.log.write(&LogRecord::Set(path, before))?;
        self.log.write(&LogRecord::Set(path, after))
    }

    fn progress(&mut self, _seen: usize) -> Result<(), Error> {
        Ok(())
    }
}
