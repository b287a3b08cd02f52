//! Helpers that run the driver's commands, such as `rbd-csi move`, in the background or check that they fail.

use std::fs;
use std::io::read_to_string;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::csi::ControllerGetVolumeRequest;
use super::{Driver, Lab, eventually, retry};

/// A command that runs in the background. It is killed when the value is dropped.
pub struct Running {
    child: Child,
    trace: PathBuf,
}

impl Lab {
    /// Starts a command in the background with JSON output. `variables` are added to its environment, to set fail
    /// points.
    pub fn start(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Running {
        self.start_program(self.command(), arguments, variables)
    }

    /// Like [`Self::start`], with another program, such as an earlier release.
    pub fn start_program(&self, mut command: Command, arguments: &[&str], variables: &[(&str, &str)]) -> Running {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let trace = self.path(&format!("command-{}.trace", NEXT.fetch_add(1, Ordering::Relaxed)));
        command
            .arg("--v=0")
            .args(arguments)
            .arg("--output=json")
            .envs(variables.iter().copied())
            .env("RBD_CSI_TRACE", &trace);
        Running { child: command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(), trace }
    }

    /// Runs a command, and asserts that it exits with `code` and prints `words`.
    #[track_caller]
    pub fn assert_fails(&self, arguments: &[&str], code: i32, words: &str) {
        let (actual, out, messages) = self.operate(arguments);
        assert!(
            actual == code && (out.contains(words) || messages.contains(words)),
            "{arguments:?} ended with {actual}: {out}{messages}"
        );
    }

    /// Repeats a command for as long as it fails because other work is in its way, as an operator would. Returns the
    /// command's JSON output.
    #[track_caller]
    pub fn ask_until_done(&self, arguments: &[&str]) -> Value {
        let mut answer = None;
        eventually("the command succeeds", || {
            let (code, out, messages) = self.operate(&[arguments, &["--output=json"]].concat());
            let is_retryable = ["retry", "again", "another process"]
                .iter()
                .any(|words| messages.contains(words) || out.contains(words));
            assert!(code == 0 || is_retryable, "{arguments:?} ended with {code}: {out}{messages}");
            println!("{messages}");
            answer = (code == 0).then(|| serde_json::from_str(&out).unwrap());
            answer.is_some()
        });
        answer.unwrap()
    }

    /// Runs `work` with `pool` in place of the lab's own pool, so that the helpers look for images there.
    pub fn in_pool<T>(&mut self, pool: &str, work: impl FnOnce(&Self) -> T) -> T {
        let own = std::mem::replace(&mut self.pool, pool.to_owned());
        let result = work(self);
        self.pool = own;
        result
    }

    pub fn delete_pool(&self, pool: &str) {
        self.sh(&format!("ceph tell mon.a config set mon_allow_pool_delete true; ceph osd pool rm {pool} {pool} --yes-i-really-really-mean-it"));
    }
}

impl Driver {
    /// Returns `POOL/IMAGE` for the image in which the driver finds the volume now.
    #[track_caller]
    pub fn spec_of(&self, id: &str) -> String {
        let context =
            retry(|| self.call(ControllerGetVolumeRequest { volume_id: id.to_owned() })).volume.unwrap().volume_context;
        format!("{}/{}", context["pool"], context["imageName"])
    }
}

impl Running {
    /// Returns whether the command has reached the named fail point.
    pub fn has_passed(&self, point: &str) -> bool {
        fs::read_to_string(&self.trace).unwrap_or_default().lines().any(|line| line == point)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Resumes the thread that is waiting at the fail point named by `RBD_CSI_HOLD_AT`.
    pub fn release(&self) {
        fs::write(format!("{}.release", self.trace.display()), "").unwrap();
    }
    #[track_caller]
    pub fn await_point(&mut self, point: &str) {
        eventually(&format!("the command reaches {point}"), || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let is_there = self.has_passed(point);
            assert!(
                is_there || !has_ended,
                "it has ended: {}",
                read_to_string(self.child.stderr.take().unwrap()).unwrap()
            );
            is_there
        });
    }

    /// Waits until the command has paused or ended. Returns whether a fail point has paused or killed the command.
    pub fn is_interrupted(&mut self) -> bool {
        let mut ended = None;
        eventually("the command pauses or ends", || {
            ended = self.child.try_wait().unwrap();
            ended.is_some()
                || fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap().contains("State:\tT")
        });
        assert!(
            ended.and_then(|status| status.code()).unwrap_or(0) == 0,
            "{}",
            read_to_string(self.child.stderr.take().unwrap()).unwrap()
        );
        ended.is_none_or(|status| !status.success())
    }

    /// Resumes the command if it is paused, and waits for it to end. Returns its exit code, its JSON output and its
    /// standard error.
    pub fn finish(&mut self) -> (Option<i32>, Value, String) {
        if self.child.try_wait().unwrap().is_none() {
            kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
        }
        eventually("the command ends", || self.child.try_wait().unwrap().is_some());
        let out = read_to_string(self.child.stdout.take().unwrap()).unwrap();
        (
            self.child.wait().unwrap().code(),
            serde_json::from_str(&out).unwrap_or_default(),
            read_to_string(self.child.stderr.take().unwrap()).unwrap(),
        )
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.child.kill().and(self.child.wait()));
    }
}
