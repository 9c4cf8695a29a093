"""Applies a model's chat template, with the user's options and a fixed date."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from jinja2 import TemplateError

from studylib.prompts.prompt import Prompt

TEMPLATE_DATE = datetime(2024, 7, 26, tzinfo=UTC)  # what Llama 3's templates use where they have no clock
DATE_DIRECTIVE = re.compile(r"%-?[aAbBcdDeFHIjmMpRSTuUwWxXyYzZ]")


def join_system_turn(prompt: Prompt) -> str:
    return f"{prompt.system}\n\n{prompt.text}" if prompt.system else prompt.text


def fix_template_date(source: str) -> str:
    """Shadow `strftime_now` with a macro, because transformers passes no function to a template."""
    if "strftime_now" not in source:
        return source
    filters = "".join(
        f" | replace('{directive}', {json.dumps(TEMPLATE_DATE.strftime(directive))})"
        for directive in sorted(set(DATE_DIRECTIVE.findall(source)))
    )
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


class ChatTemplate:
    """The current template of `owner`, which is a tokenizer or a processor."""

    def __init__(self, owner: Any, options: Mapping[str, Any]) -> None:
        self.owner, self.options = owner, options
        templates = owner.chat_template
        name = "tool_use" if "tools" in options and "tool_use" in templates else "default"
        self.source: str = templates[name] if isinstance(templates, dict) else templates
        self._fixed_source = fix_template_date(self.source)
        for option in options:
            if not re.search(rf"\b{re.escape(option)}\b", self.source):
                raise ValueError(f"template_options has {option!r}, which the chat template does not use.")

    def render(self, prompts: Sequence[Prompt]) -> list[str]:
        """Render up to the reply. A system turn that the template rejects or drops joins the user's turn."""
        kinds = {prompt.image is not None for prompt in prompts if prompt.system}
        supported = {has_image: self._supports_system_turn(has_image) for has_image in kinds}
        conversations = []
        for prompt in prompts:
            has_image = prompt.image is not None
            if prompt.system and supported[has_image]:
                conversations.append(self._build_messages(has_image, system=prompt.system, user=prompt.text))
            else:
                conversations.append(self._build_messages(has_image, user=join_system_turn(prompt)))
        return self._apply(conversations) if conversations else []

    def _supports_system_turn(self, has_image: bool) -> bool:
        try:
            first, second = self._apply([self._build_messages(has_image, system=s, user="a") for s in "bc"])
        except TemplateError:
            return False
        return first != second

    def _build_messages(self, has_image: bool, **turns: str) -> list[dict[str, Any]]:
        def build_content(role: str, text: str) -> Any:
            if not hasattr(self.owner, "tokenizer"):
                return text
            images = [{"type": "image"}] if role == "user" and has_image else []
            return [*images, {"type": "text", "text": text}]

        return [{"role": role, "content": build_content(role, text)} for role, text in turns.items()]

    def _apply(self, conversations: list[Any]) -> list[str]:
        options = {"add_generation_prompt": True, **self.options, "chat_template": self._fixed_source}
        return list(self.owner.apply_chat_template(conversations, tokenize=False, **options))
