-- Format 2 of the journal adds what a session remembers beside its events.

CREATE TABLE memos (
    number  INTEGER PRIMARY KEY,
    session TEXT NOT NULL,
    body    TEXT NOT NULL           -- JSON
) STRICT;
CREATE INDEX memos_by_session ON memos (session, number);
