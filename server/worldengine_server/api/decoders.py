"""Opening uploads within a bound on memory."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from fastapi import UploadFile
from PIL import Image

from worldengine.io.footprint import OverMemory

T = TypeVar("T")

SMALL_FILE_BYTES = 16_000_000
SMALL_MEMORY = 32_000_000
LARGE_MEMORY = 530_000_000


class Decoders:
    """Two lanes, each of which opens one upload at a time.

    An ordinary JPEG thus never waits behind a huge file. Each lane has a thread of its own,
    because the allocator keeps freed memory for the thread that used it.
    """

    def __init__(self) -> None:
        # glibc gives freed blocks of over 32 MB back to the system, and keeps Pillow's usual 16.
        Image.core.set_block_size(64 * 2**20)
        self._small = ThreadPoolExecutor(1, "small-uploads")
        self._large = ThreadPoolExecutor(1, "large-uploads")

    async def open(self, decode: Callable[[float], T], files: Sequence[UploadFile]) -> T:
        """`decode` is told the memory that it may use, and raises `OverMemory` past it."""

        def from_the_start(memory: float) -> T:
            for upload in files:
                upload.file.seek(0)
            return decode(memory)

        run = asyncio.get_running_loop().run_in_executor
        if sum(upload.size or 0 for upload in files) <= SMALL_FILE_BYTES:
            with suppress(OverMemory):
                return await run(self._small, from_the_start, SMALL_MEMORY)
        return await run(self._large, from_the_start, LARGE_MEMORY)
