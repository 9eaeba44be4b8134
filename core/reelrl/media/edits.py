"""Apply the changes that an environment has asked for with `Question.edit_media`, such as shuffling frames."""

import random
from dataclasses import replace

from PIL.Image import Image

from reelrl.errors import ReelError
from reelrl.types import MediaRef, Medium
from reelrl.user_code import defined_at, describe_failure


def shuffle_frames(medium: Medium, seed: int) -> Medium:
    """Return a video with its frames in a random order under the same timestamps, or an image as it is."""
    return replace(medium, frames=tuple(random.Random(seed).sample(medium.frames, len(medium.frames))))


def apply_edits(ref: MediaRef, medium: Medium) -> Medium:
    """Return the medium that was decoded from `ref` as its edits leave it. A faulty edit stops the run."""
    for edit, arguments in ref.edits:
        try:
            edited = edit(medium, *arguments)
        except Exception as error:  # it is the user's code
            raise ReelError(f"a function given to edit_media failed ({describe_failure(error)}); correct it") from error
        if expected := _unmet_expectation(edited, medium):
            raise ReelError(
                f"the function at {defined_at(edit)}, which was given to edit_media, must return {expected}"
            )
        if medium.original and edited.original is medium.original and edited.frames != medium.frames:
            # The zoom tool cuts from the original, and would show what the edit has hidden.
            edited = replace(edited, original=None, original_size=medium.original_size or medium.original.size)
        medium = edited
    return medium


def _unmet_expectation(edited: object, before: Medium) -> str | None:
    """Return what an edit's result should have been, or None if a model can be shown it."""
    if not isinstance(edited, Medium) or edited.kind != before.kind:
        return f"a Medium of the kind {before.kind}, such as dataclasses.replace(medium, frames=...)"
    frames, times = edited.frames, list(edited.timestamps)
    if not isinstance(frames, tuple) or not all(isinstance(frame, Image) and frame.mode == "RGB" for frame in frames):
        return "a Medium whose frames are a tuple of Pillow images in the mode RGB"
    if len({frame.size for frame in frames}) != 1 or 0 in frames[0].size:
        return "at least one frame, and all frames at one size"
    if edited.kind == "image":
        return None if len(frames) == 1 else "one frame for an image"
    return None if len(times) == len(frames) and times == sorted(times) else "a rising timestamp for each frame"
