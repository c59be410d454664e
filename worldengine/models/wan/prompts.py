"""Prompts as umT5 features.

The models' own few prompts are kept on disk. Users' prompts never are: their features stay in
memory, and only while a world holds them.
"""

import hashlib
import html
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from threading import Timer
from uuid import uuid4
from weakref import WeakValueDictionary

import ftfy
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from tokenizers import Tokenizer
from torch import Tensor

from worldengine.errors import CheckpointMismatch
from worldengine.models.wan.umt5 import TextEncoder
from worldengine.runtime.accelerator import open_accelerator
from worldengine.runtime.context import Runtime
from worldengine.runtime.tensors import Checkpoint

log = logging.getLogger(__name__)

NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
"""The one that Wan's weights are used with."""

PROMPTS_PER_WORLD = 4
"""At most 4 MB each."""
LINGER_S = 10.0
"""An undo closes a world and opens another, which finds the features still there."""


def cleaned(prompt: str) -> str:
    """As the causal model's prompts were."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointMismatch(
            f"{path} is truncated or is not a tokenizer. Delete it and download it again."
        ) from error
    tokenizer.no_padding()
    return tokenizer


class Prompts:
    """Encodes a prompt unless someone still holds its features, which must not be changed."""

    def __init__(self, umt5: Checkpoint[TextEncoder], tokenizer: Tokenizer, runtime: Runtime):
        self.network, self.fingerprint = umt5.network, umt5.fingerprint()
        self._tokenizer, self._accelerator = tokenizer, open_accelerator(runtime)
        self.stock = {"", NEGATIVE_PROMPT}
        """The prompts that no user wrote. A model adds its own."""
        self._held: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._folder = runtime.options.cache / "stock-prompts"
        # Release 0.1.0 kept users' prompts here.
        shutil.rmtree(runtime.options.cache / "prompts", ignore_errors=True)

    def tokens(self, prompt: str) -> list[int]:
        """With the end-of-sequence token."""
        return list(self._tokenizer.encode(prompt.encode(errors="replace").decode()).ids)

    def __call__(self, prompt: str, max_tokens: int) -> Tensor:
        """`[tokens, width]`. A long prompt is cut before its end-of-sequence token."""
        *words, end = self.tokens(prompt)
        ids = [*words[: max_tokens - 1], end]
        named = f"{self.fingerprint} {self._accelerator.dtype} {ids}"
        key = hashlib.sha256(named.encode()).hexdigest()
        if (features := self._held.get(key)) is None:
            features = self._from_disk(key, ids) if prompt in self.stock else self._encode(ids)
            self._held[key] = features
            if len(ids) <= len(words) and prompt not in self.stock:
                log.warning("Only the first %d tokens of the prompt are read.", max_tokens)
        return features

    def _encode(self, ids: list[int]) -> Tensor:
        accelerator = self._accelerator
        features: Tensor = self.network(torch.tensor(ids), accelerator.device, accelerator.dtype)
        return features

    def _from_disk(self, key: str, ids: list[int]) -> Tensor:
        path = self._folder / f"{key}.safetensors"
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())["features"].to(self._accelerator.device)
        features = self._encode(ids)
        with suppress(OSError):  # a full or read-only disk costs time, not the step
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = self._folder / f"{uuid4()}.part"
            partial.write_bytes(save({"features": features.cpu()}))
            partial.replace(path)
        return features


class WorldPrompts:
    """Holds the features of one world's latest prompts, until shortly after `close`."""

    def __init__(self, encode: Callable[[str], Tensor]) -> None:
        self.features = lru_cache(PROMPTS_PER_WORLD)(encode)

    def close(self) -> None:
        forget = Timer(LINGER_S, self.features.cache_clear)
        forget.daemon = True
        forget.start()
