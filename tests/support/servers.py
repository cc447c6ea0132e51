"""Real Redis servers that a test can kill, and a proxy that drops replies."""

import asyncio
import socket
import subprocess
import time
from contextlib import closing, suppress

import redis


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return result


async def wait_until_async(condition):
    return await asyncio.to_thread(wait_until, condition)


class RedisServer:
    def __init__(self, directory, *flags, port=None):
        self.directory, self.flags, self.port = directory, flags, port or find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", retry=None, protocol=2)
        directory.mkdir(exist_ok=True)
        self.start()

    def start(self):
        durable = ["--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        command = ["redis-server", "--port", str(self.port), "--bind", "127.0.0.1", *durable, *self.flags]
        self.process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def read_info(self, field):
        with suppress(redis.ConnectionError):
            return self.client.info()[field]

    def _is_ready(self):
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False


def start_cluster(directory, public_ports=(None, None, None)):
    """Start one primary per entry of `public_ports`: the port that it announces to clients, such as a proxy's."""
    nodes, bus_ports = [], [find_free_port() for _ in public_ports]
    for index, public_port in enumerate(public_ports):
        port = find_free_port()
        settings = {"enabled": "yes", "port": bus_ports[index], "announce-ip": "127.0.0.1"}
        settings |= {"announce-port": public_port or port, "announce-bus-port": bus_ports[index]}
        flags = [argument for name, value in settings.items() for argument in (f"--cluster-{name}", str(value))]
        nodes.append(RedisServer(directory / f"node{index}", *flags, port=port))
        start, end = (16_384 * boundary // len(public_ports) for boundary in (index, index + 1))
        nodes[-1].client.execute_command("CLUSTER", "ADDSLOTSRANGE", start, end - 1)
        nodes[-1].client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
    for node in nodes[1:]:
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])
    wait_until(lambda: all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
    return nodes


class LossyProxy:
    """A TCP proxy to port `target` that closes the connection instead of relaying the reply to every `nth` EVALSHA.

    It also drops the replies to the next `to_lose` EVALSHA commands. `lost` counts the dropped replies.
    """

    def __init__(self, target, nth=None):
        self.lost = self.to_lose = self._script_count = 0
        self.target, self._nth, self._tasks = target, nth, set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    async def _handle_connection(self, from_client, to_client):
        self._tasks.add(task := asyncio.current_task())  # the loop holds only a weak reference
        task.add_done_callback(self._tasks.discard)
        with closing(to_client), suppress(OSError, asyncio.CancelledError):
            from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self.target)
            should_drop = False

            async def forward_commands():
                nonlocal should_drop
                with closing(to_redis), suppress(OSError):
                    while data := await from_client.read(1 << 20):
                        if b"EVALSHA" in data and not should_drop:
                            self._script_count += 1
                            should_drop = self.to_lose > 0 or bool(self._nth and self._script_count % self._nth == 0)
                            self.to_lose -= self.to_lose > 0
                        to_redis.write(data)

            forward_task = asyncio.create_task(forward_commands())
            try:
                while (data := await from_redis.read(1 << 20)) and not should_drop:
                    to_client.write(data)
                self.lost += should_drop
            finally:
                forward_task.cancel()
