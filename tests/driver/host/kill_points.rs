//! Kills the driver after each write that a call makes, and has another driver finish the call.

use std::fmt::Debug;

use crate::support::csi::*;
use crate::support::*;

impl Trial {
    /// Runs `call` once for each kill point, each time on a new subject from `prepare`. Other drivers then repeat the
    /// call, and `check` gets the result. All drivers are killed first, so that their locks and watches expire at the
    /// same time.
    fn at_every_point<S: Sync, R: Debug + PartialEq>(
        &self,
        what: &str,
        prepare: impl Fn(&str) -> S,
        call: impl Fn(&Driver, &S) -> Answer<R> + Sync,
        check: impl Fn(&S, R) + Sync,
    ) {
        let mut subjects = Vec::new();
        for point in 1.. {
            let subject = prepare(&format!("{what} {point}"));
            let victim = self.lab.driver_with(|command| {
                command.args(["--enable-fencing", "--nodeid=n1"]).env("RBD_CSI_KILL_AT", point.to_string());
            });
            let outcome = call(&victim, &subject);
            subjects.push(subject);
            match outcome {
                Ok(_) => break,
                Err(status) => assert!(victim.has_killed_itself(), "{what} {point} was not killed: {status}"),
            }
        }
        assert!(subjects.len() > 1, "{what} has no kill point");
        announce(&format!("kill points: {} in {what}", subjects.len() - 1));
        let successor = self.lab.node("n1");
        in_parallel(subjects.len(), |index| {
            let result = retry(|| call(&successor, &subjects[index]));
            assert_eq!(retry(|| call(&self.steady, &subjects[index])), result, "{what} {}", index + 1);
            check(&subjects[index], result);
        });
    }
}

fn create(trial: &Trial) {
    // Two volumes are created, because the driver creates the second image without librbd, with the first image as its
    // template.
    let prepare = |name: &str| ["a", "b"].map(|part| trial.lab.request(&format!("{name} {part}"), MIB, &[]));
    let call = |driver: &Driver, [a, b]: &[csi::CreateVolumeRequest; 2]| {
        Ok([driver.create(a.clone())?, driver.create(b.clone())?])
    };
    trial.at_every_point("two creates", prepare, call, |_, volumes| {
        for volume in volumes {
            assert_eq!(trial.lab.first_byte(&volume.volume_id), 0);
            retry(|| trial.steady.delete(&volume.volume_id));
        }
    });
}

fn copy(trial: &Trial, what: &str, source_for: impl Fn(&str) -> String, remove: impl Fn(&str) + Sync) {
    let prepare = |name: &str| (name.to_owned(), source_for(&format!("source of {name}")));
    let call = |driver: &Driver, (name, source): &(String, String)| {
        driver.create(trial.lab.copy_request(name, 2 * MIB, source))
    };
    trial.at_every_point(what, prepare, call, |(_, source), volume| {
        assert_eq!(trial.lab.image_info(&volume.volume_id)["size"], 2 * MIB);
        remove(source);
        trial.assert_data_and_delete(&volume.volume_id);
    });
}

fn restore(trial: &Trial) {
    copy(trial, "restore", |_| trial.seed.clone(), |_| {});
}

fn clone(trial: &Trial) {
    copy(trial, "clone", |name| trial.volume(name), |source| trial.assert_data_and_delete(source));
}

fn restore_by_copying(trial: &Trial) {
    let volume = trial.steady.new_volume(trial.lab.request("unlayered", MIB, &[("imageFeatures", "exclusive-lock")]));
    trial.lab.mark(&volume, 7);
    let snapshot = trial.steady.snapshot("unlayered", &volume).unwrap();
    copy(trial, "restore by copying", |_| snapshot.clone(), |_| {});
    retry(|| trial.steady.delete_snapshot(&snapshot).and(trial.steady.delete(&volume)));
}

fn delete(trial: &Trial) {
    trial.at_every_point(
        "delete",
        |name| trial.volume(name),
        |driver, id| driver.delete(id),
        |id, ()| {
            assert_refused(trial.steady.expand(id, MIB), Code::NotFound, "");
        },
    );
}

fn delete_with_retention(trial: &Trial) {
    let prepare = |name: &str| trial.steady.new_volume(trial.lab.request(name, MIB, &[("retention", "1h")]));
    trial.at_every_point(
        "delete with retention",
        prepare,
        |driver, id| driver.delete(id),
        |id, ()| {
            trial.lab.ask(&["undelete", id]);
            assert_eq!(trial.lab.first_byte(id), 0);
            trial.lab.sh(&format!("rbd rm --no-progress {}", trial.lab.spec(id)));
        },
    );
}

