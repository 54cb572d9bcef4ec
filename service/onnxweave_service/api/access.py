"""Who is asking: a bearer token, or the cookie that the dashboard gets for one."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field, ValidationError

from onnxweave_service.api.dependencies import TheService, service_of
from onnxweave_service.api.problems import CHALLENGE, documented
from onnxweave_service.jobs import ANONYMOUS
from onnxweave_service.store import sign_ins

router = APIRouter(tags=["access"])

_COOKIE = "onnxweave_session"
_SESSION_SECONDS = 7 * 86_400
_MAX_SIGN_IN_BYTES = 4096

OPEN: dict[str, Any] = {"security": [{}]}  # For OpenAPI: the route also answers without a token.

_bearer = HTTPBearer(auto_error=False, description="One of ONNXWEAVE_TOKENS, if that is set.")


Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]


async def visitor_of(request: Request, bearer: Bearer) -> str | None:
    service = service_of(request)
    if not (tokens := service.settings.tokens):
        return ANONYMOUS
    if bearer:
        return _owner(token) if (token := _known(bearer.credentials, tokens)) else None
    if not (sign_in := _presented(request)):
        return None
    owner = await service.database.ask(sign_ins.owner, service.database, sign_in)
    if owner not in {_owner(token) for token in tokens}:  # It has ended, or its token is gone.
        return None
    request.state.sign_in = sign_in
    return owner


def sign_in_of(request: Request) -> str | None:
    """The sign-in that let this request in, if one has."""
    return getattr(request.state, "sign_in", None)


async def owner_of(request: Request, bearer: Bearer) -> str:
    if (visitor := await visitor_of(request, bearer)) is not None:
        return visitor
    if not bearer and _presented(request):
        raise sign_ins.SignedOut
    detail = "the token is missing or wrong: send the header `Authorization: Bearer TOKEN`"
    raise HTTPException(401, detail, CHALLENGE)


Owner = Annotated[str, Depends(owner_of)]


class Session(BaseModel):
    required: bool
    signed_in: bool


class SignIn(BaseModel):
    token: str = Field(examples=["one-of-the-tokens"])


_SIGN_IN_BODY = {"application/json": {"schema": SignIn.model_json_schema()}}


@router.get("/session", responses=documented(503), openapi_extra=OPEN)
async def get_session(request: Request, bearer: Bearer, service: TheService) -> Session:
    """Whether the service needs a token, and whether this request has a good one."""
    visitor = await visitor_of(request, bearer)
    return Session(required=bool(service.settings.tokens), signed_in=visitor is not None)


@router.post(
    "/session",
    status_code=204,
    responses=documented(401, 403, 413, 422, 503),
    openapi_extra={"requestBody": {"required": True, "content": _SIGN_IN_BODY}},
)
async def sign_in(request: Request, response: Response, service: TheService) -> None:
    """Exchanges a token for a cookie, which holds a random secret. An earlier one ends."""
    body = b""
    async for chunk in request.stream():  # FastAPI would hold a body of any size, from anyone.
        if len(body := body + chunk) > _MAX_SIGN_IN_BYTES:
            raise HTTPException(413, f"the request is over {_MAX_SIGN_IN_BYTES:,} bytes")
    try:
        given = SignIn.model_validate_json(body).token
    except ValidationError:
        raise HTTPException(422, 'the body must be {"token": "..."}') from None
    if not (token := _known(given, service.settings.tokens)):
        raise HTTPException(401, "this is not one of the service's tokens", CHALLENGE)
    cookie, database = secrets.token_hex(32), service.database
    await database.ask(
        sign_ins.begin, database, _id(cookie), _owner(token), _SESSION_SECONDS, _presented(request)
    )
    response.set_cookie(
        _COOKIE,
        cookie,
        max_age=_SESSION_SECONDS,
        httponly=True,
        samesite="strict",
        secure=request.headers.get("origin", request.url.scheme).startswith("https"),
    )


@router.delete("/session", status_code=204, responses=documented(403, 503))
async def sign_out(request: Request, response: Response, service: TheService) -> None:
    """Ends the cookie's sign-in on every server, with its uploads, downloads and event streams."""
    if ended := _presented(request):
        await service.database.ask(sign_ins.end, service.database, ended)
    response.delete_cookie(_COOKIE, httponly=True, samesite="strict")


def _known(given: str, tokens: Sequence[str]) -> str | None:
    return next((token for token in tokens if _same(token, given.strip())), None)


def _presented(request: Request) -> str | None:
    return _id(cookie) if (cookie := request.cookies.get(_COOKIE)) else None


def _id(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()


def _owner(token: str) -> str:
    return hmac.new(token.encode(), b"owner", hashlib.sha256).hexdigest()


def _same(secret: str, given: str) -> bool:
    return hmac.compare_digest(secret.encode(), given.encode())
