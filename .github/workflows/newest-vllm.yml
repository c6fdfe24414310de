# Each week, holds Tokenside against the newest vLLM, so that a release that breaks it is seen early.
name: Newest vLLM

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for two environments of 9 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Find the newest version
        run: |
          make .tools/bin/uv
          echo vllm | .tools/bin/uv pip compile --quiet --no-deps --no-header --no-annotate - \
            | sed 's/^vllm==/VLLM=/' >> "$GITHUB_ENV"
      - name: Lock it, and show what it changes in the code that Tokenside follows
        run: make upgrade
      - name: Compare with its stock server, as a user of that version would get Tokenside
        run: make test-any-version
      - name: Compare with every fast path on, to show what supporting it will take
        run: |
          make digests
          make test-exact ARGS='-k "not each_list_of_versions"'
