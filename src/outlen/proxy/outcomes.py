"""How each request ended for its client, in the words of the status page.

No cause quotes a request or a backend's message, since either may hold a prompt.
"""

from typing import NamedTuple

from outlen.proxy.call import Call
from outlen.proxy.http.relay import Refusal

GAVE_UP_S = 3.0  # a client that leaves the queue sooner has changed its mind, as an editor does at each keystroke
_REFUSALS = {
    "queue_full": "the queue was full, so outlen answered 429. Add a backend, or raise `--max-queue`.",
    "host_not_allowed": "outlen does not answer to the host name. Its log gives the `--allow-host` to add.",
    "backend_unreachable": "no backend answered.",
    "backend_timeout": "the backend sent nothing. Look in its log, or raise `--stall-timeout`.",
}


class Outcome(NamedTuple):
    """The end of a request, whether or not it got into the queue."""

    time: float  # seconds since the epoch
    failure: str | None  # a clause that says why it failed


def refusal_cause(refusal: Refusal) -> str:
    """Why outlen itself turned a request down."""
    other = f"outlen answered {refusal.status} with the code `{refusal.code}`, and told the client what to change."
    return _REFUSALS.get(refusal.code, other)


def failure_cause(call: Call) -> str | None:
    """Why a call that has ended, and that outlen did not refuse, got no answer. None if nothing went wrong."""
    if call.reply.status == "cancelled":
        waited_s = (call.sent or call.ended or call.arrived) - call.arrived
        if call.first_output is None and waited_s >= GAVE_UP_S and call.shape.kind != "completion":
            return "the client gave up after a wait in the queue. Raise its time-out, or add a backend."
        return None
    if call.reply.status == "ok":
        return None
    if call.http_status is None or call.http_status < 400:
        return "the answer broke off, or held an error."
    if call.http_status == 404:
        return "the backend answered 404, as it does for an LLM that it does not have."
    return f"the backend answered {call.http_status}."
