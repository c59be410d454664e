"""The prompt vocabulary: a place, a colour and an action, each optional."""

import re

from worldengine.procedural.layouts import KINDS, PAINTS

SLOTS = (KINDS, tuple(PAINTS), ("open",))
SCENERY_SLOTS = 2
WORDS = ("", *(word for slot in SLOTS for word in slot))

_SYNONYMS = {
    **dict.fromkeys(("city", "town", "road", "streets"), "street"),
    **dict.fromkeys(("indoors", "hall", "rooms"), "room"),
    **dict.fromkeys(("hills", "field", "meadow", "landscape"), "terrain"),
    **dict.fromkeys(("opens", "opening"), "open"),
    "doors": "door",
}


def tokenise(prompt: str) -> list[int]:
    """For each slot the first word of the prompt that fits it, else 0. Others are passed over."""
    words = [_SYNONYMS.get(word, word) for word in re.findall(r"[a-z]+", prompt.lower())]
    if "door" not in words:  # "an open field" asks for no action
        words = [word for word in words if word != "open"]
    return [WORDS.index(next((word for word in words if word in slot), "")) for slot in SLOTS]
