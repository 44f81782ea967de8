# shellcheck shell=bash
# Runs GoogleTest programs, and reports on them all together: call run_tests for each, then summarize.
#
# It reads their text output. Unlike the JSON report, that survives a crash, and it includes what
# forked ranks and sanitizers print. Each outcome becomes a record, one line with tabs between fields:
#   planned COUNT | passed NAME | skipped NAME REASON | failed NAME LINE...

# Shows the failure NAME with all of its LINEs on descriptor 3, and records the first few.
record_failure() {
  local line lines=() IFS=$'\t'
  printf '%s\n' "" "FAILED: $1" "${@:2}" "" >&3
  for line in "${@:2}"; do
    line=${line//$'\t'/ }
    # Short enough for one write to a pipe, so that the records of shards cannot mix.
    [[ -z $line ]] || ((${#lines[@]} == 8)) || lines+=("${line:0:200}")
  done
  printf 'failed\t%s\t%s\n' "$1" "${lines[*]}"
}

# Turns the output of the shard NAME into records.
read_shard() {
  local line test='' reason='' output=() left='' failed=0 status=unknown
  while IFS= read -r line; do
    # Not at the end of the input: a process that outlives the shard may keep the pipe open.
    if [[ $line == *'[ SHARD EXIT ] '* ]]; then
      status=${line##* }
      break
    elif [[ -z $test ]]; then
      case $line in
        '[==========] Running '*)
          read -r _ _ left _ <<<"$line"
          printf 'planned\t%s\n' "$left"
          ;;
        *'[ RUN      ] '*) test=${line##*] } reason='' output=() left=$((left - 1)) ;;
        '['*'] '* | 'Note: '*) ;;
        *) output+=("$line") ;;
      esac
    elif [[ $line == *"[  FAILED  ] $test"[\ ,]* ]]; then
      record_failure "$test" "${output[@]}"
      test='' output=() failed=1
    elif [[ $line == *"[  SKIPPED ] $test "* || ($line == *"[       OK ] $test "* && -n $reason) ]]; then
      # GoogleTest says OK if only a forked rank skipped.
      printf 'skipped\t%s\t%s\n' "$test" "${reason:-no reason was given}"
      test='' output=()
    elif [[ $line == *"[       OK ] $test "* ]]; then
      printf 'passed\t%s\n' "$test"
      test='' output=()
    else
      if ((${#output[@]} > 0)) && [[ ${output[-1]} == *': Skipped' ]]; then
        reason=${line:-no reason was given}
      fi
      output+=("$line")
    fi
  done

  local ending="$1 ended with status $status"
  [[ $status == 142 ]] && ending="$1 hung, and its watchdog ended it"
  if [[ -n $test ]]; then
    record_failure "$test" "$ending" "${output[@]}"
  elif [[ $left != 0 || ($status != 0 && $status$failed != 11) ]]; then
    # Outside any test, as when it cannot start, or when a sanitizer finds a leak at exit.
    record_failure "$1" "$ending" "${output[@]}"
  fi
  for (( ; left > 0; --left)); do printf 'skipped\t%s\t%s\n' "$1" "their shard ended early"; done
}

# Runs shard INDEX of COMMAND..., and prints its records.
run_shard() {
  {
    GTEST_SHARD_INDEX=$1 "${@:2}" --gtest_brief=0 --gtest_color=no --gtest_print_time=1 3>&-
    printf '\n[ SHARD EXIT ] %s\n' $?
  } 2>&1 | read_shard "${2##*/} (shard $(($1 + 1)) of $GTEST_TOTAL_SHARDS)"
}

# Passes records on. Every few seconds, it shows their count on descriptor 3.
show_progress() {
  local kind rest planned=0 finished=0 shown=$SECONDS
  while IFS=$'\t' read -r kind rest; do
    if [[ $kind == planned ]]; then
      planned=$((planned + rest))
      continue
    fi
    printf '%s\t%s\n' "$kind" "$rest"
    if ((++finished < planned && SECONDS >= shown + 5)); then
      echo "  $finished of $planned" >&3
      shown=$SECONDS
    fi
  done
}

# Runs PROGRAM of $build with ARGUMENTS..., and adds to $records. Only summarize reports a failure.
# Many tests wait for a deadline, so three run at a time, unless $shards gives another number.
# Those on a GPU need it to themselves.
run_tests() {
  local count=${shards:-3}
  has_gpu && count=1
  echo "Running $1"
  {
    records+=$(seq 0 $((count - 1)) | GTEST_TOTAL_SHARDS=$count xargs -P "$count" -I {} \
      bash -c "$(declare -f record_failure read_shard run_shard)"'; run_shard "$@"' bash {} \
      "$build/bin/$1" "${@:2}" | show_progress) ||
      records+=$'\n'$(record_failure "$1" "its shards could not be run")
  } 3>&1
  records+=$'\n'
}

# Counts the whole of PROGRAM as one test, skipped for REASON.
skip_tests() { records+=$(printf 'skipped\t%s\t%s' "$1" "$2")$'\n'; }

# Ends with the totals, and fails if a test did. The failures come again in brief, few enough to fit
# in the last 100 lines of a log.
summarize() {
  awk -F '\t' '
    BEGIN { print "" }
    $1 == "passed" { ++passed }
    $1 == "skipped" { ++skipped; if (!times[$3]++) reasons[++distinct] = $3 }
    $1 == "failed" && ++failed <= 25 {
      print "FAILED: " $2
      if (failed <= 6) for (i = 3; i <= NF; ++i) print "    " $i
    }
    END {
      if (failed > 25) print "FAILED: " failed - 25 " more, shown above"
      for (i = 1; i <= distinct; ++i) print "Skipped " times[reasons[i]] ": " reasons[i]
      printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
      exit failed > 0
    }' <<<"${records:-}"
}
