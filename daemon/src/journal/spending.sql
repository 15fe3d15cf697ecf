-- This format of the journal adds what turns have spent, which outlives their sessions.

-- The columns from `turn` to `revision` are those of cavvy.link.v1.Spending.
CREATE TABLE spending (
    number         INTEGER PRIMARY KEY,
    turn           TEXT NOT NULL,
    day            INTEGER NOT NULL,
    model          TEXT NOT NULL,
    caller         TEXT NOT NULL,
    session        TEXT NOT NULL,
    turn_group     TEXT NOT NULL,
    time           INTEGER NOT NULL,
    cost           INTEGER NOT NULL,
    input_tokens   INTEGER NOT NULL,
    output_tokens  INTEGER NOT NULL,
    calls          INTEGER NOT NULL,
    unpriced_calls INTEGER NOT NULL,
    revision       INTEGER NOT NULL,
    hub_session    TEXT,                -- the hub's id for the session, if the turn was a hub's
    is_unsent      INTEGER NOT NULL,    -- whether that hub lacks this revision
    UNIQUE (day, turn, model)
) STRICT;
CREATE INDEX spending_by_group ON spending (turn_group);
CREATE INDEX unsent_spending ON spending (number) WHERE is_unsent;

-- The `done` events of earlier formats that are yet to be added to `spending`. A sub-agent's cost is
-- in its parent's.
CREATE TABLE uncounted (number INTEGER PRIMARY KEY, session TEXT NOT NULL, seq INTEGER NOT NULL) STRICT;
INSERT INTO uncounted (session, seq)
SELECT id, coalesce(next.first_seq - 1, last_seq)
FROM sessions
JOIN turns AS own ON own.session = id AND own.stop IS NOT NULL
LEFT JOIN turns AS next ON next.session = id AND next.turn = own.turn + 1
WHERE iif(json_valid(options), options ->> 'harness' IS NOT 'command', 0)
    AND id NOT IN (SELECT session FROM memos WHERE body LIKE '{"parent"%')
ORDER BY updated, own.turn;
