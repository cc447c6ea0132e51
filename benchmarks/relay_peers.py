"""Runs the relay workload on another runtime, and prints one JSON line. Run `make peers` first.

Each is configured for maximum throughput: uvloop, no tracing, and for LangGraph a channel that stores only deltas.
"""

import asyncio
import multiprocessing
import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

import uvloop
from relay_workload import ROLES, Stopwatch, build_parser, build_text, count_bytes, print_result

os.environ["AUTOGEN_DISABLE_RUNTIME_TRACING"] = "true"


@dataclass
class Baton:
    number: int
    text: str


class AutoGenRelay:
    """The relay's agents on one AutoGen runtime. A topic's type is a role, and its source is an episode."""

    def __init__(self, runtime, turns):
        from autogen_core import TopicId

        self._topic_id_type = TopicId
        self.runtime, self.hop_count, self.finished_episodes = runtime, turns * len(ROLES), asyncio.Queue()

    async def register_agents(self, roles):
        from autogen_core import MessageContext, RoutedAgent, TypeSubscription, message_handler

        relay = self

        class Runner(RoutedAgent):
            def __init__(self):
                super().__init__("forwards the message to the next role")
                self.texts = []

            @message_handler
            async def receive(self, message: Baton, ctx: MessageContext) -> None:
                self.texts.append(message.text)
                await relay.publish_hop(self.publish_message, int(self.id.key), message.number + 1)

        for role in roles:
            await Runner.register(self.runtime, role, Runner)
            await self.runtime.add_subscription(TypeSubscription(topic_type=role, agent_type=role))

    async def publish_hop(self, publish, episode, number):
        if number == self.hop_count:
            self.finished_episodes.put_nowait(episode)
        else:
            await publish(
                Baton(number, build_text(episode, number)),
                self._topic_id_type(ROLES[number % len(ROLES)], str(episode)),
            )

    async def run(self, episodes):
        with Stopwatch() as stopwatch:
            for episode in range(episodes):
                await self.publish_hop(self.runtime.publish_message, episode, 0)
            finished = {await self.finished_episodes.get() for _ in range(episodes)}
        assert len(finished) == episodes
        await self.runtime.stop()
        return stopwatch.metrics


async def run_autogen_memory(episodes, turns):
    from autogen_core import SingleThreadedAgentRuntime

    relay = AutoGenRelay(SingleThreadedAgentRuntime(), turns)
    await relay.register_agents(ROLES)
    relay.runtime.start()
    return await relay.run(episodes)


async def _start_grpc_worker(address, turns, roles):
    from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime

    relay = AutoGenRelay(GrpcWorkerAgentRuntime(address), turns)
    await relay.runtime.start()
    await relay.register_agents(roles)
    return relay


async def _start_grpc_host(address):
    from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntimeHost

    (host := GrpcWorkerAgentRuntimeHost(address)).start()
    await asyncio.sleep(0.5)
    return host


def _run_service(start, arguments, started):
    async def serve_forever():
        _service = await start(*arguments)
        started.set()
        await asyncio.Event().wait()

    uvloop.run(serve_forever())


async def run_autogen_grpc(episodes, turns):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, spawn_context = f"127.0.0.1:{probe.getsockname()[1]}", multiprocessing.get_context("spawn")
    for start, arguments in ((_start_grpc_host, [address]), (_start_grpc_worker, [address, turns, ROLES[0::2]])):
        spawn_context.Process(
            target=_run_service, args=(start, arguments, started := spawn_context.Event()), daemon=True
        ).start()
        assert started.wait(60)
    return await (await _start_grpc_worker(address, turns, ROLES[1::2])).run(episodes)


async def run_langgraph_sqlite(episodes, turns):
    from langgraph.channels import DeltaChannel
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import END, StateGraph

    hop_count = turns * len(ROLES)

    def concatenate_texts(texts, additions):
        return [*texts, *(text for addition in additions for text in addition)]

    class State(TypedDict):
        episode: int
        number: int
        texts: Annotated[list, DeltaChannel(concatenate_texts, snapshot_frequency=2 * hop_count)]

    async def run_hop(state):
        return {"number": state["number"] + 1, "texts": [build_text(state["episode"], state["number"])]}

    async def choose_next_node(state):
        return ROLES[0] if state["number"] < hop_count else END

    builder = StateGraph(State).add_sequence([(role, run_hop) for role in ROLES]).set_entry_point(ROLES[0])
    builder.add_conditional_edges(ROLES[-1], choose_next_node)
    with tempfile.TemporaryDirectory() as directory:
        async with AsyncSqliteSaver.from_conn_string(str(Path(directory, "checkpoints"))) as saver:
            graph = builder.compile(saver)

            def run_episode(episode):
                settings = {"configurable": {"thread_id": str(episode)}, "recursion_limit": 2 * hop_count}
                return graph.ainvoke(State(episode=episode, number=0, texts=[]), settings)

            with Stopwatch() as stopwatch:
                final_states = await asyncio.gather(*map(run_episode, range(episodes)))
        assert {len(state["texts"]) for state in final_states} == {hop_count}
        return stopwatch.metrics | {"bytes_per_episode": count_bytes(directory) // episodes}


async def run_redis_baseline(episodes, turns):
    """Measure bare durable appends: one XADD per hop, and one round trip per turn of all episodes."""
    import hiredis
    import msgspec
    from mocks import RedisServer
    from redis.asyncio import UnixDomainSocketConnection

    with tempfile.TemporaryDirectory() as directory:
        server = RedisServer(Path(directory), "--unixsocket", f"{directory}/socket")
        await (connection := UnixDomainSocketConnection(path=f"{directory}/socket")).connect()
        with Stopwatch() as stopwatch:
            for turn in range(turns):
                turn_hops = [
                    (episode, turn * len(ROLES) + step) for episode in range(episodes) for step in range(len(ROLES))
                ]
                entries = (
                    (str(episode), msgspec.json.encode(Baton(hop, build_text(episode, hop))))
                    for episode, hop in turn_hops
                )
                packed = b"".join(
                    hiredis.pack_command(("XADD", key, "*", "baton", payload)) for key, payload in entries
                )
                await connection.send_packed_command([packed])
                for _ in turn_hops:
                    await connection.read_response()
        await connection.disconnect()
        server.kill()
        return stopwatch.metrics | {"bytes_per_episode": count_bytes(directory) // episodes}


PEERS = {
    "autogen-memory": run_autogen_memory,
    "autogen-grpc": run_autogen_grpc,
    "langgraph-sqlite": run_langgraph_sqlite,
    "floor": run_redis_baseline,
}

if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("peer", choices=PEERS)
    args = parser.parse_args()
    print_result(args.peer, args, uvloop.run(PEERS[args.peer](args.episodes, args.turns)))
