#!/bin/sh
# Tunes llama.cpp for four users at once. Usage: llama_cpp.sh MODEL.gguf [FLAGS OF trimtab tune]
# The values suit a model of 135M parameters on two cores.
model=${1:?give the path of a GGUF file}
shift
exec trimtab tune "$@" \
    --serve "llama-server -m '$model' -c 4096 --port {port} -t {threads} -np {slots} -b {batch}" \
    --param threads=1,2 --param slots=1,2,4 --param batch=32,128,512 \
    --baseline threads=1,slots=4,batch=512 --trials 10 \
    --maximize output_tokens_per_second --limit 'ttft_p95_ms<=1500' \
    -- trimtab load 'http://127.0.0.1:{port}' --api openai \
    --concurrency 4 --prompt-tokens 64 --output-tokens 16 --duration 4s
