//! One run's cluster and processes, and the ways in which it sends calls and runs commands.

use std::fmt::Debug;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::admin::Admin;
use super::dice::{Dice, History};
use super::expected::Model;
use super::transitions::TransitionLog;
use super::vault_stub::VaultStub;
use crate::support::csi::*;
use crate::support::*;

pub struct Run {
    /// They serve the whole run, with no restart.
    pub controllers: [Driver; 2],
    /// A paused controller, which wakes when this many more steps have used the names again.
    sleeper: Option<(Driver, usize)>,
    /// How many more calls are paused past their locks, which takes long.
    pub pauses_left: usize,
    pub admin: Admin,
    pub lab: Lab,
    pub vault: VaultStub,
    pub transitions: TransitionLog,
    pub model: Model,
    pub dice: Dice,
    /// It is dropped last, so that the steps end the output of a failed test.
    pub history: History,
}

impl Run {
    /// The lab must have a cluster of its own.
    pub fn new(mut lab: Lab, seed: u64) -> Self {
        // With the fsid, a repeated delete needs no other proof when its pool has been renamed or deleted.
        let mut config = entry("east", &lab.cluster);
        config["fsid"] = lab.sh("ceph-conf --lookup fsid").into();
        lab.write_config(&json!([config]));
        let vault = VaultStub::for_lab(&lab);
        let transitions = TransitionLog::for_lab(&mut lab);
        // The lab's helpers assume that a pool with the first pool's name has the number 1, so no later pool may get it.
        let mut admin = Admin::connect(&lab.cluster);
        admin.rename_pool(&lab.pool, "first");
        let mut model = Model::default();
        model.add_pool("first");
        Self {
            controllers: [lab.driver(), lab.driver()],
            sleeper: None,
            pauses_left: 0,
            admin,
            lab,
            vault,
            transitions,
            model,
            dice: Dice::new(seed),
            history: History::new(seed),
        }
    }

    /// Adds a detail to the step that is under way.
    pub fn note(&mut self, detail: String) {
        self.history.add(format!("    {detail}"));
    }

    /// Sends the call once, or to both controllers at once, or first from a caller that leaves.
    pub fn send<C>(&mut self, request: C) -> C::Response
    where
        C: Call<Response: Debug + PartialEq + Send> + Clone + Send + Sync,
    {
        let manner = self.dice.below(3);
        let first = self.dice.below(2);
        let delay = Duration::from_millis(1 + self.dice.below(60) as u64);
        if self.dice.one_in(6) && self.sleeper.is_none() && self.pauses_left > 0 {
            self.pause_in(request.clone(), delay);
        }
        let controllers = &self.controllers;
        let until_done = |index: usize| retry(|| controllers[index].call(request.clone()));
        match manner {
            0 => return until_done(first),
            1 => controllers[first].call_and_leave(delay, request.clone()),
            _ => {}
        }
        let mut answers = in_parallel(2, until_done);
        assert_eq!(answers[0], answers[1]);
        answers.remove(0)
    }

    /// Gives the call to a third controller, and pauses that controller at a random moment.
    fn pause_in(&mut self, request: impl Call + Send, after: Duration) {
        self.note(format!("a third controller gets the next call, and is paused after {after:?}"));
        let sleeper = self.lab.driver();
        sleeper.call(ListVolumesRequest::default()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drop(sleeper.call_within(Duration::from_secs(1), request)));
            std::thread::sleep(after);
            sleeper.signal(Signal::STOP);
        });
        self.sleeper = Some((sleeper, 1 + self.dice.below(8)));
        self.pauses_left -= 1;
    }

    /// Counts one step of the paused controller's sleep.
    pub fn wake_sleeper_if_due(&mut self) {
        match &mut self.sleeper {
            Some((_, 0)) => self.wake_sleeper(),
            Some((_, steps)) => *steps -= 1,
            None => {}
        }
    }

    pub fn wake_sleeper(&mut self) {
        if let Some((sleeper, _)) = self.sleeper.take() {
            self.note("the third controller wakes".to_owned());
            sleeper.wake_and_finish();
        }
    }

    /// Gives the call to a third controller, and kills that controller at the named fail point.
    pub fn kill_call_at(&mut self, point: &str, request: impl Call + Clone + Sync) {
        self.note(format!("a third controller gets the next call, and is killed at {point}"));
        let first_client = self.admin.next_client_id();
        let doomed = self.lab.driver_with(|command| _ = command.env("RBD_CSI_STOP_BEFORE", point));
        std::thread::scope(|scope| {
            let call = scope.spawn(|| call_while_aborted(&doomed, &request));
            eventually(&format!("the call reaches {point}"), || doomed.is_paused() || call.is_finished());
            assert!(doomed.is_paused(), "the call ended before {point}: {:?}", call.join().unwrap());
            doomed.stop(Signal::KILL);
        });
        self.admin.expire_leases(first_client);
    }

    /// Runs the command until it succeeds, and returns its report.
    pub fn command(&mut self, arguments: &[&str]) -> Value {
        self.note(format!("rbd-csi {}", arguments.join(" ")));
        self.lab.ask_until_done(arguments)
    }

    /// Like [`Self::command`], but sometimes after a first run that is killed at a random change.
    pub fn repeatable_command(&mut self, arguments: &[&str]) -> Value {
        self.maybe_run_and_kill(arguments);
        self.command(arguments)
    }

    pub fn maybe_run_and_kill(&mut self, arguments: &[&str]) {
        if self.dice.one_in(4) {
            let change = (1 + self.dice.below(12)).to_string();
            self.note(format!("a first run of the next command is killed after change {change}"));
            let first_client = self.admin.next_client_id();
            self.lab.command().args(arguments).env("RBD_CSI_KILL_AT", change).output().unwrap();
            self.admin.expire_leases(first_client);
        }
    }

    pub fn kill_command_at(&mut self, point: &str, arguments: &[&str]) {
        self.note(format!("rbd-csi {}, killed at {point}", arguments.join(" ")));
        let first_client = self.admin.next_client_id();
        let mut command = self.lab.start(arguments, &[("RBD_CSI_STOP_BEFORE", point)]);
        assert!(command.is_interrupted(), "the command ended before {point}");
        drop(command);
        self.admin.expire_leases(first_client);
    }
}

/// Background work may be in the call's way at first. Returns the first other answer, as after a kill.
pub fn call_while_aborted<C: Call + Clone>(controller: &Driver, request: &C) -> Answer<()> {
    let mut answer = Ok(());
    eventually("the call is no longer aborted", || {
        answer = controller.call(request.clone()).map(drop);
        !answer.as_ref().is_err_and(|status| status.code() == Code::Aborted)
    });
    answer
}
