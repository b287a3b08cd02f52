//! A mirrored image gets everything that its primary has, or the driver reports that it has not.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::luks::{LUKS2, stage_header_only, unlocks};
use crate::support::*;

const JOURNALING: (&str, &str) = ("imageFeatures", "layering,exclusive-lock,journaling");
const JOURNAL: [(&str, &str); 1] = [("mirroringMode", "journal")];

fn two_sites() -> Sites {
    Sites::new([Lab::alone(&[]), Lab::alone(&[])])
}

/// Returns the image's metadata without the keys that belong to one site. Returns null while the image does not exist.
fn records(lab: &Lab, id: &str) -> Value {
    let filter = r#"with_entries(select(.key | startswith(".rbd") | not))"#;
    let text = lab.sh(&format!("rbd image-meta list --format json {} | jq '{filter}' || true", lab.spec(id)));
    serde_json::from_str(&text).unwrap_or_default()
}

#[track_caller]
fn await_same_records([a, b]: &[Lab; 2], id: &str) {
    eventually("both sites have the same records", || records(a, id) == records(b, id));
}

/// Waits until the second site has finished its initial copy. After that, changes reach the site only through the
/// journal.
fn await_replay(sites: &Sites, id: &str) {
    // Two marks are needed, because the first mark may still arrive with the initial copy.
    [100, 101].into_iter().for_each(|mark| await_journal(sites, id, mark));
}

/// Waits until the second site has replayed the journal up to now.
fn await_journal(sites: &Sites, id: &str, mark: u8) {
    let [a, b] = &sites.labs;
    a.sh(&format!("rbd image-meta set {} mark {mark}", a.spec(id)));
    eventually("the journal has been replayed", || records(b, id)["mark"] == mark.to_string().as_str());
}

#[test]
fn journal_mirroring_copies_every_record_before_a_failover() {
    let sites = two_sites();
    let ([a, b], [on_a, on_b]) = (&sites.labs, sites.labs.each_ref().map(Lab::driver));
    let id = on_a.new_volume(a.request("v", 16 * MIB, &[JOURNALING]));
    let (volume, spot) = (ReplicationTarget::new(&id, "dr", &JOURNAL), a.spot("a"));
    let early = on_a.snapshot("early", &id).unwrap();
    on_a.enable(&volume).unwrap();
    await_replay(&sites, &id);

    on_a.bring_up(&id, &spot, &filesystem(""));
    write_file(spot.file(), 1);
    let late = on_a.snapshot("late", &id).unwrap();
    on_a.modify(&id, &[("baseIops", "5000")]).unwrap();
    on_a.take_down(&id, &spot);
    await_journal(&sites, &id, 1);
    assert_eq!(records(b, &id), records(a, &id));
    retry(|| on_a.delete_snapshot(&early));

    println!("what an earlier release has written past the journal goes with the demotion");
    let (mut record, image) = (a.record(&id), a.image_info(&id)["id"].take());
    record["later"] = 1.into();
    a.sh(&format!("rados -p {} setomapval rbd_header.{image} metadata_rbd-csi/volume '{record}'", a.pool));
    on_a.demote(&volume, false).unwrap();
    assert_refused(on_a.modify(&id, &[("baseIops", "1")]), Code::FailedPrecondition, "secondary");
    retry(|| on_b.promote(&volume, false));
    assert_eq!(records(b, &id), records(a, &id));
    assert_refused(on_b.get_snapshot(&early), Code::NotFound, "");
    let (restored, spot) = (on_b.new_volume(b.copy_request("restored", 0, &late)), b.spot("b"));
    on_b.bring_up(&restored, &spot, &filesystem(""));
    assert_file(spot.file(), 1);
    on_b.take_down(&restored, &spot);
}

#[test]
fn a_mirrored_pool_gets_every_record_also_from_a_killed_call() {
    let sites = two_sites();
    sites.labs.iter().for_each(|lab| _ = lab.sh(&format!("rbd mirror pool enable {} pool", lab.pool)));
    let [a, b] = &sites.labs;
    let driver = a.driver();
    let ids = in_parallel(10, |index| driver.new_volume(a.request(&format!("v{index}"), MIB, &[JOURNALING])));
    in_parallel(ids.len(), |index| {
        let (id, limits) = (&ids[index], [("baseIops", "5000"), ("baseBps", "50000000")]);
        await_replay(&sites, id);
        let victim = a.driver_with(|command| _ = command.env("RBD_CSI_KILL_AT", (index + 1).to_string()));
        // The last kill point is beyond the end of the call, so that call must succeed.
        assert!(victim.modify(id, &limits).is_ok() || index + 1 < ids.len());
        drop(victim);
        retry(|| driver.modify(id, &limits));
        await_journal(&sites, id, 1);
        assert_eq!(records(b, id), records(a, id), "after a kill at point {}", index + 1);
        assert_eq!(records(b, id)["conf_rbd_qos_iops_limit"], "5000");
    });
}

