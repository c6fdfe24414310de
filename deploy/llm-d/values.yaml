# Values for llm-d's router chart. Without a token-producer the router estimates tokens, and never
# calls the sidecar. Leave router.tokenizer off: that is vLLM's renderer.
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
              modelName: Qwen/Qwen2.5-VL-7B-Instruct # A name that the sidecar serves.
              vllm: {url: "http://127.0.0.1:8000"}
          - type: precise-prefix-cache-producer
            parameters:
              tokenProcessorConfig: {blockSizeTokens: 16}
              kvEventsConfig:
                podDiscoveryConfig: {socketPort: 5557} # Where each engine publishes its KV events.
          - type: prefix-cache-scorer
            parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
          - type: queue-scorer
          - type: kv-cache-utilization-scorer
        schedulingProfiles:
          - name: default
            plugins:
              - {pluginRef: prefix-cache-scorer, weight: 3}
              - {pluginRef: queue-scorer, weight: 2}
              - {pluginRef: kv-cache-utilization-scorer, weight: 2}
