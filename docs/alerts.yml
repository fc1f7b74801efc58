# Prometheus alert rules. production.md has the runbook.
groups:
  - name: midaz-streaming
    rules:
      - alert: StreamingEventsLate
        expr: max by (job) (streaming_outbox_oldest_age_seconds) > 60
        annotations:
          summary: Events are not reaching the broker.
      - alert: StreamingEventParked
        expr: max by (job) (streaming_outbox_parked) > 0
        annotations:
          summary: An event is parked until someone requeues or discards it.
      - alert: StreamingHandlerFailing
        expr: max by (job) (streaming_consumer_oldest_retry_age_seconds) > 300
        annotations:
          summary: A handler keeps failing, and will give up after 15 minutes.
      - alert: StreamingDeadLetter
        # increase() misses a dead letter that precedes a process's first scrape.
        expr: |
          max by (job) (
            increase(streaming_consumer_dlq_total[10m]) > 0
            or (streaming_consumer_dlq_total > 0 unless streaming_consumer_dlq_total offset 10m)
            or (streaming_consumer_dlq_total > 0
                and on (job, instance) time() - process_start_time_seconds < 600)
          )
        annotations:
          summary: A consumer gave up on an event.
      - alert: StreamingAuditNotClean
        expr: |
          time() - max(streaming_audit_clean_timestamp_seconds) > 26 * 3600
          or absent(streaming_audit_clean_timestamp_seconds)
        for: 15m
        annotations:
          summary: No audit has been clean for a day, or ever.
