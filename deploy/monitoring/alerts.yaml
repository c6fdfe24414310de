apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tokenside
spec:
  groups:
    - name: tokenside
      rules:
        - alert: TokensideDown
          expr: up{job="tokenside"} == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.pod }} does not answer."
        - alert: TokensideHasNoWorker
          expr: tokenside_workers == 0
          for: 10m # A start may include a download.
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.pod }} has no warm worker. See its log."
        - alert: TokensideGaveAWrongAnswer
          expr: tokenside_audits_total{result="different"} > 0
          labels: {severity: critical}
          annotations:
            summary: "An audit on {{ $labels.pod }} differed from vLLM, and a fast path is now off."
        - alert: TokensideFailsCalls
          expr: >-
            sum by (namespace, pod, container) (rate(tokenside_requests_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
            > 0.01 * sum by (namespace, pod, container) (rate(tokenside_requests_total[5m]))
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.pod }} fails over 1% of its calls, through no fault of theirs."
        - alert: TokensideRefusesCalls
          expr: >-
            sum by (namespace, pod, container) (rate(tokenside_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
            > 0.01 * sum by (namespace, pod, container) (rate(tokenside_requests_total[5m]))
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} refuses over 1% of its calls, for load or for size."
        - alert: TokensideFastPathRaises
          expr: rate(tokenside_fast_path_fallbacks_total{reason="error"}[15m]) > 0
          labels: {severity: warning}
          annotations:
            summary: "The {{ $labels.path }} path raises on {{ $labels.pod }}, so calls are slower."
        - alert: TokensideReplacesWorkers
          expr: sum by (namespace, pod) (increase(tokenside_worker_restarts_total[15m])) > 2
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} keeps replacing workers. Is its memory short?"
        - alert: TokensideHasABadModelFile
          expr: tokenside_bad_model_files > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} could not load a file of --models. Its log says why."
        - alert: TokensideCannotListAdapters
          expr: tokenside_lora_source_up == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.pod }} gets no list of adapters from {{ $labels.url }}."
        - alert: TokensideDiffersFromAnEngine
          expr: max_over_time(tokenside_engine_differs[10m]) > 0 # A mixed pool shows only at times.
          for: 30m # The engines and the sidecars of a rolling upgrade differ for a while.
          labels: {severity: warning}
          annotations:
            summary: "The engine at {{ $labels.url }} differs from {{ $labels.pod }} in its {{ $labels.what }}."
