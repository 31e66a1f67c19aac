"""Turning finished calls into traces, off the event loop, so that a slow or full disk never delays an answer."""

import queue
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from outlen.common.display import plural
from outlen.common.home import check_name
from outlen.common.times import parse_age
from outlen.errors import OutlenError, UsageError
from outlen.protocols.requests.routes import read_request
from outlen.protocols.requests.shape import Request, Turn
from outlen.proxy.call import Call
from outlen.proxy.http.intake import decode
from outlen.proxy.notices import Notices
from outlen.proxy.options import ServeOptions
from outlen.proxy.recording.conversations import CHAT_ID_HEADER, Conversations
from outlen.traces.exchange import make_trace
from outlen.traces.masking import mask_text, mask_trace
from outlen.traces.prune import prune
from outlen.traces.record import NOT_STORED, Trace
from outlen.traces.store import GENERAL, TraceWriter, check_target, default_file, domain_files, import_file

MAX_BACKLOG_BYTES = 256 * 2**20
FLUSH_S = 30
_WITHOUT_TEXT = Request((Turn("user", NOT_STORED),))
_CALL_BYTES = 4096  # what a waiting call holds beside its request, roughly
_INLINE_FILE = re.compile(r"data:[\w.+-]{1,64}/[\w.+-]{1,128}(?:;[\w=.+-]{1,64}){0,4};base64,[A-Za-z0-9+/_=-]+")


class Recorder:
    """Writes traces in a thread, and deletes old ones. Use as a context manager: leaving it writes what waits."""

    def __init__(self, options: ServeOptions, notices: Notices, client_of: Callable[[Call], str]) -> None:
        """Check the options, open the file, and tell the operator where traces go.

        `client_of` labels a call's client, so that two people who open with the same words have two conversations.
        """
        self._options, self._notices, self._client_of = options, notices, client_of
        domain = GENERAL if options.domain is None else check_name(options.domain, "domain")
        self._retain_s = None if options.retain is None else parse_age(options.retain)
        if self._retain_s == 0:
            raise UsageError("--retain 0 would delete every trace as it is written. Give an age such as 30d.")
        if options.record:
            check_target(options.record)
        self._writer = TraceWriter(options.record or default_file(domain))
        self.path = self._writer.path
        notices.note(f"Recording to {self.path}")
        # A domain's own file stands for the domain, whose other files may hold earlier recordings.
        self._pruned_domain = domain if self.path == default_file(domain).absolute() else None
        if options.retain is not None:
            where = f"the domain '{domain}'" if self._pruned_domain else "that file"
            notices.note(
                f"Recorded traces older than {options.retain} are deleted from {where}. "
                "Imported and replayed ones stay."
            )
        self._links: set[Path] = set()  # those that the log has named
        self._conversations = Conversations(lambda text: mask_text(_without_files(text), options.redact))
        self._waiting: queue.SimpleQueue[tuple[Call, bool] | None] = queue.SimpleQueue()  # the arguments of `add`
        # Each has one writer (the loop, then the thread), so neither needs a lock.
        self._bytes_in = self._bytes_out = 0
        self._offered = 0
        self.written = 0
        self.usable = 0  # of those written, the ones that a model can learn from
        self.lost = 0  # so far; the thread and the loop may race on it, so leaving settles it
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._write_all, name="outlen-recorder", daemon=True)

    def __enter__(self) -> "Recorder":
        self._thread.start()
        if self._retain_s is not None:
            self._prune(self._retain_s)
            threading.Thread(target=self._keep_pruning, args=(self._retain_s,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._waiting.put(None)
        self._thread.join(FLUSH_S)
        if not self._thread.is_alive():
            self._writer.close()
        self.lost = self._offered - self.written

    def add(self, call: Call, with_text: bool) -> None:
        """Queue a finished call. `with_text` is False for a client that the backend has not been seen to accept."""
        call.forget_text()
        self._offered += 1
        if self._bytes_in - self._bytes_out > MAX_BACKLOG_BYTES:
            self._lose(f"Writing to {self.path} cannot keep up", "Record to a faster disk.")
            return
        self._bytes_in += call.size + _CALL_BYTES
        call.reply = replace(call.reply, text="")
        self._waiting.put((call, with_text))

    def _write_all(self) -> None:
        while (pending := self._waiting.get()) is not None:
            try:
                self._write(*pending)
            except OSError as error:
                self._lose(f"Could not write to {self.path} ({error.strerror})", "Check its disk.")
            except Exception as error:  # its message could quote a prompt
                self._lose(f"Could not make a trace ({type(error).__name__})", "Please report this.")
            self._bytes_out += pending[0].size + _CALL_BYTES
            del pending  # a large request is not kept until the next one comes

    def _write(self, call: Call, with_text: bool) -> None:
        trace = self._trace(call, with_text)
        self._writer.write(trace)
        self.usable += trace.usable
        self.written += 1

    def _lose(self, why: str, fix: str) -> None:
        self.lost += 1
        self._notices.warn("lost", f"{why}, so a trace is lost. Requests are still served. {fix}")

    def _trace(self, call: Call, with_text: bool) -> Trace:
        body = decode(call) or {}
        request = read_request(call.protocol, body, call.servers) if with_text else _WITHOUT_TEXT
        group = self._conversations.group(
            request,
            client=self._client_of(call),
            chat_id=call.headers.get(CHAT_ID_HEADER),
            reply_id=call.stored_id,
            previous_reply_id=call.previous_response_id,
        )
        trace = make_trace(
            call.protocol,
            body,
            call.reply,
            request=request,
            held_ms=None if call.queued_s is None else call.queued_s * 1000,
            behind_ms=call.behind_s * 1000,
            time=call.arrival,
            origin="live",
            domain=self._options.domain,
            group=group,
            latency_ms=call.ended and (call.ended - call.arrived) * 1000,
            ttft_ms=call.first_output and (call.first_output - call.arrived) * 1000,
        )
        trace = msgspec.structs.replace(
            trace,
            prompt=_without_files(trace.prompt),
            system=trace.system and _without_files(trace.system),
            error=trace.error and safe_error(call, trace.error),
            **call.trace_fields,
        )
        return mask_trace(trace, self._options.redact)

    def _keep_pruning(self, age_s: float) -> None:
        while not self._stopping.wait(min(max(age_s / 10, 1), 3600)):
            self._prune(age_s)

    def _prune(self, age_s: float) -> None:
        files = [self.path]
        if domain := self._pruned_domain:
            # An imported trace keeps its origin, so one that another collector recorded says "live" too.
            with suppress(OSError):  # a file may go while the folder is listed
                files = [file for file in domain_files(domain) if file != import_file(domain)]
        for file in files:
            try:
                pruned = prune([file], age_s, live_only=True)
                if pruned.removed:
                    self._notices.note(f"Deleted {plural(pruned.removed, 'old trace')} from {file} (--retain).")
                if pruned.links and file not in self._links:
                    self._links.add(file)
                    self._notices.note(f"{file} is a link, so --retain deletes nothing from it.")
            except (OutlenError, OSError) as error:
                self._notices.warn("prune", f"Could not delete old traces, and will try again within the hour. {error}")


def safe_error(call: Call, error: str) -> str:
    """A backend's error message, without the credentials or the file that it may quote."""
    for secret in call.secrets:
        error = error.replace(secret, "[key]")
    return mask_text(_without_files(error), personal=True)


def _without_files(text: str) -> str:
    return _INLINE_FILE.sub("[file]", text)
