"""Each step's blob: its stream message, then that message's CRC-32.

Release 0.1.0 wrote no checksum. Its blobs are checked for what a crash leaves: a wrong length, or
a disk block of zeros.
"""

import zlib
from contextlib import suppress

from worldengine_server import messages
from worldengine_server.errors import DamagedStep
from worldengine_server.state.database import Database
from worldengine_server.state.records import StepRecord

_CHECKSUM_BYTES = 4
_ZEROED_BLOCK = bytes(512)


def write(db: Database, step: StepRecord, message: bytes) -> None:
    db.blobs.put(step.blob, message + _checksum(message))


def read(db: Database, step: StepRecord) -> bytes:
    """The step's message. Raises `DamagedStep` unless it is whole."""
    with suppress(FileNotFoundError):
        if message := checked(step, db.blobs.get(step.blob)):
            return message
    raise DamagedStep(step.id, step.number)


def checked(step: StepRecord, blob: bytes) -> bytes | None:
    """The message in a blob, if it is whole and the step's own."""
    with suppress(ValueError, KeyError, TypeError):
        message, checksum = blob[:-_CHECKSUM_BYTES], blob[-_CHECKSUM_BYTES:]
        header, parts = messages.unpack(blob)
        if not isinstance(header, messages.NewStep) or header.id != step.id:
            return None
        if checksum == _checksum(message):
            return message
        # Neither H.264 nor the inverse depth can hold a long run of zeros.
        zeroed = any(_ZEROED_BLOCK in parts[name] for name in ("init", "fragment", "depth"))
        if not zeroed and messages.packed_size(blob) == len(blob):
            return blob
    return None


def _checksum(message: bytes) -> bytes:
    return zlib.crc32(message).to_bytes(_CHECKSUM_BYTES, "little")
