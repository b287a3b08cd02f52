//! This version runs beside the last release, as it does during a rolling upgrade. `node/upgrade.rs` has the cases that
//! run with each mounter.

use std::time::Duration;

use rustix::process::Signal;

use super::{restored_byte, staged_byte, volume_with_snapshot};
use crate::support::csi::{DeleteVolumeRequest, NodeStageVolumeRequest};
use crate::support::*;

#[derive(Clone, Copy)]
pub enum Version {
    Old,
    New,
}

use Version::{New, Old};

impl Version {
    pub fn driver(self, lab: &Lab, node: &str, variables: &[(&str, &str)]) -> Driver {
        let mut command = match self {
            Old => Release::LAST.command(lab),
            New => lab.command(),
        };
        command.args(["--enable-fencing", "--nodeid", node]).envs(variables.iter().copied());
        Driver::start(&lab.path(""), command)
    }
}

#[test]
fn two_controllers_race_for_each_call_and_serve_each_others_volumes() {
    let lab = Lab::alone(&[]);
    let old = Release::LAST.driver(&lab, &["--nodeid=old"]);
    let (drivers, spots) =
        ([old, lab.driver_with(|command| _ = command.arg("--nodeid=new"))], ["old", "new"].map(|name| lab.spot(name)));
    let raw = block(Mode::SingleNodeWriter);
    fn on_both<T: Send + PartialEq + std::fmt::Debug>(
        drivers: &[Driver; 2],
        call: impl Fn(&Driver) -> Answer<T> + Sync,
    ) -> T {
        let mut answers = in_parallel(2, |index| retry(|| call(&drivers[index])));
        assert_eq!(answers[0], answers[1]);
        answers.remove(0)
    }
    for round in 0..rounds(4, 20) {
        let (first, second) = (round % 2, 1 - round % 2);
        let id = on_both(&drivers, |driver| driver.create(lab.request("v", MIB, &[]))).volume_id;
        drivers[first].stage(&id, &spots[first], &raw).unwrap();
        write_device(spots[first].staging.join(&id), 0, &pattern(7)).unwrap();
        assert_refused(drivers[second].stage(&id, &spots[second], &raw), Code::FailedPrecondition, "in use");
        assert_refused(drivers[second].delete(&id), Code::FailedPrecondition, "in use");
        let snapshot = on_both(&drivers, |driver| driver.snapshot("s", &id));
        drivers[first].take_down(&id, &spots[first]);
        on_both(&drivers, |driver| driver.delete(&id));

        let restored = on_both(&drivers, |driver| driver.create(lab.copy_request("restored", 0, &snapshot))).volume_id;
        on_both(&drivers, |driver| driver.delete_snapshot(&snapshot));
        assert_eq!(lab.first_byte(&restored), 7);
        on_both(&drivers, |driver| driver.delete(&restored));
    }
    lab.assert_pool_empties();
    assert_eq!(lab.sh("ceph osd blocklist ls"), "");
}

/// One controller pauses just before it moves a volume to the trash. The other finishes the delete and uses the name again.
fn a_paused_controller_cannot_harm_a_later_volume(paused: Version, steady: Version) {
    let lab = Lab::alone(&[]);
    let (paused, steady) =
        (paused.driver(&lab, "a", &[("RBD_CSI_STOP_BEFORE", "delete.trash")]), steady.driver(&lab, "b", &[]));
    let first = steady.new_volume(lab.request("v", MIB, &[]));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            paused.call_and_leave(
                Duration::from_secs(20),
                DeleteVolumeRequest { volume_id: first.clone(), ..Default::default() },
            )
        });
        eventually("the controller is about to move the image", || paused.is_paused());
    });
    retry(|| steady.delete(&first));
    let second = retry(|| steady.create(lab.request("v", MIB, &[]))).volume_id;
    lab.mark(&second, 7);
    paused.wake_and_finish();
    assert_eq!(staged_byte(&lab, &steady, &second), 7);
    steady.delete(&second).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn the_new_controller_takes_the_lock_of_a_paused_old_controller() {
    a_paused_controller_cannot_harm_a_later_volume(Old, New);
}

#[test]
fn the_old_controller_takes_the_lock_of_a_paused_new_controller() {
    a_paused_controller_cannot_harm_a_later_volume(New, Old);
}

