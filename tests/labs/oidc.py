"""An OpenID Connect provider on loopback: PyPI's oidc-provider-mock."""

import warnings
from contextlib import ExitStack
from operator import attrgetter

import pytest


@pytest.fixture
def start_provider(monkeypatch):
    """`start_provider({subject: claims})` gives the issuer's URL."""
    with warnings.catch_warnings(record=True), ExitStack() as stack:
        import oidc_provider_mock as mock

        _suit_to_authlib(mock._app, monkeypatch)

        def start(people):
            users = [mock.User(sub=sub, claims=claims) for sub, claims in people.items()]
            server = stack.enter_context(mock.run_server_in_thread(user_claims=users))
            return f"http://localhost:{server.server_port}"

        yield start


def _suit_to_authlib(mock, monkeypatch):
    """Its last release for Python 3.11 uses server hooks that Authlib has since renamed."""
    from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request

    grant = mock.OpenIDCode
    if hasattr(FlaskOAuth2Request, "redirect_uri") or "get_jwt_config" not in vars(grant):
        return
    for name in ("redirect_uri", "scope", "data"):
        shortcut = property(attrgetter(f"payload.{name}"), lambda request, value: None)
        monkeypatch.setattr(FlaskOAuth2Request, name, shortcut, raising=False)
    user_info = grant.generate_user_info
    hooks = {
        "_get_id_token_signing_key": lambda self, *_: _key(self.get_jwt_config(None)["key"]),
        "get_client_algorithm": lambda self, client: self.get_jwt_config(None)["alg"],
        "get_client_claims": lambda self, client: {
            "iss": self.get_jwt_config(None)["iss"],
            "aud": [client.get_client_id()],
        },
        "generate_user_info": lambda self, user, scope, *_, **__: user_info(self, user, scope),
    }
    for name, hook in hooks.items():
        monkeypatch.setattr(grant, name, hook)


def _key(document):
    from joserfc.jwk import import_key

    return import_key(document)
