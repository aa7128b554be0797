"""Imported by every process under test: call the test's `WriteInterceptor` before each partition commit."""

import json
import os

_original_replace = os.replace


def _intercept_replace(source, target, **options):
    if str(target).endswith(".receipt"):
        import socket

        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ["TEST_INTERCEPTOR"])
            variables = map(os.environ.get, ("RAY_RAYLET_PID", "TEST_NODE_TYPE", "CUDA_VISIBLE_DEVICES"))
            connection.sendall(json.dumps([str(target), os.getpid(), *variables]).encode() + b"\n")
            if error_number := int(connection.recv(16)):
                raise OSError(error_number, os.strerror(error_number))
    return _original_replace(source, target, **options)


if "TEST_INTERCEPTOR" in os.environ:
    os.replace = _intercept_replace
