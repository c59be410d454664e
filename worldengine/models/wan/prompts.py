"""Prompts as umT5 features, kept on disk so that each costs one pass in a machine's life."""

import hashlib
import html
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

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

NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)
"""The one that Wan's weights are used with."""

MAX_CACHED = 256
"""At most 4 MB each."""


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
    def __init__(self, umt5: Checkpoint[TextEncoder], tokenizer: Tokenizer, runtime: Runtime):
        self.network, self.fingerprint = umt5.network, umt5.fingerprint()
        self._tokenizer, self._accelerator = tokenizer, open_accelerator(runtime)
        self._folder = runtime.options.cache / "prompts"

    def tokens(self, prompt: str) -> list[int]:
        """With the end-of-sequence token."""
        return list(self._tokenizer.encode(prompt.encode(errors="replace").decode()).ids)

    def __call__(self, prompt: str, max_tokens: int) -> Tensor:
        """`[tokens, width]`. A long prompt is cut before its end-of-sequence token."""
        *words, end = self.tokens(prompt)
        ids = [*words[: max_tokens - 1], end]
        device, dtype = self._accelerator.device, self._accelerator.dtype
        key = hashlib.sha256(f"{self.fingerprint} {dtype} {ids}".encode()).hexdigest()
        path = self._folder / f"{key}.safetensors"
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())["features"].to(device)
        features: Tensor = self.network(torch.tensor(ids), device, dtype)
        with suppress(OSError):  # a full or read-only disk costs time, not the step
            self._keep(path, features)
        return features

    def _keep(self, path: Path, features: Tensor) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        for old in sorted(self._folder.iterdir(), key=lambda p: -p.stat().st_mtime)[
            MAX_CACHED - 1 :
        ]:
            old.unlink()
        partial = self._folder / f"{uuid4()}.part"
        partial.write_bytes(save({"features": features.cpu()}))
        partial.replace(path)
