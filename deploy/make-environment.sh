#!/usr/bin/env bash
# For the Dockerfile: make-environment PREFIX SECTION [--libraries-only | PACKAGE...]
# Installs what ./environment.yml lists before the comment that starts SECTION, and the packages.
set -euo pipefail
prefix=$1 section=$2
shift 2
prune=false
if [[ ${1:-} == --libraries-only ]]; then
  prune=true
  shift
fi
[[ ! -f /run/secrets/ca ]] || export MAMBA_SSL_VERIFY=/run/secrets/ca

mapfile -t packages < <(sed -n "/# $section/q; /^dependencies:/,\$ s/^  - //p" environment.yml)
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  "${packages[@]}" "$@"
micromamba clean --yes --quiet --all --force-pkgs-dirs

if $prune; then
  # The loader's files stay, with the authorities for TLS and the record of packages and licences.
  find "$prefix" -mindepth 1 -maxdepth 1 ! -name lib ! -name targets ! -name ssl ! -name conda-meta \
    -exec rm -r {} +
  find "$prefix" \( -name '*.a' -o -name include -o -name cmake -o -name pkgconfig \) -prune \
    -exec rm -r {} +
fi
