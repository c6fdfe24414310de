"""Notices changes to the files of `--models`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from ...core.errors import FatalError
from ...core.model_files import ModelFile

log = logging.getLogger(__name__)

ReadModels = Callable[[], tuple[ModelFile, ...]]
"""Gives the folder's files as they are now."""

_EVERY_SECONDS = 1
_RETRY_SECONDS = 300  # A hub that was down may be back.


async def follow_folder(
    read_models: ReadModels,
    loaded: tuple[ModelFile, ...],
    change: Callable[[tuple[ModelFile, ...]], Awaitable[bool]],
) -> None:
    """Calls `change` once two reads in a row agree, so that no file is half written.

    `change` gives whether every file loaded.
    """
    last_seen, retry_at, complaint = loaded, None, ""
    while True:
        await asyncio.sleep(_EVERY_SECONDS)
        try:
            files, complaint = await asyncio.to_thread(read_models), ""
        except FatalError as error:
            if str(error) != complaint:
                log.error("The models stay as they are: %s", complaint := str(error))
            continue
        is_due = files != loaded or (retry_at is not None and monotonic() > retry_at)
        if files == last_seen and is_due:
            loaded = files
            retry_at = None if await change(files) else monotonic() + _RETRY_SECONDS
        last_seen = files
