#!/bin/sh
# The sidecar's image has this as `vllm`, beside its Python.
exec "$(dirname "$0")/python" -P -m tokenside.cli.as_vllm "$@"
