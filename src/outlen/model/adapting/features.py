"""What the learner reads of a request: hashes of its words and of its exact parts, and a few sizes.

Each block of features has a variance: how much of the error in log length it is expected to explain.
"""

import math
import struct
import zlib
from collections.abc import Sequence

from outlen.model.adapting import hash_words
from outlen.protocols.requests.shape import Shape, Turn

# For `hash_words`: a salt, the variance of a text's words, and that of its first and last few.
_QUESTION = 1, 0.7, 0.25
_QUESTION_AFTER_TOOL = 2, 0.1, 0.0
_RESULT = 3, 0.25, 0.15
_ANSWER = 4, 0.15, 0.25
_ARGUMENTS = 5, 0.1, 0.0
# The values of single features, which are the roots of their variances.
_SAME_REQUEST, _SAME_END, _SAME_STEP, _SAME_SETUP, _SAME_SCRIPT = 0.39, 0.25, 0.13, 0.22, 0.3
_QUESTION_SIZE, _OTHER_SIZE = 0.2, 0.07

_EXACT = struct.Struct("=" + "If" * 9)
_OPENING_CHARS, _END_CHARS, _WINDOW_CHARS, _MOST_STEPS = 64, 24, 256, 8


def key_of(text: str, salt: int = 0) -> int:
    """A 32-bit hash of a text."""
    return zlib.crc32(text.encode("utf-8", "surrogatepass"), salt)


def context_of(shape: Shape) -> int:
    """A hash that is the same for one program's requests of one kind. First turns are a kind of their own."""
    opening = (shape.system or "")[:_OPENING_CHARS]
    return key_of(f"{shape.kind or 'chat'} {bool(shape.tools)} {bool(shape.earlier_answers)} {opening}")


def hashed_features(shape: Shape, turns: Sequence[Turn]) -> bytes:
    """The entries for a request's texts.

    A trace has no `turns`. It then lacks the blocks of the last result and answer, which a sum can do without.
    """
    prompt = last = shape.prompt
    blocks = [(*(_QUESTION_AFTER_TOOL if shape.last_results else _QUESTION), prompt)]
    if turns and turns[-1].role == "tool":
        last = turns[-1].text
        blocks.append((*_RESULT, last))
    if shape.earlier_answers and (answer := _previous_answer(turns)):
        blocks.append((*_ANSWER, answer.text))
        if answer.calls:
            blocks.append((*_ARGUMENTS, answer.calls[-1].arguments))

    whole = f"{prompt[:_WINDOW_CHARS]} {prompt[-_WINDOW_CHARS:]} {shape.context_chars or len(prompt)}"
    options = f"{shape.answer_format} {shape.wants_thinking} {shape.thinking_effort} {shape.verbosity}"
    step = key_of(f"{bool(shape.last_results)} {bool(shape.earlier_answers)} {options}")
    called = key_of(" ".join(shape.last_tools or ()), step)
    script = ord(max(prompt[:_END_CHARS], default=" ")) >> 7  # Unicode gives an alphabet about 128 places
    return hash_words(blocks) + _EXACT.pack(
        *(key_of(whole), _SAME_REQUEST),
        *(key_of(last[:_END_CHARS], 1), _SAME_END),
        *(key_of(last[-_END_CHARS:], 2), _SAME_END),
        *(step, _SAME_STEP),
        *(called, _SAME_STEP),
        *(key_of(str(min(shape.tool_steps or 0, _MOST_STEPS)), called), _SAME_STEP),
        *(key_of(" ".join(shape.tool_names or ()), 3), _SAME_SETUP),
        *(key_of((shape.system or "")[:_WINDOW_CHARS], 4), _SAME_SETUP),
        *(key_of(str(script), 5), _SAME_SCRIPT),
    )


def _previous_answer(turns: Sequence[Turn]) -> Turn | None:
    """The last answer, apart from the start of one that the client wrote at the end."""
    asked = False
    for turn in reversed(turns):
        if turn.role != "assistant":
            asked = True
        elif asked:
            return turn
    return None


def sizes_of(shape: Shape) -> list[float]:
    """The values of the dense features: the request's log sizes."""
    others = (
        shape.context_chars or len(shape.prompt),
        shape.turn or 1,
        shape.previous_answer_chars,
        shape.older_answer_chars,
        shape.previous_reply_chars,
        shape.tool_steps,
        shape.last_result_chars,
    )
    sizes = [_OTHER_SIZE * math.log1p(size) if size else 0.0 for size in others]
    return [_QUESTION_SIZE * math.log1p(len(shape.prompt)), *sizes]
