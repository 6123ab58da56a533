"""An OpenID provider on loopback. Authlib runs the protocol, and refuses a code without its PKCE verifier."""

import secrets
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import ClientMixin, grants
from authlib.oauth2.rfc7636 import CodeChallenge
from flask import Flask, request
from flask_cors import CORS
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import OctKey
from werkzeug.serving import make_server

from handrail.api.access import GrantHolder, NotSignedInError, SignIn
from handrail.api.gateway import GatewayAuthenticator

CLIENT = "console"
KEY = OctKey.generate_key(256)
LOGIN = """<form method="post">
<button name="user" value="manager-2">Continue</button>
<button name="user" value="operator-1">Operator</button>
<button name="user" value="auditor-1">Auditor</button>
<button name="user" value="visitor-1">Visitor</button>
<button>Deny</button>
</form>"""
GRANTS = [
    GrantHolder(who="manager", permissions=["read", "approve"], workflows=["orders"]),
    GrantHolder(who="operator", permissions=["read", "start", "operate"], workflows=None),
    GrantHolder(who="auditor", permissions=["read", "reveal"], workflows=["claims"]),
]


class Client(ClientMixin):
    def get_client_id(self):
        return CLIENT

    def get_allowed_scope(self, scope):
        return scope

    def check_redirect_uri(self, uri):
        return uri.startswith("http://127.0.0.1:")

    def check_endpoint_auth_method(self, method, endpoint):
        return method == "none"

    def check_response_type(self, kind):
        return kind == "code"

    def check_grant_type(self, kind):
        return True


class CodeGrant(grants.AuthorizationCodeGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ("none",)

    def save_authorization_code(self, code, request):
        parameters = request.payload.data
        self.server.codes[code] = SimpleNamespace(
            code=code,
            user=request.user,
            code_challenge=parameters["code_challenge"],
            code_challenge_method=parameters["code_challenge_method"],
            get_redirect_uri=lambda: parameters["redirect_uri"],
            get_scope=lambda: parameters["scope"],
        )

    def query_authorization_code(self, code, client):
        return self.server.codes.get(code)

    def delete_authorization_code(self, code):
        del self.server.codes[code.code]

    def authenticate_user(self, code):
        return code.user


class RefreshGrant(grants.RefreshTokenGrant):
    TOKEN_ENDPOINT_AUTH_METHODS = ("none",)

    def authenticate_refresh_token(self, token):
        user = self.server.refreshes.pop(token, None)  # each works once
        return user and SimpleNamespace(
            user=user, check_client=lambda client: True, get_scope=lambda: "openid"
        )

    def authenticate_user(self, credential):
        return credential.user

    def revoke_old_credential(self, credential):
        pass


@contextmanager
def start_provider():
    """Yields its `issuer`, and the forms that were `posted` to its token endpoint."""
    app, posted = Flask(__name__), []
    CORS(app)
    http = make_server("127.0.0.1", 0, app, threaded=True)
    issuer = f"http://127.0.0.1:{http.port}"
    oauth = AuthorizationServer(app, lambda id: Client() if id == CLIENT else None, lambda *token: None)
    oauth.codes, oauth.refreshes = {}, {}
    oauth.register_grant(CodeGrant, [CodeChallenge()])
    oauth.register_grant(RefreshGrant)

    def issue_tokens(user, **parameters):
        roles = [user.partition("-")[0]]
        claims = {"iss": issuer, "aud": CLIENT, "sub": user, "roles": roles, "exp": time.time() + 3600}
        token, refresh = jwt.encode({"alg": "HS256"}, claims, KEY), secrets.token_hex()
        oauth.refreshes[refresh] = user
        issued = {"access_token": token, "id_token": token, "refresh_token": refresh}
        return {**issued, "token_type": "Bearer", "expires_in": 3600}

    oauth.register_token_generator("default", issue_tokens)

    @app.get("/.well-known/openid-configuration")
    def serve_discovery():
        return {
            "issuer": issuer,
            "authorization_endpoint": f"{issuer}/login",
            "token_endpoint": f"{issuer}/token",
        }

    @app.route("/login", methods=["GET", "POST"])
    def handle_login():
        grant = oauth.get_consent_grant()
        if request.method == "GET":
            return LOGIN
        return oauth.create_authorization_response(grant=grant, grant_user=request.form.get("user"))

    @app.post("/token")
    def issue_token():
        posted.append(request.form.to_dict())
        return oauth.create_token_response()

    threading.Thread(target=http.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield SimpleNamespace(issuer=issuer, posted=posted)
    finally:
        http.shutdown()
        http.server_close()


class VerifyingGate(GatewayAuthenticator):
    """The stack's gate, behind the signature check that API Gateway makes."""

    def __init__(self, issuer):
        super().__init__(SignIn("jwt", issuer, CLIENT, "openid"), GRANTS)

    def authenticate(self, event):
        try:
            claims = jwt.decode(event["headers"].get("authorization", "").removeprefix("Bearer "), KEY).claims
        except JoseError, ValueError:
            raise NotSignedInError("the token is not valid") from None
        return super().authenticate({**event, "requestContext": {"authorizer": {"jwt": {"claims": claims}}}})
