"""An engine's HTTP server, and what can go wrong in asking it."""

from __future__ import annotations

import json
import re
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from textwrap import shorten
from typing import Any

from pipeline.errors import UserError, cause

LOOPBACK = "127.0.0.1"
MODEL = "own"  # what a server that we start calls its model
REPLY_LIMIT = 50_000_000  # bytes


class ErrorReply(UserError):
    """The server is there, and has answered one request with an HTTP error."""

    def __init__(self, title: str, status: int, message: str) -> None:
        super().__init__(f"{title} answered with error {status}: {message.rstrip('.')}.")
        self.status = status
        # llama-server fails a request if the model has written broken characters, or a broken tool
        # call. Its message then has what the model wrote.
        unparsed = re.match(r"Failed to parse input at pos \d+:(.*)", message)
        self.garbled_text = unparsed[1].strip() if unparsed else None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect, which could take the questions, and the user's key, to another host."""

    def redirect_request(self, *_: Any) -> None:
        return None


@dataclass(frozen=True)
class Server:
    """A server that takes and gives JSON. Whatever goes wrong in a request is a `UserError`."""

    title: str
    url: str  # under which its paths lie
    seconds: float  # that one reply may take
    model: str = MODEL
    api_key: str | None = field(default=None, repr=False)
    # These two are known of a server that we have started.
    process: subprocess.Popen[bytes] | None = None
    log: Path | None = None

    def request(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Its reply to a POST of the body or, without one, to a GET."""
        content = self._reply(path, body)
        if not content.strip():
            raise UserError(f"{self.title} sent an empty reply. {self._remedy()}")
        with suppress(ValueError, RecursionError):
            reply = json.loads(content)
            if isinstance(reply, dict):
                return reply
        raise UserError(
            f"{self.title} sent no JSON object, but {_message_in(content)!r}. {self._remedy()}"
        )

    def models(self) -> list[str]:
        """The models that it lists in the OpenAI protocol. A server need not list any."""
        try:
            return [str(model["id"]) for model in self.request("models")["data"]]
        except (ErrorReply, LookupError, TypeError):
            return []

    def wait_until_ready(self, path: str) -> None:
        """Waits until a GET of that path succeeds, or fails if the server ends first."""
        deadline = time.monotonic() + self.seconds
        while self.process and self.process.poll() is None:
            with suppress(OSError, HTTPException), self._open(path, None):
                return
            if time.monotonic() > deadline:
                raise UserError(
                    f"{self.title} was not ready in {self.seconds:g} s, and was stopped. "
                    "For a large model, raise --engine-timeout."
                )
            time.sleep(0.1)
        raise UserError(f"{self.title} did not start. {self._remedy()}")

    def _reply(self, path: str, body: dict[str, Any] | None) -> bytes:
        try:
            with self._open(path, body) as reply:
                return bytes(reply.read(REPLY_LIMIT))
        except urllib.error.HTTPError as error:
            message = _message_in(error.read(REPLY_LIMIT))
            raise ErrorReply(self.title, error.code, message) from error
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, TimeoutError):
                raise UserError(
                    f"{self.title} gave no answer in {self.seconds:g} s. Raise --engine-timeout."
                ) from error
            raise UserError(
                f"{self.title} does not answer ({cause(reason)}). {self._remedy()}"
            ) from error

    def _open(self, path: str, body: dict[str, Any] | None) -> Any:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        content = None if body is None else json.dumps(body).encode()
        handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
        if urllib.parse.urlsplit(self.url).hostname in (LOOPBACK, "localhost", "::1"):
            handlers.append(urllib.request.ProxyHandler({}))  # no proxy for this machine
        request = urllib.request.Request(f"{self.url}/{path}", content, headers)
        return urllib.request.build_opener(*handlers).open(request, timeout=self.seconds)

    def _remedy(self) -> str:
        """What to add to an error: for our own server, how it ended and what it said last."""
        if not (self.process and self.log):
            return "Check --url, and the server's log."
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)  # it may be on its way out
        lines = self.log.read_text("utf-8", errors="replace").strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()]
        said = shorten(" ".join(errors[:2] or lines[-2:]), 400)
        if self.process.returncode is None:
            return f"Its log has: {said}"
        return f"It ended with code {self.process.returncode}: {said}"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def _message_in(content: bytes) -> str:
    """The message in a reply, on one short line.

    Engines give an error as text, or in JSON under "error" or "message", or under both.
    """
    message: Any = content.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        message = json.loads(message)
    for key in ("error", "message"):
        if isinstance(message, dict):
            message = message.get(key, message)
    return " ".join(str(message).split())[:400] or "no message"
