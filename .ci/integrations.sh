# shellcheck shell=bash
# Sourced by .ci/run: a real LiteLLM proxy, in an environment of its own, with outlen's base dependencies.

[ -x "$CACHE/litellm/bin/python" ] || python -m venv --without-pip "$CACHE/litellm"
uv pip install --quiet -p "$CACHE/litellm/bin/python" -r pyproject.toml 'litellm[proxy]==1.108.22'
export OUTLEN_TEST_LITELLM="$CACHE/litellm/bin/litellm"
