"""A node provider for Ray's autoscaler: each node is local processes with a private temporary directory."""

import functools
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE


class Provider(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, node_config, tags, *arguments, **options):
        with self.lock:
            node_type = tags[TAG_RAY_USER_NODE_TYPE]
            directory = tempfile.mkdtemp(prefix=f"{node_type}-", dir=self.provider_config["nodes_directory"])
            os.environ.update(TEST_NODE_TYPE=node_type, RAYPRH_CACHE=directory, TMPDIR=directory)
            # Each node overwrites the job's code in its runtime environment directory.
            overrides = {"runtime_env_dir_name": f"{directory}/code"}
            if "TEST_LAUNCHER" in os.environ:
                overrides["setup_worker_path"] = str(Path(__file__).with_name("launch_worker.py"))
            with patch.object(parameter, "RayParams", functools.partial(parameter.RayParams, **overrides)):
                super()._create_node_with_resources_and_labels(node_config, tags, *arguments, **options)