fn delete_with_a_snapshot(trial: &Trial) {
    let call = |driver: &Driver, (volume, _): &(String, String)| driver.delete(volume);
    trial.at_every_point(
        "delete with a snapshot",
        |name| trial.volume_with_snapshot(name),
        call,
        |(_, snapshot), ()| {
            trial.assert_restores_and_delete(snapshot);
            retry(|| trial.steady.delete_snapshot(snapshot));
        },
    );
}

fn snapshot(trial: &Trial) {
    let call = |driver: &Driver, volume: &String| driver.snapshot(volume, volume);
    trial.at_every_point(
        "snapshot",
        |name| trial.volume(name),
        call,
        |volume, snapshot| {
            assert_eq!(trial.lab.sh(&format!("rbd snap ls --format json {} | jq length", trial.lab.spec(volume))), "1");
            trial.assert_restores_and_delete(&snapshot);
            retry(|| trial.steady.delete(volume).and(trial.steady.delete_snapshot(&snapshot)));
        },
    );
}

fn delete_the_last_snapshot(trial: &Trial) {
    let prepare = |name: &str| {
        let (volume, snapshot) = trial.volume_with_snapshot(name);
        let copy = trial.steady.new_volume(trial.lab.copy_request(&snapshot, 0, &snapshot));
        trial.steady.delete(&volume).unwrap();
        (snapshot, copy)
    };
    let call = |driver: &Driver, (snapshot, _): &(String, String)| driver.delete_snapshot(snapshot);
    trial.at_every_point("delete snapshot", prepare, call, |(_, copy), ()| trial.assert_data_and_delete(copy));
}

fn group_snapshot(trial: &Trial) {
    let call = |driver: &Driver, volumes: &[String; 2]| driver.group_snapshot(&volumes[0], volumes);
    trial.at_every_point(
        "group snapshot",
        |name| trial.pair(name),
        call,
        |volumes, group| {
            trial.assert_restores_and_delete(member_of(&group, &volumes[1]));
            retry(|| trial.steady.delete_group_snapshot(&group));
            volumes.iter().for_each(|volume| retry(|| trial.steady.delete(volume)));
        },
    );
}

fn delete_group_snapshot(trial: &Trial) {
    let prepare = |name: &str| trial.steady.group_snapshot(name, &trial.pair(name)).unwrap();
    trial.at_every_point(
        "delete group snapshot",
        prepare,
        |driver, group| driver.delete_group_snapshot(group),
        |group, ()| {
            group.snapshots.iter().for_each(|member| trial.assert_data_and_delete(&member.source_volume_id));
        },
    );
}

fn expand_and_modify(trial: &Trial) {
    let limits = [("baseIops", "1000"), ("iopsPerGiB", "10"), ("baseVolSizeBytes", "0")];
    let call = |driver: &Driver, id: &String| driver.modify(id, &limits).and_then(|()| driver.expand(id, GIB));
    trial.at_every_point(
        "modify and expand",
        |name| trial.volume(name),
        call,
        |id, size| {
            let limit = trial.lab.sh(&format!("rbd image-meta get {} conf_rbd_qos_iops_limit", trial.lab.spec(id)));
            assert_eq!((size, limit.as_str()), (GIB, "1010"));
            retry(|| trial.steady.delete(id));
        },
    );
}

fn unpublish_and_publish(trial: &Trial) {
    let raw = block(Mode::SingleNodeWriter);
    let prepare = |name: &str| {
        let (id, spot) = (trial.volume(name), trial.lab.spot(name));
        trial.steady.attach(&id, "n1", &raw).and(trial.steady.stage(&id, &spot, &raw)).unwrap();
        (id, spot)
    };
    let call = |driver: &Driver, (id, _): &(String, Spot)| {
        driver.detach(id, "n1").and_then(|()| driver.attach(id, "n2", &raw))
    };
    trial.at_every_point("unpublish and publish", prepare, call, |(id, spot), _| {
        assert!(write_device(spot.staging.join(id), 0, &pattern(1)).is_err());
        trial.steady.take_down(id, spot);
        trial.assert_data_and_delete(id);
    });
}

