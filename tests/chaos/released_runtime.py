"""The child process of `released_stack`: synthesizes the stack and runs handlers with the released library.

It opens no network connection. Each AWS call goes to the parent, which makes it on moto.
"""

import io
import json
import sys
import tempfile
import threading
import traceback
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

from botocore.client import BaseClient
from botocore.response import StreamingBody
from handrail.engines.aws.settings import PROCESS, Process

import handrail
from tests.chaos.sample_workflows import WORKFLOWS, writing_sample


def synthesize_template(stack_name, workflow_names, issuer):
    from aws_cdk import App, Stack

    from handrail.cdk import Api, Jwt, Workflows

    with tempfile.TemporaryDirectory() as output_directory:
        app = App(outdir=output_directory, context={"handrail:unbundled": "released"}, auto_synth=False)
        stack = Stack(app, stack_name)
        workflows = Workflows(stack, "Handrail", workflows=[WORKFLOWS[name] for name in workflow_names])
        api = Api(stack, "Api", workflows=workflows, jwt=Jwt(issuer, "handrail", client_id="console"))
        api.grant("clerk", "start")
        app.synth()
        return json.loads(Path(output_directory, stack.template_file).read_bytes())


def forward_aws_call(client, operation, parameters):
    """Replaces BaseClient._make_api_call. The context variable `PROCESS` identifies the invocation."""
    invocation = PROCESS.get().environment
    with invocation.lock:
        invocation.connection.send(("call", (client.meta.service_model.service_name, operation, parameters)))
        response = invocation.connection.recv()
    if "Error" in response:
        raise client.exceptions.from_code(response["Error"]["Code"])(response, operation)
    for key in response.keys() & {"Body", "Payload"}:
        response[key] = StreamingBody(io.BytesIO(response[key]), len(response[key]))
    return response


class InvocationEnvironment(dict):
    """A function's environment variables, with the connection of one invocation."""

    def __init__(self, variables, connection):
        super().__init__(variables)
        self.connection, self.lock = connection, threading.Lock()


def run_invocation(address):
    with Client(address) as connection:
        handler, variables, event, remaining_milliseconds = connection.recv()
        PROCESS.set(Process(InvocationEnvironment(variables, connection), WORKFLOWS.__getitem__, sys.exit))
        context = SimpleNamespace(
            aws_request_id=address, get_remaining_time_in_millis=partial(int, remaining_milliseconds)
        )
        try:
            connection.send(("result", resolve_name(handler)(event, context)))
        except Exception as error:
            connection.send(("error", (type(error).__name__, traceback.format_exc())))


def serve_invocations(template_path, *template_arguments):
    """Write the template, print the library's path, then run an invocation for each address on stdin."""
    writing_sample.set()
    BaseClient._make_api_call = forward_aws_call
    Path(template_path).write_text(json.dumps(synthesize_template(*template_arguments)))
    print(handrail.__file__, flush=True)
    sys.stdout = sys.stderr  # handlers log to stdout, which the parent no longer reads
    for line in sys.stdin:
        threading.Thread(target=run_invocation, args=[line.strip()], daemon=True).start()


if __name__ == "__main__":
    serve_invocations(*json.loads(sys.argv[1]))
