"""Who sent a request, and what the operator has said of them."""

import hashlib
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from outlen.common.home import home, private_dir
from outlen.common.locks import flocked
from outlen.errors import UsageError
from outlen.proxy.call import Call
from outlen.proxy.http.access import api_key, is_loopback
from outlen.proxy.http.guard import Network, is_within, parse_network
from outlen.proxy.http.relay import Refusal
from outlen.proxy.notices import Notices
from outlen.scheduling.chains import Role
from outlen.scheduling.policy import Priority

PRIORITY_HEADER = "X-Outlen-Priority"
SECRET_FILE = "client-secret"
_USER_HEADERS = ("X-OpenWebUI-User-Id", "X-OpenWebUI-User-Email")
_QUOTED_USER_HEADER = "X-OpenWebUI-User-Name"
_LABEL = re.compile(r"(local|(key|address)-[0-9a-f]{8})(/user-[0-9a-f]{8})?|user-[0-9a-f]{8}")
_LOCAL = "local"
_ANYONE = "*"


@dataclass(frozen=True)
class Client:
    """The sender of a request."""

    label: str
    priority: Priority
    name: str | None = None  # from the configuration file
    role: Role | None = None  # None leaves it to what the client does


@dataclass(frozen=True)
class Selector:
    """One way to recognise a client."""

    kind: str  # key, user, address or label
    value: str | Network = field(repr=False)


@dataclass(frozen=True)
class Rule:
    """What the operator says of the clients that a selector matches. None leaves it to a wider rule."""

    selector: Selector
    name: str | None = None
    priority: Priority | None = None
    role: Role | None = None
    allow_high: bool | None = None


def parse_selector(kind: str, value: str) -> Selector:
    """Check a key, user, address or label. The `ValueError` never quotes the value, which may be a key."""
    value = value.strip()
    if kind == "key":
        if key := api_key({"X-Api-Key": re.sub(r"(?i)^(bearer|basic) +", "", value)}):
            return Selector(kind, key)
        raise ValueError("key must be an API key. Placeholders such as ollama count as none.")
    if kind == "user":
        if value:
            return Selector(kind, _plain_user(value))
        raise ValueError("user must be a user's name, e-mail address or id.")
    if kind == "address":
        if network := parse_network(value):
            return Selector(kind, network)
        raise ValueError("address must be an IP address such as 10.0.0.5, or a network such as 10.0.0.0/24.")
    if value == _ANYONE or _LABEL.fullmatch(value):
        return Selector("label", value)
    raise ValueError("label must be one from `outlen waits`, such as key-1a2b3c4d, or * for all.")


def _plain_user(name: str) -> str:
    """An e-mail address means the same in any case, and Open WebUI sends it in lower case."""
    return name.lower() if "@" in name else name


