"""Which part of a prompt a backend has cached, judged without keeping any of its text."""

from bisect import bisect_right

from outlen.request.record import Request

Prefix = tuple[int, ...]
"""Hashes of ever longer beginnings of a prompt. Two prompts agree for as long as their hashes do."""


def _block_ends() -> list[int]:
    """Blocks grow with the prompt, so a few hundred hashes place any shared beginning to within 3%."""
    ends = [0]
    while ends[-1] < 2**31:
        ends.append(ends[-1] + max(128, ends[-1] // 32))
    return ends


_ENDS = _block_ends()


def prefix_of(request: Request) -> Prefix:
    """In the order that chat templates write a request. The hashes hold only within one process."""
    parts = [request.system, *(f"{tool.name}{tool.description}{tool.parameters}" for tool in request.tools)]
    for turn in request.turns:
        parts += [turn.text, *(call.name + call.arguments for call in turn.calls)]
    text, hashes, chained = "".join(parts), [], 0
    for block in range(1, bisect_right(_ENDS, len(text))):
        chained = hash((chained, text[_ENDS[block - 1] : _ENDS[block]]))
        hashes.append(chained)
    return tuple(hashes)
