"""The HTTP API and the console on API Gateway. Callers have no permission until it is granted."""

import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from aws_cdk import CfnOutput, Stack, Token
from aws_cdk import aws_apigatewayv2 as gateway
from aws_cdk import aws_iam as iam
from aws_cdk import aws_logs as logs
from constructs import Construct

from handrail.api.access import ACCESS_VARIABLE, PERMISSIONS, GrantHolder, Permission, SignIn
from handrail.cdk.functions import RETAIN, ReleasedFunction, build_invoke_statement
from handrail.cdk.nag import allow_wildcards, suppress_rules
from handrail.cdk.needs import FunctionRequirements
from handrail.cdk.storage import build_allow_statement
from handrail.cdk.workflows import Workflows
from handrail.engines.aws.client import ROLES_OUTPUT, URL_OUTPUT
from handrail.errors import DefinitionError, Problem

# A callback token is its own authority, and the rest hold no data. The handler checks again.
_OPEN_ROUTES = {
    "Page": "GET /",
    "Files": "GET /console/{file+}",
    "Config": "GET /config",
    "Numbers": "POST /numbers/parse",
    "Callback": "GET /callbacks/{token}",
    "Decision": "POST /callbacks/{token}",
    "Attachment": "GET /callbacks/{token}/files/{file}",
}
# The route and never the path, which may hold a callback token.
_ACCESS_LOG = {
    "request_id": "$context.requestId",
    "time": "$context.requestTime",
    "ip": "$context.identity.sourceIp",
    "method": "$context.httpMethod",
    "route": "$context.routeKey",
    "status": "$context.status",
    "ms": "$context.responseLatency",
    "error": "$context.error.responseType",
}
_MAX_GRANT_BYTES = 2500  # of Lambda's 4 KB for all variables
_ARN_BYTES = 100  # allowed for one that only CloudFormation knows


@dataclass(frozen=True)
class Jwt:
    """Authenticates callers by tokens from an OpenID Connect issuer.

    Args:
        issuer: The issuer's https:// URL.
        audience: The audience that tokens must name.
        roles_claim: The claim that lists the caller's roles. A dot selects a nested key.
        user_claim: The claim that identifies the caller.
        client_id: A public client, with which people can sign in to the console.
        scope: The scopes that the console requests.
        origins: Further hosts that the console must reach to sign in, such as a Cognito domain.
    """

    issuer: str
    audience: str
    _: KW_ONLY
    roles_claim: str = "roles"
    user_claim: str = "sub"
    client_id: str | None = None
    scope: str = "openid profile"
    origins: Sequence[str] = ()


