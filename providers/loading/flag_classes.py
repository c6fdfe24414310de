"""What each of vLLM's flags means to a sidecar. A test fails if one is missing here.

The classes only decide what is refused and logged: vLLM's model configuration sees all flags.
"""

AFFECT_RENDERING = """
    model model_tag config served_model_name lora_modules tokenizer tokenizer_mode revision
    tokenizer_revision code_revision trust_remote_code hf_token hf_overrides hf_config_path
    config_format model_impl model_class_overrides runner convert dtype max_model_len
    disable_sliding_window generation_config override_generation_config chat_template
    chat_template_content_format default_chat_template_kwargs trust_request_chat_template
    trust_request_mm_kwargs reasoning_effort_map enable_auto_tool_choice tool_call_parser
    tool_parser_plugin tool_strict_level exclude_tools_when_tool_choice_none reasoning_parser
    reasoning_parser_plugin structured_outputs_config cohere_format max_tokenize_tokens
    anthropic_disabled_thinking_effort enable_prompt_embeds language_model_only
    limit_mm_per_prompt enable_mm_embeds media_io_kwargs mm_processor_kwargs mm_hasher_algorithm
    interleave_mm_strings video_pruning_rate video_pruning_method mm_device_do_normalize
    allowed_local_media_path allowed_media_domains default_mm_loras
    enable_tokenizer_info_endpoint response_role return_tokens_as_token_ids max_logprobs
    block_size prefix_match_unit decode_context_parallel_size prefix_caching_hash_algo
    speculative_config spec_method spec_model spec_tokens enable_tower_connector_lora
    kv_cache_dtype kv_cache_dtype_skip_layers enable_prompt_token_ids
"""
# These ask for a GPU or for shared memory, and change no token.
NEED_A_DEVICE = """
    enable_sleep_mode enable_cumem_allocator enable_nccl_comm_suspend checkpoint_prepare_on_startup
    sleep_mode_offload_cudagraph mm_processor_cache_type mm_shm_cache_max_object_size_mb
    mm_shm_cache_buffer_name mm_tensor_ipc mm_processor_device mm_ipc_gpu_memory_gb
"""
LISTENERS = frozenset(
    """host port uds grpc grpc_port api_key ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs
    enable_ssl_refresh""".split()  # noqa: SIM905
)
"""vLLM's parser does not get these from a `--config` file. The command has read the keys and the
TLS files already, and the addresses are the engine's own."""
REFUSED = {
    **dict.fromkeys(LISTENERS, "Tokenside reads it first, so spell it in full"),
    "skip_tokenizer_init": "rendering needs the tokenizer",
    "tokens_only": "rendering needs the tokenizer",
    "tool_server": "tool servers are not supported",
    "middleware": "a middleware may change requests, and Tokenside cannot run it",
    "uds": "use --http unix:PATH",
    "grpc_port": "use --grpc HOST:PORT",
    "ssl_ciphers": "the ciphers cannot be chosen",
}
# These shape only vLLM's HTTP server, its logs and its answers.
FOR_VLLMS_SERVER = """
    allow_credentials allowed_headers allowed_methods allowed_origins api_server_count
    cohere_is_reasoning_model disable_access_log_for_endpoints disable_fastapi_docs
    disable_uvicorn_access_log enable_force_include_usage enable_log_deltas enable_log_outputs
    enable_log_requests enable_offline_docs enable_per_request_metrics enable_prompt_tokens_details
    enable_request_id_headers enable_scale_out enable_server_load_tracking
    fingerprint_mode fingerprint_value grpc h11_max_header_count
    h11_max_incomplete_event_size headless headless_client_handshake_address log_error_stack
    max_log_len mm_tensor_refs_config otlp_traces_endpoint
    root_path sse_keep_alive_interval uvicorn_log_level endpoint_plugin_stop_timeout
    logging_config log_level
"""
FOR_THE_ENGINE = """
    additional_config aggregate_engine_logging all2all_backend allow_deprecated_quantization
    async_scheduling async_scheduling_depth attention_backend attention_config aux_output_config
    cache_aware_admission_threshold cache_aware_admission_window collect_detailed_traces
    compilation_config cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_gb
    cpu_offload_params cudagraph_capture_sizes cudagraph_metrics custom_histogram_buckets
    data_parallel_address data_parallel_backend data_parallel_coordinator_startup_timeout_seconds
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb
    data_parallel_rank data_parallel_rpc_port data_parallel_size data_parallel_size_local
    data_parallel_start_rank data_parallel_supervisor_port dbo_decode_token_threshold
    dbo_prefill_token_threshold dbo_schedule dcp_comm_backend dcp_kv_cache_interleave_size
    dcp_q_replicate device_ids diffusion_config disable_cascade_attn disable_chunked_mm_input
    disable_custom_all_reduce disable_hybrid_kv_cache_manager disable_log_stats
    disable_nccl_for_dp_synchronization distributed_executor_backend distributed_timeout_seconds
    download_dir dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
    dp_supervisor_probe_timeout_s dp_sync_interval ec_events_config ec_manager_config
    ec_transfer_config elastic_ep_max_dp_size enable_batch_sharded_sampling enable_chunked_prefill
    enable_dbo enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel
    enable_extensible_kv_cache enable_fault_tolerance enable_flash_late_interaction
    enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing
    enable_logging_iteration_details enable_lora enable_lora_embedding_modules
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_mfu_metrics
    enable_mixed_moe_lora_format enable_moe_shared_loras enable_prefix_caching
    enable_return_routed_experts enable_shm_tensor_arena enable_trace_replay encoder_cache_size
    enforce_eager engram_config eplb_config expert_placement_strategy fail_on_environ_validation
    fault_tolerance_config fully_sharded_loras gdn_prefill_backend gpu_memory_utilization
    ignore_patterns io_processor_plugin ir_op_priority jit_monitor_mode jit_monitor_verbose
    kda_decode_backend kda_prefill_backend kernel_config
    kv_cache_memory_bytes kv_cache_metrics kv_cache_metrics_sample kv_events_config
    kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill kv_transfer_config
    linear_backend load_format logits_processors logprobs_mode long_prefill_token_threshold
    long_prefill_token_threshold_adaptive lora_dtype lora_split_k_reduction lora_target_modules
    mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
    mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm masked_token_ids master_addr
    master_port max_async_kv_loads_per_step max_cpu_loras max_cudagraph_capture_size
    max_expert_lora_rank max_lora_cls_labels max_lora_rank max_loras
    max_num_active_seqs max_num_batched_tokens max_num_inflight_kv_loads max_num_queued_reqs
    max_num_queued_tokens max_num_scheduled_tokens max_num_seqs max_parallel_loading_workers
    mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
    mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_only
    mm_encoder_tp_mode mm_processor_cache_gb model_loader_extra_config moe_backend monokernel nnodes
    node_rank num_gpu_blocks_override numa_bind numa_bind_cpus numa_bind_nodes offload_backend
    offload_group_size offload_num_in_group offload_params offload_prefetch_step optimization_level
    per_request_spec_decode_metrics performance_mode pipeline_parallel_size pooler_config
    pp_microbatch_min_tokens prefill_context_parallel_size prefill_schedule_interval
    prefix_cache_retention_interval profiler_config pt_load_map_location quantization
    quantization_config ray_workers_use_nsight reasoning_config renderer_num_workers
    replayssm_buffer_len return_sampling_mask safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_cls
    scheduler_reserve_full_isl scheduling_policy seed show_hidden_metrics_for_version
    shuffle_safetensors_files shutdown_timeout skip_mm_profiling sleep_mode_backend
    sleep_preserve_parameter_names sparse_indexer_topk_backend specialize_active_lora
    stream_interval swa_bounded_replay tensor_parallel_size ubatch_size use_fp64_gumbel
    use_replayssm use_tqdm_on_load watchdog_config watermark watermark_config weight_transfer_config
    worker_cls worker_extension_cls all2all_timeout_seconds enable_prefill_hold model_share_config
    mm_encoder_fp8_scale_save_every_wrap prefill_hold_max_wait prefill_hold_ttft_weight
    release_weight_page_cache
"""
CLASSED = frozenset(
    [*REFUSED, *f"{AFFECT_RENDERING} {NEED_A_DEVICE} {FOR_VLLMS_SERVER} {FOR_THE_ENGINE}".split()]
)
