# shellcheck shell=bash
# Sourced by .ci/run: the main job on the lowest version of each dependency that pyproject.toml allows.

[ -x "$CACHE/lowest/bin/python" ] || python -m venv --without-pip "$CACHE/lowest"
uv pip install --quiet -p "$CACHE/lowest/bin/python" --resolution lowest-direct --upgrade -r pyproject.toml \
    --extra train --extra serve
(
    export OUTLEN_HOME="$PWD/build/lowest" PYTHONPATH="$PWD/src"
    rm -rf "$OUTLEN_HOME"
    lowest() { "$CACHE/lowest/bin/python" -m outlen "$@"; }
    mkdir -p build && printf 'Name a soup.\nName a cake.\n' >build/lowest.txt
    lowest collect-traces --backend "$OUTLEN_TEST_OLLAMA" --model smol --prompts build/lowest.txt --max-tokens 8 --domain d
    lowest train --domain recipes --trials 2 --out "$OUTLEN_HOME/run"
    test -s "$OUTLEN_HOME/run/report.html"
    grep -q '"mlflow_run": *"' "$OUTLEN_HOME/run/manifest.json"
    lowest publish "$OUTLEN_HOME/run"
    lowest predict recipes "Plan a week of dinners"
)
