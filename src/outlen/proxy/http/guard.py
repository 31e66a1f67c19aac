"""Where the proxy listens, which requests it lets in, and where they come from.

The proxy rewrites Host, so the backend can no longer refuse a web page whose name has been pointed at this machine
(DNS rebinding). The check is made here instead, by Ollama's rules. Origin is passed on as it came, for the backend.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from outlen.errors import UsageError

_AUTHORITY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]*))(?::(?P<port>[0-9]{1,5}))?")
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")  # nobody can register a name under these
_MOST_HOPS = 16

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@lru_cache(maxsize=16)  # every request has a Host header, and nearly always the same one
def _split(authority: str) -> tuple[str, int | None] | None:
    match = _AUTHORITY.fullmatch(authority.lower())
    if match is None:
        return None
    return (match["v6"] or match["name"]).removesuffix("."), int(match["port"]) if match["port"] else None


def parse_listen(listen: str) -> tuple[str, int]:
    """Read HOST:PORT, [IPv6]:PORT, or a port alone, which means loopback."""
    host, port = _split(f":{listen}" if listen.isdecimal() else listen) or ("", None)
    if port is None or port > 65535:
        raise UsageError(f"--listen takes HOST:PORT, such as 127.0.0.1:11435, not {listen!r}.")
    return host or "127.0.0.1", port


@dataclass(frozen=True)
class HostGuard:
    """The host names that the proxy answers to."""

    names: frozenset[str]
    suffixes: tuple[str, ...]

    def allows(self, header: str, own_address: str = "") -> bool:
        """Whether to serve a request with this Host header, which arrived at `own_address`."""
        parts = _split(header)
        if parts is None:
            return False
        host = parts[0]
        if host in self.names or host.endswith(self.suffixes) or host == own_address:
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        return address.is_private or address.is_loopback


def host_guard(listen_host: str, allow_hosts: Iterable[str] = ()) -> HostGuard:
    """Build the guard. `allow_hosts` holds the values of --allow-host: names, *.example.org, or * for any."""
    names = {"", "localhost", "127.0.0.1", socket.gethostname().lower(), listen_host}
    suffixes = list(_LOCAL_SUFFIXES)
    for value in (part.strip() for values in allow_hosts for part in values.split(",")):
        parts = _split(value.removeprefix("*."))
        if value == "*":
            suffixes.append("")
        elif parts is None or not parts[0]:
            raise UsageError(f"--allow-host takes a host name such as llm.example.org or *.example.org, not {value!r}.")
        elif value.startswith("*."):
            suffixes.append(f".{parts[0]}")
        else:
            names.add(parts[0])
    return HostGuard(frozenset(names), tuple(suffixes))


def refusal(header: str) -> str:
    """The message for a request whose Host header is not allowed."""
    parts = _split(header)
    name = parts[0][:253] if parts else "NAME"
    return f"This proxy does not answer to that host name. If clients use it, start outlen with --allow-host {name}"


def parse_network(text: str) -> Network | None:
    """Read an address, or a network such as 10.0.0.0/24. Anything else gives None."""
    try:
        return ipaddress.ip_network(text.removeprefix("::ffff:"), strict=False)
    except ValueError:
        return None


def is_within(address: str, networks: Iterable[Network]) -> bool:
    """Whether an address is in one of these networks."""
    parsed = parse_network(address)
    return parsed is not None and any(parsed.network_address in network for network in networks)


def parse_proxies(values: Iterable[str]) -> list[Network]:
    """Read the values of --trust-proxy."""
    networks = []
    for value in (part.strip() for each in values for part in each.split(",")):
        if (network := parse_network(value)) is None:
            raise UsageError("--trust-proxy takes an IP address such as 127.0.0.1, or a network such as 10.0.0.0/24.")
        networks.append(network)
    return networks


def client_address(peer: str, forwarded_for: Iterable[str], proxies: Sequence[Network]) -> str:
    """The address of the client behind the trusted `proxies`, from the values of X-Forwarded-For.

    Each proxy appends the address that called it, and the client may have written the rest. So the list is read from
    its end, and only as far as the first address that is not a trusted proxy's.
    """
    for hop in reversed(",".join(forwarded_for).split(",")[-_MOST_HOPS:]):
        if not is_within(peer, proxies):
            break
        host, _ = _split(hop.strip()) or (hop.strip(), None)  # some proxies add a port; bare IPv6 does not split
        if (caller := parse_network(host)) is None:
            break
        peer = str(caller.network_address)
    return peer
