//! Pauses a background job before and after each of its writes, and has another driver finish the job.

use std::fs;

use rustix::process::Signal;

use crate::support::pauses::points;
use crate::support::*;

/// Runs the job that `queue` sets up once for each pause point. Each point has its own pool and Ceph user, so that no
/// driver takes up the job of another point.
fn across_every_pause<S: Sync>(
    what: &str,
    queue: impl Fn(&Lab, &Driver) -> S,
    is_done: impl Fn(&Lab, &S) -> bool + Sync,
    meanwhile: impl Fn(&Lab, &Driver, &S) + Sync,
) {
    let (base, mut cases) = (Lab::alone(&[]), Vec::new());
    for point in points() {
        let lab = base.with_confined_pool();
        let subject = queue(&lab, &lab.driver());
        // The config is supplied later. Without a config the driver has no work, so it opens its socket before it can
        // pause.
        let config = lab.path("late.json");
        let paused_driver = lab.driver_with(|command| {
            command.arg("--config").arg(&config).env("RBD_CSI_STOP_BACKGROUND_AT", point.to_string());
        });
        fs::hard_link(lab.path("config.json"), config).unwrap();
        eventually("the work pauses or ends", || paused_driver.is_paused() || is_done(&lab, &subject));
        if !paused_driver.is_paused() {
            break;
        }
        cases.push((lab, subject, paused_driver));
    }
    assert!(cases.len() > 1, "{what} has no pause points");
    announce(&format!("pause points: {} in {what}", cases.len()));
    in_parallel(cases.len(), |index| {
        let (lab, subject, paused_driver) = &cases[index];
        let next = lab.driver();
        eventually("another process has done the work", || is_done(lab, subject));
        meanwhile(lab, &next, subject);
        let id = retry(|| next.create(lab.request("v", MIB, &[]))).volume_id;
        lab.mark(&id, 9);

        paused_driver.signal(Signal::CONT);
        retry(|| paused_driver.call(csi::ListVolumesRequest::default()));
        assert_eq!(lab.first_byte(&id), 9);
        retry(|| next.delete(&id));
        lab.assert_pool_empties();
    });
}

fn purge(what: &str, features: &str) {
    let queue = |lab: &Lab, driver: &Driver| {
        let id = driver.new_volume(lab.request("v", 8 * MIB, &[("imageFeatures", features)]));
        driver.stop(Signal::TERM);
        lab.mark(&id, 7);
        lab.edit_record(&id, "state", "deleted");
        lab.sh(&format!("rbd trash mv {}", lab.spec(&id)));
    };
    across_every_pause(what, queue, |lab, ()| lab.sh(&format!("rbd trash ls {}", lab.pool)).is_empty(), |_, _, ()| {});
}

#[test]
fn a_paused_purge_without_librbd_does_no_harm_when_it_resumes() {
    purge("a plain purge", "layering");
}

#[test]
fn a_paused_purge_through_librbd_does_no_harm_when_it_resumes() {
    purge("a purge through librbd", "layering,exclusive-lock,journaling");
}

#[test]
#[ignore = "slow; --thorough runs it"]
fn a_paused_purge_by_the_object_map_does_no_harm_when_it_resumes() {
    purge("a purge by the object map", "layering,exclusive-lock,object-map");
}

#[test]
fn a_paused_flatten_does_no_harm_when_it_resumes() {
    let queue = |lab: &Lab, driver: &Driver| {
        let source = driver.new_volume(lab.request("source", MIB, &[]));
        lab.mark(&source, 7);
        let parameters = lab.request("", 0, &[("imageFeatures", "layering")]).parameters;
        let id = driver.new_volume(csi::CreateVolumeRequest { parameters, ..lab.copy_request("v", MIB, &source) });
        driver.stop(Signal::TERM);
        lab.sh(&format!(
            "rados -p {} setxattr rbd_directory rbd-csi.flatten.{} queued",
            lab.pool,
            lab.image_info(&id)["id"]
        ));
        [id, source]
    };
    across_every_pause(
        "a flatten",
        queue,
        |lab, _| !lab.sh(&format!("rados -p {} listxattr rbd_directory", lab.pool)).contains("flatten"),
        |lab, next, ids| {
            assert_eq!((lab.depth(&ids[0]), lab.first_byte(&ids[0])), (0, 7));
            ids.iter().for_each(|id| retry(|| next.delete(id)));
            eventually("both are purged", || lab.sh(&format!("rbd trash ls {}", lab.pool)).is_empty());
        },
    );
}
