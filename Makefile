.DEFAULT_GOAL := help
# VLLM chooses a folder of requirements/. Each version but the newest gets an environment of its own.
NEWEST_VLLM := 0.36.0
VLLM ?= $(NEWEST_VLLM)
LOCKS := requirements/$(VLLM)
VENV := .venv$(if $(filter-out $(NEWEST_VLLM),$(VLLM)),-$(VLLM))
# Compiling all of vLLM takes minutes. On the other versions, the tests compile what they import.
COMPILE := $(if $(filter .venv,$(VENV)),--compile-bytecode)
BIN := $(VENV)/bin
UV := .tools/bin/uv
READY := $(VENV)/.ready
PACKAGES := cli client core gateway generation providers serving sidecar

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 15

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

requirements/%.txt:
	$(error There is no $@. Choose VLLM from $(notdir $(wildcard requirements/0.*)), or run `VLLM=$(VLLM) make lock`)

$(READY): pyproject.toml $(LOCKS)/dev.txt requirements/data.txt | $(UV)
	@echo "Installing vLLM $(VLLM) and the tools into $(VENV) (about 9 GB the first time)"
	test -d $(VENV) || $(UV) venv --quiet --python .tools/bin/python $(VENV)
	$(UV) pip install --quiet --python $(VENV) $(COMPILE) --no-deps \
		-r $(LOCKS)/dev.txt -r requirements/data.txt --editable .
	touch $@

setup: $(READY) ## Install everything into .venv

demo: $(READY) ## Start the sidecar, and render a chat and an image over gRPC
	$(BIN)/python examples/demo.py

test: $(READY) ## Run the tests of the sidecar (VLLM=0.34.0 chooses another vLLM)
	$(BIN)/pytest -n 2 -m "not engine and not families" $(ARGS)

test-families: $(READY) ## Repeat the comparisons with stock vLLM on more model families, and run the slow variants
	$(BIN)/pytest -n 2 -m families $(ARGS)

test-exact: $(READY) ## Run only the comparisons of text and images with stock vLLM
	$(BIN)/pytest -n 2 tests/test_exact_*.py tests/test_versions.py $(ARGS)

test-encoders: ## The same on one model for each kind of encoder, as CI does on the older vLLMs
	$(MAKE) test-exact ARGS='-m "not same_encoder" $(ARGS)'

test-any-version: $(READY) ## Compare with a vLLM that has no digests here, such as VLLM=0.30.0
	$(BIN)/pytest -n 2 tests/test_any_version.py $(ARGS)

PROPERTY_TESTS = $(shell grep -l 'import.* examples' tests/test_*.py)
test-long: $(READY) ## Run the property tests and the fuzzers with ten times the examples
	EXAMPLES_TIMES=10 $(BIN)/pytest -n 2 $(PROPERTY_TESTS) $(ARGS)

test-engine: $(READY) ## Run the tests that generate, on vLLM's engine on the CPU
	$(BIN)/pytest -n 2 -m engine $(ARGS)

bench: $(READY) ## Measure Tokenside against vLLM's two renderers
	$(BIN)/python -m bench.render $(ARGS)

bench-log: $(READY) ## The same on a saved log of your own: LOG=file
	$(BIN)/python -m bench.log $(LOG) $(ARGS)

bench-cliffs: $(READY) ## Measure long chats, counts, refusals and each form of one conversation
	$(BIN)/python -m bench.cliffs

load: $(READY) ## Measure throughput and memory with one and two workers
	$(BIN)/python -m bench.load

bench-engine: $(READY) ## Measure the gateway in front of a stock engine, and the generation service
	$(BIN)/python -m bench.forward
	$(BIN)/python -m bench.generate $(ARGS)

bench-reuse: $(READY) ## Measure `tokenside reuse` on a log of 100,000 requests
	$(BIN)/python -m bench.replay $(ARGS)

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

check: lint test test-families test-engine ## Run lint and all the tests

# Tools whose dependencies conflict with vLLM's each get an environment from requirements/tools/.
.cache/tools/%/.ready: requirements/tools/%.txt | $(UV)
	$(UV) venv --quiet --clear --python .tools/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --no-deps -r $<
	touch $@

# Generated code needs a runtime at least as new as its generator, and the client takes old ones.
OLD_PROTOC := .cache/tools/protoc/bin/python -m grpc_tools.protoc
STUBS := PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc
SERVICES = $(shell grep -l '^service' proto/tokenside/v1/*.proto)
PROTO_OUT := .
proto: $(READY) .cache/tools/protoc/.ready ## Regenerate the Python code of proto/, and of Envoy's protocol
	mkdir -p $(PROTO_OUT)/proto
	$(OLD_PROTOC) -I proto --python_out=$(PROTO_OUT)/proto proto/tokenside/v1/*.proto
	$(OLD_PROTOC) -I proto --grpc_python_out=$(PROTO_OUT)/proto $(SERVICES)
	$(OLD_PROTOC) -I . --python_out=$(PROTO_OUT) gateway/envoy/ext_proc.proto
	$(STUBS) -I proto --mypy_out=quiet:$(PROTO_OUT)/proto proto/tokenside/v1/*.proto
	$(STUBS) -I proto --mypy_grpc_out=quiet:$(PROTO_OUT)/proto $(SERVICES)
	$(STUBS) -I . --mypy_out=quiet:$(PROTO_OUT) gateway/envoy/ext_proc.proto

lock-tools: | $(UV) ## Pin the environments of requirements/tools/ again
	for wanted in requirements/tools/*.in; do \
		$(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 $$wanted \
			-o $${wanted%.in}.txt || exit; \
	done

PIN = echo vllm==$(VLLM) | $(UV) pip compile --quiet --no-header --no-annotate \
	--python-version 3.11 --overrides - pyproject.toml
lock: | $(UV) ## Pin one vLLM version's dependencies again after a change to pyproject.toml
	mkdir -p $(LOCKS)
	@# uv keeps the pins that it finds in its output, so the versions share all the packages they can.
	@# A new version gets the newest transformers that it allows, as its engines do.
	test -f $(LOCKS)/dev.txt || grep -v ^transformers== requirements/$(NEWEST_VLLM)/dev.txt > $(LOCKS)/dev.txt
	$(PIN) --group dev -o $(LOCKS)/dev.txt
	$(MAKE) lock-image

upgrade: lock ## Lock a version of vLLM, and show what it changes in the code that Tokenside follows
	$(MAKE) setup VLLM=$(NEWEST_VLLM)
	@.venv/bin/python requirements/upgrade.py show $(VLLM)

digests: ## Record that Tokenside follows this version's code, which makes it a tested version
	$(MAKE) setup VLLM=$(NEWEST_VLLM)
	.venv/bin/python requirements/upgrade.py record $(VLLM)

-include ship.mk

.PHONY: help setup demo test test-families test-exact test-encoders test-long test-engine bench bench-log bench-cliffs load bench-engine bench-reuse soak scale lint check proto lock-tools lock upgrade digests test-any-version
