"""The `offline` model: seeded phrases that fit the schema. It exercises the system and says nothing about quality.

It sees only the request, like a real model. It copies words from the request, detects resistance with a short list of
phrases and obeys a required shift, so that changing a request changes the story.
"""

import random
import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from fabula.agents.models.chat import ChatRequest, OnText
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import Credentials
from fabula.agents.models.schema import Schema
from fabula.bus.log.events import Outcome

_CHUNK_CHARACTERS = 80


@cache
def _load_phrases() -> dict[str, Any]:
    return tomllib.loads((files("fabula.agents.models") / "offline.toml").read_text(encoding="utf-8"))


class OfflineProvider:
    async def complete(self, request: ChatRequest, on_text: OnText | None) -> Outcome:
        assert request.schema
        text = msgspec.json.encode(_AnswerGenerator(request).generate_value("answer", request.schema)).decode()
        if on_text:
            for end in range(_CHUNK_CHARACTERS, len(text) + _CHUNK_CHARACTERS, _CHUNK_CHARACTERS):
                on_text(text[:end])
        input_bytes = len((request.system_text + request.conversation_text).encode())
        return Outcome("ok", text, requests=1, input_tokens=input_bytes // 4, output_tokens=len(text.encode()) // 4)

    async def close(self) -> None:
        """There is nothing to release."""


class _AnswerGenerator:
    def __init__(self, request: ChatRequest) -> None:
        self._prompt = f"{request.system_text}\n{request.conversation_text}"
        self._rng = random.Random(request.seed)
        self._used_texts: set[str] = set()
        is_chinese = re.search("[\u4e00-\u9fff]", self._search_prompt("<user>(.*?)</user>"))
        self._phrases = _load_phrases()["zh" if is_chinese else "en"]
        self._latest_message = self._search_prompt("<latest_message>(.*?)</latest_message>")
        self._keywords = self._search_prompt("Keywords: (.*?)\n").split("; ")
        cues = _load_phrases()["cues"]
        user_text = self._latest_message or self._search_prompt("In their own words: (.*?)\n")
        self._signal = next((name for name in cues if re.search(cues[name], user_text, re.I)), "none")
        self._cast = re.findall(r"^(.+?) \(.*\)\. Is:", self._prompt, re.MULTILINE)

    def generate_value(self, field: str, schema: Schema) -> Any:
        if "enum" in schema:
            return self._choose_option(field, schema["enum"])
        match schema["type"]:
            case "object":
                return {name: self.generate_value(name, child) for name, child in schema["properties"].items()}
            case "array":
                item_count = self._choose_item_count(field, schema)
                return [self.generate_value(field, schema["items"]) for _ in range(item_count)]
            case "boolean":
                # Ensures that a story of 6 turns or more has an artifact, whatever the seed.
                is_due = field == "wants_artifact" and "\nTurn 6 of " in self._prompt
                return self._rng.random() < 0.4 or is_due
            case "string":
                return self._generate_narration() if field == "narration" else self._generate_text(field)
        minimum = schema.get("minimum", 0)
        return self._rng.randint(int(minimum), int(schema.get("maximum", minimum + 10)))

    def _search_prompt(self, pattern: str) -> str:
        match = re.search(pattern, self._prompt, re.DOTALL)
        return match[1].strip() if match else ""

    def _choose_option(self, field: str, options: list[Any]) -> Any:
        if field == "user_signal":
            self._signal = self._signal if self._signal in options else "none"
            return self._signal
        return "continue" if field == "move" else self._rng.choice(options)

    def _choose_item_count(self, field: str, schema: Schema) -> int:
        if field == "changes":
            is_required = "must shift" in self._prompt or self._rng.random() < 0.15
            return int(is_required and self._signal == "none")
        min_items = schema.get("minItems", 0)
        return 0 if field == "flaws" else min(max(min_items, 1), schema.get("maxItems", 1_000))

    def _generate_narration(self) -> str:
        if self._signal != "none":
            parts = [self._signal]
        elif not self._latest_message:
            parts = ["opening", "detail", "event"]
        else:
            parts = ["echo", "detail", "finale" if "Write the finale" in self._prompt else "event"]
        return f"{self._phrases['label']}{self._phrases['space'].join(map(self._generate_text, parts))}"

    def _generate_text(self, field: str) -> str:
        choices = re.findall(r"^(?:Choices: )?\d\. (.+)$", self._prompt.rpartition("[Turn")[2], re.MULTILINE)
        if field == "message" and choices and self._rng.random() < 0.6:
            return str(self._rng.choice(choices))
        templates = self._phrases.get(self._phrases["same_as"].get(field, field)) or self._phrases["note"]
        text = self._fill_template(templates[0])
        for template in self._rng.sample(templates, len(templates)):
            text = self._fill_template(template)
            if text not in self._used_texts and text not in self._prompt:
                break
        self._used_texts.add(text)
        return self._phrases["label"] + text if field in ("title", "assessment") else text

    def _fill_template(self, template: str) -> str:
        return template.format(
            keyword=self._rng.choice(self._keywords) or self._rng.choice(self._phrases["thing"]),
            thing=self._rng.choice(self._phrases["thing"]),
            who=self._rng.choice(self._cast or self._phrases["name"]),
            said=self._latest_message[:80],
        )


def connect(endpoint: Endpoint, credentials: Credentials) -> OfflineProvider:
    return OfflineProvider()