class Api(Construct):
    """Serves the HTTP API and the console for a `Workflows` construct.

    Args:
        scope: The parent construct.
        id: The construct's id.
        workflows: The construct whose workflows are served.
        jwt: How to verify callers' tokens. Without it, callers sign their requests with IAM.
        rate: The sustained limit of each route, in requests per second.
        burst: The burst limit of each route, in requests.
        reserved_concurrency: The Lambda concurrency to reserve for the handler, and to limit it to.
        log_retention: How long the access log is kept.

    Raises:
        DefinitionError: The issuer of `jwt` is not an https:// URL.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        workflows: Workflows,
        jwt: Jwt | None = None,
        rate: float = 50,
        burst: int = 100,
        reserved_concurrency: int | None = None,
        log_retention: logs.RetentionDays = logs.RetentionDays.THREE_MONTHS,
    ) -> None:
        super().__init__(scope, id)
        self._workflows, self._jwt, self._stack = workflows, jwt, Stack.of(self)
        self._holders: list[GrantHolder] = []
        if jwt and not Token.is_unresolved(jwt.issuer) and not jwt.issuer.startswith("https://"):
            raise self._make_error(f'the issuer "{jwt.issuer}" must be an https:// address')

        # It names no function, so the functions can name it.
        self.http_api = gateway.CfnApi(self, "Api", name=self.node.path[-128:], protocol_type="HTTP")
        self.url = self.http_api.attr_api_endpoint
        self._arn = self._stack.format_arn(
            service="execute-api", resource=self.http_api.ref, resource_name="*"
        )
        if "HANDRAIL_PUBLIC_URL" not in workflows.platform.environment:
            for released in workflows.functions.values():
                released.function.add_environment("HANDRAIL_PUBLIC_URL", self.url)

        self.handler = self._create_handler(reserved_concurrency)
        self._write_access()
        self._create_routes()
        self._create_stage(rate, burst, log_retention)
        CfnOutput(self, "Url", value=self.url, description=URL_OUTPUT)

    def grant(
        self,
        who: str | iam.IRole | iam.IUser,
        *permissions: Permission,
        workflows: Sequence[str] | None = None,
        roles: Sequence[str] = (),
    ) -> None:
        """Give a caller permissions on workflows.

        Args:
            who: With JWT, a role in the token. With IAM, a role or user, or the ARN of one that may
                already call the API.
            *permissions: The permissions to give.
            workflows: The names of the workflows that the grant covers; by default all.
            roles: With IAM, the roles that `who` holds in approvals and guards.

        Raises:
            DefinitionError: An argument is invalid, or the grants exceed Lambda's environment size.
        """
        self._validate_grant(who, permissions, workflows, roles)
        if not isinstance(who, str):
            who.add_to_principal_policy(build_allow_statement(["execute-api:Invoke"], [self._arn]))
            allow_wildcards(who, {self._arn: "The handler checks each request against this grant."})
            who = getattr(who, "role_arn", None) or getattr(who, "user_arn")  # noqa: B009
        self._holders.append(GrantHolder(str(who), permissions, workflows and list(workflows), list(roles)))
        if roles:  # for the command line, which does not go through the API
            role_mapping = self._stack.to_json_string([who, list(roles)])
            CfnOutput(self, f"Roles{len(self._holders)}", value=role_mapping, description=ROLES_OUTPUT)
        unresolved = sum(Token.is_unresolved(holder.who) for holder in self._holders)
        if len(json.dumps(self._holders, separators=(",", ":"))) + _ARN_BYTES * unresolved > _MAX_GRANT_BYTES:
            raise self._make_error(
                f"the grants take more than {_MAX_GRANT_BYTES} bytes; give them to fewer, wider roles"
            )
        self._write_access()

    def _validate_grant(
        self, who: object, permissions: Sequence[str], workflows: Sequence[str] | None, roles: Sequence[str]
    ) -> None:
        if isinstance(workflows, str) or isinstance(roles, str):
            raise self._make_error("workflows= and roles= take lists")
        known = [workflow.name for workflow in self._workflows.workflows]
        if unknown := [name for name in workflows or () if name not in known]:
            raise self._make_error(f'there is no workflow "{unknown[0]}". There are: {", ".join(known)}')
        if not permissions or not set(permissions) <= set(PERMISSIONS):
            raise self._make_error(f"a grant needs one or more of: {', '.join(PERMISSIONS)}")
        if self._jwt and (roles or not isinstance(who, str)):
            raise self._make_error("with JWT, grant to the name of a role; the token says who holds it")
        if (
            not self._jwt
            and isinstance(who, str)
            and not (who.startswith("arn:") or Token.is_unresolved(who))
        ):
            raise self._make_error(f'with IAM, grant to a role, a user or an ARN, and give "{who}" in roles=')

    def _write_access(self) -> None:
        access: list[object] = [SignIn("iam"), self._holders]
        if jwt := self._jwt:
            sign_in = SignIn("jwt", jwt.issuer, jwt.client_id, jwt.scope, jwt.audience, list(jwt.origins))
            access = [sign_in, self._holders, jwt.roles_claim, jwt.user_claim]
        self.handler.function.add_environment(ACCESS_VARIABLE, json.dumps(access, separators=(",", ":")))

    def _create_handler(self, reserved_concurrency: int | None) -> ReleasedFunction:
        workflows = self._workflows
        needs = FunctionRequirements(memory=1024, seconds=29)
        handler = ReleasedFunction(
            self,
            "api",
            "handrail.api.gateway.handle",
            needs,
            workflows.platform,
            reserved_concurrency=reserved_concurrency,
        )
        workflows.grant_runtime(handler.role, control=True)
        handler.role.add_to_policy(build_invoke_statement([workflows.control]))
        return handler

    def _create_routes(self) -> None:
        api, target = self.http_api.ref, self.handler.live
        principal = iam.ServicePrincipal("apigateway.amazonaws.com")
        target.add_permission("Gateway", principal=principal, source_arn=self._arn)
        integration = gateway.CfnIntegration(
            self,
            "Integration",
            api_id=api,
            integration_type="AWS_PROXY",
            integration_uri=target.function_arn,
            payload_format_version="2.0",
        )
        to_handler = f"integrations/{integration.ref}"
        for id, key in _OPEN_ROUTES.items():
            route = gateway.CfnRoute(self, id, api_id=api, route_key=key, target=to_handler)
            suppress_rules(
                route, {"AwsSolutions-APIG4": "It holds no data, or a callback token authorizes it."}
            )
        authorizer = self._jwt and gateway.CfnAuthorizer(
            self,
            "Authorizer",
            api_id=api,
            name="jwt",
            authorizer_type="JWT",
            identity_source=["$request.header.Authorization"],
            jwt_configuration={"issuer": self._jwt.issuer, "audience": [self._jwt.audience]},
        )
        gateway.CfnRoute(
            self,
            "Rest",
            api_id=api,
            route_key="ANY /{path+}",
            target=to_handler,
            authorization_type="JWT" if authorizer else "AWS_IAM",
            authorizer_id=authorizer.ref if authorizer else None,
        )

    def _create_stage(self, rate: float, burst: int, retention: logs.RetentionDays) -> None:
        group = logs.LogGroup(
            self,
            "AccessLog",
            retention=retention,
            encryption_key=self._workflows.platform.key,
            removal_policy=RETAIN,
        )
        caller = "$context.authorizer.claims.sub" if self._jwt else "$context.identity.userArn"
        gateway.CfnStage(
            self,
            "Stage",
            api_id=self.http_api.ref,
            stage_name="$default",
            auto_deploy=True,
            default_route_settings=gateway.CfnStage.RouteSettingsProperty(
                throttling_rate_limit=rate, throttling_burst_limit=burst
            ),
            access_log_settings=gateway.CfnStage.AccessLogSettingsProperty(
                destination_arn=group.log_group_arn, format=json.dumps(_ACCESS_LOG | {"caller": caller})
            ),
        )

    def _make_error(self, message: str) -> DefinitionError:
        return DefinitionError([Problem(self.node.path, message)])
