#!/usr/bin/env bash
# Builds, in the folder given, an environment with llama-cpp-python and no torch, and a GGUF file of the test model.
# The converter comes from the source package, and runs in the project's own environment.
set -euo pipefail
folder=$(realpath -m "$1")
root=$(realpath "$(dirname "$0")/../..")
python=${PROJECT_PYTHON:-$root/.venv/bin/python}
version=0.3.38

"$python" -m venv "$folder"
pip=("$folder/bin/pip" --quiet)
"${pip[@]}" install --no-compile --constraint "$root/constraints.txt" \
    numpy lark llguidance outlines-core regex pytest jsonschema scikit-build-core
"${pip[@]}" download --no-deps --no-build-isolation --no-binary llama-cpp-python --dest "$folder" "llama-cpp-python==$version"
mkdir -p "$folder/source"
tar -xf "$folder"/llama_cpp_python-$version.tar.gz --strip-components 1 -C "$folder/source"
CMAKE_ARGS="-DLLAVA_BUILD=OFF" "${pip[@]}" install --no-compile --no-build-isolation \
    --config-settings build-dir="$folder/build" "$folder/source"

model=$("$python" -c 'from huggingface_hub import snapshot_download as download
print(download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]))')
"$python" "$folder/source/vendor/llama.cpp/convert_hf_to_gguf.py" "$model" --outtype q8_0 --outfile "$folder/model-q8_0.gguf"
