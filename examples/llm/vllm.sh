#!/bin/sh
# Tunes vLLM for the most tokens for the money. Usage: vllm.sh MODEL [FLAGS OF trimtab tune]
# It needs two GPUs, each of which is taken to cost 2.5 an hour.
model=${1:?give the name or the path of a model}
shift
exec trimtab tune "$@" \
    --serve "vllm serve '$model' --host 127.0.0.1 --port {port} --max-model-len 4096 \
        --tensor-parallel-size {gpus} --max-num-seqs {seqs} --max-num-batched-tokens {tokens}" \
    --param gpus=1,2 --param seqs=32,64,128,256,512 --param tokens=256,1024,2048,8192 \
    --param users=16,32,64,128,256 --where 'tokens >= seqs' \
    --gpus '{gpus}' --price '2.5 * gpus' --baseline gpus=1,seqs=256,tokens=2048,users=32 \
    --maximize output_tokens_per_second_per_price \
    --limit 'ttft_p99_ms<=1000' --limit 'itl_p99_ms<=80' --limit 'error_rate<=0.001' \
    -- trimtab load 'http://127.0.0.1:{port}' --api openai \
    --concurrency '{users}' --prompt-tokens 1024 --output-tokens 256 --duration 60s
