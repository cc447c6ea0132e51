"""Blocks the network access of one task, so that a replay cannot repeat a call that the log did not record.

The first block wraps the functions in `_GUARDED_FUNCTIONS` for the life of the process. A wrapper only reads a context
variable, so it has no effect outside a block. An audit hook would not suffice: uvloop raises no audit events, and
neither does a write to an open connection.

This detects mistakes, and is not a sandbox. It does not cover subprocesses, `threading.Thread`, sockets that C code
opens, or a direct write to an open uvloop transport.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

type _AddressGetter = Callable[..., Any]  # takes a function's arguments; returns (host, port) if it uses the network

_STORAGE_PACKAGE = "fabula.bus.storage."
_blocked_addresses: ContextVar[list[str] | None] = ContextVar("blocked_addresses", default=None)
_wrapped_functions: set[tuple[object, str]] = set()
_install_lock = threading.Lock()


class NetworkAccessError(Exception):
    """Code tried to reach an address inside `block_network`. The message is that address."""


class _Aborted(BaseException):
    """Aborts a blocked call. It is not an Exception, because SDKs and actors would retry one."""


@contextmanager
def block_network() -> Iterator[None]:
    """Abort network calls in this task, and in the tasks and executor jobs that it starts.

    Raise NetworkAccessError on exit if there was such a call, even if the caller caught its exception. Unix sockets and
    Fabula's own Redis connections are exempt.
    """
    _install_wrappers()
    addresses: list[str] = []
    try:
        with _blocked_addresses.set(addresses):
            yield
    except _Aborted, Exception, BaseExceptionGroup:
        if not addresses:
            raise
    if addresses:
        raise NetworkAccessError(addresses[0])


def allow_network() -> AbstractContextManager[object]:
    """Return a context manager that exempts its block from an enclosing `block_network`."""
    return _blocked_addresses.set(None)


def _get_peer_address(sock: Any, *_: Any, **__: Any) -> Any:
    try:
        return sock.getpeername()
    except OSError:  # not connected
        return None


def _get_host_and_port(host: Any = None, port: Any = None, *_: Any, **__: Any) -> Any:
    return host and (host, port)


def _get_request_address(_client: Any, request: Any, *_: Any, **__: Any) -> Any:
    return request.url.host, request.url.port


# By module, class and function name. An HTTP client is stopped before it takes a connection from its pool.
_GUARDED_FUNCTIONS: dict[tuple[str, str, tuple[str, ...]], _AddressGetter] = {
    ("socket", "", ("getaddrinfo",)): _get_host_and_port,
    ("socket", "socket", ("connect", "connect_ex", "sendto")): lambda *args: args[-1],
    ("socket", "socket", ("send", "sendall", "sendmsg")): _get_peer_address,
    ("ssl", "SSLSocket", ("send", "write")): _get_peer_address,
    ("asyncio", "StreamWriter", ("write", "writelines")): lambda writer, *_, **__: writer.get_extra_info("peername"),
    ("uvloop", "Loop", ("getaddrinfo", "create_connection")): lambda _loop, *args, **kwargs: _get_host_and_port(
        *(arg for arg in args if not callable(arg)), **kwargs
    ),
    ("uvloop", "Loop", ("sock_connect",)): lambda _loop, sock, address: address,
    ("uvloop", "Loop", ("sock_sendall",)): lambda _loop, sock, data: _get_peer_address(sock),
    ("aiohttp", "BaseConnector", ("connect",)): _get_request_address,
    ("httpx", "HTTPTransport", ("handle_request",)): _get_request_address,
    ("httpx", "AsyncHTTPTransport", ("handle_async_request",)): _get_request_address,
    ("httpx2", "HTTPTransport", ("handle_request",)): _get_request_address,
    ("httpx2", "AsyncHTTPTransport", ("handle_async_request",)): _get_request_address,
}


def _install_wrappers() -> None:
    """Wrap the functions of loaded modules. Another module has no open connection, so the socket wrappers stop it."""
    with _install_lock:
        _wrap_once(ThreadPoolExecutor, "submit", _wrap_submit)
        for (module_name, class_name, function_names), get_address in _GUARDED_FUNCTIONS.items():
            module = sys.modules.get(module_name)
            owner = getattr(module, class_name, None) if class_name else module
            for name in function_names:
                _wrap_once(owner, name, partial(_wrap_network_function, get_address))


def _wrap_once(owner: object, name: str, wrap: Callable[[Any], Any]) -> None:
    if (owner, name) not in _wrapped_functions and hasattr(owner, name):
        setattr(owner, name, wrap(getattr(owner, name)))
        _wrapped_functions.add((owner, name))


def _wrap_network_function(get_address: _AddressGetter, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_unless_blocked(*args: Any, **kwargs: Any) -> Any:
        if (addresses := _blocked_addresses.get()) is not None:
            address = get_address(*args, **kwargs)
            if isinstance(address, tuple) and not _is_called_by_storage():
                host = address[0].decode() if isinstance(address[0], bytes) else address[0]
                addresses.append(f"{host}:{address[1]}" if address[1] else str(host))
                raise _Aborted(f"network access to {addresses[-1]} is blocked during replay")
        return function(*args, **kwargs)

    is_async = inspect.iscoroutinefunction(function)
    return inspect.markcoroutinefunction(call_unless_blocked) if is_async else call_unless_blocked


def _wrap_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a block to the jobs that it submits, because `run_in_executor` does not copy context variables."""

    @wraps(submit)
    def submit_with_block(executor: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (addresses := _blocked_addresses.get()) is None or _is_called_by_storage():
            return submit(executor, job, *args, **kwargs)

        def run_blocked() -> Any:
            with _blocked_addresses.set(addresses):
                return job(*args, **kwargs)

        with allow_network():  # a new worker thread may inherit this context, and later runs other tasks' jobs
            return submit(executor, run_blocked)

    return submit_with_block


def _is_called_by_storage() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith(_STORAGE_PACKAGE) for frame, _ in frames)
