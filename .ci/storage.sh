# shellcheck shell=bash
# Sourced by .ci/run. Puts SeaweedFS and nginx on PATH. The tests start them, and `mlflow server`, on loopback.

storage_dir="$CACHE/storage"
if [ ! -x "$storage_dir/env/bin/weed" ] || [ ! -x "$storage_dir/env/sbin/nginx" ]; then
    micromamba create -qy -p "$storage_dir/env" --override-channels -c conda-forge seaweedfs=4.18 nginx
fi
# Only these two: the environment's other programs would hide the system's.
mkdir -p "$storage_dir/bin"
ln -sf "$storage_dir/env/bin/weed" "$storage_dir/env/sbin/nginx" "$storage_dir/bin/"
export PATH="$PATH:$storage_dir/bin"
