# A whole configuration for a plain Envoy: `envoy -c envoy.yaml`. It needs an engine on port 8000, and
#   tokenside up MODEL --engine http://127.0.0.1:8000 --ext-proc 127.0.0.1:50053 --http off
static_resources:
  listeners:
    - address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      per_connection_buffer_limit_bytes: 133169152 # 127 MiB. Past this, 1 MiB by default, a body gets a 413.
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: tokenside
                normalize_path: true
                stream_idle_timeout: 3600s # An answer that is not streamed is silent until its end.
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      # The processor guards no route, so list only those that clients may call.
                      routes:
                        - name: long_prompts
                          match:
                            safe_regex: &allowed
                              regex: '/v1/((chat/)?completions|messages(/count_tokens)?|responses(/[\w-]+(/cancel)?)?|embeddings|models)'
                            headers:
                              - name: x-tokenside-prompt-tokens
                                range_match: {start: 4096, end: 100000000}
                          route: {cluster: long_prompts, timeout: 0s}
                        - name: others
                          match: {safe_regex: *allowed}
                          route: {cluster: engines, timeout: 0s}
                      typed_per_filter_config:
                        envoy.filters.http.local_ratelimit:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
                          stat_prefix: prompt_tokens
                          filter_enabled: {default_value: {numerator: 100}}
                          filter_enforced: {default_value: {numerator: 100}}
                          # For requests with no count. A client can choose to send those, so keep it small.
                          token_bucket: {max_tokens: 300, tokens_per_fill: 300, fill_interval: 60s}
                          always_consume_default_token_bucket: false
                          rate_limits:
                            - actions:
                                - header_value_match:
                                    descriptor_value: counted
                                    headers: [{name: x-tokenside-prompt-tokens, present_match: true}]
                              hits_addend: {format: "%DYNAMIC_METADATA(tokenside:prompt_tokens)%"}
                          descriptors:
                            - entries: [{key: header_match, value: counted}]
                              token_bucket: {max_tokens: 10000000, tokens_per_fill: 10000000, fill_interval: 60s}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: tokenside}
                      # With true, a client's own count and IDs would pass while Tokenside is down.
                      failure_mode_allow: false
                      message_timeout: 10s # Above --sidecar-timeout. The default is 200 ms.
                      processing_mode:
                        request_body_mode: BUFFERED # Or FULL_DUPLEX_STREAMED.
                        request_trailer_mode: SEND
                        response_header_mode: SKIP
                      metadata_options:
                        receiving_namespaces: {untyped: [tokenside]}
                  - name: envoy.filters.http.local_ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit
                      stat_prefix: prompt_tokens
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: tokenside
      circuit_breakers: &many_at_once # Each default is 1,024.
        thresholds: [{max_connections: 65536, max_pending_requests: 65536, max_requests: 65536}]
      per_connection_buffer_limit_bytes: 133169152
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: tokenside
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 50053}
    - name: engines
      circuit_breakers: *many_at_once
      typed_extension_protocol_options: &to_vllm
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http_protocol_options: {}}
          common_http_protocol_options: {idle_timeout: 2s} # vLLM closes an idle connection after 5 s.
      load_assignment:
        cluster_name: engines
        endpoints: &the_engine
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 8000}
    # Here it is the same engine. With --engine, every engine behind Envoy must render as that one does.
    - name: long_prompts
      circuit_breakers: *many_at_once
      typed_extension_protocol_options: *to_vllm
      load_assignment: {cluster_name: long_prompts, endpoints: *the_engine}
