#!/usr/bin/env bash
# One run on several machines. Submit it from a checkout on the shared file system:
#   uv sync --extra vllm && sbatch scripts/slurm.sh configs/gsm8k.toml [flags of the orchestrator]
# The first TRAINER_NODES nodes train. The others run a vLLM server for every TENSOR_PARALLEL GPUs.
# Where a node's own name resolves to loopback there, the ranks cannot reach each other. Then set GLOO_SOCKET_IFNAME
# to the network interface between the nodes, such as eth0. Only the trainer gets it: vLLM's ranks stay on loopback.
#SBATCH --job-name=tandem
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:TERM@300
set -euo pipefail

trainer_nodes=${TRAINER_NODES:-1}
width=${TENSOR_PARALLEL:-1}
gpus=${SLURM_GPUS_ON_NODE:?submit this script with sbatch}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if ((${#nodes[@]} <= trainer_nodes)); then
  echo "TRAINER_NODES=$trainer_nodes leaves no node for the servers" >&2
  exit 2
fi

export PATH="$PWD/.venv/bin:$PATH"
# The servers answer only to the key, and the trainer only to the secret. torchrun's ports have no such check, and
# requests are not encrypted: see docs/security.md.
TANDEM_SECRET=$(openssl rand -hex 32)
TANDEM_API_KEY=$(openssl rand -hex 32)
export TANDEM_SECRET TANDEM_API_KEY
# A preemption signals every process, and torchrun would give its ranks only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-3600}
args=(--ckpt.resume-step latest @ "$@" --trainer.address "tcp://0.0.0.0:5555")
if ((${SLURM_RESTART_COUNT:-0})); then  # a rewind that was asked for must not happen again
  args+=(--ckpt.resume-step latest --buffer.from-scratch false)
fi

urls=()
for node in "${nodes[@]:trainer_nodes}"; do
  for ((first = 0; first + width <= gpus; first += width)); do
    port=$((8100 + first))
    urls+=("\"http://$node:$port\"")
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" \
      env -u GLOO_SOCKET_IFNAME CUDA_VISIBLE_DEVICES="$(seq -s, "$first" $((first + width - 1)))" \
      inference "${args[@]}" --inference.host 0.0.0.0 --inference.port "$port" --inference.tensor-parallel "$width" &
  done
done
args+=(--inference.urls "[$(IFS=,; echo "${urls[*]}")]")

for ((rank = 0; rank < trainer_nodes; rank++)); do
  srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[rank]}" \
    torchrun --nnodes="$trainer_nodes" --node-rank="$rank" --nproc-per-node="$gpus" \
    --master-addr="${nodes[0]}" --master-port=29500 -m trainer "${args[@]}" &
done

# The orchestrator takes this script's place, so that Slurm's signal reaches it, and the job ends when it does.
exec orchestrator "${args[@]}" --trainer.address "tcp://${nodes[0]}:5555"
