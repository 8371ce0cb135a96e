name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      all:
        description: Also run the exhaustive tests
        type: boolean

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # Its image has chromium, podman and runc. Ubuntu's own chromium is a snap, and it has no chromium-headless-shell.
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Make room for two environments with CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL

      # Left to itself, .ci/run would also ask for Ubuntu's runc, which conflicts with the image's Docker.
      - name: Install bubblewrap, and let it make namespaces under AppArmor
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends bubblewrap uidmap
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          bwrap --unshare-all --ro-bind / / true
          hash chromium podman runc

      - name: Lock the tested versions
        run: |
          pipx install uv
          uv python install 3.11
          uv add --no-sync --requirements /dev/null --constraints constraints.txt

      - run: .ci/run ${{ inputs.all && '--all' || '' }}
