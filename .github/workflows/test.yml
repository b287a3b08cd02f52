name: Test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The lab makes namespaces, loop devices and a virtual machine.
    container: {image: "rust:1.95-bookworm", options: --privileged --init, volumes: ["/dev:/dev"]}
    steps:
      # The upgrade tests build the earlier releases from the full history, and fail without it.
      - uses: actions/checkout@v5
        with: {fetch-depth: 0, persist-credentials: false}
      - uses: ./.github/actions/tools
      - run: .ci/run
