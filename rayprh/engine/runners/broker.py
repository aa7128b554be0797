"""Named message queues between the driver and the processes of Ray Train."""

import asyncio
from collections import defaultdict
from typing import Any

import ray


class MessageBroker:
    """An asynchronous actor with any number of queues, each created on first use."""

    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[bytes]] = defaultdict(asyncio.Queue)

    async def put_message(self, queue_name: str, message: bytes) -> None:
        """Append `message` to a queue."""
        self._queues[queue_name].put_nowait(message)

    async def get_message(self, queue_name: str) -> bytes:
        """Wait for the first message of a queue, and remove it."""
        return await self._queues[queue_name].get()


def start_broker() -> Any:
    """Start a `MessageBroker` on the driver's node, which outlives every worker node."""
    label_selector = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, max_restarts=-1, label_selector=label_selector)(MessageBroker).remote()


class MessageQueue:
    """One queue of a `broker`. It can be sent to other processes of the same Ray job.

    Messages stay serialized in the broker, so that it imports none of their classes.
    """

    def __init__(self, broker: Any, name: str) -> None:
        self._broker, self._name = broker, name

    def put(self, message: Any) -> None:
        """Append `message`, without waiting. The messages of one process keep their order."""
        self._broker.put_message.remote(self._name, ray.cloudpickle.dumps(message))

    def get(self) -> Any:
        """Wait for the first message, and remove it."""
        return ray.cloudpickle.loads(ray.get(self._broker.get_message.remote(self._name)))
