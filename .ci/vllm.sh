#!/usr/bin/env bash
# Builds vLLM for the CPU in the given folder, once: about 3 GB, and 5 to 10 minutes on two cores.
# Later releases than 0.11 clone oneDNN while they build. Needs micromamba and a C++ compiler.
set -euo pipefail
prefix=$1
[ ! -f "$prefix/built" ] || exit 0

[ -x "$prefix/bin/python" ] || micromamba create -qy -p "$prefix" --override-channels -c conda-forge python=3.11 \
    'pytorch=2.8.0=cpu_mkl*' 'torchvision=0.23.0=cpu*' libnuma ninja 'cmake<4' pip 'setuptools<80' 'numpy<2.3'
export PATH="$prefix/bin:$PATH"
export UV_SYSTEM_CERTS=1 # uv trusts the same certificates as the rest of the system
unset PYTHONPATH
install() { uv pip install --quiet -p "$prefix/bin/python" "$@"; }
python -m pip install --quiet uv
install setuptools-scm wheel jinja2 regex packaging

export VLLM_TARGET_DEVICE=cpu VLLM_CPU_DISABLE_AVX512=true MAX_JOBS=${MAX_JOBS:-2} CMAKE_BUILD_TYPE=Release \
    SETUPTOOLS_SCM_PRETEND_VERSION=0.11.0 CMAKE_PREFIX_PATH=$prefix CPATH=$prefix/include LIBRARY_PATH=$prefix/lib
install --no-build-isolation --no-deps --no-binary vllm vllm==0.11.0
# Its own requirements name builds of PyTorch that come from conda-forge here.
python - >"$prefix/requirements.txt" <<'PYTHON'
from importlib.metadata import requires

skipped = ("torch", "intel", "triton", "setuptools", "datasets")
print(*(line for line in requires("vllm") if "extra ==" not in line and not line.startswith(skipped)), sep="\n")
PYTHON
install -r "$prefix/requirements.txt" transformers==4.57.1 torch==2.8.0 --exclude-newer 2025-10-31
install --no-deps intel-extension-for-pytorch==2.8.0
install -r "$(dirname "$0")/../pyproject.toml" torch==2.8.0 "numpy<2.3" # what the middleware needs
touch "$prefix/built"
