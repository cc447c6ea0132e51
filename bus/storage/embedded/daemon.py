"""Runs the embedded server and its periodic maintenance, and stops it after IDLE_S seconds without a user.

Usage: daemon.py USERS_LOCK IDLE_S MAINTENANCE_COMMAND_AS_JSON [SERVER_LOCK_FD COMMAND...]

Without COMMAND it adopts the running server. Its working directory is the server's, so it follows a rename.
Every command holds a shared lock on USERS_LOCK. The daemon stops the server only while it holds that lock
exclusively, so the server never stops during a command. It imports nothing from Fabula, to use little memory.
"""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
import time


def connect_to_server(users_descriptor: int, server: subprocess.Popen[bytes] | None) -> socket.socket | None:
    """Return a connection, or None if the server is not running. Wait for a `server` that this process started."""
    while True:
        connection = socket.socket(socket.AF_UNIX)
        if not connection.connect_ex("socket"):
            return connection
        connection.close()
        if server is None or server.poll() is not None:
            return None
        if not os.fstat(users_descriptor).st_nlink:
            server.terminate()
        time.sleep(0.02)


def wait_for_exit(connection: socket.socket, timeout_s: float | None) -> bool:
    """Return whether the server has exited. It sends nothing, so `connection` is readable only at end of file."""
    return bool(select.select([connection], [], [], timeout_s)[0])


def supervise_server(users_descriptor: int, idle_s: float, maintenance: list[str], connection: socket.socket) -> None:
    maintained_at = time.time()
    while not wait_for_exit(connection, min(1.0, idle_s / 2)):
        status = os.fstat(users_descriptor)
        is_idle = not status.st_nlink or time.time() - status.st_mtime >= idle_s
        if status.st_nlink and (is_idle or time.time() - maintained_at >= idle_s):
            subprocess.run(maintenance, check=False)
            maintained_at = time.time()
        if not is_idle or wait_for_exit(connection, 0):
            continue
        try:
            fcntl.flock(users_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.utime(users_descriptor)
        else:
            connection.sendall(b"SHUTDOWN FORCE\r\n")
            wait_for_exit(connection, None)


def fork_standby() -> bool:
    """Return True in the parent at once, and False in the child when the parent has exited or been killed."""
    read_end, write_end = os.pipe()
    if os.fork():
        os.close(read_end)
        return True
    os.close(write_end)
    os.read(read_end, 1)
    os.close(read_end)
    return False


def main(users_lock: str, idle_s: str, maintenance: str, server_lock: str = "", *command: str) -> None:
    users_descriptor, server = os.open(users_lock, os.O_RDONLY), None
    if command:
        server = subprocess.Popen(command, pass_fds=[int(server_lock)])
        os.close(int(server_lock))
    connection = connect_to_server(users_descriptor, server)
    while connection and not wait_for_exit(connection, 0):
        if fork_standby():
            supervise_server(users_descriptor, float(idle_s), json.loads(maintenance), connection)


if __name__ == "__main__":
    if os.fork() == 0:  # so that the command which started the daemon has no child to wait for
        main(*sys.argv[1:])
