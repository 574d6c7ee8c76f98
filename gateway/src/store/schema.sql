CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value ANY
) STRICT, WITHOUT ROWID;

CREATE TABLE sessions (
    -- Never reused, so a cursor or a cache cannot confuse a deleted session with a new one.
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    uid             TEXT NOT NULL UNIQUE,
    created_at      REAL NOT NULL,
    metadata        TEXT,
    sampling_params TEXT
) STRICT;

CREATE TABLE session_keys (
    sha256  BLOB PRIMARY KEY,
    session INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX keys_by_session ON session_keys (session);

-- How a session ended. The id is the order of ending.
CREATE TABLE outcomes (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    session   INTEGER NOT NULL,
    state     TEXT NOT NULL,
    timestamp REAL NOT NULL,
    body      TEXT NOT NULL,
    UNIQUE (session, state)
) STRICT;

CREATE TABLE traces (
    id            INTEGER PRIMARY KEY,
    trace_id      TEXT NOT NULL UNIQUE,
    session       INTEGER NOT NULL,
    status        INTEGER NOT NULL, -- 0 complete, 1 aborted, 2 failed
    timestamp     REAL NOT NULL,
    base          INTEGER,          -- the earlier trace of the session that the three deltas apply to
    history       BLOB,             -- a hash of the conversation with its reply, if the gateway rendered it
    prompt_length INTEGER NOT NULL,
    head          TEXT NOT NULL,    -- the small fields, as JSON
    request       BLOB NOT NULL,    -- delta of the request's body
    messages      BLOB NOT NULL,    -- delta of the messages; empty where they are the request's own
    token_ids     BLOB NOT NULL,    -- delta of prompt and completion, as little-endian u32
    logprobs      BLOB NOT NULL,    -- little-endian f64
    response      BLOB
) STRICT;
CREATE INDEX traces_by_session ON traces (session);
