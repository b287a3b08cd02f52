# shellcheck shell=bash
# Counts the tests that passed, failed and were skipped. Each part of a run leaves its output in a file in the folder $results.
#
# Rust's test harness reports "ok" for a test that returns early. Such a test first prints "SKIPPED [its name] the reason",
# and is then counted as skipped. A line with any other name stands for a check that was left out, and is one more skip.
# Results are read from the output because that is all that leaves the guest and the lab's namespaces.

# Usage: run_with_log LOG COMMAND...
# Shows the command's output, and keeps it in LOG. The command writes to the file and not to a pipe, because Ceph's programs
# make a pipe non-blocking for all processes that share it. A long output would then end the tests with EAGAIN.
run_with_log() {
  local log=$1
  shift
  : >"$log"
  (
    subshell=$BASHPID
    tail --lines=+1 --follow --sleep-interval=0.1 --pid="$subshell" "$log" &
    "$@" >>"$log" 2>&1
  ) | (trap '' INT && exec cat)
}

# Usage: run_tests PART COMMAND...
# Runs a command that prints its results as Rust's test harness does. A failure is recorded, and the run goes on.
run_tests() {
  local log=${results:?}/$1
  shift
  if ! run_with_log "$log" "$@"; then
    printf '\nThe command has failed.\n' >>"$log"
  fi
}

# Usage: run_check NAME COMMAND...
# Runs a script that counts as one test.
run_check() {
  local outcome=ok
  if ! run_with_log "${results:?}/$1" "${@:2}"; then outcome=FAILED; fi
  printf '\ntest %s ... %s\n' "$1" "$outcome" >>"$results/$1"
}

# Usage: skip_check NAME REASON
skip_check() { skip "$@" >"${results:?}/$1"; }

# Usage: outcomes_in LOG
# Prints a line for each test, with tabs between its outcome, its name and the reason for a skip.
outcomes_in() {
  local line name='' failures=0 has_failed=false
  local -A outcomes=() reasons=()
  local skip_line='SKIPPED \[([^]]+)\] (.+)$' test_line='^test ([^ ]+)( - should panic)? \.\.\. (.*)$'
  while IFS= read -r line; do
    line=${line%$'\r'}
    if [[ $line =~ $skip_line ]]; then
      reasons[${BASH_REMATCH[1]}]=${BASH_REMATCH[2]}
      line=${line%"${BASH_REMATCH[0]}"}
    fi
    if [[ $line =~ $test_line ]]; then name=${BASH_REMATCH[1]} line=${BASH_REMATCH[3]}; fi
    if [[ $line == 'The command has failed.' ]]; then has_failed=true; fi
    # Another test may print between a name and its outcome, which then starts a later line.
    [[ $name ]] || continue
    case $line in
    ok*) outcomes[$name]=passed ;;
    FAILED*) outcomes[$name]=failed failures=$((failures + 1)) ;;
    'ignored, '*) reasons[$name]=${line#ignored, } ;;
    ignored*) reasons[$name]='it is ignored with no reason' ;;
    *) continue ;;
    esac
    name=''
  done <"$1"

  for name in "${!reasons[@]}"; do
    if [[ ${outcomes[$name]:-} != failed ]]; then outcomes[$name]=skipped; fi
  done
  for name in "${!outcomes[@]}"; do
    printf '%s\t%s\t%s\n' "${outcomes[$name]}" "$name" "${reasons[$name]:-}"
  done
  if $has_failed && ((failures == 0)); then
    printf 'failed\t%s\t\n' "${1##*/} (it stopped with an error, outside of any test)"
  fi
}

# Usage: is_allowed REASON LIST
# Only the start is compared, since the output of another test can follow a reason on the same line.
is_allowed() {
  local entry
  while IFS= read -r entry; do
    if [[ $entry && $entry != '#'* && $1 == "$entry"* ]]; then return 0; fi
  done <"$2"
  return 1
}

# Usage: report_results [LIST]
# Prints the skips, the failures and the counts. It fails if a test has failed or if there was no test.
# With the file LIST, it also fails if the reason for a skip is not a line of that file.
report_results() {
  local list=${1:-} log outcome name reason passed=0 failed=() skipped=() unlisted=()
  for log in "${results:?}"/*; do
    [[ -e $log ]] || continue
    while IFS=$'\t' read -r outcome name reason; do
      case $outcome in
      passed) passed=$((passed + 1)) ;;
      failed) failed+=("$name") ;;
      skipped)
        skipped+=("$name: $reason")
        if [[ $list ]] && ! is_allowed "$reason" "$list"; then unlisted+=("$name: $reason"); fi
        ;;
      esac
    done < <(outcomes_in "$log" | sort)
  done

  print_list "Skipped:" "${skipped[@]}"
  if ((${#failed[@]})); then print_panics; fi
  print_list "Failed:" "${failed[@]}"
  print_list "These skips fail the run, because their reasons are not in $list:" "${unlisted[@]}"
  local total=$((passed + ${#failed[@]} + ${#skipped[@]}))
  if ((total == 0)); then echo "The run fails, because no test matches the filters."; fi
  echo "$passed passed, ${#failed[@]} failed, ${#skipped[@]} skipped"
  ((total > 0 && ${#failed[@]} == 0 && ${#unlisted[@]} == 0))
}

# Repeats the place and the message of each panic, because a CI system may keep only the end of a long output.
print_panics() {
  local lines
  mapfile -t lines < <(grep --no-filename --no-group-separator --text -A1 "^thread '.* panicked at " "${results:?}"/* | cut -c1-1000)
  print_list "Panics:" "${lines[@]}"
}

# Usage: print_list HEADING ITEM...
print_list() {
  (($# > 1)) || return 0
  echo "$1"
  printf '  %s\n' "${@:2}"
}
