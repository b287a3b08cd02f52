name: Release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
defaults:
  run:
    shell: bash -leo pipefail {0}
jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {environment-name: tools, create-args: kubernetes-helm syft}
      - run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: sudo apt-get update && sudo apt-get install --yes buildah
      - run: scripts/release "ghcr.io/${GITHUB_REPOSITORY,,}"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v5
        with: {path: built}
      - name: Gather the files
        run: |
          mkdir files
          for folder in built/*; do (cd "$folder" && sha256sum --check SHA256SUMS && cp rbd-csi-* ../../files/); done
          cd files && sha256sum rbd-csi-* >SHA256SUMS
      - name: Push the image for both architectures
        run: |
          buildah login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          buildah manifest create image
          for archive in files/*.tar; do buildah manifest add image "oci-archive:$archive"; done
          buildah manifest push --all image "docker://ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
      - name: Push the chart
        run: |
          helm registry login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          helm push files/*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY,,}/charts"
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --notes 'CHANGELOG.md says what has changed.' files/*
