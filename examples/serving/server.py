"""Runs the `tritonserver` program that the nvidia-pytriton wheel holds.

The wheel's own Python interface is not used: it can only fail a whole batch, never one request.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import secrets
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

from trt_plugins import PluginError

#: In the order of their ports.
SERVICES = ("http", "grpc", "metrics")
# These change the server or reach into its machine, so they get a password that nobody is told.
_CLOSED_ENDPOINTS = "shared-memory,model-repository,trace,logging"
_PR_SET_PDEATHSIG = 1


def check_ports(host: str, first_port: int) -> None:
    for port in range(first_port, first_port + len(SERVICES)):
        try:
            socket.create_server((host, port)).close()
        except OSError as error:
            raise PluginError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def run(repository: Path, backends: Path, host: str, first_port: int, when_ready: str) -> int:
    """Serves until SIGINT or SIGTERM, and gives the exit status. `backends` is a folder to make."""
    wheel = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    triton = wheel / "pytriton/tritonserver"
    _link_python_backend(triton, backends / "python")
    closed = f"{_CLOSED_ENDPOINTS}:password={secrets.token_hex()}"
    command = [
        str(triton / "bin/tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        "--disable-auto-complete-config",
        f"--http-restricted-api={closed}",
        f"--grpc-restricted-protocol={closed}",
    ]
    for port, service in enumerate(SERVICES, first_port):
        command += [f"--{service}-address={host}", f"--{service}-port={port}"]
    with subprocess.Popen(
        command,
        env=_environment(wheel),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        # Triton also stops if this process is killed.
        preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
    ) as server:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: server.terminate())
        assert server.stdout
        if _has_started(server, (host, first_port + SERVICES.index("metrics"))):
            print(when_ready, flush=True)
        sys.stderr.writelines(server.stdout)
    return 0 if server.returncode in (0, -signal.SIGINT, -signal.SIGTERM) else 1


def _link_python_backend(triton: Path, folder: Path) -> None:
    """The back end starts a stub program, of which the wheel has one for each Python version."""
    version = sysconfig.get_python_version()
    stub = triton / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        raise PluginError(f"nvidia-pytriton has no back end for Python {version}")
    folder.mkdir(parents=True)
    files = {path.name: path for path in [*(triton / "backends/python").iterdir(), stub]}
    for name, path in files.items():
        (folder / name).symlink_to(path)


def _environment(wheel: Path) -> dict[str, str]:
    """Makes the stub run this Python, in this virtual environment."""
    first: dict[str, Sequence[object]] = {
        "PATH": [Path(sys.executable).parent],
        "LD_LIBRARY_PATH": [sysconfig.get_config_var("LIBDIR"), wheel / "nvidia_pytriton.libs"],
    }
    return os.environ | {
        name: os.pathsep.join(str(entry) for entry in [*entries, os.environ.get(name)] if entry)
        for name, entries in first.items()
    }


def _has_started(server: "subprocess.Popen[str]", metrics: tuple[str, int]) -> bool:
    """Waits for the start. Its log is long, and is shown only if it fails."""
    log = []
    for line in server.stdout or ():
        log.append(line)
        # Triton says so a moment before that port, its last, is open.
        while "Started Metrics Service" in line and server.poll() is None:
            with contextlib.suppress(ConnectionError), socket.create_connection(metrics):
                return True
            time.sleep(0.01)
    sys.stderr.writelines(log)
    return False
