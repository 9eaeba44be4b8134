"""Find questions that occur twice, and validation questions that training would give away."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from reelrl.data.manifest import Split
from reelrl.files import joint_digest
from reelrl.types import Question


class Fingerprint(NamedTuple):
    question: str
    media: str  # empty if it has none
    id: str
    origin: str


def fingerprint(question: Question, media_digests: Sequence[str]) -> Fingerprint:
    """Case, spacing, the answer and the files' names make no difference. The span of a video does."""
    turns = ("".join(p for p in m.parts if isinstance(p, str)) for m in question.messages if m.role != "system")
    spans = [f"{ref.options.video_start} {ref.options.video_end}" for ref in question.media]
    media = joint_digest([*media_digests, *spans])[:24] if media_digests else ""
    text = " ".join(" ".join(turns).casefold().split())
    return Fingerprint(joint_digest([text, media])[:24], media, question.id, question.origin)


def find_repeats(found: Iterable[tuple[Split, Fingerprint]]) -> dict[str, list[dict[str, str]]]:
    """Each entry names a row and the first one like it. Training rows must come first."""
    first: dict[tuple[str, Split, str], str] = {}
    repeats: dict[str, list[dict[str, str]]] = {"duplicates": [], "overlap": [], "shared_media": [], "repeated_ids": []}
    for split, (question, media, identity, origin) in found:
        likes = {"duplicates": ("question", split, question)}
        if split == "val":
            likes |= {"overlap": ("question", "train", question), "shared_media": ("media", "train", media)}
        likes["repeated_ids"] = ("id", split, identity)
        kinds = [kind for kind, key in likes.items() if key in first and key[2]]
        for kind in kinds:
            if not (kind == "shared_media" and "overlap" in kinds) and not (
                kind == "repeated_ids" and kinds[0] != kind
            ):
                repeats[kind].append({"row": origin, "first": first[likes[kind]]})
        for name, value in (("question", question), ("media", media), ("id", identity)):
            first.setdefault((name, split, value), origin)
    return repeats
