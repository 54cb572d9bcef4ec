"""Ends the uploads, downloads and event streams of a sign-in when it ends, on whatever server."""

from __future__ import annotations

import asyncio
import contextlib

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxweave_service.api.access import sign_in_of
from onnxweave_service.api.dependencies import service_of
from onnxweave_service.store import sign_ins
from onnxweave_service.store.database import STORE_ERRORS

_LOOK_SECONDS = 0.25
_DISCONNECT = {"type": "http.disconnect"}


class SignInWatch:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        exchange = _Exchange(Request(scope), receive, send)
        await self._app(scope, exchange.receive, exchange.send)
        await exchange.finish()


class _Exchange:
    """One request and its response. Unless a cookie let it in, both pass untouched."""

    def __init__(self, request: Request, receive: Receive, send: Send) -> None:
        self._request, self._receive, self._send = request, receive, send
        self._clock = asyncio.get_running_loop().time
        self._next_look = self._clock() + _LOOK_SECONDS
        self._response: Headers | None = None
        self._is_cut = False

    async def receive(self) -> Message:
        """An upload waits here for its next part, and a streamed response for a disconnection."""
        if not (sign_in := sign_in_of(self._request)):
            return await self._receive()
        message = None
        while message is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._next_look):
                    message = await self._receive()
            if message != _DISCONNECT and self._clock() >= self._next_look:
                # Waiting gives nothing away, so a long upload may outlast an outage.
                with contextlib.suppress(*STORE_ERRORS):
                    await self._look(sign_in)
            if self._is_cut:
                return _DISCONNECT
        return message

    async def send(self, message: Message) -> None:
        """Each part of a streamed response needs the store's word that the sign-in still lasts."""
        if message["type"] == "http.response.start":
            self._response = Headers(raw=message["headers"])
        elif message.get("more_body") and (sign_in := sign_in_of(self._request)):
            try:
                await self._look(sign_in)
            except STORE_ERRORS:
                self._is_cut = True
        if not self._is_cut:
            await self._send(message)

    async def finish(self) -> None:
        """Events may stop anywhere. A download is left unfinished, which closes its connection."""
        kind = self._response.get("content-type", "") if self._response else ""
        if self._is_cut and kind.startswith("text/event-stream"):
            await self._send({"type": "http.response.body"})

    async def _look(self, sign_in: str) -> None:
        database = service_of(self._request).database
        try:
            owner = await database.ask(sign_ins.owner, database, sign_in)
        finally:
            self._next_look = self._clock() + _LOOK_SECONDS
        if owner is None:
            if self._response is None:
                raise sign_ins.SignedOut
            self._is_cut = True
