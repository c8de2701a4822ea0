#!/usr/bin/env bash
# Builds, in the folder given, an environment with the agent frameworks. The server runs from the project's own.
set -euo pipefail
folder=$(realpath -m "$1")
root=$(realpath "$(dirname "$0")/../..")

"${PROJECT_PYTHON:-$root/.venv/bin/python}" -m venv "$folder"
"$folder/bin/pip" install --quiet --no-compile httpx psutil pytest dspy==3.5.1 litellm==1.115.1 openai-agents==0.30.0 \
    langchain==1.7.1 langchain-anthropic==1.9.3 langchain-openai==1.8.11 'pydantic-ai-slim[anthropic,openai]==2.85.0'
