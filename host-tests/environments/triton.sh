#!/bin/sh
# Builds an environment with a real Triton Inference Server, which FOLDER/bin/tritonserver starts.
# Needs x86-64 Linux with glibc 2.35 or later, and a Python with a shared libpython.
set -eu

[ $# -eq 1 ] || { echo "usage: $0 FOLDER" >&2; exit 2; }
"${PYTHON:-python3}" -m venv "$1"
folder=$(cd "$1" && pwd)
"$folder/bin/pip" install --quiet nvidia-pytriton==0.7.0

# The wheel has a stub of the Python backend for each version of Python, and none in place.
ask() { "$folder/bin/python" -c "import sysconfig; print(sysconfig.$1)"; }
triton="$(ask 'get_path("purelib")')/pytriton/tritonserver"
cp "$triton/python_backend_stubs/$(ask 'get_python_version()')/triton_python_backend_stub" "$triton/backends/python/"
chmod +x "$triton/bin/tritonserver" "$triton/backends/python/triton_python_backend_stub"

cat > "$folder/bin/tritonserver" <<'SCRIPT'
#!/bin/sh
# The stub takes its packages from the first Python on PATH, and needs NumPy 1 there.
bin=$(cd "$(dirname "$0")" && pwd)
ask() { "$bin/python" -c "import sysconfig; print(sysconfig.$1)"; }
packages=$(ask 'get_path("purelib")')
export PATH="$bin:$PATH"
export LD_LIBRARY_PATH="$packages/nvidia_pytriton.libs:$(ask 'get_config_var("LIBDIR")')${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
triton="$packages/pytriton/tritonserver"
exec "$triton/bin/tritonserver" --backend-directory "$triton/backends" "$@"
SCRIPT
chmod +x "$folder/bin/tritonserver"
