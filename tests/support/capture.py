import collections
import gc
import threading
from unittest import mock

import torch

from trt_plugins.capture.trials import THREAD_NAME
from trt_plugins.ops import _eager


def forget_earlier_models():
    """An accelerated model keeps its stand-ins in place until it is collected."""
    torch.compiler.reset()
    gc.collect()


def ops_run_by(model, *inputs, **keywords):
    """How often one call of the model runs each of our ops, not counting capture's trials."""
    counts, run = collections.Counter(), _eager.run

    def counted(op, *rest, **options):
        if not threading.current_thread().name.startswith(THREAD_NAME):
            counts[op] += 1
        return run(op, *rest, **options)

    with mock.patch.object(_eager, "run", counted):
        model(*inputs, **keywords)
    return dict(counts)
