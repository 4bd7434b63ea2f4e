"""This module converts between chats and the messages of OpenAI's chat protocol.

Pictures travel only as data URLs. A server that fetched any other URL could be made to read its own network.
"""

import base64
import io
import math
import re
from typing import Any

import numpy as np
from PIL import Image

from embodia.policies.planning import Chat
from embodia.policies.remote import Malformed, pictures

_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MOST_PICTURES = 64
_MOST_PIXELS = 64_000_000  # of a chat's pictures together, as small files can hold large pictures
_MOST_CHARACTERS = 200_000


def write(chat: Chat, jpeg: bool = False) -> list[dict[str, Any]]:
    """Return a chat as the `messages` of a request."""

    def written(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "text":
            return part
        return {"type": "image_url", "image_url": {"url": _data_url(part["image"], jpeg)}}

    return [{"role": turn["role"], "content": list(map(written, turn["content"]))} for turn in chat]


def read(messages: Any) -> Chat:
    """Return the chat that a request's `messages` hold, or raise `Malformed`."""
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise Malformed("'messages' must be a list of messages, each with a 'role' and a 'content'.")
    chat: Chat = []
    shown: list[Image.Image] = []
    characters = 0
    for index, message in enumerate(messages):
        key = f"messages[{index}]"
        role = _ROLES.get(str(message.get("role")))
        if role is None:
            raise Malformed(f"'{key}.role' must be system, user or assistant.")
        content = []
        for number, sent in enumerate(_parts(key, message.get("content"))):
            part = _part(f"{key}.content[{number}]", sent)
            content.append(part)
            characters += len(part.get("text", ""))
            if "image" in part:
                shown.append(part["image"])
            _refuse_too_much(shown, characters)
        chat.append({"role": role, "content": content})
    return chat


def _data_url(picture: Image.Image, jpeg: bool) -> str:
    if jpeg:
        return f"data:image/jpeg;base64,{base64.b64encode(pictures.as_jpeg(np.asarray(picture))).decode()}"
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _parts(key: str, content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not content or not all(isinstance(part, dict) for part in content):
        raise Malformed(f"'{key}.content' must be text, or a list of parts.")
    return content


def _part(key: str, sent: dict[str, Any]) -> dict[str, Any]:
    match sent:
        case {"type": "text", "text": str(text)}:
            # JSON can hold half of a surrogate pair, which no tokenizer takes.
            return {"type": "text", "text": text.encode(errors="replace").decode()}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "image": _picture(key, url)}
    raise Malformed(f"'{key}' must be a part of the type text or image_url.")


def _picture(key: str, url: str) -> Image.Image:
    start = _DATA_URL.match(url)
    if not start:
        raise Malformed(f"'{key}' is not fetched. Send the picture itself, as data:image/png;base64,...")
    try:
        file = base64.b64decode(url[start.end() :])
    except ValueError as error:
        raise Malformed(f"'{key}' is not valid base64.") from error
    return Image.fromarray(pictures.read(key, file))


def _refuse_too_much(shown: list[Image.Image], characters: int) -> None:
    if len(shown) > _MOST_PICTURES or sum(math.prod(picture.size) for picture in shown) > _MOST_PIXELS:
        raise Malformed(f"A chat may hold {_MOST_PICTURES} pictures, with {_MOST_PIXELS:,} pixels in all.")
    if characters > _MOST_CHARACTERS:
        raise Malformed(f"A chat may hold {_MOST_CHARACTERS:,} characters. Shorten it.")
