"""A Hugging Face language model with LoRA. An action's score is the log-odds of Yes over No, after it is described."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from fabula.bus.errors import BadInput
from fabula.policies.life.features import describe_actions, shortlist_actions
from fabula.policies.life.view import Action, View

_QUESTION = "\nIs this the best action? Answer:"
_LORA_RANK = 8


class LanguageScorer:
    def __init__(self, name: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        source = str(Path(name).expanduser())
        self._device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False, padding_side="left"
            )
            base = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:160]
            raise BadInput(f"cannot load local/{name} ({cause}); give a Hugging Face name or a directory") from None
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._yes, self._no = (self._tokenizer.encode(word, add_special_tokens=False)[-1] for word in (" Yes", " No"))
        adapter = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear")
        self.module = peft.get_peft_model(base, adapter).to(self._device).eval()

    def encode_actions(self, view: View, actions: Sequence[Action]) -> Any:
        return [text + _QUESTION for text in describe_actions(view, actions)]

    def score_rows(self, rows: Sequence[Any]) -> Any:
        texts = [text for row in rows for text in row]
        indexes = {text: index for index, text in enumerate(dict.fromkeys(texts))}  # duplicates are scored once
        batch = self._tokenizer(list(indexes), padding=True, return_tensors="pt").to(self._device)
        positions = (batch.attention_mask.cumsum(dim=1) - 1).clamp(min=0)
        logits = self.module(
            batch.input_ids, batch.attention_mask, position_ids=positions, logits_to_keep=1, use_cache=False
        ).logits[:, -1]
        return (logits[:, self._yes] - logits[:, self._no]).cpu()[[indexes[text] for text in texts]]

    def rank_actions(self, view: View, count: int) -> list[Action]:
        actions = shortlist_actions(view)
        with torch.inference_mode():
            scores = self.score_rows([self.encode_actions(view, actions)])
        return [actions[index] for index in scores.argsort(descending=True, stable=True)[:count].tolist()]
