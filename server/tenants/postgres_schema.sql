-- Version 1, but for the tables of ledger_tables.h. A released version never changes.

CREATE TABLE ledger (
    version integer NOT NULL,
    id uuid NOT NULL -- Names the folder in which replicas keep its rows.
);
INSERT INTO ledger VALUES (1, gen_random_uuid());

-- The tenants.

CREATE TABLE tenants (document text); -- One row, whose text is a tenants file's, or null.
INSERT INTO tenants VALUES (NULL);

CREATE TABLE tenant_changes (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    record json NOT NULL
);

-- The ledger.

CREATE TABLE requests (
    id text COLLATE "C" PRIMARY KEY,
    time timestamptz NOT NULL,
    tenant text NOT NULL,
    key_id text NOT NULL,
    model text NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    outcome text NOT NULL,
    adapter text NOT NULL,
    key_tenant text NOT NULL,
    input_price bigint NOT NULL,
    cached_price bigint NOT NULL,
    output_price bigint NOT NULL
);

CREATE TABLE imports (digest text PRIMARY KEY, time timestamptz NOT NULL DEFAULT now());

-- The limits. An account is a tenant, or a key: its tenant's name, a line feed and its id.

CREATE TABLE daily_tokens (
    account text COLLATE "C",
    day date,
    tokens bigint NOT NULL,
    PRIMARY KEY (account, day)
);

CREATE TABLE monthly_costs (
    account text COLLATE "C",
    month date, -- Its first day.
    cost numeric NOT NULL,
    PRIMARY KEY (account, month)
);

CREATE TABLE accounts (
    name text COLLATE "C" PRIMARY KEY,
    change bigserial, -- The number of the last one to it, its spending or its leases.
    -- The minute's buckets, as they were at that time, and the limits by which they drain.
    time timestamptz NOT NULL DEFAULT now(),
    requests float8 NOT NULL DEFAULT 0,
    tokens float8 NOT NULL DEFAULT 0,
    requests_per_minute float8,
    tokens_per_minute float8,
    reported_tokens bigint NOT NULL DEFAULT 0 -- All that have ever gone into its bucket.
);
CREATE INDEX ON accounts (change);

CREATE TABLE replicas (
    id text PRIMARY KEY,
    host text NOT NULL,
    seen timestamptz NOT NULL,
    turn bigint NOT NULL
);

CREATE TABLE leases (
    account text COLLATE "C",
    replica text,
    pending_tokens bigint NOT NULL, -- Of its requests in flight.
    pending_cost numeric NOT NULL,
    left_tokens float8 NOT NULL, -- Of the budgets, as it saw them. It claims one replica's share.
    left_cost float8 NOT NULL,
    PRIMARY KEY (account, replica)
);

-- Writers of the sums and the limits take turns. So none deadlocks, each sees all earlier changes,
-- and changes are committed in the order of their numbers.
CREATE FUNCTION take_turn() RETURNS void LANGUAGE sql AS
    'SELECT pg_advisory_xact_lock(1348953185, 1)';

CREATE FUNCTION drained(level float8, per_minute float8, since timestamptz) RETURNS float8
LANGUAGE sql AS $$
    SELECT CASE WHEN per_minute IS NULL THEN 0 ELSE greatest(0,
        level - per_minute * greatest(0, date_part('epoch', clock_timestamp() - since)) / 60) END
$$;

CREATE FUNCTION month_of(day date) RETURNS date LANGUAGE sql IMMUTABLE AS $$
    SELECT day + 1 - date_part('day', day)::integer
$$;

