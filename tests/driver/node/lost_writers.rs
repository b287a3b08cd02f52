//! Scenarios with a writer whose watch Ceph has dropped. `connect(false)` cuts node `a` off from Ceph, and
//! `connect(true)` reconnects it.

use std::thread;

use serde_json::Value;

use crate::support::*;

/// Image features with which a writer holds the exclusive lock.
pub const LOCKING: &str = "layering,exclusive-lock,object-map,fast-diff";
const YEAR: i64 = 365 * 86_400;

/// A raw block volume that a node has staged and written.
pub struct WrittenVolume {
    pub id: String,
    pub spot: Spot,
    /// The address of the node's Ceph client.
    pub address: String,
}

impl WrittenVolume {
    pub fn on(lab: &Lab, node: &Driver, name: &str, features: &str) -> Self {
        Self::stage(lab, node, node.new_volume(lab.request(name, 16 * MIB, &[("imageFeatures", features)])))
    }

    pub fn stage(lab: &Lab, node: &Driver, id: String) -> Self {
        let spot = lab.spot(&format!("a {}", image_of(&id)));
        node.stage(&id, &spot, &block(Mode::SingleNodeWriter)).unwrap();
        write_device(spot.staging.join(&id), 0, &pattern(1)).unwrap();
        let clients = attachments(lab, &id)["clients"].as_object().unwrap().clone();
        let address = clients.values().next().unwrap()["address"].as_str().unwrap().to_owned();
        Self { id, spot, address }
    }

    pub fn write(&self, seed: u8) -> std::io::Result<()> {
        write_device(self.spot.staging.join(&self.id), 0, &pattern(seed))
    }

    pub fn blocklist_by_hand(&self, lab: &Lab) {
        lab.sh(&format!("ceph osd blocklist add {} 25", self.address));
    }

    pub fn await_lost_watch(&self, lab: &Lab) {
        let status = format!("rbd status {}", lab.spec(&self.id));
        eventually("Ceph has dropped the node's watch", || !lab.sh(&status).contains(&self.address));
    }

    /// Returns how many seconds the client's blocklist entry has left, or `None` if the client has no entry.
    pub fn fenced_for(&self, lab: &Lab) -> Option<i64> {
        let listing = lab.sh("ceph osd blocklist ls");
        let line = listing.lines().find(|line| line.starts_with(&format!("{} ", self.address)))?;
        let until: jiff::Timestamp = line.split(' ').nth(1).unwrap().parse().unwrap();
        Some(until.as_second() - jiff::Timestamp::now().as_second())
    }

    pub fn is_fenced_for_years(&self, lab: &Lab) -> bool {
        self.fenced_for(lab).is_some_and(|seconds| seconds > 2 * YEAR)
    }
}

/// Returns the attachment records in the image's metadata.
pub fn attachments(lab: &Lab, id: &str) -> Value {
    serde_json::from_str(&lab.sh(&format!("rbd image-meta get {} .rbd-csi/nodes || echo {{}}", lab.spec(id)))).unwrap()
}

/// Runs `work` while node `a` is cut off, and reconnects the node also if `work` fails.
pub fn while_cut_off(connect: impl Fn(bool), work: impl FnOnce() + Send) {
    connect(false);
    let outcome = thread::scope(|scope| scope.spawn(work).join());
    connect(true);
    outcome.unwrap();
}

/// Starts the driver of a node with `--enable-fencing=false`.
pub fn node_without_the_flag(lab: &Lab, name: &str) -> Driver {
    lab.driver_with(|command| _ = command.args(["--enable-fencing=false", "--nodeid", name]))
}

pub fn a_call_that_needs_the_lock_fences_its_owner_for_years(lab: &Lab, a: &Driver, connect: impl Fn(bool)) {
    let (b, raw) = (node_without_the_flag(lab, "b"), block(Mode::SingleNodeWriter));
    let steps = ["snapshot", "clone", "group snapshot", "growth", "reader", "snapshot removal", "delete"];
    let volumes = steps.map(|step| WrittenVolume::on(lab, a, step, LOCKING));
    let at_b = lab.spot("b");
    let to_remove = b.snapshot("to remove", &volumes[5].id).unwrap();
    // Taking the snapshot may have moved the exclusive lock. This write brings the lock back to node `a`.
    volumes[5].write(1).unwrap();

    while_cut_off(connect, || {
        volumes.iter().for_each(|volume| volume.await_lost_watch(lab));
        in_parallel(steps.len(), |index| {
            let id = &volumes[index].id;
            match steps[index] {
                "snapshot" => drop(retry(|| b.snapshot("s", id))),
                "clone" => drop(retry(|| b.create(lab.copy_request("copy", 16 * MIB, id)))),
                "group snapshot" => drop(retry(|| b.group_snapshot("g", std::slice::from_ref(id)))),
                "growth" => drop(retry(|| b.expand(id, 32 * MIB))),
                "snapshot removal" => retry(|| b.delete_snapshot(&to_remove)),
                "delete" => retry(|| b.delete(id)),
                _ => {
                    let spot = lab.spot("reader");
                    retry(|| b.stage(id, &spot, &block(Mode::MultiNodeReaderOnly)));
                    b.take_down(id, &spot);
                }
            }
        });
        for (step, volume) in steps.iter().zip(&volumes) {
            assert!(volume.is_fenced_for_years(lab), "{step}: fenced for {:?} s", volume.fenced_for(lab));
        }
        b.stage(&volumes[0].id, &at_b, &raw).unwrap();
        write_device(at_b.staging.join(&volumes[0].id), 0, &pattern(3)).unwrap();
    });

    assert!(volumes[0].write(2).is_err());
    b.take_down(&volumes[0].id, &at_b);
    assert_eq!(lab.first_byte(&volumes[0].id), 3);
    volumes.iter().for_each(|volume| a.take_down(&volume.id, &volume.spot));
}

