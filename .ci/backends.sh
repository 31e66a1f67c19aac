# shellcheck shell=bash
# Sourced by .ci/run. Starts real Ollama and llama-server on loopback, each serving SmolLM2-135M as `smol`.
# Both decode greedily, so that a test's answer has the same length each time. Ollama's /v1 routes override a model's
# temperature, so this is set by top-k.

backends_dir="$CACHE/backends"
mkdir -p "$backends_dir"

backends_port() {
    python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

backends_wait() { # URL PID LOG
    for _ in $(seq 600); do
        curl -sf -m 5 -o /dev/null "$1" && return
        kill -0 "$2" 2>/dev/null || break
        sleep 0.2
    done
    echo "$1 did not come up. The end of $3:" >&2
    tail -n 30 "$3" >&2
    return 1
}

# Never one prefix for both: Ollama would link llama.cpp's libggml and crash on loading a model.
backends_install() { # PREFIX PROGRAM PACKAGE
    [ -x "$backends_dir/$1/bin/$2" ] || micromamba create -qy -p "$backends_dir/$1" --override-channels -c conda-forge "$3"
}
backends_install ollama ollama 'ollama=0.24.0=cpu*'
backends_install llama llama-server 'llama.cpp=9222=cpu*'

export OUTLEN_TEST_OLLAMA_BIN="$backends_dir/ollama/bin/ollama"
export OUTLEN_TEST_LLAMA_BIN="$backends_dir/llama/bin/llama-server"
export OUTLEN_TEST_OLLAMA_MODELS="$backends_dir/models"

OUTLEN_TEST_OLLAMA="http://127.0.0.1:$(backends_port)"
# Ollama writes a key pair under $HOME.
backends_ollama=(env "HOME=$backends_dir" "OLLAMA_HOST=$OUTLEN_TEST_OLLAMA" "OLLAMA_MODELS=$OUTLEN_TEST_OLLAMA_MODELS"
    OLLAMA_NO_CLOUD=1 OLLAMA_NOPRUNE=1 "$OUTLEN_TEST_OLLAMA_BIN")
"${backends_ollama[@]}" serve >"$backends_dir/ollama.log" 2>&1 &
PIDS+=($!)
backends_wait "$OUTLEN_TEST_OLLAMA/api/version" $! "$backends_dir/ollama.log"

if ! "${backends_ollama[@]}" show smol --parameters 2>/dev/null | grep top_k >/dev/null; then
    HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 python - "$backends_dir/hf" <<'PYTHON'
import sys
from huggingface_hub import snapshot_download

patterns = ["*.json", "model.safetensors", "merges.txt"]
snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=sys.argv[1], allow_patterns=patterns)
PYTHON
    # One thread each: ggml's threads spin, and crawl when several servers share few cores.
    printf 'FROM %s\nPARAMETER num_thread 1\nPARAMETER top_k 1\n' "$backends_dir/hf" >"$backends_dir/Modelfile"
    "${backends_ollama[@]}" create smol -q q8_0 -f "$backends_dir/Modelfile" >"$backends_dir/create.log" 2>&1 ||
        { tail -n 5 "$backends_dir/create.log" >&2; false; }
fi
# Ollama's blob is a plain GGUF file.
OUTLEN_TEST_GGUF=$("${backends_ollama[@]}" show smol --modelfile | sed -n 's/^FROM //p')

OUTLEN_TEST_LLAMA="http://127.0.0.1:$(backends_port)"
"$OUTLEN_TEST_LLAMA_BIN" -m "$OUTLEN_TEST_GGUF" --alias smol --host 127.0.0.1 --port "${OUTLEN_TEST_LLAMA##*:}" \
    --threads 1 --top-k 1 --ctx-size 4096 --offline >"$backends_dir/llama.log" 2>&1 &
PIDS+=($!)
backends_wait "$OUTLEN_TEST_LLAMA/health" $! "$backends_dir/llama.log"

export OUTLEN_TEST_OLLAMA OUTLEN_TEST_LLAMA OUTLEN_TEST_GGUF