class Clients:
    """Labels clients, and applies the operator's rules to them.

    Labels are keyed hashes, so without this home's secret nobody can even test a guess at a key, name or address.
    """

    def __init__(self, secret: bytes, priorities: Sequence[str] = (), allow_high: Sequence[str] = ()) -> None:
        """`priorities` and `allow_high` hold the values of --priority and --allow-high."""
        self._secret = hashlib.blake2b(secret).digest()
        self._flags = [_priority_rule(value) for value in reversed(priorities)]  # the last one given wins
        self._flags += [Rule(_flag_selector(value, "--allow-high"), allow_high=True) for value in allow_high]
        self.problem: str | None = None  # why the configuration file, as it now stands, is not all in use
        self.use([])

    def use(self, rules: Sequence[Rule]) -> None:
        """Replace the rules of the configuration file. Any thread may call this."""
        by_label: dict[str, list[Rule]] = {}
        by_network: list[tuple[Network, Rule]] = []
        for rule in (*self._flags, *rules):
            kind, value = rule.selector.kind, rule.selector.value
            if kind == "label" and value == _ANYONE:
                by_label.setdefault(_ANYONE, []).append(replace(rule, name=None))  # they stay apart on the page
            elif isinstance(value, str):
                by_label.setdefault(value if kind == "label" else self._hash(kind, value), []).append(rule)
            elif value.num_addresses == 1:
                by_label.setdefault(self._address(str(value.network_address)), []).append(rule)
            else:
                by_network.append((value, rule))
        self._rules = by_label, sorted(by_network, key=lambda pair: pair[0].num_addresses)

    def label(self, call: Call) -> str:
        """The label of a call's client."""
        return self._labels(call.headers, call.user, call.peer)[0]

    def identify(self, headers: Mapping[str, str], user: str | None, peer: str | None) -> Client:
        """Find who sent a request. Each setting comes from the narrowest rule that gives it."""
        labels = self._labels(headers, user, peer)
        by_label, by_network = self._rules
        rules = [rule for label in labels for rule in by_label.get(label, ())]
        rules += [rule for network, rule in by_network if is_within(peer or "", [network])]
        rules += by_label.get(_ANYONE, ())
        priority = next((rule.priority for rule in rules if rule.priority is not None), Priority.normal)
        if claim := headers.get(PRIORITY_HEADER, "").strip().lower():
            if claim not in Priority.__members__:
                raise Refusal(400, "bad_priority", f"{PRIORITY_HEADER} must be high, normal or low.")
            may_raise = next((rule.allow_high for rule in rules if rule.allow_high is not None), False)
            if may_raise or Priority[claim] > priority:  # a greater value is a lower priority
                priority = Priority[claim]
        role = next((rule.role for rule in rules if rule.role is not None), None)
        return Client(labels[0], priority, _name(labels[0], rules), role)

    def _labels(self, headers: Mapping[str, str], user: str | None, peer: str | None) -> list[str]:
        """A client's own label, and then those of its user, its key and its address.

        A client is a key, or without one an address. Each user that it names counts apart.
        """
        names = (*map(headers.get, _USER_HEADERS), unquote(headers.get(_QUOTED_USER_HEADER, "")), user)
        spellings = dict.fromkeys(each for name in names if name for each in (name, _plain_user(name)))
        users = [self._hash("user", name) for name in spellings]
        sources = [self._address(peer or "")]
        if key := api_key(headers):
            sources.insert(0, self._hash("key", key))
        if not users:
            return sources
        return [f"{sources[0]}/{users[0]}", *users, *sources]

    def _address(self, peer: str) -> str:
        return _LOCAL if not peer or is_loopback(peer) else self._hash("address", peer.removeprefix("::ffff:"))

    def _hash(self, kind: str, value: str) -> str:
        digest = hashlib.blake2b(value.encode("utf-8", "replace"), key=self._secret, digest_size=4)
        return f"{kind}-{digest.hexdigest()}"


def _name(label: str, rules: Sequence[Rule]) -> str | None:
    """The name from the narrowest rule that has one. The users of a named front end keep their own labels after it."""
    rule = next((rule for rule in rules if rule.name), None)
    if rule is None:
        return None
    user = label.partition("/")[2]
    kind, value = rule.selector.kind, rule.selector.value
    names_the_user = kind == "user" or (kind == "label" and "user-" in str(value))
    return rule.name if names_the_user or not user else f"{rule.name}/{user}"


def _priority_rule(value: str) -> Rule:
    client, _, level = value.rpartition("=")
    if level not in Priority.__members__:
        raise UsageError("--priority takes CLIENT=high, CLIENT=normal or CLIENT=low, as in user:nightly=low.")
    return Rule(_flag_selector(client, "--priority"), priority=Priority[level])


def _flag_selector(client: str, flag: str) -> Selector:
    kind, _, value = client.partition(":")
    try:
        if kind in ("key", "user", "address"):
            return parse_selector(kind, value)
        return parse_selector("label", client)
    except ValueError as error:
        raise UsageError(f"{flag} takes a client as key:KEY, user:NAME, address:IP or a label. The {error}") from None


def load_secret(notices: Notices) -> bytes:
    """Read or make the key of the labels. It is kept in the home folder, so that they outlast a restart."""
    path = home() / SECRET_FILE
    try:
        private_dir(path.parent)
        with flocked(path, lambda path: os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)):
            if not (path.exists() and path.read_bytes()):
                path.write_text(secrets.token_hex(32))
            return path.read_bytes()
    except OSError as error:
        cause = f"Cannot keep {path} ({error.strerror}), so clients' labels change at each start."
        notices.warn("secret", f"{cause} Set $OUTLEN_HOME to a folder that outlen can write to.")
        return secrets.token_bytes(32)
