//! Pauses the driver before and after each write that a call makes. Another driver finishes the call and uses the name
//! again, and then the paused driver resumes.

use crate::support::csi::*;
use crate::support::*;

impl Trial {
    /// Creates a volume under a name that has been used before, and writes 9 as its first byte.
    fn create_with_same_name(&self, name: &str) -> String {
        let id = retry(|| self.steady.create(self.lab.request(name, MIB, &[]))).volume_id;
        self.lab.mark(&id, 9);
        id
    }

    #[track_caller]
    fn assert_intact_and_delete(&self, id: &str) {
        let listed = self.steady.call(ListVolumesRequest::default()).unwrap().entries;
        assert!(listed.iter().any(|entry| entry.volume.as_ref().unwrap().volume_id == id), "{id} is not listed");
        assert_eq!(self.lab.first_byte(id), 9);
        retry(|| self.steady.delete(id));
    }

    /// Deletes the volume and creates a new volume with the same name. Returns the new ID.
    fn replace(&self, name: &str, id: &str) -> String {
        retry(|| self.steady.delete(id));
        self.create_with_same_name(name)
    }
}

fn create(trial: &Trial) {
    // Two volumes are created, because the driver creates the second image without librbd, with the first image as its
    // template.
    let prepare = |name: &str| ["a", "b"].map(|part| format!("{name} {part}"));
    let call = |driver: &Driver, [a, b]: &[String; 2]| {
        Ok([driver.create(trial.lab.request(a, MIB, &[]))?, driver.create(trial.lab.request(b, MIB, &[]))?])
    };
    let meanwhile =
        |names: &[String; 2], made: [Volume; 2]| [0, 1].map(|at| trial.replace(&names[at], &made[at].volume_id));
    trial.across_every_pause("two creates", prepare, call, meanwhile, |_, ids| {
        ids.iter().for_each(|id| trial.assert_intact_and_delete(id));
    });
}

fn create_over_unfinished_image(trial: &Trial) {
    let prepare = |name: &str| {
        let id = trial.steady.new_volume(trial.lab.request(name, MIB, &[]));
        trial.lab.sh(&format!("rados -p rbd rm rbd_header.{}", trial.lab.image_info(&id)["id"]));
        name.to_owned()
    };
    trial.across_every_pause(
        "create over remains",
        prepare,
        |driver, name| driver.create(trial.lab.request(name, MIB, &[])),
        |name, _| trial.create_with_same_name(name),
        |_, id| trial.assert_intact_and_delete(&id),
    );
}

/// This scenario does not use the name again, so an image that the paused driver created late would never be removed.
fn restore(trial: &Trial) {
    trial.across_every_pause(
        "restore",
        str::to_owned,
        |driver, name| driver.create(trial.lab.copy_request(name, 2 * MIB, &trial.seed)),
        |_, made| {
            trial.assert_data_and_delete(&made.volume_id);
            made.volume_id
        },
        |_, id| assert!(!trial.lab.sh("rbd ls").contains(image_of(&id))),
    );
}

fn clone(trial: &Trial) {
    trial.across_every_pause(
        "clone",
        |name| (name.to_owned(), trial.volume(&format!("source of {name}"))),
        |driver, (name, source)| driver.create(trial.lab.copy_request(name, MIB, source)),
        |(name, _), made| trial.replace(name, &made.volume_id),
        |(_, source), id| {
            trial.assert_intact_and_delete(&id);
            trial.assert_data_and_delete(source);
        },
    );
}

fn restore_by_copying(trial: &Trial) {
    let volume = trial.steady.new_volume(trial.lab.request("unlayered", MIB, &[("imageFeatures", "exclusive-lock")]));
    trial.lab.mark(&volume, 7);
    let snapshot = trial.steady.snapshot("unlayered", &volume).unwrap();
    // The copy has no exclusive-lock feature, because librbd itself would then keep the paused driver from writing.
    let parameters = trial.lab.request("", 0, &[("imageFeatures", "layering")]).parameters;
    let request = |name: &str| CreateVolumeRequest {
        parameters: parameters.clone(),
        ..trial.lab.copy_request(name, MIB, &snapshot)
    };
    let meanwhile = |_: &CreateVolumeRequest, made: Volume| {
        assert_eq!(trial.lab.first_byte(&made.volume_id), 7);
        trial.lab.mark(&made.volume_id, 9);
        made.volume_id
    };
    trial.across_every_pause(
        "restore by copying",
        request,
        |driver, request| driver.create(request.clone()),
        meanwhile,
        |_, id| trial.assert_intact_and_delete(&id),
    );
    retry(|| trial.steady.delete_snapshot(&snapshot).and(trial.steady.delete(&volume)));
}

fn delete(trial: &Trial, what: &str, features: &str) {
    trial.across_every_pause(
        what,
        |name| {
            (
                name.to_owned(),
                trial.steady.new_volume(trial.lab.request(
                    name,
                    MIB,
                    &[("imageFeatures", features), ("mounter", "rbd-nbd")],
                )),
            )
        },
        |driver, (_, id)| driver.delete(id),
        |(name, _), ()| trial.create_with_same_name(name),
        |_, id| trial.assert_intact_and_delete(&id),
    );
}

