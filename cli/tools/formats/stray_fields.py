"""Finds a request's fields where vLLM would ignore them, so that no part passes for the whole."""

from collections.abc import Iterator

from ....core.errors import shorten
from ....core.requests import Json
from .record import REQUEST_KEYS, BadRecord, has_a_request, parsed

_LIST_AND_OBJECT_FIELDS = {*REQUEST_KEYS, "tools", "functions", "system", "documents"}
_LIST_AND_OBJECT_FIELDS |= {"chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"}
_OTHER_FIELDS = {"system", "instructions", "tool_choice", "reasoning_effort", "cache_salt"}
_OTHER_FIELDS |= {"add_generation_prompt", "continue_final_message", "chat_template"}
# In these fields of the APIs, and in a logged answer, any key may stand.
_FREE_FORM = _LIST_AND_OBJECT_FIELDS | {"tool_choice", "response_format", "structured_outputs"}
_FREE_FORM |= {"text", "output_config", "output_format", "guided_json", "vllm_xargs", "prediction"}
_FREE_FORM |= {"response"}
_DEEPEST_SEARCH = 4


def check_is_bare(body: Json, path: list[str]) -> None:
    """`path` leads from the record to `body`."""
    for key, value in body.items():
        if key in _FREE_FORM and not (key == "input" and isinstance(value, dict)):
            continue
        for inner_path, field in _fields_in(value, [key], body):
            where = _written([*path, *inner_path])
            if field in REQUEST_KEYS:
                raise BadRecord(f'it has "{field}" under "{where}". Give --body-path {where}')
            raise BadRecord(f'its "{field}" under "{where}" {_way_out(path)}')


def check_none_beside(wrapper: Json, body: Json, path: list[str]) -> None:
    """`path` leads from the record to `body`."""
    for key, value in wrapper.items():
        if _is_field(key, _decoded(value), body):
            raise BadRecord(f'its "{key}" beside "{_written(path)}" {_way_out(path)}')


def _fields_in(value: object, path: list[str], body: Json) -> Iterator[tuple[list[str], str]]:
    value = _decoded(value)
    for one in value if isinstance(value, list) else [value]:
        if not isinstance(one, dict) or len(path) > _DEEPEST_SEARCH:
            continue
        for key in sorted(one, key=lambda key: key not in REQUEST_KEYS):
            field, inner = key.rpartition(".")[2], _decoded(one[key])
            # The APIs' own `metadata` holds strings under any name.
            if _is_field(field, inner, body) and (path[0] != "metadata" or type(inner) is not str):
                yield path, field
            yield from _fields_in(inner, [*path, key], body)


def _is_field(key: str, value: object, body: Json) -> bool:
    """Whether it would change the prompt, if it stood in `body`."""
    if value in (None, "", [], {}, "auto", body.get(key)):
        return False
    if isinstance(value, list | dict):
        return key in _LIST_AND_OBJECT_FIELDS
    if has_a_request(body):
        return key in _OTHER_FIELDS
    return key in REQUEST_KEYS and isinstance(value, str)


def _decoded(value: object) -> object:
    return parsed(value) if isinstance(value, str) and value.startswith(("{", "[")) else value


def _written(path: list[str]) -> str:
    return shorten(".".join(path), 100)


def _way_out(path: list[str]) -> str:
    return (
        "would be ignored. Move that into the request, or give "
        f"--body-path {_written(path)}. if the engine got the request without it"
    )
