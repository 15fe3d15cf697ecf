-- Format 5 of the journal adds the indexes for filtered listings.

CREATE INDEX sessions_by_workdir ON sessions (workdir, updated, id);
-- A query has to spell the first column exactly so.
CREATE INDEX sessions_by_kind ON sessions
    (iif(json_valid(options), options ->> 'harness' IS 'command', 0), updated, id);
