"""A KV connector that moves nothing. It writes down what the engine tells it of each request."""

import json
from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


class RecordingConnector(KVConnectorBase_V1):
    def request_finished(self, request, block_ids):
        params = request.kv_transfer_params or {}
        path = self._kv_transfer_config.kv_connector_extra_config["record"]
        with Path(path).open("a") as record:
            print(json.dumps([params.get("name"), request.num_output_tokens]), file=record)
        return False, {"remote_block_ids": block_ids} if params.get("do_remote_decode") else None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def _nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
    update_state_after_alloc = _nothing
