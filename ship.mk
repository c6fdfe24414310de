# The container image, the manifests, and the clients in other languages.
BUILDER ?= docker
IMAGE ?= tokenside:$(if $(filter $(NEWEST_VLLM),$(VLLM)),latest,vllm-$(VLLM))
KUSTOMIZE ?= kubectl kustomize
# Debian's Go libraries lie in a GOPATH, which builds with no network.
GO_LIBRARIES ?= /usr/share/gocode
TS := examples/typescript

image: $(LOCKS)/sidecar.txt ## Build the sidecar's image (BUILDER=docker, podman or buildah; ARGS go to the build)
	$(BUILDER) build --tag $(IMAGE) --build-arg VLLM=$(VLLM) $(ARGS) .

lock-image: | $(UV) ## Pin the image's dependencies again, after `make lock`
	$(PIN) --constraints $(LOCKS)/dev.txt --excludes requirements/not-in-sidecar.txt \
		-o $(LOCKS)/sidecar.txt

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

monitoring: $(READY) ## Try deploy/monitoring's alerts and dashboard, with Prometheus on a live sidecar
	$(BIN)/pytest tests/check_monitoring.py

# The commit of each release. One that git cannot find fails the check.
RELEASES := 27357f8 4afaed0
breaking: $(READY) ## Check proto/ for changes that break a release
	set -e; for release in $(RELEASES); do \
		mkdir -p .cache/releases; \
		git archive --output .cache/releases/$$release.tar $$release buf.yaml proto; \
		$(BIN)/buf breaking --against .cache/releases/$$release.tar; \
	done

.PHONY: image lock-image manifests generate examples clients monitoring breaking
