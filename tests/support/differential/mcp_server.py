"""An MCP server on stdio with one stateful tool. It imports no SDK, since each build of a team starts one.

It writes its state to `state.log` and its process id to `server.pid`, in the working directory.
"""

import json
import os
import sys

SCHEMA = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}


def handle_request(method, parameters):
    if method == "initialize":
        information = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        return information | {"protocolVersion": parameters["protocolVersion"]}
    if method == "tools/list":
        return {"tools": [{"name": "append_note", "description": "Append a note.", "inputSchema": SCHEMA}]}
    with open("state.log", "a+") as file:  # noqa: PTH123
        print(parameters["arguments"]["task"], file=file)
        file.seek(0)
        return {"content": [{"type": "text", "text": file.read()}]}


if __name__ == "__main__":
    with open("server.pid", "a") as pid_file:  # noqa: PTH123
        print(os.getpid(), file=pid_file)
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = handle_request(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
