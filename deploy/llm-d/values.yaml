# Values for llm-d's router chart. Without a token-producer the router estimates tokens, and never
# calls the sidecar. Leave router.tokenizer off: that is vLLM's renderer.
#
# Each engine must publish its KV events on a topic of the form kv@POD@MODEL, where MODEL is the name
# that clients send. With POD_IP from the downward API:
#   --block-size=16
#   --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://*:5557",
#                       "topic": "kv@$(POD_IP):8000@Qwen/Qwen2.5-VL-7B-Instruct"}
router:
  epp:
    pluginsConfigFile: tokenside.yaml
    pluginsCustomConfig:
      tokenside.yaml: |
        apiVersion: llm-d.ai/v1alpha1
        kind: EndpointPickerConfig
        plugins:
          - type: token-producer
            parameters:
              modelName: Qwen/Qwen2.5-VL-7B-Instruct # For the router's own probes.
              vllm: {url: "http://127.0.0.1:8000"}
          - type: endpoint-notification-source
          - type: precise-prefix-cache-producer
            parameters:
              tokenProcessorConfig: {blockSizeTokens: 16}
              kvEventsConfig:
                podDiscoveryConfig: {socketPort: 5557} # Where each engine publishes its KV events.
          - type: prefix-cache-scorer
            parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
          - type: queue-scorer
          - type: kv-cache-utilization-scorer
        dataLayer: # Tells the producer of each engine, whose KV events it then subscribes to.
          sources:
            - pluginRef: endpoint-notification-source
              extractors: [{pluginRef: precise-prefix-cache-producer}]
        schedulingProfiles:
          - name: default
            plugins:
              - {pluginRef: prefix-cache-scorer, weight: 3}
              - {pluginRef: queue-scorer, weight: 2}
              - {pluginRef: kv-cache-utilization-scorer, weight: 2}
