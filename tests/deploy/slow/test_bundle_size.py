"""The largest reference workflow leaves room under Lambda's size limit."""

import json
import shutil
import sys

import pytest

from tests.deploy.slow.tools import ARCHITECTURE, run_command, strip_aws_variables
from tests.support.cli import PROJECT

MAX_MEGABYTES = 230  # 20 below Lambda's limit
MEASURE = """
import json, sys
from handrail.cdk.bundling import build_bundle, measure_size
from handrail.cdk.needs import FunctionRequirements
from statemachines.support import support

functions = {
    prefix: FunctionRequirements(models={f"{prefix}:large", "local:Xenova/all-MiniLM-L6-v2"})
    for prefix in sys.argv[2:]
}
bundle = build_bundle([support], sys.argv[1], [], functions, [])
shared_size = measure_size(bundle.code) + measure_size(bundle.layer)
print(json.dumps({
    name: [(shared_size + measure_size(layer)) / 2**20, *map(str, [bundle.code, bundle.layer, layer])]
    for name, layer in bundle.model_layers.items()
}))
"""
USE_BUNDLE = """
import importlib, sys
from pathlib import Path
prefix, code, *layers = sys.argv[1:]
sys.path[:0] = [code, *(f"{layer}/python" for layer in layers)]
importlib.import_module(f"handrail.models.adapter.{prefix}")
from handrail.models.embedders import resolve_embedder
print(len(resolve_embedder("local", Path(code, "statemachines")).embed(["Where is my order?"])[0]))
"""


@pytest.mark.parametrize("architecture", ["arm64", "x86_64"])
def test_support_with_a_local_embedder_fits_lambda_with_each_provider(architecture, tmp_path):
    for package in ("functions", "statemachines"):  # a copy, since the build writes the embedder there
        shutil.copytree(PROJECT / package, tmp_path / package)
    prefixes = ["anthropic", "bedrock", "google", "openai"]
    env = strip_aws_variables(HANDRAIL_EMBEDDER="local")

    result = run_command(sys.executable, "-c", MEASURE, architecture, *prefixes, cwd=tmp_path, env=env)

    bundles = json.loads(result.stdout)
    megabytes = {prefix: bundles[prefix][0] for prefix in prefixes}
    assert max(megabytes.values()) <= MAX_MEGABYTES, megabytes
    for prefix in prefixes if architecture == ARCHITECTURE else []:
        command = [sys.executable, "-ISB", "-c", USE_BUNDLE, prefix, *bundles[prefix][1:]]
        assert run_command(*command, cwd=tmp_path, env=env).stdout == "384\n"
