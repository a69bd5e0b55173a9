#!/usr/bin/env bash
# What a real GPU can tell in under ten minutes, the most telling first. Each line is also written to gpu.log at once,
# in the folder $OUT if that is set. The argument is the Python to use.
set -uo pipefail
python=$1 deadline=560 failed=0
exec > >(tee "${OUT:-.}/gpu.log") 2>&1

# stage SECONDS ARGUMENTS...: an interrupted pytest still explains the failures that it has seen.
stage() {
    local left=$((deadline - SECONDS))
    local limit=$(($1 < left ? $1 : left))
    shift
    ((limit > 10)) || { echo "== no time is left for: $*"; return; }
    echo "== after $SECONDS s, for at most $limit s: $*"
    timeout --signal=INT --kill-after=15 "$limit" "$python" -u "$@"
    case $? in
        0) ;;
        124 | 137) echo "== cut short" ;;
        *) failed=1 ;;
    esac
}

"$python" -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" 2> /dev/null ||
    { echo "Skipped: $python finds no GPU. make test-cuda runs the tests on a mock."; exit; }

tests=(-m pytest --verbose --tb=short)
stage 130 "${tests[@]}" -m "gpu and not slow" --ignore tests/test_gpu_budget.py
stage 130 "${tests[@]}" -m "not slow" tests/test_gpu_budget.py
stage 170 -m benchmarks --device cuda --rounds 5 llama llama-long --peers eager checkpoint
stage 170 -m benchmarks --device cuda --rounds 5 llama --peers compile+checkpoint
stage 560 "${tests[@]}" -m "gpu and slow"

# A stage that was cut short has no status to say that one of its tests failed.
((!failed)) && ! grep -qwE 'FAILED|ERROR' "${OUT:-.}/gpu.log"
