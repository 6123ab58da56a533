"""`handrail init`, from a Handrail that is installed outside the checkout."""

import json
import shutil
import sys

import pytest

from tests.deploy.slow.tools import CDK, run_command, strip_aws_variables
from tests.support.cli import PROJECT

UV = (sys.executable, "-m", "uv", "--quiet")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree, so that what is not committed yet is tested too."""
    directory = tmp_path_factory.mktemp("repository")
    shutil.copytree(PROJECT / "layers", directory / "layers")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, directory)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m copy"):
        run_command("git", *command.split(), cwd=directory)
    return directory


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_new_project_runs_passes_its_tests_and_synthesizes(source, repository, tmp_path):
    def install(environment, *requirements, cwd=tmp_path):
        run_command(*UV, "venv", "--python", sys.executable, environment, cwd=cwd)
        versions = PROJECT / "requirements.lock"
        run_command(
            *UV, "pip", "install", "--python", environment, "--constraints", versions, *requirements, cwd=cwd
        )

    url = f"git+{repository.as_uri()}"
    if source == "wheel":
        run_command(*UV, "build", "--wheel", "--out-dir", tmp_path, cwd=repository)
        [url] = (wheel.as_uri() for wheel in tmp_path.glob("*.whl"))
    install(tmp_path / "tool", f"handrail @ {url}")
    run_command(tmp_path / "tool" / "bin" / "handrail", "init", "shop", cwd=tmp_path)

    project = tmp_path / "shop"
    assert f"handrail @ {url}" in (project / "pyproject.toml").read_text()
    install(project / ".venv", "-e", ".[dev]", cwd=project)
    env = strip_aws_variables()
    env["PATH"] = f"{project / '.venv' / 'bin'}:{env['PATH']}"

    run = run_command(
        "handrail", "run", "refunds", "statemachines/inputs/refunds.json", "--json", cwd=project, env=env
    )
    assert json.loads(run.stdout)["status"] == "completed"
    tests = run_command("pytest", "-v", cwd=project, env=env).stdout
    assert (tests.count("[local] PASSED"), tests.count("[aws] PASSED")) == (2, 2)
    run_command(
        CDK, "synth", "--no-notices", "--quiet", cwd=project, env=env | {"CDK_HOME": str(tmp_path / "cdk")}
    )
    resources = json.loads((project / "cdk.out" / "Shop.template.json").read_text())["Resources"].values()
    kinds = {"AWS::StepFunctions::StateMachine", "AWS::ApiGatewayV2::Api", "AWS::CloudWatch::Dashboard"}
    assert kinds <= {resource["Type"] for resource in resources}
