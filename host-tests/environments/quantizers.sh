#!/usr/bin/env bash
# Builds, in the folder given, an environment with the libraries that write quantized safetensors, and has them
# write their checkpoints. It borrows the project's torch and transformers, whatever those libraries pin.
set -euo pipefail
folder=$(realpath -m "$1")
root=$(realpath "$(dirname "$0")/../..")
python=${PROJECT_PYTHON:-$root/.venv/bin/python}
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

"$python" -m venv "$folder"
"$python" -c "$packages" > "$("$folder/bin/python" -c "$packages")/project.pth"
pip=("$folder/bin/pip" install --quiet --no-compile)
"${pip[@]}" datasets device-smi dill logbar loguru maturin ninja nvidia-ml-py py-cpuinfo pypcre threadpoolctl zstandard
"${pip[@]}" --no-deps auto-round==0.16.1 autoawq==0.2.9 compressed-tensors==0.20.1 defuser==0.0.28 gptqmodel==7.7.0 \
    llmcompressor==0.15.0 tokenicer==0.0.14 torchao==0.18.0

cd "$folder"  # gptqmodel leaves logs, and fails with the one worker that it would take on two cores
GPTQMODEL_CPU_WORKERS=2 PYTHONPATH="$root/server/tests" \
    "$folder/bin/python" "$root/host-tests/write_quantized.py" "$folder/models"
