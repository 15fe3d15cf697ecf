-- Format 3 of the journal adds what was given up to make room.

-- Up to this turn, the session's `file_change` events have lost their diffs.
CREATE TABLE trimmed (session TEXT PRIMARY KEY, turn INTEGER NOT NULL) STRICT;

CREATE TABLE evictions (
    number  INTEGER PRIMARY KEY,
    session TEXT NOT NULL,
    turn    INTEGER NOT NULL,       -- the one that lost its undo; 0 if the session is gone
    time    INTEGER NOT NULL,       -- microseconds since 1970
    message TEXT NOT NULL,
    is_hubs INTEGER NOT NULL,       -- whether a hub had placed the session here
    told    INTEGER NOT NULL,       -- whether a turn has had a notice of it
    UNIQUE (session, turn)
) STRICT;
CREATE INDEX untold_evictions ON evictions (is_hubs) WHERE NOT told;

-- `bytes` no longer includes package caches.
UPDATE sessions SET measured = 0 WHERE bytes > 65536;
