"""Deploys the released library's own template on moto. Its functions run that library, in a child process."""

import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from multiprocessing.connection import Listener
from pathlib import Path

from botocore import xform_name
from botocore.exceptions import ClientError

from handrail.aws_clients import get_client

RELEASE_COMMIT = "e5efb43"
PROJECT_ROOT = Path(__file__).parents[2]

_processes: list[subprocess.Popen] = []


def extract_released_library(output_directory):
    command = ["git", "archive", f"{RELEASE_COMMIT}:layers/python"]
    archive = subprocess.run(command, cwd=PROJECT_ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(output_directory, filter="data")


def call_aws(service, operation, parameters):
    try:
        response = getattr(get_client(service), xform_name(operation))(**parameters)
    except ClientError as error:
        return error.response
    return response | {key: response[key].read() for key in response.keys() & {"Body", "Payload"}}


def forward_invocation(event, invocation):
    """The handler of every released function. AWS calls are made here, so its role's policy applies."""
    variables = invocation.function.environment
    with Listener() as listener:
        os.write(_processes[-1].stdin.fileno(), f"{listener.address}\n".encode())
        connection = listener.accept()
    with connection:
        remaining_milliseconds = invocation.get_remaining_time_in_millis()
        connection.send((variables["RELEASED_HANDLER"], variables, event, remaining_milliseconds))
        while True:
            match connection.recv():
                case "call", arguments:
                    connection.send(call_aws(*arguments))
                case "result", result:
                    return result
                case "error", (type_name, message):  # Step Functions retries by the error's type name
                    raise type(type_name, (Exception,), {})(message)


@contextmanager
def deploy_released_stack(engine, directory, workflow_names, issuer):
    """Deploy into `engine`'s stack, so that its next `deploy` is an update."""
    library_path, template_path = directory / "library", directory / "template.json"
    extract_released_library(library_path)
    arguments = json.dumps([str(template_path), engine.deployment.name, workflow_names, issuer])
    with subprocess.Popen(
        [sys.executable, "-m", "tests.chaos.released_runtime", arguments],
        cwd=PROJECT_ROOT,
        env=os.environ | {"PYTHONPATH": str(library_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert Path(process.stdout.readline().strip()).is_relative_to(library_path)
        template = json.loads(template_path.read_bytes())
        for resource in template["Resources"].values():
            if resource["Type"] == "AWS::Lambda::Function":
                properties = resource["Properties"]
                properties["Environment"]["Variables"]["RELEASED_HANDLER"] = properties["Handler"]
                properties["Handler"] = f"{__name__}.{forward_invocation.__name__}"
        _processes.append(process)
        engine.deployment.deploy(template)
        yield
