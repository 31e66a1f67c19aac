"""The import path of the first release. Use `outlen.follow`."""

from outlen.inference.following import Follower, follow

__all__ = ["Follower", "follow"]