/// `blocklist_briefly` runs while node `a` is cut off, and gives the old writer a short blocklist entry.
pub fn a_short_blocklist_entry_is_replaced_when_it_expires(
    lab: &Lab,
    a: &Driver,
    old: &WrittenVolume,
    blocklist_briefly: impl FnOnce() + Send,
    connect: impl Fn(bool),
) {
    let at_b = lab.spot("b");
    let node_plugin = || lab.driver_with(|command| _ = command.args(["--nodeserver", "--nodeid=b"]));
    let mut b = node_plugin();

    while_cut_off(connect, || {
        blocklist_briefly();
        retry_also_on(&[Code::FailedPrecondition], || b.stage(&old.id, &at_b, &block(Mode::SingleNodeWriter)));
        write_device(at_b.staging.join(&old.id), 0, &pattern(3)).unwrap();
        // The entry must be renewed even if the process that has fenced the writer is gone.
        b.stop(rustix::process::Signal::KILL);
        // A node plugin does not manage the rbd-fuse daemons of an earlier process, so with rbd-fuse a controller must
        // renew the entry.
        b = if lab.mounter == "rbd" { node_plugin() } else { lab.driver() };
        eventually("the entry is replaced by a lasting entry", || old.is_fenced_for_years(lab));
    });

    assert!(old.write(2).is_err());
    b.take_down(&old.id, &at_b);
    assert_eq!(lab.first_byte(&old.id), 3);
    a.take_down(&old.id, &old.spot);
    let queue = format!("rados -p {} listxattr rbd_directory", lab.pool);
    eventually("the renewal has left the queue", || !lab.sh(&queue).contains(&old.address));
}

/// `lose_watches` makes Ceph drop the watches of node `a`, which is cut off when `lose_watches` returns.
pub fn a_writer_that_reconnects_late_keeps_its_volume(
    lab: &Lab,
    a: &Driver,
    lose_watches: impl FnOnce(&[WrittenVolume]),
    reconnect: impl FnOnce(),
) {
    let calls = [("staging", "layering"), ("delete", "layering"), ("snapshot", LOCKING)];
    let volumes = calls.map(|(call, features)| WrittenVolume::on(lab, a, call, features));
    let b = node_without_the_flag(lab, "b");
    lose_watches(&volumes);

    let [staging, delete, snapshot] = thread::scope(|scope| {
        let running = [
            scope.spawn(|| b.stage(&volumes[0].id, &lab.spot("b"), &block(Mode::SingleNodeWriter))),
            scope.spawn(|| b.delete(&volumes[1].id)),
            scope.spawn(|| b.snapshot("s", &volumes[2].id).map(drop)),
        ];
        eventually("every call has found no watcher", || {
            b.times_at("fence.await_absence") + running.iter().filter(|call| call.is_finished()).count() >= calls.len()
        });
        reconnect();
        running.map(|call| call.join().unwrap())
    });

    for volume in &volumes {
        assert_eq!(volume.fenced_for(lab), None);
        volume.write(2).unwrap();
    }
    assert_refused(staging, Code::FailedPrecondition, "has just reconnected");
    assert_refused(delete, Code::FailedPrecondition, "has just reconnected");
    assert_refused(snapshot, Code::Aborted, "has just reconnected");
    retry(|| b.snapshot("s", &volumes[2].id));
    for volume in &volumes {
        a.take_down(&volume.id, &volume.spot);
        assert_eq!(lab.first_byte(&volume.id), 2);
    }
}

pub fn no_snapshot_is_taken_while_a_writer_does_not_answer(lab: &Lab, a: &Driver, connect: impl Fn(bool)) {
    let (volume, b) = (WrittenVolume::on(lab, a, "v", "layering"), node_without_the_flag(lab, "b"));
    let id = &volume.id;
    while_cut_off(connect, || {
        assert_refused(b.snapshot("s", id), Code::Aborted, "does not answer");
        assert_refused(b.create(lab.copy_request("copy", 16 * MIB, id)), Code::Aborted, "does not answer");
        assert_refused(b.group_snapshot("g", std::slice::from_ref(id)), Code::Aborted, "does not answer");
        assert_eq!(lab.sh(&format!("rbd snap ls --all {}", lab.spec(id))), "");
    });

    volume.write(2).unwrap();
    let snapshot = retry(|| b.snapshot("s", id));
    volume.write(3).unwrap();
    assert_eq!(lab.first_byte(&b.new_volume(lab.copy_request("restored", 16 * MIB, &snapshot))), 2);
    a.take_down(id, &volume.spot);
}
