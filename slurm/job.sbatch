#!/usr/bin/env bash
# Runs `python -m launch.COMMAND FLAGS...`, and resumes after pre-emption or the time limit:
#
#   sbatch slurm/job.sbatch branch_test --arm=muon --out=runs/muon
#
# Edit these for your cluster, or set SBATCH_PARTITION, SBATCH_GPUS, SBATCH_TIMELIMIT and so on.
#SBATCH --job-name=plateau_jax
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@90
#SBATCH --open-mode=append

words=("launch.$1" "${@:2}")
# In an array, a last flag such as --flagfile=FOLDER/ names that folder's file for this task.
[[ ${words[-1]} != --flagfile=*/ ]] || words[-1]+=${SLURM_ARRAY_TASK_ID:-}

job='' is_signalled='' is_late=''
stop() {
  is_signalled=yes
  kill -TERM "$job" 2>/dev/null
}
# On pre-emption and on scancel, Slurm signals the job itself and decides whether it is requeued.
trap stop TERM
trap 'is_late=yes; stop' USR1
"${PYTHON:-python}" -m "${words[@]}" &
job=$!
[[ -z $is_signalled ]] || stop # the signal came before the job had a number
while kill -0 "$job" 2>/dev/null; do wait "$job"; done # a signal ends a wait early
wait "$job"
status=$?

# 75 is "saved and stopped", and 143 is SIGTERM before there was anything to save.
if [[ $is_late && ($status -eq 75 || $status -eq 143) ]]; then
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
