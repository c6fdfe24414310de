# The container image, the manifests, and the clients in other languages.
BUILDER ?= docker
IMAGE ?= tokenside:latest
KUSTOMIZE ?= kubectl kustomize
# Debian's Go libraries lie in a GOPATH, which builds with no network.
GO_LIBRARIES ?= /usr/share/gocode
TS := examples/typescript

image: ## Build the sidecar's image (BUILDER=docker, podman or buildah; ARGS go to the build)
	$(BUILDER) build --tag $(IMAGE) $(ARGS) .

lock-image: | $(UV) ## Pin the image's dependencies again, after `make lock`
	$(UV) pip compile --quiet --no-header --no-annotate --python-version 3.11 pyproject.toml \
		--constraints requirements/dev.txt --excludes requirements/gpu-only.txt \
		-o requirements/sidecar.txt

manifests: $(READY) ## Build deploy/ with kustomize, and validate the result
	rm -rf .cache/manifests && mkdir -p .cache/manifests
	for name in $(notdir $(wildcard deploy/*)); do \
		$(KUSTOMIZE) deploy/$$name > .cache/manifests/$$name.yaml || exit; \
	done
	$(BIN)/kubernetes-validate --strict --kubernetes-version 1.29 .cache/manifests/*.yaml
	$(BIN)/kubernetes-validate --strict --quiet .cache/manifests/*.yaml

$(TS)/node_modules: $(TS)/package-lock.json
	npm ci --prefix $(TS) --ignore-scripts
	touch $@

generate: $(READY) $(TS)/node_modules ## Generate Go, TypeScript and Python code from proto/
	PATH="$(CURDIR)/$(BIN):$$PATH" buf generate

examples: generate ## Build the Go and TypeScript examples
	mkdir -p .cache/go/src && ln -sfn ../../../examples/go .cache/go/src/tokenside
	GO111MODULE=off GOPATH="$(CURDIR)/.cache/go:$(GO_LIBRARIES)" go build -o .cache/go/example tokenside
	npm run --prefix $(TS) --silent build

clients: examples ## Compare the examples' tokens with Python's, on a live sidecar
	$(BIN)/pytest tests/check_clients.py

breaking: $(READY) ## Check proto/ for changes that break the newest release
	@tag=$$(git -c versionsort.suffix=- tag --list 'v*' --sort=-version:refname | head -n 1); \
	if [ -z "$$tag" ]; then echo "There is no release to compare with."; \
	else echo "Comparing with $$tag"; $(BIN)/buf breaking --against ".git#tag=$$tag"; fi

.PHONY: image lock-image manifests generate examples clients breaking
