"""Text and chats to tokens, and tokens to text."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine_io.errors import FormatError, quoted
from engine_io.llm.folder import read_json, read_text
from engine_io.llm.parameters import ParameterError, items

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others in order from U+0100.
VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTES = {chr(byte): byte for byte in VISIBLE}
BYTES |= {chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*VISIBLE}))}


class Tokenizer:
    """A folder's tokenizer and chat template. Safe to share between threads."""

    def __init__(self, folder: Path, context: int) -> None:
        path = folder / "tokenizer.json"
        source = read_json(path, required=True) | {"padding": None, "truncation": None}
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(source))
            self._codec = loaded.compile() if hasattr(loaded, "compile") else loaded  # a step from version 1 on
        except Exception as error:  # version 0 raises nothing narrower
            raise FormatError(f"{quoted(str(path))} is not a tokenizer: {error}") from None
        self._folder, self._context = folder, context
        self._config = read_json(folder / "tokenizer_config.json")
        self._longest_text = context * max(map(len, self._codec.get_vocab()))
        self._anchor = self._ids("a", False)
        self.special = {token["id"]: token["content"] for token in source.get("added_tokens") or [] if token["special"]}
        self.piece_bytes = cache(self._piece_bytes)
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        self._named = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
        self.eos = {id for id, text in self.special.items() if text == self._named.get("eos_token")}

    def encode(self, text: str) -> list[int]:
        """The tokens of a prompt, with whatever the model expects first."""
        self._check_length("prompt", len(text))
        return self._ids(text, True)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""
        return str(self._codec.decode(list(ids)))

    def piece(self, id: int) -> str:
        """One token's text, with U+FFFD for part of a character; `piece_bytes` gives it exactly."""
        return self.piece_bytes(id).decode(errors="replace")

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The prompt that asks for the assistant's next turn. A special token spelled in a message stays text."""
        for message in items("messages", messages, self._context, least=1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(k), str) for k in ("role", "content")
            ):
                raise ParameterError("messages", f'expected a "role" and a "content" string, got {quoted(message)}')
        self._check_length("messages", sum(len(message["role"]) + len(message["content"]) for message in messages))
        # Each such spelling gets a seam after its first character, and the sides of a seam are encoded apart.
        seam = str(secrets.randbits(128))
        split = partial(self._spelled_special.sub, lambda match: match[0] + seam)
        safe = [{key: split(message[key]) for key in ("role", "content")} for message in messages]
        template = self._template
        try:
            text = template.render(messages=safe, add_generation_prompt=True, **self._named)
        except Exception as error:  # a template is a program, and may raise anything
            raise ParameterError("messages", f"the model's chat template refused them: {error}") from None
        first, *rest = text.split(seam)
        skipped = len(self._ids("\n", False))  # some tokenizers put a space before a text, so the rest follow a newline
        return self._ids(first, False) + [id for part in rest for id in self._ids("\n" + part, False)[skipped:]]

    @cached_property
    def _spelled_special(self) -> re.Pattern[str]:
        return re.compile(f"(?=(?:{'|'.join(map(re.escape, self.special.values())) or '(?!)'})).", re.DOTALL)

    @cached_property
    def _template(self) -> jinja2.Template:
        path = self._folder / "chat_template.jinja"
        source = read_text(path) if path.exists() else self._config.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        if not source:
            raise ParameterError("messages", "this model has no chat template; send a plain prompt")

        def refuse(reason: str) -> NoReturn:
            raise jinja2.TemplateError(reason)

        # The dialect that transformers gives to templates. Its {% generation %} tags only mark text for training.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        try:
            return sandbox.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source))
        except jinja2.TemplateError as error:
            raise ParameterError("messages", f"the model's chat template is broken: {error}") from None

    def _check_length(self, name: str, characters: int) -> None:
        if characters > self._longest_text:
            problem = f"{characters} characters cannot fit the context of {self._context} tokens"
            raise ParameterError(name, f"{problem}; shorten it, or load with a larger --context")

    def _ids(self, text: str, framed: bool) -> list[int]:
        try:
            return list(self._codec.encode(text, add_special_tokens=framed).ids)
        except (TypeError, ValueError) as error:  # half of a surrogate pair, for one
            raise ParameterError("prompt", f"cannot be tokenised: {error}") from None

    def _piece_bytes(self, id: int) -> bytes:
        spelling = self._codec.id_to_token(id)
        if spelling is None:  # a model may have more logits than its tokenizer has tokens
            return b""
        # Decoded after another token, because some decoders drop the space at the start of a text.
        before, after = (str(self._codec.decode(ids, False)) for ids in (self._anchor, [*self._anchor, id]))
        if "\ufffd" in after and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        if "\ufffd" in after and {*spelling} <= BYTES.keys():
            return bytes(BYTES[letter] for letter in spelling)
        return after[len(before) :].encode()
