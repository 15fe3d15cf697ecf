-- Format 1 of the journal. A later format adds a script; this one never changes.

CREATE TABLE sessions (
    id           TEXT PRIMARY KEY,
    workdir      TEXT NOT NULL,
    first_path   TEXT NOT NULL,     -- where the workdir appears in the sandbox
    options      TEXT NOT NULL,     -- JSON
    forked_from  TEXT,
    title        TEXT NOT NULL,
    conversation TEXT,              -- the runtime's own id
    established  INTEGER NOT NULL,  -- whether the conversation is known to have had a turn
    created      INTEGER NOT NULL,  -- microseconds since 1970
    updated      INTEGER NOT NULL,
    turns        INTEGER NOT NULL,  -- accepted
    finished     INTEGER NOT NULL,
    last_seq     INTEGER NOT NULL,
    last_stop    INTEGER NOT NULL,  -- cavvy.v1.StopReason
    cost         REAL NOT NULL,     -- the part that is known
    cost_guessed REAL NOT NULL,     -- for calls that were cut off; counts only against limits
    cost_unknown INTEGER NOT NULL,
    note         TEXT NOT NULL,     -- what the agent's next turn is told
    bytes        INTEGER NOT NULL,  -- with the conversation's files
    measured     INTEGER NOT NULL   -- whether `bytes` covers all its turns
) STRICT;
CREATE INDEX sessions_by_use ON sessions (updated, id);
CREATE INDEX sessions_by_conversation ON sessions (conversation) WHERE conversation IS NOT NULL;

CREATE TABLE turns (
    session   TEXT NOT NULL,
    turn      INTEGER NOT NULL,
    first_seq INTEGER,              -- null until it has an event
    prompt    TEXT,                 -- null once it has started
    progress  TEXT,                 -- JSON: what its `done` needs after a crash
    action    TEXT NOT NULL,        -- JSON
    stop      INTEGER,              -- cavvy.v1.StopReason; null until it has ended
    changed   INTEGER,              -- whether it changed a file or a folder
    overlapped INTEGER,
    PRIMARY KEY (session, turn)
) STRICT;
CREATE INDEX unfinished_turns ON turns (session, turn) WHERE stop IS NULL;

-- A body is a cavvy.v1.Event without its session and seq. A row whose `omitted` is not 0 stands
-- for that many events of output that was not kept, the last of which has its seq.
CREATE TABLE events (
    session TEXT NOT NULL,
    seq     INTEGER NOT NULL,
    omitted INTEGER NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (session, seq)
) STRICT;

-- The pages of a turn's net changes, as cavvy.v1.ListFilesResponse. Page 0 is in its `done`.
CREATE TABLE file_pages (
    session TEXT NOT NULL,
    turn    INTEGER NOT NULL,
    page    INTEGER NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (session, turn, page)
) STRICT;

CREATE TABLE requests (
    key         TEXT PRIMARY KEY,   -- the caller's idempotency key
    fingerprint BLOB NOT NULL,
    session     TEXT NOT NULL,
    turn        INTEGER NOT NULL    -- 0 if the request only opened the session
) STRICT;
CREATE INDEX requests_by_session ON requests (session);

-- Sessions that are half made or half removed. Whatever is left of them is removed at the start.
CREATE TABLE doomed (session TEXT PRIMARY KEY) STRICT;
