"""Moto's server as a mock of AWS, and Ray's real autoscaler with local nodes."""

import json
import logging
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import psutil
import yaml
from cluster.processes import ROOT, Command, create_isolated_environment, find_free_port
from cluster.write_interceptor import WriteInterceptor

from rayprh.engine.fork_server import launcher, server

REGION = "us-west-2"
_HEAD_NODE_ID = "f" * 51 + "00000"  # The ID that Ray's fake provider requires.
_PRELOADED_MODULES = (
    *("ray.data", "ray.train", "ray.tune", "torch._dynamo"),
    *("transformers.modeling_layers", "transformers.models.dinov2.modeling_dinov2", "open_clip"),
)


_CPU_AND_GPU_NODE = {
    "cpu": (1, {"CPU": 2, "rayprh_cpu": 2}),
    "gpu": (1, {"CPU": 1, "GPU": 1, "rayprh_gpu": 1}),
}


class MockAws:
    """`get_error(method, path)` returns the HTTP status and error code of a request that must fail."""

    ACCESS_DENIED, UNAVAILABLE = (
        ("403 Forbidden", "AccessDenied"),
        ("503 Service Unavailable", "ServiceUnavailable"),
    )

    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.reset()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.get_error = [], lambda method, path: None

    def _handle_request(self, request, start_response):
        self.requests.append(call := (request["REQUEST_METHOD"], request["PATH_INFO"]))
        if not (error := self.get_error(*call)):
            return self._moto(request, start_response)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start_response(error[0], [("Content-Type", "application/xml")])
        return [f"<Error><Code>{error[1]}</Code><Message>injected by the test</Message></Error>".encode()]

    def create_client(self, service):
        import boto3

        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
        return boto3.client(service, REGION, endpoint_url=self.url, **keys)

    def create_store(self):
        bucket = f"test-{secrets.token_hex(4)}"
        self.create_client("s3").create_bucket(
            Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": REGION}
        )
        return (
            f"s3://{bucket}/store?region={REGION}&scheme=http&endpoint_override=127.0.0.1:{self._server.port}"
        )

    def close(self):
        self._server.shutdown()


def write_cluster_file(directory, **provider_fields):
    """Write a copy of the repository's cluster.yaml with `provider_fields` set."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["provider"] |= provider_fields
    (path := directory / "cluster.yaml").write_text(yaml.safe_dump(config))
    return path


class AutoscaledCluster:
    """A head without CPUs, and nodes that start on demand.

    Args:
        aws: The `MockAws` that the nodes use.
        node_types: The maximum node count and the resources of each worker type.
        fork_workers: Fork workers from a process that has imported the libraries, unlike a real cluster.
    """

    def __init__(self, aws, node_types=_CPU_AND_GPU_NODE, fork_workers=True):
        self.directory = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # A socket path must be short.
        self.nodes_directory = self.directory / "nodes"
        self.nodes_directory.mkdir()
        self.interceptor, self.token = WriteInterceptor(), secrets.token_hex(32)
        port, self.dashboard_port = find_free_port(), find_free_port()
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{self.dashboard_port}"
        self.config_path = self.directory / "autoscaler.yaml"
        self.config_path.write_text(yaml.safe_dump(self._build_config(node_types)))
        environment = create_isolated_environment(self.directory / "home") | self.interceptor.variables
        environment |= {
            "AWS_ENDPOINT_URL": aws.url,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_TMPDIR": str(self.directory),
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": _HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_NODE_ID,
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo",
            "OMP_NUM_THREADS": "1",
        }
        self._fork_server = None
        if fork_workers:
            environment |= {
                "TEST_LAUNCHER": launcher.__file__,
                launcher.SOCKET_VARIABLE: str(self.directory / "fork_server"),
            }
            self._fork_server = self._start_fork_server(environment)
        arguments = ["ray", "start", "--head", "--block", "--num-cpus=0", f"--port={port}"]
        arguments += [
            f"--dashboard-port={self.dashboard_port}",
            f"--ray-client-server-port={find_free_port()}",
        ]
        arguments += [
            f"--dashboard-agent-listen-port={find_free_port()}",
            f"--autoscaling-config={self.config_path}",
        ]
        arguments += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=100000000"]
        self._head = Command(arguments, environment, self.directory)

    def _start_fork_server(self, environment):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(environment[launcher.SOCKET_VARIABLE])
            listener.listen()
            arguments = [sys.executable, "-P", server.__file__, listener.fileno(), *_PRELOADED_MODULES]
            return Command(
                arguments, environment, self.directory, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            )

    def _build_config(self, node_types):
        def build_node_type(max_workers, resources):
            resources = resources | {"object_store_memory": 100_000_000}
            return {"min_workers": 0, "max_workers": max_workers, "resources": resources, "node_config": {}}

        flags = dict.fromkeys(
            ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True
        )
        provider = {"type": "external", "module": "local_nodes.Provider", "gcs_address": self.address}
        return yaml.safe_load((ROOT / "cluster.yaml").read_text()) | {
            "provider": provider | flags | {"nodes_directory": str(self.nodes_directory)},
            "idle_timeout_minutes": 0.25,
            "file_mounts": {},
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": build_node_type(0, {"CPU": 0}),
                **{name: build_node_type(*node_type) for name, node_type in node_types.items()},
            },
        }

    def wait_for_head(self):
        self._head.wait_until(lambda: "Ray runtime started" in self._head.output, "the head node started")

    def _fetch_json(self, path):
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {self.token}"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def list_worker_nodes(self):
        nodes = self._fetch_json("/api/v0/nodes")["data"]["result"]["result"]
        return [node for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"]]

    def list_jobs(self):
        return [job for job in self._fetch_json("/api/jobs/") if job["submission_id"]]

    def close(self):
        self._head.close()
        if self._fork_server:
            self._fork_server.close()
        self.interceptor.close()
        shutil.rmtree(self.directory, ignore_errors=True)
