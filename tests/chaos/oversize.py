"""Exceeds each documented limit, in a child process with memory and CPU time limits."""

import json
import multiprocessing
import os
import resource
import sys
import zipfile
from http.client import HTTPConnection
from pathlib import Path

import openpyxl

from handrail import DecisionTable, Gathered, LocalEngine, Swarm, Workflow
from handrail.api.server import Server
from handrail.errors import HandrailError
from handrail.formats import structured

MB = 2**20
MEMORY, CPU_SECONDS = 600 * MB, 10


def return_input(value: object) -> object:
    return value


def get_error(flow, value=0):
    return LocalEngine("runs.db").run(Workflow("w", flow), value).error.message


def run_large_input():
    return get_error(return_input, "x" * 65 * MB)


def return_large_output():
    def inflate(n: int) -> str:
        return "x" * 65 * MB

    return get_error(inflate)


def load_large_file():
    with Path("input.json").open("wb") as sparse:
        sparse.truncate(50_000 * MB)
    structured.load("input.json")


def post_large_body():
    with Server(LocalEngine("runs.db", [Workflow("w", return_input)])) as server:
        connection = HTTPConnection(server.url.removeprefix("http://"))
        headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/json"}
        connection.request("POST", "/workflows/w/runs", b" " * 5 * MB, headers)
        return connection.getresponse().read().decode()


def run_deep_value():
    value = []
    for _ in range(100_000):
        value = [value]
    return get_error(return_input, value)


def parse_deep_json():
    structured.loads("[" * 1_000_000 + "]" * 1_000_000, "input.json")


def parse_deep_yaml():
    structured.loads("a: " + "[" * 1_000_000 + "]" * 1_000_000, "input.yaml")


def expand_yaml_aliases():
    levels = (f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]" for n in range(1, 20))
    structured.loads("\n".join(["k0: &k0 [laugh]", *levels]), "input.yaml")


def load_too_many_rules():
    DecisionTable.loads("value,action\n" + "".join(f"{n},go\n" for n in range(2_000_000)), "rules.csv")


def load_oversized_workbook():
    openpyxl.Workbook().save("empty.xlsx")
    packed = zipfile.ZipFile("rules.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with zipfile.ZipFile("empty.xlsx") as empty, packed:
        for name in empty.namelist():
            with packed.open(name, "w") as part:
                part.write(empty.read(name))
                for _ in range(201 if "worksheets" in name else 0):
                    part.write(b" " * MB)
    DecisionTable.load(Path("rules.xlsx").absolute())


def fork_too_many_branches():
    def split(n: int) -> list[int]:
        return list(range(1_000_000))

    def merge(gathered: Gathered[object]) -> int:
        return 0

    return get_error(Swarm(split, return_input, merge))


LIMITS = {
    run_large_input: "64 MB",
    return_large_output: "64 MB",
    load_large_file: "64 MB",
    post_large_body: "4 MB",
    run_deep_value: "100 levels",
    parse_deep_json: "100 levels",
    parse_deep_yaml: "100 levels",
    expand_yaml_aliases: "64 MB",
    load_too_many_rules: "100,000",
    load_oversized_workbook: "200 MB",
    fork_too_many_branches: "10,000",
}


def limit_resources(case):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    try:
        message = case()
    except HandrailError as error:
        message = str(error)
    print(json.dumps([case.__name__, message]), flush=True)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for case in LIMITS:
        (child := multiprocessing.get_context("fork").Process(target=limit_resources, args=[case])).start()
        child.join()
