"""Find duplicate questions, and leakage between the training and validation splits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reelrl.data.manifest import Split
from reelrl.files import joint_digest
from reelrl.types import Question


class Fingerprint(NamedTuple):
    """A Fingerprint holds the hashes that rows are compared by, with the row's id and location."""

    question: str
    media: str  # empty if it has none
    id: str
    origin: str


def fingerprint(question: Question, media_digests: Sequence[str]) -> Fingerprint:
    """Hash a question's text, media and video spans, ignoring case, whitespace, the answer and file names."""
    turns = ("".join(p for p in m.parts if isinstance(p, str)) for m in question.messages if m.role != "system")
    spans = [f"{ref.options.video_start} {ref.options.video_end}" for ref in question.media]
    media = joint_digest([*media_digests, *spans])[:24] if media_digests else ""
    text = " ".join(" ".join(turns).casefold().split())
    return Fingerprint(joint_digest([text, media])[:24], media, question.id, question.origin)


def find_repeats(found: Iterable[tuple[Split, Fingerprint]]) -> dict[str, list[dict[str, str]]]:
    """Return the repeated rows by kind, each with its first occurrence. Training rows must come first in `found`."""
    first: dict[tuple[str, Split, str], str] = {}
    repeats: dict[str, list[dict[str, str]]] = {"duplicates": [], "overlap": [], "shared_media": [], "repeated_ids": []}
    for split, (question, media, row_id, origin) in found:
        keys = {"duplicates": ("question", split, question)}
        if split == "val":
            keys |= {"overlap": ("question", "train", question), "shared_media": ("media", "train", media)}
        keys["repeated_ids"] = ("id", split, row_id)
        kinds = [kind for kind, key in keys.items() if key in first and key[2]]
        for kind in kinds:
            if not (kind == "shared_media" and "overlap" in kinds) and not (
                kind == "repeated_ids" and kinds[0] != kind
            ):
                repeats[kind].append({"row": origin, "first": first[keys[kind]]})
        for name, value in (("question", question), ("media", media), ("id", row_id)):
            first.setdefault((name, split, value), origin)
    return repeats
