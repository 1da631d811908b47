"""Whether RAFT's lookup stores its volume. `export` and `accelerate` both take this choice."""

from trt_plugins.errors import PluginError

POLICIES = ("auto", "volume", "on_demand")
#: The most values, over all levels and samples, that "auto" stores: 537 MB in float32.
SMALL_VOLUME = 2**27


def check(policy: str) -> None:
    """Raises a PluginError unless `policy` is one of POLICIES."""
    if policy not in POLICIES:
        raise PluginError(f"lookup is {policy!r}, expected one of {', '.join(POLICIES)}")
