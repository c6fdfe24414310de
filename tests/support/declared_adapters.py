"""Takes vLLM's flags, and prints whether each adapter that they declare has 3D weights."""

import json
import sys

from tokenside.core.settings import Limits
from tokenside.providers.loading.environment import prepare_for_rendering

if __name__ == "__main__":
    prepare_for_rendering(Limits().max_image_pixels)
    from tokenside.providers.loading.adapters import declared_adapters
    from tokenside.providers.loading.flags import parse_flags

    adapters = declared_adapters(parse_flags(sys.argv[1:])[0])
    print(json.dumps({name: one.is_3d_lora_weight for name, one in adapters.items()}))
