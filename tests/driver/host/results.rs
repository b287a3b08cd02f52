//! Tests of `scripts/lab/results.sh`, which counts the results of every other test.

use std::fs;
use std::process::Command;

use crate::support::*;

/// Runs the script with the functions of `results.sh`. Returns whether it succeeded, and what the report printed.
fn report_after(script: &str, allowed: Option<&str>) -> (bool, String) {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("allowed"), allowed.unwrap_or_default()).unwrap();
    let list = if allowed.is_some() { "allowed" } else { "" };
    let script = format!(
        "source \"$0/common.sh\"; source \"$0/results.sh\"; results=results; mkdir results
         {{ {script}; }} >/dev/null
         report_results {list}"
    );
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", &script, concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/lab")]);
    let output = command.current_dir(dir.path()).env("TESTS", std::env::current_exe().unwrap()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

/// The test runs itself again as the sample, so that the output comes from the real test harness.
#[test]
fn a_test_that_skips_is_not_counted_as_passed() {
    match std::env::var("SAMPLE").as_deref() {
        Ok("pass") => return,
        Ok("skip") => return skip("no moon"),
        Ok("part") => return skip_part("the tides", "no moon"),
        Ok("fail") => {
            skip("no moon");
            panic!("the sample fails after its skip");
        }
        Ok("crash") => std::process::exit(3),
        _ => {}
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let run = |sample: &str| {
        report_after(&format!("SAMPLE={sample} run_tests host \"$TESTS\" --test-threads=2 --exact {name}"), None)
    };
    assert_eq!(run("pass"), (true, "1 passed, 0 failed, 0 skipped\n".to_owned()));
    assert_eq!(run("skip"), (true, format!("Skipped:\n  {name}: no moon\n0 passed, 0 failed, 1 skipped\n")));
    assert_eq!(run("part"), (true, "Skipped:\n  the tides: no moon\n1 passed, 0 failed, 1 skipped\n".to_owned()));
    let (succeeded, report) = run("fail");
    let ending = format!("\n  the sample fails after its skip\nFailed:\n  {name}\n0 passed, 1 failed, 0 skipped\n");
    assert!(!succeeded && report.starts_with("Panics:\n") && report.ends_with(&ending), "{report}");
    let (succeeded, report) = run("crash");
    assert!(!succeeded && report.ends_with("0 passed, 1 failed, 0 skipped\n"), "{report}");
}

#[test]
fn long_test_output_is_complete_after_a_program_has_made_stdout_non_blocking() {
    let long_line = "printf %1000000s | dd oflag=nonblock iflag=fullblock bs=1M status=none";
    let script = format!("run_tests host bash -ec '{long_line}; echo; echo test a ... ok'");
    assert_eq!(report_after(&script, None), (true, "1 passed, 0 failed, 0 skipped\n".to_owned()));
}

#[test]
fn ignored_tests_and_scripts_are_counted_also_where_lines_are_mixed() {
    let guest = "test a ... SKIPPED [b] no moon\\nok\\ntest b ... ok\\r\\ntest c ... 3 points\\nignored, slow\\ntest d ... ignored\\n";
    let script = format!(
        "run_tests guest printf '{guest}'; run_check one skip 'the tides' 'no moon'; run_check two false; skip_check three 'no root'"
    );
    let expected = "Skipped:
  b: no moon
  c: slow
  d: it is ignored with no reason
  the tides: no moon
  three: no root
Failed:
  two
2 passed, 1 failed, 5 skipped
";
    assert_eq!(report_after(&script, None), (false, expected.to_owned()));
}

#[test]
fn a_skip_whose_reason_is_not_allowed_fails_the_run() {
    let script = "run_check one true; skip_check two 'no moon'";
    assert!(report_after(script, Some("# A comment\n\nno moon\n")).0);
    let (succeeded, report) = report_after(script, Some("# no moon\n\nno sun\n"));
    assert!(!succeeded);
    assert!(report.ends_with("not in allowed:\n  two: no moon\n1 passed, 0 failed, 1 skipped\n"), "{report}");
}

#[test]
fn a_run_with_no_test_fails() {
    assert!(!report_after("run_tests host \"$TESTS\" --exact no-such-test", None).0);
}
