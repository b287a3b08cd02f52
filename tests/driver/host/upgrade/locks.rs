//! This version and the last release take over each other's locks, and leave no attribute of a lock behind.
//!
//! The last release stores a lock in three attributes, and this version in two.

use std::time::Duration;

use super::rolling::Version::{self, New, Old};
use crate::support::csi::DeleteVolumeRequest;
use crate::support::*;

fn lock_attributes(lab: &Lab) -> Vec<String> {
    let listing = lab.sh(&format!("rados -p {} listxattr rbd_directory", lab.pool));
    listing.lines().map(str::to_owned).collect()
}

fn blocklisted_clients(lab: &Lab) -> usize {
    lab.sh("ceph osd blocklist ls").lines().count()
}

/// Kills a controller while it holds the lock on the name of the volume "v", which it is deleting. Returns the volume's ID.
fn abandon_lock(lab: &Lab, version: Version) -> String {
    let driver = version.driver(lab, "killed", &[("RBD_CSI_STOP_BEFORE", "delete.trash")]);
    let id = driver.new_volume(lab.request("v", MIB, &[]));
    let request = DeleteVolumeRequest { volume_id: id.clone(), ..Default::default() };
    std::thread::scope(|scope| {
        scope.spawn(|| driver.call_and_leave(Duration::from_secs(60), request));
        eventually("the controller holds the lock", || driver.is_paused());
        driver.stop(rustix::process::Signal::KILL);
    });
    id
}

fn take_over_and_release(killed: Version, survivor: Version, attributes_of_lock: usize) {
    let lab = Lab::alone(&[]);
    let id = abandon_lock(&lab, killed);
    assert_eq!(lock_attributes(&lab).len(), attributes_of_lock);

    let survivor = survivor.driver(&lab, "survivor", &[]);
    retry(|| survivor.delete(&id));
    assert_eq!(blocklisted_clients(&lab), 1, "the survivor must respect the lock, and fence its holder");
    lab.assert_pool_empties();

    // The first attempt succeeds, and fences nobody, only if the survivor has released the whole lock.
    let restarted = killed.driver(&lab, "restarted", &[]);
    let id = restarted.create(lab.request("v", MIB, &[])).unwrap().volume_id;
    restarted.delete(&id).unwrap();
    assert_eq!(blocklisted_clients(&lab), 1);
    lab.assert_pool_empties();
}

#[test]
fn this_version_takes_over_and_releases_the_lock_of_a_killed_old_controller() {
    take_over_and_release(Old, New, 3);
}

#[test]
fn the_last_release_takes_over_and_releases_the_lock_of_a_killed_new_controller() {
    take_over_and_release(New, Old, 2);
}

#[test]
fn abandoned_locks_of_every_version_are_cleared_without_a_retry() {
    for killed in [Old, New] {
        let lab = Lab::alone(&[]);
        abandon_lock(&lab, killed);
        // Version 0.1 took only this RADOS lock, and recorded no holder.
        let digest = "0".repeat(32);
        lab.sh(&format!("rados -p {} lock get rbd_directory rbd-csi.{digest} --lock-duration 1", lab.pool));
        assert!(lock_attributes(&lab).contains(&format!("lock.rbd-csi.{digest}")));

        let driver = lab.driver();
        driver.new_volume(lab.request("other", MIB, &[]));
        eventually("the abandoned locks are cleared", || lock_attributes(&lab).is_empty());
    }
}
