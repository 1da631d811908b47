"""Makes a third-party model call our ops, without editing it."""

from trt_plugins.capture.accelerated import accelerate
from trt_plugins.capture.rules import RULES, Rule

__all__ = ["RULES", "Rule", "accelerate"]