/// The first controller publishes a volume to a node, which then hangs. The second controller fences that node, and
/// publishes the volume to another node.
fn a_lost_node_is_fenced([first, second]: [Version; 2], [lost, next]: [Version; 2]) {
    let (lab, raw) = (Lab::alone(&[]), block(Mode::SingleNodeWriter));
    let ([lost, next], [at_lost, at_next]) =
        ([lost.driver(&lab, "lost", &[]), next.driver(&lab, "next", &[])], [lab.spot("lost"), lab.spot("next")]);
    let first = first.driver(&lab, "controller", &[]);
    let id = first.new_volume(lab.request("v", MIB, &[("imageFeatures", "layering")]));
    let publish_context = first.attach(&id, "lost", &raw).unwrap();
    let stage_on_lost = NodeStageVolumeRequest { publish_context, ..stage_request(&id, &at_lost, &raw) };
    lost.call(stage_on_lost.clone()).unwrap();
    write_device(at_lost.staging.join(&id), 0, &pattern(1)).unwrap();
    drop(first);

    let second = second.driver(&lab, "controller", &[]);
    lab.signal_daemons("lost ", "STOP");
    assert_refused(second.attach(&id, "next", &raw), Code::FailedPrecondition, "published to node lost");
    retry(|| second.detach(&id, "lost"));
    let publish_context = retry(|| second.attach(&id, "next", &raw));
    let stage_on_next = NodeStageVolumeRequest { publish_context, ..stage_request(&id, &at_next, &raw) };
    retry(|| next.call(stage_on_next.clone()));
    let device = at_next.staging.join(&id);
    assert!(read_device(&device, 0, pattern(1).len()) == pattern(1));
    write_device(&device, 0, &pattern(2)).unwrap();

    lab.signal_daemons("lost ", "CONT");
    assert!(write_device(at_lost.staging.join(&id), 0, &pattern(3)).is_err());
    assert_eq!(lab.first_byte(&id), 2);
    lost.take_down(&id, &at_lost);
    next.take_down(&id, &at_next);
    assert_refused(lost.call(stage_on_lost), Code::FailedPrecondition, "not published to node lost");
    second.detach(&id, "next").and(second.delete(&id)).unwrap();
    lab.assert_pool_empties();
}

#[test]
fn the_new_controller_fences_an_old_node_by_the_old_controllers_attachment_record() {
    a_lost_node_is_fenced([Old, New], [Old, New]);
}

#[test]
fn the_old_controller_fences_a_new_node_by_the_new_controllers_attachment_record() {
    a_lost_node_is_fenced([New, Old], [New, Old]);
}

#[test]
fn the_old_controller_fences_a_new_node_that_it_has_published_to() {
    a_lost_node_is_fenced([Old, Old], [New, New]);
}

#[test]
fn the_new_controller_fences_an_old_node_that_it_has_published_to() {
    a_lost_node_is_fenced([New, New], [Old, Old]);
}

#[test]
fn the_last_release_serves_what_this_version_has_moved_reverted_or_snapshotted() {
    let lab = Lab::alone(&[]);
    let (old, new, target) = (Release::LAST.driver(&lab, &[]), lab.driver(), lab.new_pool("target"));
    let [moved, reverted] = ["moved", "reverted"].map(|name| volume_with_snapshot(&lab, &new, name, &[]));
    lab.ask(&["move", &moved.0, "--pool", &target]);
    lab.ask(&["revert", &reverted.0, "--to", &reverted.1]);
    let group = new.group_snapshot("group", std::slice::from_ref(&reverted.0)).unwrap();
    assert!(new.stop(Signal::TERM).success());

    assert_eq!(restored_byte(&lab, &old, member_of(&group, &reverted.0)), 1);
    retry(|| old.delete_group_snapshot(&group));
    for ((id, snapshot), byte) in [(moved, 2), (reverted, 1)] {
        assert_eq!((staged_byte(&lab, &old, &id), restored_byte(&lab, &old, &snapshot)), (byte, 1), "{id}");
        retry(|| old.delete(&id).and(old.delete_snapshot(&snapshot)));
    }
    lab.assert_pool_empties();
    eventually("the target pool is empty", || lab.cluster.objects(&target).is_empty());
}
