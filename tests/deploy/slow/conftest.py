import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import boto3
import pytest

from tests.deploy.slow.tools import ARCHITECTURE, CDK, run_command, strip_aws_variables
from tests.support.cli import PROJECT, Result
from tests.support.model_server import start_model_server
from tests.support.polling import wait_until

# The host names of ministack's APIs end in ".localhost", which not every resolver knows.
_RESOLVE_TO_LOOPBACK = (
    "import socket; resolve = socket.getaddrinfo; "
    "socket.getaddrinfo = lambda host, *rest, **options: resolve('127.0.0.1', *rest, **options)"
)


class Cloud:
    """An AWS account on ministack, whose Bedrock forwards to a scripted server."""

    def __init__(self, port, directory, models):
        self.port, self.directory, self.models = port, directory, models
        self.url = f"http://127.0.0.1:{port}"
        self.env = strip_aws_variables(
            AWS_ACCESS_KEY_ID="test",
            AWS_SECRET_ACCESS_KEY="test",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_REGION="us-east-1",
            AWS_ENDPOINT_URL=self.url,
            CDK_HOME=str(directory / "cdk"),
            CDK_S3_FORCE_PATH_STYLE="1",
            CDK_DISABLE_CLI_TELEMETRY="true",
            CDK_DISABLE_VERSION_CHECK="1",
        )

    def client(self, service):
        return boto3.Session("test", "test", region_name="us-east-1").client(service, endpoint_url=self.url)

    def cdk(self, *arguments, cwd=PROJECT, check=True, **environment):
        return run_command(CDK, *arguments, "--no-notices", cwd=cwd, env=self.env | environment, check=check)

    def deploy(self, project, *arguments, check=True, **environment):
        """Returns the stack's outputs."""
        outputs = self.directory / "outputs.json"
        done = self.cdk(
            "deploy", "--app", f"{sys.executable} app.py", "--output", self.directory / "out",
            "--require-approval", "never", "--outputs-file", outputs, "-c", f"architecture={ARCHITECTURE}",
            *arguments, cwd=project, check=check, **environment,
        )  # fmt: skip
        return None if done.returncode else next(iter(json.loads(outputs.read_text()).values()))

    def handrail(self, *arguments, cwd=PROJECT, later=0):
        """`later` is how many seconds ahead the command's clock is."""
        program = (
            f"{_RESOLVE_TO_LOOPBACK}; from handrail import cli, clock; clock.skip({later}); exit(cli.main())"
        )
        done = run_command(
            sys.executable, "-c", program, *arguments, "--json", cwd=cwd, env=self.env, check=False
        )
        assert done.stdout, done.stderr
        return Result(done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="module")
def cloud(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ministack")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with start_model_server() as models, (directory / "log").open("w") as log:
        cloud = Cloud(port, directory, models)
        settings = {
            "BIND_HOST": "127.0.0.1",
            "GATEWAY_PORT": str(port),
            "SFTP_ENABLED": "0",
            "IOT_MTLS_ENABLED": "0",
            "MINISTACK_BEDROCK_PROXY_URL": models.url,
            "TMPDIR": str(directory),
            "DOCKER_HOST": f"unix://{directory}/none",  # or it would remove this machine's containers
            "AUTH": str(getattr(request.module, "ENFORCES_IAM", False)),
        }
        server = subprocess.Popen(
            [PROJECT / ".venv-ministack" / "bin" / "ministack"],
            cwd=directory, env=cloud.env | settings, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
        try:
            wait_until(lambda: _is_listening(port))
            cloud.cdk("bootstrap", "aws://000000000000/us-east-1", cwd=directory)
            yield cloud
        finally:
            os.killpg(server.pid, signal.SIGKILL)  # with its Lambda workers
            server.wait()


def _is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