CREATE FUNCTION add_usage(sums daily_usage[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM take_turn();
    INSERT INTO daily_usage AS known SELECT * FROM unnest(sums)
    ON CONFLICT ON CONSTRAINT daily_usage_pkey DO UPDATE SET
        requests = known.requests + excluded.requests,
        prompt_tokens = known.prompt_tokens + excluded.prompt_tokens,
        cached_tokens = known.cached_tokens + excluded.cached_tokens,
        completion_tokens = known.completion_tokens + excluded.completion_tokens;

    WITH parts AS (
        SELECT account, day::date, prompt_tokens + completion_tokens AS tokens,
            ((prompt_tokens - cached_tokens) * input_price::numeric
                + cached_tokens * cached_price::numeric
                + completion_tokens * output_price::numeric) * 1e-12 AS cost
        FROM unnest(sums), unnest(ARRAY[tenant,
            coalesce(nullif(key_tenant, ''), tenant) || chr(10) || nullif(key_id, '')]) AS account
        WHERE account IS NOT NULL
    ), days AS (
        INSERT INTO daily_tokens AS known SELECT account, day, sum(tokens) FROM parts GROUP BY 1, 2
        ON CONFLICT (account, day) DO UPDATE SET tokens = known.tokens + excluded.tokens
    ), months AS (
        INSERT INTO monthly_costs AS known
        SELECT account, month_of(day), sum(cost) FROM parts GROUP BY 1, 2
        ON CONFLICT (account, month) DO UPDATE SET cost = known.cost + excluded.cost
    )
    INSERT INTO accounts (name) SELECT DISTINCT account FROM parts
    ON CONFLICT (name) DO UPDATE SET change = excluded.change;
END $$;

-- A row that comes again is passed over, and so is summed once.
CREATE FUNCTION record(batch json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    sums daily_usage[];
BEGIN
    PERFORM take_turn();
    WITH added AS (
        INSERT INTO requests SELECT * FROM json_populate_recordset(NULL::requests, batch)
        ON CONFLICT (id) DO NOTHING RETURNING *, (outcome <> 'failed')::integer AS billed)
    SELECT array_agg(one::daily_usage) INTO sums FROM (
        SELECT to_char(time AT TIME ZONE 'UTC', 'YYYY-MM-DD'), tenant, key_tenant, key_id, model,
            adapter, outcome, input_price, cached_price, output_price, count(*),
            sum(billed * prompt_tokens), sum(billed * cached_tokens),
            sum(billed * completion_tokens)
        FROM added GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10) AS one;
    PERFORM add_usage(sums);
END $$;

-- What a replica says of an account that it is using, or has stopped using.
CREATE TYPE report AS (
    name text,
    requests float8, -- For the buckets, since its last report.
    tokens bigint,
    requests_per_minute float8,
    tokens_per_minute float8,
    pending_tokens bigint, -- From here on, null to give up the lease.
    pending_cost numeric,
    left_tokens float8,
    left_cost float8
);

CREATE FUNCTION take_reports(me text, reports json) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    given report[] := ARRAY(SELECT json_populate_recordset(NULL::report, reports));
BEGIN
    INSERT INTO accounts AS known
        (name, time, requests, tokens, requests_per_minute, tokens_per_minute, reported_tokens)
    SELECT name, clock_timestamp(), requests, tokens, requests_per_minute, tokens_per_minute, tokens
    FROM unnest(given)
    ON CONFLICT (name) DO UPDATE SET change = excluded.change, time = excluded.time,
        requests = drained(known.requests, excluded.requests_per_minute, known.time)
            + excluded.requests,
        tokens = drained(known.tokens, excluded.tokens_per_minute, known.time) + excluded.tokens,
        requests_per_minute = excluded.requests_per_minute,
        tokens_per_minute = excluded.tokens_per_minute,
        reported_tokens = known.reported_tokens + excluded.reported_tokens;

    INSERT INTO leases
    SELECT name, me, pending_tokens, pending_cost, left_tokens, left_cost
    FROM unnest(given) WHERE pending_tokens IS NOT NULL
    ON CONFLICT (account, replica) DO UPDATE SET
        pending_tokens = excluded.pending_tokens, pending_cost = excluded.pending_cost,
        left_tokens = excluded.left_tokens, left_cost = excluded.left_cost;
    DELETE FROM leases WHERE replica = me
        AND account = ANY (ARRAY(SELECT name FROM unnest(given) WHERE pending_tokens IS NULL));
END $$;

-- Gives a replica's slices back to the others.
CREATE FUNCTION dismiss(gone text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM take_turn();
    DELETE FROM replicas WHERE id = gone;
    WITH ended AS (DELETE FROM leases WHERE replica = gone RETURNING account)
    UPDATE accounts SET change = DEFAULT WHERE name IN (SELECT account FROM ended);
END $$;

-- One statement, so that a replica which stalls cannot keep its turn. Its rows take the place of what
-- was pending in one transaction, so nobody sees them twice or not at all. `patience` is 0 while the
-- replica may not dismiss others.
CREATE FUNCTION sync(me text, my_host text, my_turn bigint, batch json, reports json,
    patience integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM take_turn();
    INSERT INTO replicas AS known VALUES (me, my_host, clock_timestamp(), my_turn)
    ON CONFLICT (id) DO UPDATE SET seen = excluded.seen, turn = my_turn WHERE known.turn < my_turn;
    IF NOT FOUND THEN
        RAISE 'a later sync has overtaken this one';
    END IF;
    IF json_array_length(batch) > 0 THEN
        PERFORM record(batch);
    ELSE
        PERFORM set_config('synchronous_commit', 'off', true); -- A crash loses nothing that lasts.
    END IF;
    IF json_array_length(reports) > 0 THEN
        PERFORM take_reports(me, reports);
    END IF;
    PERFORM dismiss(id) FROM replicas
    WHERE patience > 0 AND seen < clock_timestamp() - make_interval(secs => patience);
END $$;

-- The accounts that have changed since a change's number, all as of one moment. Others' requests in
-- flight count as spent. Of two replicas that each sync and then ask, one sees the other's claim.
CREATE FUNCTION news(me text, today date, since bigint) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN json_build_object(
        'replicas', (SELECT greatest(1, count(*)) FROM replicas),
        'change', (SELECT coalesce(max(change), 0) FROM accounts),
        'accounts', (
            SELECT coalesce(json_agg(json_build_array(name,
                drained(requests, requests_per_minute, time),
                drained(accounts.tokens, tokens_per_minute, time), reported_tokens,
                of_day.tokens + held.tokens, trim_scale(of_month.cost + held.cost)::text,
                left_tokens, left_cost)), '[]')
            FROM accounts, LATERAL (
                SELECT coalesce(sum(tokens), 0) AS tokens
                FROM daily_tokens WHERE account = name AND day >= today
            ) AS of_day, LATERAL (
                SELECT coalesce(sum(cost), 0) AS cost
                FROM monthly_costs WHERE account = name AND month >= month_of(today)
            ) AS of_month, LATERAL (
                SELECT coalesce(sum(pending_tokens), 0) AS tokens,
                    coalesce(sum(pending_cost), 0) AS cost,
                    coalesce(sum(left_tokens), 0) AS left_tokens,
                    coalesce(sum(left_cost), 0) AS left_cost
                FROM leases WHERE account = name AND replica <> me
            ) AS held
            WHERE change > since));
END $$;
