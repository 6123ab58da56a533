import json
import os
import platform
import subprocess
import sys
from pathlib import Path

from tests.support.cli import PROJECT

CDK = PROJECT / "node_modules" / ".bin" / "cdk"
# Bundles are run here, so they are built for this machine.
ARCHITECTURE = "x86_64" if platform.machine() == "x86_64" else "arm64"


def run_command(*command, cwd=PROJECT, env=None, check=True):
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=env, input="", capture_output=True, text=True, timeout=900
    )
    assert not (check and done.returncode), f"{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def strip_aws_variables(**more):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "HANDRAIL_"))}
    nothing = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    return kept | nothing | {"AWS_EC2_METADATA_DISABLED": "true"} | more


def synthesize(project, out, python=sys.executable, **environment):
    """Returns the template, and the directories of the code and the shared layer."""
    context = json.dumps({"architecture": ARCHITECTURE})
    env = strip_aws_variables(CDK_OUTDIR=str(out), CDK_CONTEXT_JSON=context, **environment)
    run_command(python, "app.py", cwd=project, env=env)
    [template] = Path(out).glob("*.template.json")
    [code] = (file.parent for file in Path(out).glob("asset.*/handrail-workflows.json"))
    [layer] = (package.parents[1] for package in Path(out).glob("asset.*/python/handrail"))
    return json.loads(template.read_text()), code, layer


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
