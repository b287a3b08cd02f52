name: Nightly
on:
  schedule:
    - cron: 17 2 * * *
  workflow_dispatch:
permissions:
  contents: read
jobs:
  slow:
    strategy:
      fail-fast: false
      matrix:
        command:
          - scripts/test --all --thorough --strict
          - scripts/test --ceph=trixie --kernel=trixie
          - scripts/test --ceph=forky --kernel=forky
          - scripts/test --guest --kernel=bullseye
          - scripts/test --image
          - scripts/test --image --ceph=trixie --kernel=trixie
          - scripts/test --image --ceph=forky --kernel=forky
          - scripts/test --image --ceph=forky --guest key_types nbd::a_whole_life
          - scripts/fuzz 3600
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 240
    # The lab makes namespaces, loop devices and a virtual machine.
    container: {image: "rust:1.95-bookworm", options: --privileged --init, volumes: ["/dev:/dev"]}
    steps:
      # The upgrade tests build the earlier releases from the full history, and fail without it.
      - uses: actions/checkout@v5
        with: {fetch-depth: 0, persist-credentials: false}
      - uses: ./.github/actions/tools
      - run: ${{ matrix.command }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: failing-inputs-${{ strategy.job-index }}
          path: |
            target/fuzz/crash-*
            target/fuzz/timeout-*
            target/fuzz/oom-*
          if-no-files-found: ignore
