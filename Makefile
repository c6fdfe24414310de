.DEFAULT_GOAL := help
BIN := .venv/bin
UV := .tools/bin/uv
READY := .venv/.ready
PACKAGES := cli client core gateway generation providers serving sidecar

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 15

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

$(READY): pyproject.toml requirements/dev.txt requirements/data.txt | $(UV)
	@echo "Installing vLLM and the tools into .venv (about 9 GB the first time)"
	test -d .venv || $(UV) venv --quiet --python .tools/bin/python .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --no-deps \
		-r requirements/dev.txt -r requirements/data.txt --editable .
	touch $@

setup: $(READY) ## Install everything into .venv

demo: $(READY) ## Start the sidecar, and render a chat and an image over gRPC
	$(BIN)/python examples/demo.py

test: $(READY) ## Run the tests of the sidecar
	$(BIN)/pytest -n 2 --dist loadgroup -m "not engine" $(ARGS)

test-engine: $(READY) ## Run the tests that generate, on vLLM's engine on the CPU
	$(BIN)/pytest -n 2 --dist loadgroup -m engine $(ARGS)

bench: $(READY) ## Measure Tokenside against vLLM's two renderers
	$(BIN)/python -m bench.render $(ARGS)

load: $(READY) ## Measure throughput and memory with one and two workers
	$(BIN)/python -m bench.load

bench-engine: $(READY) ## Measure the generation service against vLLM's engine called directly
	$(BIN)/python -m bench.generate $(ARGS)

soak: $(READY) ## Send 50,000 checked requests while killing workers
	$(BIN)/python -m bench.soak $(ARGS)

scale: $(READY) ## Measure very large requests, and refusals past the limits
	$(BIN)/python -m bench.scale

lint: $(READY) ## Run ruff, mypy and buf
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	@# mypy cannot follow setuptools' package-dir mapping, so it reads the same layout as links.
	@rm -rf .cache/mypy-view && mkdir -p .cache/mypy-view/tokenside
	@ln -s $(addprefix ../../../,$(PACKAGES) proto/tokenside/v1) .cache/mypy-view/tokenside
	$(BIN)/mypy

check: lint test test-engine ## Run lint and all the tests

PROTO_OUT := proto
proto: $(READY) ## Regenerate the Python code of proto/
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto --python_out=$(PROTO_OUT) \
		--mypy_out=quiet:$(PROTO_OUT) proto/tokenside/v1/*.proto
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto --grpc_python_out=$(PROTO_OUT) \
		--mypy_grpc_out=quiet:$(PROTO_OUT) $$(grep -l '^service' proto/tokenside/v1/*.proto)

lock: | $(UV) ## Pin the dependencies again after a change to pyproject.toml
	$(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 \
		pyproject.toml --group dev -o requirements/dev.txt
	$(MAKE) lock-image

-include ship.mk

.PHONY: help setup demo test test-engine bench load bench-engine soak scale lint check proto lock