fn delete_a_plain_volume(trial: &Trial) {
    delete(trial, "delete", "layering");
}

fn delete_through_librbd(trial: &Trial) {
    delete(trial, "delete through librbd", "layering,exclusive-lock,journaling");
}

fn delete_and_undelete(trial: &Trial) {
    let lab = &trial.lab;
    let prepare = |name: &str| {
        let id = trial.steady.new_volume(lab.request(name, MIB, &[("retention", "1h")]));
        lab.mark(&id, 9);
        id
    };
    trial.across_every_pause(
        "delete and undelete",
        prepare,
        |driver, id| driver.delete(id),
        |id, ()| drop(lab.ask(&["undelete", id])),
        |id, ()| {
            lab.end_retention(id);
            trial.assert_intact_and_delete(id);
        },
    );
}

fn delete_with_a_snapshot(trial: &Trial) {
    trial.across_every_pause(
        "delete with a snapshot",
        |name| (name.to_owned(), trial.volume_with_snapshot(name)),
        |driver, (_, (volume, _))| driver.delete(volume),
        |(name, _), ()| trial.create_with_same_name(name),
        |(_, (_, snapshot)), id| {
            trial.assert_intact_and_delete(&id);
            trial.assert_restores_and_delete(snapshot);
            retry(|| trial.steady.delete_snapshot(snapshot));
        },
    );
}

fn expand_and_modify(trial: &Trial) {
    let limits = |iops| [("maxIops", iops)];
    let prepare = |name: &str| trial.steady.new_volume(trial.lab.request(name, MIB, &[("imageFeatures", "layering")]));
    trial.across_every_pause(
        "expand and modify",
        prepare,
        |driver, id| driver.expand(id, 2 * MIB).and_then(|_| driver.modify(id, &limits("1000"))),
        |id, ()| retry(|| trial.steady.expand(id, 3 * MIB).and_then(|_| trial.steady.modify(id, &limits("2000")))),
        |id, ()| {
            assert_eq!(trial.steady.expand(id, MIB).unwrap(), 3 * MIB);
            assert_eq!(trial.lab.record(id)["limits"]["maxIops"], 2000);
            retry(|| trial.steady.delete(id));
        },
    );
}

fn snapshot(trial: &Trial) {
    let meanwhile = |volume: &String, snapshot: String| {
        retry(|| trial.steady.delete_snapshot(&snapshot));
        trial.lab.mark(volume, 9);
    };
    trial.across_every_pause(
        "snapshot",
        |name| trial.volume(name),
        |driver, volume| driver.snapshot(volume, volume),
        meanwhile,
        |volume, ()| {
            assert_eq!(trial.lab.sh(&format!("rbd snap ls --all {}", trial.lab.spec(volume))), "");
            trial.assert_intact_and_delete(volume);
        },
    );
}

fn delete_the_last_snapshot(trial: &Trial) {
    let prepare = |name: &str| {
        let (volume, snapshot) = trial.volume_with_snapshot(name);
        retry(|| trial.steady.delete(&volume));
        (name.to_owned(), snapshot)
    };
    let meanwhile = |(name, _): &(String, String), ()| {
        let id = trial.create_with_same_name(name);
        (retry(|| trial.steady.snapshot(name, &id)), id)
    };
    trial.across_every_pause(
        "delete snapshot",
        prepare,
        |driver, (_, snapshot)| driver.delete_snapshot(snapshot),
        meanwhile,
        |_, (snapshot, id)| {
            trial.steady.get_snapshot(&snapshot).unwrap();
            trial.assert_intact_and_delete(&id);
            retry(|| trial.steady.delete_snapshot(&snapshot));
        },
    );
}

fn assert_group_and_delete(trial: &Trial, group: &VolumeGroupSnapshot) {
    for member in &group.snapshots {
        let snapshots =
            format!("rbd snap ls --all --format json {} | jq length", trial.lab.spec(&member.source_volume_id));
        assert_eq!(trial.lab.sh(&snapshots), "1");
    }
    trial.assert_restores_and_delete(&group.snapshots[0].snapshot_id);
    retry(|| trial.steady.delete_group_snapshot(group));
    group.snapshots.iter().for_each(|member| retry(|| trial.steady.delete(&member.source_volume_id)));
}

fn group_snapshot(trial: &Trial) {
    let call = |driver: &Driver, volumes: &[String; 2]| driver.group_snapshot(&volumes[0], volumes);
    let meanwhile = |volumes: &[String; 2], group| {
        retry(|| trial.steady.delete_group_snapshot(&group));
        retry(|| call(&trial.steady, volumes))
    };
    trial.across_every_pause(
        "group snapshot",
        |name| trial.pair(name),
        call,
        meanwhile,
        |_, group| {
            assert_group_and_delete(trial, &group);
        },
    );
}

