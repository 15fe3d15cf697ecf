-- Format 4 of the journal records callers. What was stored before has an empty one.

ALTER TABLE sessions ADD COLUMN creator TEXT NOT NULL DEFAULT '';

DROP INDEX untold_evictions;
ALTER TABLE evictions DROP COLUMN is_hubs;
ALTER TABLE evictions ADD COLUMN creator TEXT NOT NULL DEFAULT '';
CREATE INDEX untold_evictions ON evictions (creator) WHERE NOT told;

ALTER TABLE requests RENAME TO shared_requests;
CREATE TABLE requests (
    key         TEXT NOT NULL,      -- the caller's idempotency key
    fingerprint BLOB NOT NULL,
    session     TEXT NOT NULL,
    turn        INTEGER NOT NULL,   -- 0 if the request only opened the session
    caller      TEXT NOT NULL,
    PRIMARY KEY (key, caller)
) STRICT;
INSERT INTO requests SELECT *, '' FROM shared_requests;
DROP TABLE shared_requests;
CREATE INDEX requests_by_session ON requests (session);