fn delete_what_ceph_csi_made(trial: &Trial) {
    // This scenario is slow, because the imitation of ceph-csi runs many programs for each volume.
    if rounds(0, 1) == 0 {
        return skip_part("host::kill_points: adopted images", "slow; --thorough runs it");
    }
    let old = CephCsi::imitation(&trial.lab);
    let source = old.volume("old", MIB, &[], None);
    let prepare = |name: &str| old.volume(&name.replace(' ', "-"), MIB, &[], Some(&source));
    trial.at_every_point("delete an adopted clone", prepare, |driver, made| driver.delete(&made.id), |_, ()| {});
    let prepare = |name: &str| old.snapshot(&name.replace(' ', "-"), &source);
    trial.at_every_point(
        "delete an adopted snapshot",
        prepare,
        |driver, made| driver.delete_snapshot(&made.id),
        |_, ()| {},
    );
    // A killed driver's watch on the parent lasts until Ceph times it out.
    retry_also_on(&[Code::FailedPrecondition], || trial.steady.delete(&source.id));
}

fn bring_up(trial: &Trial) {
    let prepare = |name: &str| (trial.steady.new_volume(trial.lab.request(name, 16 * MIB, &[])), trial.lab.spot(name));
    let call = |driver: &Driver, (id, spot): &(String, Spot)| {
        driver
            .stage(id, spot, &filesystem(""))
            .and_then(|()| driver.publish(id, spot, &mounted(Mode::SingleNodeWriter, "", &["noexec"]), false))
    };
    trial.at_every_point("stage and publish", prepare, call, |(id, spot), ()| {
        write_file(spot.file(), 1);
        trial.steady.take_down(id, spot);
        retry(|| trial.steady.delete(id));
    });
}

fn grow_and_take_down(trial: &Trial) {
    let prepare = |name: &str| {
        let (id, spot) = (trial.steady.new_volume(trial.lab.request(name, 16 * MIB, &[])), trial.lab.spot(name));
        trial.steady.bring_up(&id, &spot, &filesystem(""));
        std::fs::write(spot.file(), pattern(1)).unwrap();
        trial.steady.expand(&id, 48 * MIB).unwrap();
        (id, spot)
    };
    // Staging again also grows the filesystem.
    let call = |driver: &Driver, (id, spot): &(String, Spot)| {
        driver.unpublish(id, spot)?;
        driver.unstage(id, spot)?;
        spot.assert_clear();
        driver.stage(id, spot, &filesystem(""))
    };
    trial.at_every_point("unpublish, unstage and grow", prepare, call, |(id, spot), ()| {
        assert_file(spot.staging.join(id).join("file"), 1);
        assert!(trial.steady.stats(id, &spot.staging).unwrap().usage[0].total > 32 * MIB);
        trial.steady.take_down(id, spot);
        retry(|| trial.steady.delete(id));
    });
}

#[test]
fn calls_on_volumes_are_finished_after_a_kill_at_any_point() {
    Trial::new().run(&[
        create,
        restore,
        clone,
        restore_by_copying,
        delete,
        delete_with_retention,
        delete_with_a_snapshot,
        expand_and_modify,
        delete_what_ceph_csi_made,
    ]);
}

#[test]
fn calls_on_snapshots_are_finished_after_a_kill_at_any_point() {
    Trial::new().run(&[snapshot, delete_the_last_snapshot, group_snapshot, delete_group_snapshot]);
}

#[test]
fn publishing_and_staging_are_finished_after_a_kill_at_any_point() {
    Trial::new().run(&[unpublish_and_publish, bring_up, grow_and_take_down]);
}

#[test]
fn an_undelete_is_finished_after_a_kill_at_any_point() {
    let trial = Trial::new();
    let Trial { lab, steady, .. } = &trial;
    let mut volumes = Vec::new();
    loop {
        let name = volumes.len().to_string();
        let id = steady.new_volume(CreateVolumeRequest {
            parameters: lab.request("", 0, &[("retention", "1h")]).parameters,
            ..lab.copy_request(&name, 0, &trial.seed)
        });
        // Undeleting a tombstone from the trash takes the most steps.
        let snapshot = steady.snapshot(&name, &id).unwrap();
        steady.delete(&id).and(steady.delete_snapshot(&snapshot)).unwrap();
        volumes.push(id.clone());
        let outcome =
            lab.command().args(["undelete", &id]).env("RBD_CSI_KILL_AT", volumes.len().to_string()).output().unwrap();
        if let Some(code) = outcome.status.code() {
            assert_eq!(code, 0, "{outcome:?}");
            break;
        }
    }
    announce(&format!("kill points: {} in undelete", volumes.len() - 1));
    in_parallel(volumes.len(), |index| {
        eventually("it is undeleted", || lab.operate(&["undelete", &volumes[index]]).0 == 0);
        assert_eq!((lab.first_byte(&volumes[index]), steady.expand(&volumes[index], MIB).unwrap()), (7, MIB));
    });
    assert_eq!(lab.sh("rbd trash ls --all; rados -p rbd ls | grep -c rbd_id.*deleted"), "1");
}
