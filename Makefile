PYTHON ?= python3
BIN := .venv/bin
export CDK_DISABLE_CLI_TELEMETRY := true
# Tests start hundreds of processes. Without cached bytecode, each would compile the library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-deploy chaos bench lint console lock asl

run: .venv/installed
	$(BIN)/handrail run orders statemachines/inputs/orders.json

test: .venv/installed node_modules/installed
	$(BIN)/pytest -n 2 --dist worksteal

# The slow proofs: real bundles, `handrail init` outside the checkout, and `cdk deploy` to an emulator.
test-deploy: .venv/installed node_modules/installed .venv-ministack/installed
	HANDRAIL_TEST_DEPLOY=1 $(BIN)/pytest -n 2 --dist loadfile tests/deploy/slow

# The faults of which `make test` takes a sample. HANDRAIL_CHAOS_SEED picks others.
chaos: .venv/installed
	HANDRAIL_CHAOS=1 $(BIN)/pytest -n 2 --dist worksteal tests/chaos tests/runtime/budgets/test_budgets.py tests/engines/evaluation

# One of them: make bench BENCHMARKS=steps
BENCHMARKS ?= prompt_caching steps durable_function transitions graphs agent conversation fan_out limits routing intents \
	startup cold_start aws_cost fan_out_aws \
	entry_points http_api serve_load streaming private_data batch_memory evaluation throttling search
bench: .venv-bench/installed
	.venv-bench/bin/python -m compileall -q layers/python  # as an installed wheel and the peers are
	set -e; for name in $(BENCHMARKS); do echo; echo "== $$name"; .venv-bench/bin/python benchmarks/$$name.py; done

lint: .venv/installed console/node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix console run check

# After changing console/src.
console: console/node_modules/installed
	npm --prefix console run format
	npm --prefix console run build

# After changing a workflow's shape.
asl: .venv/installed
	$(BIN)/python -m infra.definitions

# After changing dependencies in pyproject.toml.
lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --upgrade --python-version 3.14 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml -o requirements.lock

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.lock -e .
	touch $@

node_modules/installed: package-lock.json
	npm ci --no-audit --no-fund
	touch $@

console/node_modules/installed: console/package-lock.json
	npm --prefix console ci --no-audit --no-fund
	touch $@

# It pins its own botocore.
.venv-ministack/installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-ministack
	$(BIN)/uv pip install --quiet --python .venv-ministack --compile-bytecode ministack==1.6.4
	touch $@

.venv-bench/installed: benchmarks/requirements.txt pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-bench
	$(BIN)/uv pip install --quiet --python .venv-bench --compile-bytecode -r benchmarks/requirements.txt -e .
	touch $@
