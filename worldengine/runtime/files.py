"""How published weights are named. This module does not import the hub's client."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Files:
    """Some files of one hub repository."""

    title: str
    repository: str
    patterns: tuple[str, ...]
    """Globs inside the repository; each must match. The first names the weights."""
    licence: str
    copies: tuple[str, ...] = ()
    """Other repositories with the same files, which a local folder may hold instead."""


APACHE = "Apache-2.0"
