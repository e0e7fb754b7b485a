#!/usr/bin/env bash
# Installs the wheel, the sdist and the git repository at HEAD under each Python, and runs the main
# job from outside the checkout. Arguments go to that job:
#
#   scripts/try_installs.sh
#   PYTHONS=python3.12 scripts/try_installs.sh --cap=125 --retention=0
set -euo pipefail
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export PIP_COMPILE=0
unset PYTHONPATH

git clone --quiet "$checkout" source
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >/dev/null

for python in ${PYTHONS:-python3.11 python3.12 python3.13}; do
  export PLATEAU_JAX_CACHE=$scratch/cache/$(basename "$python")
  for package in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
    rm -rf venv runs
    "$python" -m venv venv
    venv/bin/pip install --quiet "$package"
    test -f venv/lib/*/site-packages/plateau_jax/py.typed
    venv/bin/plateau branch_test --arm=reuse_words "$@" >result
    echo "$(venv/bin/python --version), $package: $(grep -m1 '^reuse_words:' result)"
  done
done
