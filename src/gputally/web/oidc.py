"""Sign-in through an OpenID Connect provider: the code flow, with PKCE."""

import logging
import warnings
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from gputally.web.refusal import NOT_SIGNED_IN, UNAVAILABLE, Refusal
from gputally.web.settings import ServeSettings

_log = logging.getLogger("gputally")


class Provider:
    def __init__(self, settings: ServeSettings) -> None:
        with warnings.catch_warnings(record=True):  # Authlib would prefer another HTTP library.
            from authlib.integrations.starlette_client import OAuth

        self._settings = settings
        issuer = (settings.oidc_issuer or "").rstrip("/")
        self._client = OAuth().register(
            "oidc",
            client_id=settings.oidc_client_id,
            client_secret=settings.oidc_client_secret,
            server_metadata_url=f"{issuer}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(("openid", *settings.oidc_scopes))),
                "code_challenge_method": "S256",
                "timeout": 15,
            },
        )

    async def begin(self, request: Request) -> Response:
        base = (self._settings.url or str(request.base_url)).rstrip("/")
        try:
            response: Response = await self._client.authorize_redirect(request, f"{base}/callback")
        except Exception as error:  # Their types differ with Authlib's release.
            _log.error("serve.oidc-issuer cannot be used: %r", error)
            raise Refusal(UNAVAILABLE, "The sign-in provider cannot be reached.") from None
        return response

    async def finish(self, request: Request) -> tuple[str, list[str]]:
        """The user, and their groups."""
        user_claim, groups_claim = self._settings.oidc_user_claim, self._settings.oidc_groups_claim
        try:
            token = await self._client.authorize_access_token(request)
            claims: dict[str, Any] = dict(token["userinfo"])  # The ID token's, once it is checked.
            has_more = self._client.server_metadata.get("userinfo_endpoint")
            if has_more and not {user_claim, groups_claim} <= claims.keys():
                more = await self._client.userinfo(token=token)
                claims = {**more, **claims} if more.get("sub") == claims["sub"] else claims
        except Exception as error:
            _log.warning("A sign-in failed: %s", getattr(error, "error", type(error).__name__))
            raise Refusal(NOT_SIGNED_IN, "The sign-in did not succeed. Try again.") from None
        user, groups = claims.get(user_claim), claims.get(groups_claim) or []
        if not user or not isinstance(user, str):
            raise Refusal(
                NOT_SIGNED_IN,
                f"The provider sent no {user_claim}. An administrator can choose another claim "
                "with serve.oidc-user-claim.",
            )
        if user_claim == "email" and claims.get("email_verified") in (False, "false"):
            raise Refusal(NOT_SIGNED_IN, "The provider has not verified your address.")
        return user, [str(each) for each in (groups if isinstance(groups, list) else [groups])]
