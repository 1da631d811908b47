"""Serves an ONNX file or an engine with Triton: python examples/serve.py model.onnx

It runs as a script, in an environment of its own. See docs/serving.md.
"""

import sys

from serving.command import main

if __name__ == "__main__":
    sys.exit(main())
