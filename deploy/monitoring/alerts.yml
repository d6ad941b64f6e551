# The thresholds of latency are a starting point: set them from what the tenants are promised.
groups:
  - name: pagoda
    rules:
      - alert: PagodaDown
        expr: up{job="pagoda"} == 0
        for: 10m # A server that is loading its model has no metrics either.
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has given no metrics for ten minutes."
      - alert: PagodaStepStuck
        expr: pagoda_requests_in_flight > 0 and rate(pagoda_engine_steps_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests, and takes no steps."
      - alert: PagodaKeysReloadFailing
        expr: pagoda_keys_reload_failing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot reload its tenants file, so revoked keys still work. Its
            log says why.
      - alert: PagodaModelsReloadFailing
        expr: pagoda_models_reload_failing > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot put its models file in force, and would not start with it.
            Its log says why.
      - alert: PagodaDatabaseAway
        expr: pagoda_database_failing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot reach PostgreSQL. Its rows wait in its --state-dir, and
            it refuses each tenant whose slice of a budget runs out.
      - alert: PagodaSpendingNotSaved
        expr: pagoda_spending_save_failing > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} cannot write to its --state-dir, so a restart will lose what
            has been spent, and renew every budget.
      - alert: PagodaBudgetNearlySpent
        expr: >
          pagoda_tenant_month_cost / pagoda_tenant_month_budget >= 0.8
            or pagoda_key_month_cost / pagoda_key_month_budget >= 0.8
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.tenant }} {{ $labels.key }} has spent {{ $value | humanizePercentage }} of
            its cost_per_month. At 100% its requests are refused.
      - alert: PagodaLogLinesDropped
        expr: increase(pagoda_log_lines_dropped_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops lines of its log: standard error is stalled or full."
      - alert: PagodaRequestsFailing
        expr: increase(pagoda_tenant_requests_total{outcome="failed"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} failed requests of {{ $labels.tenant }}. Its log says why."
      - alert: PagodaQueueFull
        expr: rate(pagoda_queue_refusals_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests, because a queue is full."
      - alert: PagodaPreempting
        expr: rate(vllm:num_preemptions_total[5m]) > 0.5 and on (instance) vllm:kv_cache_usage_perc > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} redoes work, because its KV pool is too small."
      - alert: PagodaSlowFirstToken
        expr: >
          histogram_quantile(0.9, sum by (le, tenant)
            (rate(pagoda_tenant_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests of {{ $labels.tenant }} wait over 10 s for a token."
