# For `promtool test rules`: one hub on which all is well, and one on which nothing is.
rule_files: [../configs/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="poolhub",instance="well"}', values: 1+0x70}
      - {series: 'poolhub_ready{instance="well"}', values: 1+0x70}
      - {series: 'node_yurthub_server_healthy_status{instance="well",server="a"}', values: 0+0x70}
      - {series: 'node_yurthub_server_healthy_status{instance="well",server="b"}', values: 1+0x70}
      - {series: 'poolhub_cache_age_seconds{instance="well"}', values: 0+10x70}
      - {series: 'poolhub_store_healthy{instance="well"}', values: 1+0x68 0 0}
      - {series: 'poolhub_retrying_loops{instance="well"}', values: 0+0x60 1+0x9}
      - {series: 'poolhub_store_recoveries_total{instance="well"}', values: 0+0x70}
      - {series: 'poolhub_certificate_expiry_timestamp_seconds{instance="well"}', values: 700000+0x70}
      - {series: 'node_yurthub_pool_coordinator_ready_status{instance="well"}', values: 0+0x70}
      - {series: 'node_yurthub_pool_coordinator_yurthub_role{instance="well"}', values: 0+0x70}
      - {series: 'node_yurthub_rejected_requests_counter{instance="well"}', values: 0+6x70}

      - {series: 'up{job="poolhub",instance="ill"}', values: 0+0x70}
      - {series: 'poolhub_ready{instance="ill"}', values: 0+0x70}
      - {series: 'node_yurthub_server_healthy_status{instance="ill",server="a"}', values: 0+0x70}
      - {series: 'poolhub_cache_age_seconds{instance="ill"}', values: 0+60x70}
      - {series: 'poolhub_store_healthy{instance="ill"}', values: 0+0x70}
      - {series: 'poolhub_retrying_loops{instance="ill"}', values: 1+0x70}
      - {series: 'poolhub_store_recoveries_total{instance="ill"}', values: 1+0x70}
      - {series: 'poolhub_certificate_expiry_timestamp_seconds{instance="ill"}', values: 500000+0x70}
      - {series: 'node_yurthub_pool_coordinator_ready_status{instance="ill"}', values: 0+0x70}
      - {series: 'node_yurthub_pool_coordinator_yurthub_role{instance="ill"}', values: 3+0x70}
      - {series: 'node_yurthub_rejected_requests_counter{instance="ill"}', values: 0+600x70}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{instance="ill"}', value: 10}]
  # Two sites likewise, and a manager that keeps failing and then disappears.
  - interval: 1m
    input_series:
      - {series: 'poolhub_manager_leader{instance="m"}', values: 1+0x70 stale}
      - {series: 'poolhub_manager_retrying_loops{instance="m"}', values: 1+0x70 stale}
      - {series: 'poolhub_site_cut{site="well"}', values: 0+0x65 1+0x4 stale}
      - {series: 'poolhub_site_dead_members{site="well"}', values: 0+0x70 stale}
      - {series: 'poolhub_site_members{site="well"}', values: 3+0x70 stale}
      - {series: 'poolhub_site_offline_ready_members{site="well"}', values: 3+0x60 2+0x9 stale}
      - {series: 'poolhub_site_bad_report{site="well"}', values: 0+0x70 stale}
      - {series: 'poolhub_site_cut{site="ill"}', values: 1+0x70 stale}
      - {series: 'poolhub_site_dead_members{site="ill"}', values: 1+0x70 stale}
      - {series: 'poolhub_site_members{site="ill"}', values: 3+0x70 stale}
      - {series: 'poolhub_site_offline_ready_members{site="ill"}', values: 2+0x70 stale}
      - {series: 'poolhub_site_bad_report{site="ill"}', values: 1+0x70 stale}
    promql_expr_test:
      - expr: count by (site, instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{labels: '{site="ill"}', value: 4}, {labels: '{instance="m"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples: [{labels: '{alertname="PoolhubManagerNoLeader"}', value: 1}]
