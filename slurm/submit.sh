#!/usr/bin/env bash
# Submits a baseline, then a job array of tests from it, then their pooled report:
#
#   ARMS="repeats muon" ORDERS=6 slurm/submit.sh runs/screen --task=mqar --cap=1000
#
# The flags after the folder are launch.train's. docs/cluster.md has the variables.
set -eo pipefail

fail() {
  echo "Error: $1" >&2
  exit 2
}

[[ $# -ge 1 && $1 != -* ]] || fail "Name the folder first, as in: ARMS=muon $0 runs/screen"
out=$1 job=$(dirname "${BASH_SOURCE[0]}")/job.sbatch
shift
read -ra arms <<<"${ARMS:-}"
read -ra seeds <<<"${SEEDS//,/ }"
read -ra test_flags <<<"${TEST_FLAGS:-}"
# The fewest orders at which one of so many arms can pass, as launch.branch_test chooses them.
fewest=$((${#arms[@]} > 3 ? 5 : ${#arms[@]} > 1 ? 4 : 3))
while ((${#arms[@]} > 12 && 2 ** fewest < 20 * ${#arms[@]})); do ((fewest++)); done
orders=${ORDERS:-$fewest} per_task=${ORDERS_PER_TASK:-3} first=${FIRST_ORDER:-1}
[[ ${#arms[@]} -gt 0 ]] || fail 'Name the arms, as in ARMS="repeats muon:lr=1e-3".'
for count in "$orders" "$per_task" "$first"; do
  [[ $count =~ ^[1-9][0-9]*$ ]] ||
    fail "ORDERS, ORDERS_PER_TASK and FIRST_ORDER must be whole numbers from 1, not $count."
done
((orders <= 100)) || fail "ORDERS can be at most 100, for the exact p."
[[ -z $(printf '%s\n' "${arms[@]}" | sort | uniq -d) ]] || fail "ARMS names an arm twice."

for seed in "${seeds[@]}"; do
  [[ $seed =~ ^(0|[1-9][0-9]{0,8})$ ]] || fail "SEEDS lists whole numbers, as in SEEDS=1,2,3,4,5,6."
done
[[ ${#seeds[@]} -eq 0 || -z $ORDERS$ORDERS_PER_TASK$FIRST_ORDER ]] ||
  fail "With SEEDS, each seed has one data order of its own. Leave the ORDERS variables out."

shared=()
for flag in "$@"; do
  [[ $flag != --dry?run ]] || fail "This submits jobs. Give --dry_run to launch.branch_test itself."
  [[ $flag != --experiment ]] || fail "Write --experiment=FILE.py, with no space."
  [[ $flag != --experiment=* ]] || shared+=("$flag")
done
shared+=("${test_flags[@]}")

# Each submission has its own flag files, so it cannot change a task that is still queued.
mkdir -p "$out/slurm"
plan=$(mktemp -d "$out/slurm/flags.XXXX") tests=()
add_task() { # takes a name, the checkpoint, the first order, and how many orders
  local flags=("${shared[@]}" "--arm=$arm" "--first_order=$3" "--orders=$4") sum folder
  sum=$(cksum <<<"${flags[*]}")
  folder=$out/test_${arm//[^[:alnum:]._]/-}_$1_${sum%% *}
  printf '%s\n' "--checkpoint=$2" "${flags[@]}" "--out=$folder" >"$plan/${#tests[@]}"
  tests+=("$folder")
}
for arm in "${arms[@]}"; do
  for seed in "${seeds[@]}"; do # on the order that --across=seeds would give it
    add_task "seed_$seed" "$out/baseline:seed=$seed" $((1000 + seed)) 1
  done
  for ((start = first; ${#seeds[@]} == 0 && start < first + orders; start += per_task)); do
    count=$((first + orders - start < per_task ? first + orders - start : per_task))
    add_task "from_$start" "$out/baseline" "$start" "$count"
  done
done
after=afterok
if ((${#seeds[@]})); then
  after=afterany # the task of a seed that is not stuck fails, and the report names it
  set -- "$@" "--seeds=$(IFS=, && echo "${seeds[*]}")"
fi

submit() {
  local id
  id=$(sbatch --parsable --kill-on-invalid-dep=yes "$@") ||
    fail "sbatch refused a job. ${baseline:+Those before it are queued: $baseline $array}"
  echo "${id%%;*}" # a federation adds the cluster's name
}
logs=${out//%/%%}/slurm baseline= array=
baseline=$(submit --output="$logs/baseline.log" "$job" train "$@" --out="$out/baseline")
array=$(submit --output="$logs/test_%A_%a.log" --dependency="afterok:$baseline" \
  --array="0-$((${#tests[@]} - 1))" "$job" branch_test --flagfile="$plan/")
shopt -s nullglob # the report also takes the tests of earlier submissions
report=$(submit --output="$logs/report.log" --dependency="$after:$array" \
  "$job" report "${tests[@]}" "$out"/test_*/ --out="$out/report")
echo "Submitted the baseline ($baseline), ${#tests[@]} tests ($array) and their report ($report)."
echo "The verdict will be in $out/slurm/report.log and $out/report/report.html."
