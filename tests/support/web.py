"""Runs `fabula serve` in a subprocess, and sends HTTP requests to it."""

import json
import signal
import urllib.error
import urllib.request
from contextlib import contextmanager

from support.commands import start_cli


class Web:
    def __init__(self, *options):
        self._options, self.port = options, 0
        self.start()

    def start(self):
        self.process = start_cli("serve", "--port", self.port, "--json", *self._options)
        self.served = json.loads(self.process.stdout.readline() or self.process.stderr.read())
        self.url, self.token, self.link = (self.served[name] for name in ("url", "token", "link"))
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.communicate(timeout=30)[1]

    def request(self, method, path, body=None, token=None, **headers):
        """Return the response's status code and body text."""
        with self._open_response(method, path, body, token, headers) as response:
            return response.status, response.read().decode()

    def call(self, method, path, body=None, token=None):
        status, text = self.request(method, path, body, token)
        assert status == 200, text
        return json.loads(text)

    def stream(self, path, until, token=None, after=""):
        """Return (position, event) pairs, up to and including the first event for which `until` is true."""
        events, position = [], None
        with self._open_response("GET", path, None, token, {"Last-Event-ID": after}) as response:
            for line in response:
                name, _, value = line.decode().rstrip("\n").partition(": ")
                position = int(value) if name == "id" else position
                if name == "data":
                    events.append((position, json.loads(value)))
                    position = None
                    if until(events[-1][1]):
                        return events
        raise AssertionError(f"the stream ended after {events[-3:]}")

    @contextmanager
    def _open_response(self, method, path, body, token, headers):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {self.token if token is None else token}"} | headers
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.url + path, data, headers, method=method), timeout=60
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            yield response


def match_reply(turn):
    return lambda event: event["kind"] == "reply" and event["turn"] == turn
