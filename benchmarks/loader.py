"""The feature loader against a local S3 server with 90 MB/s per connection and 15 ms per request."""

import contextlib
import email.utils
import http.server
import multiprocessing
import os
import re
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.harness import Row, require_valid
from rayprh.config.environment import WindowSpec
from rayprh.data import feature_loader
from rayprh.data.episodes import Dataset, Episode, write_shard
from rayprh.store import Store

BYTES_PER_SECOND, LATENCY_SECONDS = 90e6, 0.015
SHARD_COUNT, FRAME_COUNT, FEATURE_SHAPE = 32, 250, (196, 384)  # One shuffle group of DINOv2-S features.
SHARDS = [f"train-{index:05d}" for index in range(SHARD_COUNT)]
KEY, BLOCK_BYTES = "0" * 24, 1 << 20


class ThrottledHandler(http.server.SimpleHTTPRequestHandler):
    """Serves HeadObject and ranged GetObject from a directory, in which each subdirectory is a bucket."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments: object) -> None:
        """Log nothing."""

    def do_GET(self) -> None:
        """Send the requested range at `BYTES_PER_SECOND`, after `LATENCY_SECONDS`."""
        time.sleep(LATENCY_SECONDS)
        path = Path(self.translate_path(urllib.parse.urlsplit(self.path).path))
        if not path.is_file():
            return self.send_error(404)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(byte_range[1]), int(byte_range[2]) + 1) if byte_range else (0, path.stat().st_size)
        self.send_response(206 if byte_range else 200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("Last-Modified", email.utils.formatdate(usegmt=True))
        self.end_headers()
        start_time = time.perf_counter()
        with path.open("rb") as file:
            for offset in range(start, end, BLOCK_BYTES) if self.command == "GET" else ():
                block_end = min(end, offset + BLOCK_BYTES)
                time.sleep(
                    max(0.0, start_time + (block_end - start) / BYTES_PER_SECOND - time.perf_counter())
                )
                self.connection.sendfile(file, offset, block_end - offset)

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_directory(directory: Path) -> Iterator[int]:
    """Serve `directory` on the loopback interface from a child process, and yield the port."""
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *arguments: ThrottledHandler(*arguments, directory=directory)
    )
    server.socket.listen(64)
    with server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield server.server_port
        finally:
            process.kill()
            process.join()


def write_shards(store: Store) -> None:
    """Write `SHARDS` as a dataset and as features. Each shard's features equal its index."""
    steps = np.zeros((FRAME_COUNT, 2))
    for index, shard in enumerate(SHARDS):
        write_shard(
            store.get_artifact("collect", KEY),
            shard,
            index,
            [Episode([b""] * FRAME_COUNT, steps, steps, None)],
            1,
        )
        features = feature_loader.serialize_features(
            [torch.full((FRAME_COUNT, *FEATURE_SHAPE), index).half()]
        )
        store.get_artifact("encode", KEY).write(shard, {feature_loader.FEATURES_FILE: features})


def measure_loader(local_store: Store, port: int, thread_count: int, shard_count: int) -> Row:
    """Load `shard_count` shards into an empty node cache: download, checksum, write and memory-map."""
    store = Store(
        f"s3://key:secret@bucket/store?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
    )
    dataset = Dataset(store.get_artifact("collect", KEY), SHARDS)
    dataset.infos = Dataset(
        local_store.get_artifact("collect", KEY), SHARDS
    ).infos  # The server is read-only.
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, RAYPRH_CACHE=cache_directory, AWS_EC2_METADATA_DISABLED="true"),
        mock.patch.object(feature_loader, "LOAD_THREADS", thread_count),
    ):
        windows, artifact = WindowSpec(history=1, frameskip=1), store.get_artifact("encode", KEY)
        loader = feature_loader.ShardFeatureLoader(
            dataset, artifact, SHARDS, mock.Mock(), windows, torch.device("cpu")
        )
        psutil.cpu_percent()  # Starts the interval of the next call.
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        shards = loader.load_shards(SHARDS[:shard_count])
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        cpu_percent = psutil.cpu_percent()
        require_valid(
            [shard.features[-1, -1, -1] for shard in shards] == list(range(shard_count)), "wrong features"
        )
    megabytes = sum(shard.features.nbytes for shard in shards) / 1e6
    return {
        "case": f"{thread_count} concurrent downloads",
        "megabytes_per_second": megabytes / seconds,
        "megabytes_per_cpu_second": megabytes / cpu_seconds,
        "machine_cpu_percent": cpu_percent,
    }


def run() -> Iterator[Row]:
    """Measure one download at a time, and then the loader's default concurrency."""
    with tempfile.TemporaryDirectory() as directory, serve_directory(Path(directory)) as port:
        write_shards(local_store := Store(Path(directory) / "bucket" / "store"))
        yield measure_loader(local_store, port, 1, 4)
        yield measure_loader(local_store, port, feature_loader.LOAD_THREADS, SHARD_COUNT)
