"""A model for the mock provider whose answer is a hash of the request, so that any difference in a prompt shows."""

import hashlib
import json
import random
import re

from support.provider import Page

FORCE_PREFIX, RESAMPLE = "force:", "resample"  # values of a request's `user` field, which only the oracle sets
USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}


def build_ledger(speaker, instruction, *, is_satisfied=False):
    answers = {"is_request_satisfied": is_satisfied, "is_in_loop": False, "is_progress_being_made": True}
    answers |= {"next_speaker": speaker, "instruction_or_question": instruction}
    return json.dumps({name: {"reason": "", "answer": answer} for name, answer in answers.items()})


class ScriptedModel:
    """A request in `resampled_digests` gets a second answer."""

    def __init__(self):
        self.resampled_digests = set()

    def __call__(self, request):
        body, directive = request.body, request.body.get("user", "")
        if directive.startswith(FORCE_PREFIX):
            return _encode_response(body, {"content": directive.removeprefix(FORCE_PREFIX)})
        digest = _compute_digest(body)
        if directive == RESAMPLE:
            self.resampled_digests.add(digest)
        return _encode_response(
            body, _build_message(request, random.Random(f"{digest in self.resampled_digests}{digest}"))
        )


def _compute_digest(body):
    messages = [
        (message["role"], message.get("content") or "", [call["function"] for call in message.get("tool_calls", ())])
        for message in body["messages"]
    ]
    fields = [body["model"], body.get("temperature"), messages, _list_tool_names(body)]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _list_tool_names(body):
    return [tool["function"]["name"] for tool in body.get("tools", ())]


def _build_message(request, rng):
    messages, prompt, word = request.messages, request.prompt, f"{rng.getrandbits(32):08x}"
    answer_count = sum(message["role"] == "assistant" for message in messages)
    candidates = re.findall(r"^(\w+): Does", str(messages[-1].get("content")), re.MULTILINE)
    if "is_request_satisfied" in request.fields:
        return {
            "content": build_ledger(candidates[answer_count % len(candidates) - 1], word, is_satisfied=answer_count > 2)
        }
    if "select the next role" in prompt:
        return {"content": rng.choice(candidates)}
    if (names := _list_tool_names(request.body)) and messages[-1]["role"] != "tool":
        return {"content": None, "tool_calls": _build_tool_calls(names, prompt, rng)}
    if request.fields:
        return {"content": json.dumps({"finding": word})}
    if "Write code." in prompt:
        return {"content": f"```sh\necho {word} >> state.log; cat state.log\n```"}
    return {"content": f"{word} AGAIN" if "Review." in prompt and not answer_count else word}


def _build_tool_calls(names, prompt, rng):
    handoffs = [name for name in names if name.startswith("transfer_to_")]
    tools = [name for name in names if name not in handoffs]
    count = int(re.search(r"Call (\d) tools", prompt)[1])
    selected = rng.sample(tools, min(count, len(tools))) + rng.sample(handoffs, min(1, len(handoffs)))
    calls = [
        (name, "{}" if name in handoffs else json.dumps({"task": f"{rng.getrandbits(16):x}"})) for name in selected
    ]
    if "Make invalid calls." in prompt:
        calls += [("no_such_tool", "{}"), (tools[0], '{"task": ')]
    return [
        {
            "index": index,
            "id": f"call_{rng.getrandbits(32)}",
            "type": "function",
            "function": {"name": name, "arguments": text},
        }
        for index, (name, text) in enumerate(calls)
    ]


def _encode_response(body, message):
    message, fields = message | {"role": "assistant"}, {"id": "1", "model": body["model"], "usage": USAGE}
    choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    if not body.get("stream"):
        return Page(json.dumps(fields | {"choices": [choice | {"message": message}]}))
    chunk = json.dumps(fields | {"choices": [choice | {"delta": message}]})
    return Page(f"data: {chunk}\n\ndata: [DONE]\n\n", "text/event-stream")