#[test]
fn concurrent_writers_of_a_journaled_record_lose_no_change() {
    let lab = Lab::new();
    lab.sh(&format!("rbd mirror pool enable {} pool", lab.pool));
    let drivers = [lab.driver(), lab.driver()];
    let id = drivers[0].new_volume(lab.request("v", MIB, &[JOURNALING]));
    let limits = ["baseReadIops", "baseWriteIops", "baseReadBps", "baseWriteBps"];
    in_parallel(limits.len(), |index| retry(|| drivers[index % 2].modify(&id, &[(limits[index], "5000000")])));
    assert_eq!(lab.record(&id)["limits"].as_object().unwrap().len(), limits.len());
}

#[test]
fn a_mirrored_image_can_be_unlocked_right_after_a_key_rotation() {
    let sites = two_sites();
    let [a, b] = &sites.labs;
    let Some(vault) = Vault::for_lab(a) else { return };
    a.write_kms(&json!({"v": vault.entry("vault")}));
    let driver = a.driver();
    in_parallel(2, |index| {
        let (mode, features) = [("journal", &[JOURNALING][..]), ("snapshot", &[])][index];
        let id = driver.new_volume(a.request(mode, MIB, &[&encrypted("v"), features].concat()));
        let (spot, volume) = (
            stage_header_only(a, &driver, &vault, &id, LUKS2),
            ReplicationTarget::new(&id, "", &[("mirroringMode", mode)]),
        );
        driver.enable(&volume).unwrap();
        if mode == "journal" {
            await_replay(&sites, &id)
        } else {
            sites.sync(0, &id)
        }
        driver.rotate(&id).and(driver.rotate(&id)).unwrap();
        if mode == "journal" {
            await_journal(&sites, &id, 1);
        }
        assert!(unlocks(b, &vault, &id), "with the mode {mode}");

        // csi-addons repeats this call, and with no schedule nothing else would send the new key.
        driver.enable(&volume).unwrap();
        await_same_records(&sites.labs, &id);
        assert!(unlocks(b, &vault, &id), "with the mode {mode}");
        driver.take_down(&id, &spot);
    });
}

#[test]
fn removing_a_snapshot_or_a_clone_never_makes_a_mirrored_snapshot_read_zeros() {
    let sites = two_sites();
    let [a, b] = &sites.labs;
    let driver = a.driver();
    // The first volume will lose one of its snapshots. The second volume will lose the hidden snapshot that its clone
    // was made from.
    let ids = ["snapshotted", "cloned"].map(|name| driver.new_volume(a.request(name, MIB, &[])));
    for id in &ids {
        driver.enable(&ReplicationTarget::new(id, "", &[])).unwrap();
        sites.sync(0, id);
    }
    a.sh("ceph osd set nosnaptrim");
    sites.signal_daemon(1, Signal::STOP);
    for id in &ids {
        a.mark(id, 1);
        driver.snapshot(&format!("kept {id}"), id).unwrap();
    }
    let later = driver.snapshot("later", &ids[0]).unwrap();
    let clone = driver.new_volume(a.copy_request("clone", 0, &ids[1]));
    ids.iter().for_each(|id| a.mark(id, 2));
    driver.delete(&clone).unwrap();
    let first_try = driver.delete_snapshot(&later);

    sites.signal_daemon(1, Signal::CONT);
    for id in &ids {
        sites.sync(0, id);
        let oldest = r#"map(select(.name | startswith("csi-snap")))[0].name"#;
        let kept = b.sh(&format!("rbd snap ls --format json {} | jq -r '{oldest}'", b.spec(id)));
        assert_eq!(b.first_byte(&format!("{id}@{kept}")), 1, "the copy of a snapshot is wrong");
    }
    assert_refused(first_try, Code::Aborted, "until the other site has copied");
    retry(|| driver.delete_snapshot(&later));
    eventually("the clone is purged", || a.sh(&format!("rbd trash ls {}", a.pool)).is_empty());
}
