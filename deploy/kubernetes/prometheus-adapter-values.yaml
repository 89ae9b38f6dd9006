# Values for the prometheus-adapter Helm chart. They give each autoscaler the queue of its own role.
rules:
  custom:
    - seriesQuery: '{__name__=~"triptych:(encoder_queue_tiles|num_requests_waiting|http_requests_open)",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: "^triptych:(.*)$", as: "triptych_${1}"}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
