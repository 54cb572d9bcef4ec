"""Keeps other sites' pages, open in the user's browser, from using the service as the user."""

from __future__ import annotations

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxweave_service.api.problems import problem
from onnxweave_service.settings import is_loopback

_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class BrowserGuard:
    def __init__(self, app: ASGIApp, any_host: bool) -> None:
        self._app = app
        self._any_host = any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The Back button shows what a browser has stored without asking, signed out or not.
                caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS | {"Cache-Control": caching})
            await send(message)

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        respond = problem(403, refusal) if refusal else self._app
        await respond(scope, receive, send_guarded)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        # A site that points its own name at 127.0.0.1 is same-origin with us, but for this check.
        if not (self._any_host or is_loopback(re.sub(r":\d*$", "", host).strip("[]"))):
            return (
                f"the service answers to localhost and loopback addresses, not to {host!r},"
                " unless it has ONNXWEAVE_TOKENS or ONNXWEAVE_ALLOW_ANONYMOUS"
            )
        if scope["method"] not in ("GET", "HEAD", "OPTIONS") and _is_cross_origin(headers, host):
            return "a page from another origin may not change jobs"
        return None


def _is_cross_origin(headers: Headers, host: str) -> bool:
    """Pages can set neither header, and other clients send neither."""
    if site := headers.get("sec-fetch-site"):  # Still right behind a proxy that rewrites Host.
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != host.lower()
