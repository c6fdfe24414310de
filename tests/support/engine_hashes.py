"""A route for the stock server, which hashes a chat's blocks by the steps that an engine takes.

It covers what the CPU engine cannot: older versions, and speculative decoding's lookahead.
"""

ROUTE = "/engine_block_hashes"
FLAGS = ("--middleware", f"{__name__}.add_route")


async def add_route(request, call_next):
    from fastapi.responses import JSONResponse

    if request.url.path != ROUTE:
        return await call_next(request)
    return JSONResponse(await _hashes(request.app.state, **await request.json()))


async def _hashes(state, body, block_size, algorithm, lookahead_tokens, adapter, tower_lora):
    from vllm.config import LoRAConfig
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.engine import EngineCoreRequest, core_client
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.request import Request
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    # The API server's part.
    online = state.online_renderer
    _, (prompt,) = await online.render_chat(ChatCompletionRequest(**body), skip_mm_cache=True)
    inputs = InputProcessor(state.vllm_config, online.renderer)
    inputs.lora_config = LoRAConfig(enable_tower_connector_lora=tower_lora)
    lora = adapter and LoRARequest(adapter[0], 1, adapter[1])
    sent = inputs.process_inputs("id", prompt, SamplingParams(), ("generate",), lora_request=lora)
    if hasattr(core_client, "_with_packed_prompt"):  # Not in every version.
        sent = core_client._with_packed_prompt(sent)

    # The engine core's part, on the far side of its socket.
    received = MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(sent))
    function = get_hash_fn_by_name(algorithm)
    init_none_hash(function)
    hasher = get_request_block_hasher(block_size, function, lookahead_tokens)
    return [one.hex() for one in Request.from_engine_core_request(received, hasher).block_hashes]
