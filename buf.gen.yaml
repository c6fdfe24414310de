# `make generate` runs this with the plugins on PATH. Tokenside's own Python comes from `make proto`.
version: v2
clean: true
plugins:
  - local: protoc-gen-go
    out: examples/go/v1
    opt: module=tokenside/v1
  - local: protoc-gen-go-grpc
    out: examples/go/v1
    opt: module=tokenside/v1

  - local: examples/typescript/node_modules/.bin/protoc-gen-ts_proto
    out: examples/typescript/generated
    strategy: all
    opt:
      - outputServices=grpc-js
      - env=node
      - esModuleInterop=true
      - importSuffix=.js

  - protoc_builtin: python
    protoc_path: [python, -m, grpc_tools.protoc]
    out: .cache/generated-python
  - protoc_builtin: pyi
    protoc_path: [python, -m, grpc_tools.protoc]
    out: .cache/generated-python
  - local: grpc_python_plugin
    out: .cache/generated-python
