"""This module lets any server that speaks OpenAI's chat protocol be a planner."""

import json
import ssl
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib import request as http
from urllib.error import HTTPError
from urllib.parse import urlsplit

import tenacity

from embodia.errors import InputError, unknown_name
from embodia.platform.redaction import redacted
from embodia.policies.planning import Chat, Reply
from embodia.policies.planning_settings import SECTION, AskingSettings
from embodia.policies.remote import CA_FILE, PLANNER_API_KEY, ServerFault, api_key, chat_messages
from embodia.policies.remote.connecting import trusted_authorities

OUR_KEY = "embodia"  # under this key, our own server's list of models says what the model was tuned on

_MOST_AT_ONCE = 16
_LONGEST_REPLY = 8 << 20  # bytes
_LONGEST_CAUSE = 300  # characters
_TRIES = 3
_SECONDS_BETWEEN_TRIES = 0.5


class _Busy(ServerFault):
    """The server answered that it cannot serve the request at present."""


class _NotFound(InputError):
    """The server has no such path or model."""


class _NoRedirects(http.HTTPRedirectHandler):
    """This handler follows no redirect, which would take the key to another host."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def is_address(name: str) -> bool:
    """Tell whether a planner's name is the address of a chat server."""
    return name.startswith(("http://", "https://"))


def base_address(address: str) -> str:
    """Return the address under which a server has /chat/completions. For a bare host, that is /v1."""
    try:
        parts = urlsplit(address)
        if not parts.hostname or parts.port == 0:
            raise ValueError("it names no host and port")
    except ValueError as error:
        raise InputError(
            f"{address} is not an address ({error}). An example: http://localhost:8000/v1"
        ) from error
    if "@" in parts.netloc or "?" in address:  # the address is stored with every result
        raise InputError(
            f"A server's address cannot hold a password or a query. Put the key in {PLANNER_API_KEY}."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") if parts.path.strip("/") else "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}"


class RemotePlanner:
    """A remote planner gets its replies from a chat server. Any thread may ask it.

    A call raises `InputError` if the server refuses it, and `ServerFault` if the server fails.
    """

    def __init__(self, address: str, settings: AskingSettings) -> None:
        self._address = address
        self._settings = settings
        self._key = api_key(PLANNER_API_KEY)
        # A proxy would read the key of a plain request, which goes to one's own network anyway.
        proxies = {scheme: proxy for scheme, proxy in http.getproxies().items() if scheme == "https"}
        tls = trusted_authorities() if address.startswith("https://") else None
        self._opener = http.build_opener(
            http.ProxyHandler(proxies), http.HTTPSHandler(context=tls), _NoRedirects()
        )

    def model(self) -> dict[str, Any]:
        """Return the server's entry for the model that the settings name, or for its only one."""
        wanted = self._settings.model
        listed: dict[str, dict[str, Any]] = {}
        with suppress(_NotFound):  # not every server lists its models
            match self._call("models"):
                case {"data": list(entries)}:
                    listed = {str(one["id"]): one for one in entries if isinstance(one, dict) and "id" in one}
        if wanted:
            if wanted not in listed and any(OUR_KEY in entry for entry in listed.values()):
                raise unknown_name(f"model at {self._address} called", wanted, listed)
            return listed.get(wanted, {"id": wanted})  # other servers also take names that they do not list
        if len(listed) != 1:
            offered = f"the models {', '.join(listed):.{_LONGEST_CAUSE}}" if listed else "no list of models"
            raise InputError(
                f"{self._address} has {offered}. Check the address, and choose one with "
                f"--set {SECTION}.model=NAME."
            )
        return next(iter(listed.values()))

    def reply(self, chats: Sequence[Chat], max_tokens: int) -> list[Reply]:
        """Send the chats side by side, so that the server can batch them."""
        if len(chats) == 1:
            return [self._reply(chats[0], max_tokens)]
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            return list(threads.map(partial(self._reply, max_tokens=max_tokens), chats))

    def _reply(self, chat: Chat, max_tokens: int) -> Reply:
        settings = self._settings
        fields = {
            "model": settings.model,
            "messages": chat_messages.write(chat, settings.jpeg),
            "max_tokens": max_tokens,
            "temperature": 0,
            **settings.request,
        }
        match self._call("chat/completions", {key: one for key, one in fields.items() if one is not None}):
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                text = message.get("content")
                is_cut = choice.get("finish_reason") == "length"
                return Reply(text if isinstance(text, str) else "", is_cut=is_cut)
        raise ServerFault(f"{self._address} gave a reply without a message.")

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_Busy),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=tenacity.wait_exponential(_SECONDS_BETWEEN_TRIES),
        reraise=True,
    )
    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Post `body` to a path, or without one get the path. Return the JSON that comes back."""
        headers = {"Content-Type": "application/json", "User-Agent": "embodia"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        data = None if body is None else json.dumps(body).encode()
        request = http.Request(f"{self._address}/{path}", data, headers)
        try:
            with self._opener.open(request, timeout=self._settings.timeout) as response:
                return json.loads(response.read(_LONGEST_REPLY))
        except HTTPError as error:
            with error:
                raise self._refusal(error) from None
        except (OSError, HTTPException) as error:
            raise self._unreachable(getattr(error, "reason", error)) from error
        except ValueError as error:
            raise ServerFault(f"{self._address} gave a reply that is not JSON.") from error

    def _refusal(self, error: HTTPError) -> Exception:
        status = error.code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return InputError(f"{self._address} refused access. Put its key in {PLANNER_API_KEY}.")
        answered = f"{self._address} answered {status} ({_cause(error)})."
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in (
            HTTPStatus.REQUEST_TIMEOUT,
            HTTPStatus.TOO_MANY_REQUESTS,
        ):
            return _Busy(answered)
        kind = _NotFound if status == HTTPStatus.NOT_FOUND else InputError
        return kind(f"{answered} Check the address, {SECTION}.model and {SECTION}.request.")

    def _unreachable(self, cause: object) -> Exception:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return InputError(
                f"The certificate of {self._address} is not trusted ({cause.verify_message.rstrip('.')}). "
                f"Connect by a name that it lists, and put your authority's certificate in {CA_FILE}."
            )
        if isinstance(cause, TimeoutError):
            return ServerFault(f"{self._address} gave no answer in {self._settings.timeout:g} s.")
        return ServerFault(f"{self._address} cannot be reached ({cause}).")


def _cause(error: HTTPError) -> str:
    """Return the server's own words for an error. They are quoted, as they may hold anything."""
    text = str(error.reason)
    with suppress(OSError, HTTPException, ValueError):
        match json.loads(error.read(_LONGEST_REPLY)):
            case {"error": {"message": message}} | {"error": message} | {"message": message}:
                text = str(message)
    return repr(redacted(text)[:_LONGEST_CAUSE])
