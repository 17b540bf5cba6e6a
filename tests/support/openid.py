"""An OpenID provider on loopback whose tokens a test can spoil, and a browser that signs in through it."""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from joserfc import jwt
from joserfc.jwk import ECKey

from testkit.api import api_client
from tests.support.pages import AS_BROWSER

CLIENT_ID, CLIENT_SECRET = "fleetlens", "a-secret-of-the-test-client"


def new_key(kid="first"):
    return ECKey.generate_key("P-256", {"kid": kid})


class MockProvider:
    """`claims` go into the ID token, over the correct ones. `userinfo` and `metadata` work in the same way.

    It publishes `key`, and signs with `signing_key` if that is set. While `down`, it answers 503.
    """

    def __init__(self):
        self.claims, self.userinfo, self.metadata = {"email": "ada@example.com"}, {}, {}
        self.key, self.signing_key, self.down = new_key(), None, False
        self.secret, self.paths, self._codes = CLIENT_SECRET, [], {}
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, body = provider._answer(self)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def do_POST(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def approve(self, url):
        """Return the query with which the browser comes back from this authorization URL."""
        asked, code = dict(parse_qsl(urlsplit(url).query)), secrets.token_hex(8)
        self._codes[code] = asked
        return {"code": code, "state": asked["state"]}

    def _answer(self, request):
        self.paths.append(request.path)
        form = dict(parse_qsl(request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()))
        if self.down:
            return 503, "Down."
        if request.path == "/token":
            return self._exchange(form, request.headers.get("Authorization", ""))
        endpoints = {
            f"{name}_endpoint": f"{self.url}/{name}" for name in ("authorization", "token", "userinfo")
        }
        algorithms = {"id_token_signing_alg_values_supported": ["ES256", "HS256", "none"]}
        metadata = {"issuer": self.url, "jwks_uri": f"{self.url}/keys", **endpoints, **algorithms}
        return 200, {
            "/.well-known/openid-configuration": metadata | self.metadata,
            "/keys": {"keys": [self.key.as_dict(private=False)]},
            "/userinfo": {"sub": "u1", **self.userinfo},
        }[request.path]

    def _exchange(self, form, authorization):
        if self.metadata.get("token_endpoint_auth_methods_supported") == ["client_secret_post"]:
            credentials = f"{form.get('client_id')}:{form.get('client_secret')}"
        else:
            credentials = base64.b64decode(authorization.removeprefix("Basic ")).decode()
        if credentials != f"{CLIENT_ID}:{self.secret}":
            return 401, {"error": "invalid_client"}
        asked = self._codes.pop(form["code"], {})
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        proof = {"code_challenge": challenge.decode().rstrip("="), "redirect_uri": form["redirect_uri"]}
        if not proof.items() <= asked.items():
            return 400, {"error": "invalid_grant"}
        now = int(time.time())
        claims = {"iss": self.url, "aud": CLIENT_ID, "sub": "u1", "iat": now, "exp": now + 300}
        claims = {**claims, "nonce": asked["nonce"], **self.claims}
        given = {name: value for name, value in claims.items() if value is not None}
        return 200, {"access_token": "access", "token_type": "Bearer", "id_token": self.sign(given)}

    def sign(self, claims):
        key = self.signing_key or self.key
        return jwt.encode({"alg": "ES256", "kid": key.kid}, claims, key)


def browser_for(settings, store):
    """Return a browser at a new replica. It follows no redirects."""
    browser = api_client(settings, store)
    browser.base_url, browser.follow_redirects = settings.public_url, False
    browser.headers.update(AS_BROWSER)
    return browser


def begin(browser, provider, next="/"):
    """Return the query for the callback."""
    return provider.approve(browser.get("/sign-in/start", params={"next": next}).headers["location"])


def sign_on(browser, provider, next="/", **claims):
    provider.claims |= claims
    return browser.get("/sign-in/callback", params=begin(browser, provider, next))
