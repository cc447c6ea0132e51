"""Runs a Hugging Face model in this process, with decoding constrained to the answer's schema."""

import asyncio
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import llguidance
import llguidance.hf
import torch
import transformers

from fabula.agents.models.chat import ChatRequest, OnText
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import Credentials
from fabula.agents.models.local_grammar import build_grammar_schema
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Outcome

_MIN_P = 0.1  # min-p sampling: the cutoff as a fraction of the top token's probability
_CREATIVE_TEMPERATURE = 0.5  # below it there is no repetition penalty, since such roles quote their input
_NGRAM_LENGTH, _REPETITION_PENALTY = 4, 8.0
_MIN_ALLOWED_PROBABILITY = 0.2  # below this total, the model is trying to end the string
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LocalProvider:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        source = str(Path(name).expanduser())
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            self._model = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype="auto", use_safetensors=True, trust_remote_code=False
            ).to(device)
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:160]
            fix = "give a Hugging Face name or a directory with safetensors"
            raise BadInput(f"cannot load local/{name} ({cause}); {fix}") from None
        if not self._tokenizer.chat_template:
            raise BadInput(f"local/{name} has no chat template; use an instruction-tuned model")
        config = self._model.config.get_text_config()
        self._context_tokens: int = getattr(config, "max_position_embeddings", 1 << 30)
        self._vocabulary = llguidance.hf.from_tokenizer(self._tokenizer, n_vocab=config.vocab_size)
        token_bytes = [self._vocabulary.decode_bytes([token]) for token in range(config.vocab_size)]
        self._quote_mask = torch.tensor([b'"' in piece for piece in token_bytes])
        self._word_start_mask = torch.tensor([piece.startswith(b" ") for piece in token_bytes])
        self._word_mask = torch.tensor([piece.decode(errors="replace").isalpha() for piece in token_bytes])
        self._lock = threading.Lock()

    async def complete(self, request: ChatRequest, on_text: OnText | None) -> Outcome:
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def emit_text(text: str) -> None:
            if on_text and not cancelled.is_set():
                loop.call_soon_threadsafe(on_text, text)

        try:
            return await asyncio.to_thread(self._generate, request, emit_text, cancelled)
        finally:
            cancelled.set()

    async def close(self) -> None:
        """The weights stay loaded for the process's next episode."""

    def _generate(self, request: ChatRequest, emit_text: Callable[[str], None], cancelled: threading.Event) -> Outcome:
        assert request.schema and request.max_tokens and request.temperature is not None
        chat = [
            {"role": "system", "content": request.system_text},
            {"role": "user", "content": request.conversation_text},
        ]
        prompt = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False, enable_thinking=False
        )
        max_tokens = min(request.max_tokens, self._context_tokens - len(prompt))
        if max_tokens <= 0:
            detail = f"a prompt of {len(prompt):,} tokens is over the context of {self._context_tokens:,}"
            return Outcome("rejected", detail=detail)
        grammar = llguidance.LLMatcher.grammar_from_json_schema(build_grammar_schema(request.schema), _JSON_STYLE)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        generator = torch.Generator().manual_seed(request.seed)
        output_ids: list[int] = []
        input_ids, cache = prompt, None
        ngrams = _NgramIndex(self._quote_mask.tolist())
        ngrams.add_tokens(prompt)
        with self._lock, torch.inference_mode():
            while not matcher.is_stopped() and len(output_ids) < max_tokens and not cancelled.is_set():
                step = self._model(torch.tensor([input_ids], device=self._model.device), cache=cache, logits_to_keep=1)
                cache = step.cache
                logits = self._mask_logits(step.logits[0, -1].float().cpu(), matcher)
                if request.temperature >= _CREATIVE_TEMPERATURE:
                    repeats = ngrams.get_successors()  # penalized only at the start of a word
                    logits[repeats] -= _REPETITION_PENALTY * self._word_start_mask[repeats]
                token = _sample_token(logits, request.temperature, generator)
                matcher.consume_token(token)
                forced_ids = matcher.compute_ff_tokens()  # fast-forward over keys and punctuation
                matcher.consume_tokens(forced_ids)
                input_ids = [token, *forced_ids]
                output_ids += input_ids
                ngrams.add_tokens(input_ids)
                emit_text(self._vocabulary.decode_str(output_ids).rstrip("\ufffd"))
        if matcher.is_error():
            return Outcome("error", detail=f"the schema could not be followed: {matcher.get_error()[:200]}")
        return Outcome(
            "ok" if matcher.is_accepting() else "truncated",
            self._vocabulary.decode_str(output_ids),
            requests=1,
            input_tokens=len(prompt),
            output_tokens=len(output_ids),
        )

    def _mask_logits(self, logits: Any, matcher: Any) -> Any:
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)] != 0
        closing = allowed & self._quote_mask
        if torch.softmax(logits, dim=0)[allowed].sum() < _MIN_ALLOWED_PROBABILITY:
            # Sampling the remaining tokens would give noise, so close the string, or else start a word.
            allowed = next((mask for mask in (closing, allowed & self._word_mask) if mask.any()), allowed)
        return logits.masked_fill(~allowed, float("-inf"))


class _NgramIndex:
    """Finds the tokens that would continue an earlier n-gram. A small model otherwise repeats whole scenes."""

    def __init__(self, is_quote: list[bool]) -> None:
        self._is_quote = is_quote
        self._ngram: tuple[int, ...] = ()
        self._successors: dict[tuple[int, ...], set[int]] = {}

    def add_tokens(self, tokens: list[int]) -> None:
        for token in tokens:
            if self._is_quote[token]:
                self._ngram = ()  # keys and enum values must be able to repeat
                continue
            if len(self._ngram) == _NGRAM_LENGTH:
                self._successors.setdefault(self._ngram, set()).add(token)
            self._ngram = (*self._ngram, token)[-_NGRAM_LENGTH:]

    def get_successors(self) -> list[int]:
        return list(self._successors.get(self._ngram, ()))


def _sample_token(scores: Any, temperature: float, generator: Any) -> int:
    if temperature == 0:
        return int(scores.argmax())
    probabilities = torch.softmax(scores / temperature, dim=0)
    probabilities[probabilities < _MIN_P * probabilities.max()] = 0
    return int(torch.multinomial(probabilities, 1, generator=generator))


_load_provider = lru_cache(maxsize=2)(LocalProvider)


def connect(endpoint: Endpoint, credentials: Credentials) -> LocalProvider:
    return _load_provider(endpoint.name)
