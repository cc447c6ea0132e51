"""What the three chat protocols share: a system prompt, a list of messages, tools and settings."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import asdict, replace

from fabula.agents.models.usage import estimate_tokens
from fabula.agents.program.protocols.base import Body, FindResult, RequestEdits, WireProtocol
from fabula.agents.program.protocols.content import append_paragraph, get_text, map_text, replace_text
from fabula.agents.program.protocols.json_values import (
    encode_json,
    format_json,
    get_string,
    list_objects,
    map_objects,
    set_fields,
)
from fabula.agents.program.protocols.reading import RecordedResponse, build_error_outcome
from fabula.agents.program.protocols.reply import Reply, build_reply
from fabula.agents.program.protocols.texts import (
    format_items,
    format_settings,
    mask_credentials,
    parse_items,
    parse_settings,
)
from fabula.agents.program.protocols.tools import OfferedTool, ToolChoice, iterate_tools, parse_tool_choice
from fabula.bus.log.events import Outcome
lazy from fabula.agents.models.model import Prompt

SYSTEM_ROLES = ("system", "developer")
_SURROGATE = re.compile("[\ud800-\udfff]")


class ConversationProtocol(WireProtocol):
    """The system prompt is `system_field`, if the protocol has one, followed by the leading system messages."""

    is_chat = True
    messages_field = "messages"
    system_field = ""
    text_part_type = "text"
    limit_fields: tuple[str, ...] = ("max_tokens",)  # the fields that limit the output, the preferred one first

    def split_request(self, body: Body) -> dict[str, str]:
        settings = dict(body)
        system_items, messages = self._split_messages(body)
        if isinstance(self._get_messages(body), list):
            del settings[self.messages_field]
        if self.system_field and body.get(self.system_field):
            system_items = [{self.system_field: settings.pop(self.system_field)}, *system_items]
        tools = settings.pop("tools") if body.get("tools") and isinstance(body["tools"], list) else []
        texts = {
            "system": self._format_system(system_items),
            "messages": format_items(messages, sort_keys=True),
            "tools": format_items(mask_credentials(tools)),
            "settings": format_settings(settings),
        }
        return {name: text for name, text in texts.items() if text or name == "messages"}

    def join_request(self, texts: Mapping[str, str], model: str) -> Body:
        body = parse_settings(texts.get("settings", ""), model)
        system_items: list[Body] = []
        if system := texts.get("system"):
            system_items = parse_items(system) if system.startswith("{") else [self._build_system_item(system)]
            if "role" not in system_items[0]:
                body |= system_items.pop(0)
        body.setdefault(self.messages_field, system_items + parse_items(texts.get("messages", "")))
        if tools := parse_items(texts.get("tools", "")):
            body["tools"] = tools
        return body

    def get_system_text(self, body: Body) -> str:
        contents = [message.get("content") for message in self._split_messages(body)[0]]
        return "\n\n".join(filter(None, map(get_text, [self._get_system_field(body), *contents])))

    def list_tool_names(self, body: Body) -> list[str]:
        return list(dict.fromkeys(tool.name for tool in self._iterate_tools(body) if not tool.is_read_only))

    def list_user_texts(self, body: Body) -> list[str]:
        return self._list_texts(body, "user")

    def edit_request(self, body: Body, edits: RequestEdits) -> Body:
        if len(edits.prompt) > 1:  # in order, since a text to find may include an earlier addition
            body = self.edit_request(body, edits._replace(prompt=edits.prompt[:-1]))
            return self.edit_request(body, RequestEdits(prompt=edits.prompt[-1:]))
        text_counts = Counter[str]()
        is_new_model = bool(edits.model) and edits.model != body.get("model")

        def edit_message(message: Body) -> Body | None:
            if edits.prompt or edits.user_texts:
                message = _edit_message_text(message, edits, text_counts)
            return self._remove_state(message, is_new_model=is_new_model)

        def find_result(call_id: str, text: str) -> str | None:
            counts[call_id, text] += 1
            return edits.tool_results.get((call_id, text, counts[call_id, text] - 1))

        messages, counts = self._get_messages(body), Counter[tuple[str, str]]()
        edited_messages = self._edit_tool_results(messages, find_result) if edits.tool_results else messages
        edited_messages = map_objects(edited_messages, edit_message)
        edited = body if edited_messages is messages else body | {self.messages_field: edited_messages}
        if edits.prompt:
            edited = self._edit_system(edited, edits)
        if (temperature := edits.sampling.get("temperature")) is not None:
            edited = set_fields(edited, temperature=temperature)
        if (max_tokens := edits.sampling.get("max_tokens")) is not None:
            edited = set_fields(edited, **{self._get_limit_field(body): max_tokens})
        if edits.sampling.get("reasoning_effort"):
            edited = self._set_reasoning_effort(edited, edits.sampling)
        return edited | {"model": edits.model} if is_new_model else edited

    def read_response(self, data: bytes, *, is_stream: bool, body: Body) -> Outcome:
        response = RecordedResponse()
        response.sent_max_tokens = self._get_max_tokens(body)

        def estimate_input_tokens() -> int:
            return 0 if response.usage.input_tokens else self._estimate_input_tokens(body)

        try:
            self._read_into(response, data, is_stream=is_stream, body=body)
            outcome = response.build_outcome(estimate_input_tokens())
            calls = [{key: str(value or "") for key, value in asdict(call).items()} for call in response.tool_calls]
        except Exception as error:  # the readers raise many types on a malformed response
            response.tool_calls, response.refusal, calls = [], "", []
            outcome = replace(build_error_outcome(error), text=response.text)
            if response.has_output:
                outcome = response.add_usage(outcome, estimate_input_tokens())
        more = {"tool_calls": calls, "reasoning": "".join(response.reasoning_parts).strip()}
        return replace(outcome, more={key: value for key, value in more.items() if value})

    def encode_response(self, outcome: Outcome, body: Body) -> bytes:
        salt = [len(self._list_messages(body)), body.get("previous_response_id")]
        tools, choice = list(self._iterate_tools(body)), self._get_tool_choice(body)
        return self._encode_reply(build_reply(outcome, get_string(body, "model"), tools, choice, salt), body)

    def encode_error(self, message: str) -> bytes:
        return encode_json(
            {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
        )

    @abstractmethod
    def _read_into(self, response: RecordedResponse, data: bytes, *, is_stream: bool, body: Body) -> None: ...

    @abstractmethod
    def _encode_reply(self, reply: Reply, body: Body) -> bytes: ...

    @abstractmethod
    def _edit_tool_results(self, messages: Any, find_result: FindResult) -> Any:
        """Return `messages` with the results that `find_result` gives, or `messages` itself if nothing changes."""

    @abstractmethod
    def _remove_state(self, message: Body, *, is_new_model: bool) -> Body | None:
        """Return `message` without what the provider would reject, or None if that is all of it."""

    @abstractmethod
    def _set_reasoning_effort(self, body: Body, sampling: Mapping[str, Any]) -> Body: ...

    def _get_messages(self, body: Body) -> Any:
        return body.get(self.messages_field)

    def _list_messages(self, body: Body) -> list[Body]:
        return list_objects(self._get_messages(body))

    def _iterate_tools(self, body: Body) -> Iterator[OfferedTool]:
        return iterate_tools(body.get("tools"))

    def _get_tool_choice(self, body: Body) -> ToolChoice:
        return parse_tool_choice(body.get("tool_choice"))

    def _get_limit_field(self, body: Body) -> str:
        return next((field for field in self.limit_fields if body.get(field) is not None), self.limit_fields[0])

    def _get_max_tokens(self, body: Body) -> int | None:
        limit = body.get(self._get_limit_field(body))
        return limit if isinstance(limit, int) and 0 < limit < 2**31 else None

    def _get_system_field(self, body: Body) -> Any:
        return body.get(self.system_field) if self.system_field else None

    def _list_texts(self, body: Body, role: str) -> list[str]:
        contents = (message.get("content") for message in self._list_messages(body) if message.get("role") == role)
        return [text for text in map(get_text, contents) if text is not None]

    def _split_messages(self, body: Body) -> tuple[list[Body], list[Any]]:
        """Return the leading system messages, and the other messages."""
        if not isinstance(messages := self._get_messages(body), list):
            return [], []
        count = next((index for index, message in enumerate(messages) if not _is_system(message)), len(messages))
        return messages[:count], messages[count:]

    def _build_system_item(self, text: str) -> Body:
        return {self.system_field: text} if self.system_field else {"role": "system", "content": text}

    def _format_system(self, items: list[Body]) -> str:
        """Return plain text if `join_request` can rebuild `items` from it. Any other result starts with a brace."""
        text = get_string(items[0], self.system_field or "content") if items else ""
        is_plain = text and not text.startswith("{") and (text.isascii() or not _SURROGATE.search(text))
        return text if is_plain and items == [self._build_system_item(text)] else format_items(items, sort_keys=True)

    def _edit_system(self, body: Body, edits: RequestEdits) -> Body:
        """Apply the replacements of `edits.prompt` to `system_field`, and append its additions to the system prompt."""
        if system := self._get_system_field(body):
            body = set_fields(body, **{self.system_field: _replace_in_content(system, edits)})
        if not (addition := Prompt("", "").apply_edits(edits.prompt).system.removeprefix("\n\n")):
            return body
        leading, others = self._split_messages(body)
        if self.system_field and not leading:
            system = append_paragraph(self._get_system_field(body), addition, self.text_part_type)
            return body | {self.system_field: system}
        last = leading.pop() if leading else {"role": "system"}
        last = last | {"content": append_paragraph(last.get("content"), addition, self.text_part_type)}
        return body | {self.messages_field: [*leading, last, *others]}

    def _estimate_input_tokens(self, body: Body) -> int:
        """Count only text, because the size of an encoded image says little about its tokens."""
        texts = [self.get_system_text(body), *self.list_user_texts(body), *self._list_texts(body, "assistant")]
        texts += [result.text for result in self.list_tool_results(body)]
        return estimate_tokens("".join(texts) + format_json(body.get("tools") or []))


def _is_system(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") in SYSTEM_ROLES and "content" in message


def _replace_in_content(content: Any, edits: RequestEdits) -> Any:
    return map_text(content, lambda text: Prompt("", text).apply_edits(edits.prompt).user)


def _edit_message_text(message: Body, edits: RequestEdits, counts: Counter[str]) -> Body:
    role, content = message.get("role"), message.get("content")
    if role == "user" and (text := get_text(content)) is not None:
        replacement = edits.user_texts.get((text, counts[text]), text)
        content, counts[text] = content if replacement == text else replace_text(content, replacement), counts[text] + 1
    if edits.prompt and role in (*SYSTEM_ROLES, "user", "assistant"):
        content = _replace_in_content(content, edits)
    return set_fields(message, content=content)
