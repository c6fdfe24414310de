"""What vLLM's loader would make of an undamaged clip, with frames that have a shape and no data."""

from functools import cache
from typing import Any

import numpy as np
import torch
from vllm.multimodal.media import MediaWithBytes, VideoMediaIO
from vllm.multimodal.video import VideoBackend
from vllm.multimodal.video_decoders.base import VideoSourceMetadata, check_frame_pixel_limit

from ....core.fast_paths import StepAside
from ..copies import rebound

FOLLOWS = {
    "video_layout": [
        "vllm.multimodal.video:VideoBackend.load_bytes",
        "vllm.multimodal.video_decoders.opencv",
        "vllm.multimodal.hasher:MultiModalHasher.serialize_item",
    ],
}


def load_without_frames(loader: VideoMediaIO, data: bytes, header: Any) -> MediaWithBytes:
    """Changes `loader`. vLLM's own code chooses the frames, by the `ClipHeader`'s numbers."""
    own: Any = type(loader.video_loader)
    if not issubclass(own, VideoBackend) or own.read_frames.__func__ is not _READ_FRAMES:
        raise StepAside("options")
    loader.video_loader = _choosing_only(own)
    clip = loader.load_bytes(header)  # It hands its argument on, unread, to `_choose_frames`.
    if clip.media[0].nbytes < len(data):
        raise StepAside("tiny_frames")  # Then vLLM hashes the frames, and not the file.
    return MediaWithBytes(clip.media, data, clip.io_config)


def as_shape_only(clip: MediaWithBytes) -> tuple[torch.Tensor, Any]:
    """For a processor. On torch's "meta" device an operation works out only its result's shape."""
    frames, metadata = clip.media
    return torch.empty(frames.shape, dtype=torch.uint8, device="meta"), dict(metadata)


_READ_FRAMES = VideoBackend.read_frames.__func__


def _choose_frames(
    backend: str, kind: Any, header: Any, target: Any, sampling: Any, _: Any, frame_recovery: bool
) -> tuple[Any, ...]:
    """Takes the place of `decode_video`."""
    if backend != "opencv" or frame_recovery:
        raise StepAside("options")
    check_frame_pixel_limit(header.width, header.height)
    count, rate = header.frames, header.frames_a_second
    source = kind._prepare_source(VideoSourceMetadata(count, rate, count / rate))
    wanted = kind.compute_frames_index_to_sample(source=source, target=target, **sampling)
    found = sorted(set(wanted))
    if not found or found[0] < 0 or found[-1] >= count:
        raise StepAside("options")
    frames = np.broadcast_to(np.uint8(0), (len(found), header.height, header.width, 3))
    return frames, source, wanted, found


class _ChoosingOnly(VideoBackend):
    load_bytes: Any = classmethod(
        rebound(VideoBackend.load_bytes.__func__, decode_video=_choose_frames)
    )


@cache
def _choosing_only(own: type) -> type:
    """A model's own loader ends by calling `VideoBackend`'s, before which this puts ours."""
    return _ChoosingOnly if own is VideoBackend else type(own.__name__, (own, _ChoosingOnly), {})