fn delete_group_snapshot(trial: &Trial) {
    let take = |volumes: &[String; 2]| retry(|| trial.steady.group_snapshot(&volumes[0], volumes));
    let prepare = |name: &str| {
        let volumes = trial.pair(name);
        (take(&volumes), volumes)
    };
    trial.across_every_pause(
        "delete group snapshot",
        prepare,
        |driver, (group, _)| driver.delete_group_snapshot(group),
        |(_, volumes), ()| take(volumes),
        |_, group| assert_group_and_delete(trial, &group),
    );
}

/// While the unpublish is paused, the volume is published to the same node again.
fn unpublish(trial: &Trial) {
    let raw = block(Mode::SingleNodeWriter);
    let bring_up = |id: &str, spot: &Spot| {
        let publish_context = retry(|| trial.steady.attach(id, "n1", &raw));
        let request = NodeStageVolumeRequest { publish_context, ..stage_request(id, spot, &raw) };
        retry(|| trial.steady.call(request.clone()));
    };
    let prepare = |name: &str| {
        let (id, spot) = (trial.volume(name), trial.lab.spot(name));
        bring_up(&id, &spot);
        (id, spot)
    };
    let meanwhile = |(id, spot): &(String, Spot), ()| {
        trial.steady.take_down(id, spot);
        bring_up(id, spot);
    };
    trial.across_every_pause(
        "unpublish",
        prepare,
        |driver, (id, _)| driver.detach(id, "n1"),
        meanwhile,
        |(id, spot), ()| {
            write_device(spot.staging.join(id), 0, &pattern(9)).unwrap();
            assert_refused(trial.steady.attach(id, "n2", &raw), Code::FailedPrecondition, "published to node n1");
            trial.steady.take_down(id, spot);
            trial.assert_intact_and_delete(id);
        },
    );
}

/// The node's driver and its rbd-fuse daemon stay paused until another node has staged the volume and has written a
/// file.
fn stage_and_format(trial: &Trial) {
    let (lab, steady, ext4) = (&trial.lab, &trial.steady, filesystem("ext4"));
    let prepare = |name: &str| {
        let id = steady.new_volume(lab.request(name, 16 * MIB, &[("imageFeatures", "layering")]));
        (format!("{name} frozen"), id, lab.spot(&format!("{name} frozen")), lab.spot(&format!("{name} next")))
    };
    let call = |driver: &Driver, (name, id, frozen, next): &(String, String, Spot, Spot)| {
        if !std::ptr::eq(driver, steady) {
            return driver.stage(id, frozen, &ext4);
        }
        lab.signal_daemons(name, "STOP");
        retry_also_on(&[Code::FailedPrecondition], || steady.stage(id, next, &ext4));
        Ok(())
    };
    trial.across_every_pause(
        "stage and format",
        prepare,
        call,
        |(name, id, _, next), ()| {
            write_file(next.staging.join(id).join("file"), 9);
            steady.take_down(id, next);
            let written = lab.checksum(&lab.spec(id));
            lab.signal_daemons(name, "CONT");
            written
        },
        |(_, id, frozen, _), written| {
            // If the call was paused before it had begun, it finds the volume free and mounts it.
            let is_mounted = frozen.staging.join(id).join("file").exists();
            retry(|| steady.unstage(id, frozen));
            assert!(is_mounted || lab.checksum(&lab.spec(id)) == written, "the frozen node has written");
            retry_also_on(&[Code::FailedPrecondition], || steady.stage(id, frozen, &ext4));
            assert_file(frozen.staging.join(id).join("file"), 9);
            steady.take_down(id, frozen);
            retry(|| steady.delete(id));
        },
    );
}

fn replication(trial: &Trial) {
    trial.lab.sh("rbd mirror pool enable rbd image");
    let prepare = |name: &str| ReplicationTarget::new(&trial.create_with_same_name(name), "", &[]);
    trial.across_every_pause(
        "enable and demote",
        prepare,
        |driver, volume| driver.enable(volume).and_then(|()| driver.demote(volume, false)),
        |volume, ()| retry(|| trial.steady.promote(volume, true).and_then(|()| trial.steady.disable(volume))),
        |volume, ()| {
            assert_eq!(trial.lab.image_info(&volume.id)["mirroring"], serde_json::Value::Null);
            trial.assert_intact_and_delete(&volume.id);
        },
    );
}

#[test]
fn a_paused_staging_or_mirroring_call_does_no_harm_when_it_resumes() {
    Trial::new().run(&[stage_and_format, replication]);
}

#[test]
fn a_paused_create_does_no_harm_when_it_resumes() {
    Trial::new().run(&[create, create_over_unfinished_image, restore, clone, restore_by_copying]);
}

#[test]
fn a_paused_delete_expansion_or_unpublish_does_no_harm_when_it_resumes() {
    Trial::new().run(&[
        delete_a_plain_volume,
        delete_through_librbd,
        delete_and_undelete,
        delete_with_a_snapshot,
        expand_and_modify,
        unpublish,
    ]);
}

#[test]
fn a_paused_snapshot_call_does_no_harm_when_it_resumes() {
    Trial::new().run(&[snapshot, delete_the_last_snapshot, group_snapshot, delete_group_snapshot]);
}
