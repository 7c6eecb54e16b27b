# Prometheus rules. They expect the hubs to be scraped as the job "poolhub".
groups:
  - name: poolhub
    rules:
      - alert: PoolhubDown
        expr: up{job="poolhub"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: its hub is down, or its link is."
      - alert: PoolhubNotReady
        expr: poolhub_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The hub on {{ $labels.instance }} is not ready. poolhub status says what it waits for."
      - alert: PoolhubUplinkDown
        expr: max without (server) (node_yurthub_server_healthy_status) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reaches no API server by its own link."
      - alert: PoolhubCacheStale
        expr: poolhub_cache_age_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is serving data that is over an hour old."
      - alert: PoolhubDiskFailing
        expr: poolhub_store_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its cache, and may not survive an offline reboot."
      - alert: PoolhubStoreDamaged
        expr: poolhub_store_recoveries_total > 0
        labels: {severity: warning}
        annotations:
          summary: "The hub on {{ $labels.instance }} has found damage since it started. Its disk may be wearing out."
      - alert: PoolhubCertificateExpiring
        expr: poolhub_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.certificate }} certificate on {{ $labels.instance }} expires within a week."
      - alert: PoolhubCoordinatorNotReady
        expr: node_yurthub_pool_coordinator_ready_status == 0 and node_yurthub_pool_coordinator_yurthub_role > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets nothing from its pool, and uses its own link for everything."
      - alert: PoolhubRetrying
        expr: poolhub_retrying_loops > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The hub on {{ $labels.instance }} keeps failing at something. poolhub status says what, and why."
      - alert: PoolhubRefusingRequests
        expr: rate(node_yurthub_rejected_requests_counter[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A caller on {{ $labels.instance }} keeps reaching its limits."
  # These read poolhub-manager, and stay silent on a cluster that has none.
  - name: poolhub-manager
    rules:
      - alert: PoolhubManagerNoLeader
        expr: max(poolhub_manager_leader) == 0 or (absent(poolhub_manager_leader) and on () count(last_over_time(poolhub_manager_leader[1d])))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No poolhub-manager leads. New pods are not protected, and those of a dead node are not replaced."
      - alert: PoolhubManagerRetrying
        expr: poolhub_manager_retrying_loops > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The manager {{ $labels.instance }} keeps failing at something. Its /status says what, and why."
      - alert: PoolhubSiteCut
        expr: max by (site) (poolhub_site_cut) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cloud hears no member of {{ $labels.site }}."
      - alert: PoolhubSiteMemberDead
        expr: max by (site) (poolhub_site_dead_members) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A member of {{ $labels.site }} is dead. kubectl describe site says which."
      - alert: PoolhubSiteNotOfflineReady
        expr: max by (site) (poolhub_site_members - poolhub_site_offline_ready_members) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A member of {{ $labels.site }} may not survive a reboot offline. poolhub doctor there says why."
      - alert: PoolhubSiteBadReport
        expr: max by (site) (poolhub_site_bad_report) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A report from {{ $labels.site }} is ignored. kubectl describe site says whose, and why."
