//! A tenant can reach only the images and pools that its StorageClass allows.

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

fn listed_volumes(driver: &Driver) -> Vec<String> {
    let entries = driver.call(ListVolumesRequest::default()).unwrap().entries;
    entries.into_iter().map(|entry| entry.volume.unwrap().volume_id).collect()
}

#[test]
fn an_image_that_belongs_to_a_csi_volume_cannot_be_staged_as_a_static_volume() {
    let lab = Lab::new();
    let (driver, old, spot, pool) = (lab.driver(), CephCsi::imitation(&lab), lab.spot("a"), &lab.pool);
    let raw = block(Mode::SingleNodeWriter);
    let stage = |image: &str| driver.call(Made::static_volume(image, "east", pool).stage_request(&spot, &raw));
    let [live, deleted] = ["live", "deleted"].map(|name| driver.new_volume(lab.request(name, MIB, &[])));
    driver.snapshot("s", &deleted).unwrap();
    driver.delete(&deleted).unwrap();
    let clone = old.volume("clone", MIB, &[], Some(&old.volume("source", MIB, &[], None)));
    old.snapshot("old", &clone);

    let images = lab.sh(&format!("rbd ls {pool}"));
    assert_eq!(images.lines().count(), 6);
    for image in images.lines() {
        let refusal = stage(image).expect_err(image);
        assert!(!refusal.message().contains("v1:") && !refusal.message().contains("0001-"), "{refusal}");
        assert_refused::<()>(Err(refusal), Code::FailedPrecondition, "cannot be a static volume");
    }

    // A copy carries the record of its original, but is an ordinary image until it is imported.
    lab.sh(&format!("rbd cp --no-progress {} {pool}/copy", lab.spec(&live)));
    stage("copy").unwrap();
    lab.ask(&["import", &format!("{pool}/copy")]);
    stage("copy").unwrap();
    driver.publish("copy", &spot, &raw, false).unwrap();
    driver.take_down("copy", &spot);
    assert_refused(stage("copy"), Code::FailedPrecondition, "cannot be a static volume");
}

#[test]
fn a_config_entry_limits_the_pools_that_the_credentials_serve() {
    let lab = Lab::new();
    let (driver, spot, other) = (lab.driver(), lab.spot("a"), lab.new_pool("other"));
    let (secrets, raw) = (CephCsi::imitation(&lab).secrets(), block(Mode::SingleNodeWriter));
    let outside = driver.new_volume(lab.request("outside", MIB, &[("pool", &other)]));
    lab.sh(&format!("rbd create -s 1M {other}/disk"));
    let mut limited = entry("east", &lab.cluster);
    limited["credentialsPools"] = json!([lab.pool]);
    lab.write_config(&json!([limited]));

    let handle = format!("0001-0004-east-{:016x}-50d53503-9da1-11ed-847e-bacf8f2f1297", lab.pool_number(&other));
    for answer in [
        driver.create(lab.request("v", MIB, &[("pool", &other)])).map(drop),
        driver.create(lab.request("v", MIB, &[("dataPool", &other)])).map(drop),
        driver.call(Made::static_volume("disk", "east", &other).stage_request(&spot, &raw)).map(drop),
        driver.create(lab.copy_request("v", MIB, &outside)).map(drop),
        driver.stage(&outside, &spot, &raw),
        driver.snapshot("s", &outside).map(drop),
        driver.delete(&outside),
        driver.delete(&handle),
    ] {
        assert_refused(answer, Code::PermissionDenied, "credentialsPools");
    }
    let inside = driver.new_volume(lab.request("inside", MIB, &[]));
    assert_eq!(listed_volumes(&driver), [inside.as_str()]);
    driver.delete(&inside).unwrap();
    driver.call(DeleteVolumeRequest { volume_id: outside, secrets }).unwrap();
    lab.assert_pool_empties();
    eventually("the other pool's trash is purged", || lab.sh(&format!("rbd trash ls {other}")).is_empty());
}

#[test]
fn a_tenants_empty_secret_does_not_get_the_operators_credentials() {
    let lab = Lab::alone(&[]);
    lab.write_kms(&json!({"m": {"encryptionKMSType": "metadata"}}));
    let start = || lab.driver_with(|command| _ = command.arg("--credentials-for-requests=false"));
    let (driver, spot) = (start(), lab.spot("a"));
    let secrets = strings(&[("userID", "csi"), ("userKey", &lab.cluster.file("userKey"))]);
    let create = |name, parameters| {
        driver.create(CreateVolumeRequest { secrets: secrets.clone(), ..lab.request(name, MIB, parameters) })
    };
    let id = create("v", &[]).unwrap().volume_id;
    let snapshot = CreateSnapshotRequest { secrets: secrets.clone(), ..snapshot_request("s", &id) };
    let snapshot_id = driver.call(snapshot).unwrap().snapshot.unwrap().snapshot_id;

    let only_passphrase = strings(&[("encryptionPassphrase", "x")]);
    for answer in [
        driver.create(lab.request("w", MIB, &[])).map(drop),
        driver.create(CreateVolumeRequest { secrets: only_passphrase, ..lab.request("w", MIB, &[]) }).map(drop),
        driver.stage(&id, &spot, &filesystem("")),
        driver.expand(&id, GIB).map(drop),
        driver.delete_snapshot(&snapshot_id),
        driver.delete(&id),
    ] {
        assert_refused(answer, Code::Unauthenticated, "must bring its own");
    }
    let refusal = create("w", &encrypted("m")).unwrap_err();
    assert!(refusal.message().contains("encryptionPassphrase"), "{refusal}");

    // Calls that carry no secrets in Kubernetes keep working with the driver's own credentials.
    driver.attach(&id, "a", &filesystem("")).and_then(|_| driver.detach(&id, "a")).unwrap();
    assert_eq!(listed_volumes(&driver), [id.as_str()]);
    for snapshot_id in [String::new(), snapshot_id.clone()] {
        assert_eq!(driver.call(ListSnapshotsRequest { snapshot_id, ..Default::default() }).unwrap().entries.len(), 1);
    }
    driver.call(DeleteSnapshotRequest { snapshot_id, secrets }).unwrap();
    drop(driver);
    lab.edit_record(&id, "state", "deleted");
    lab.sh(&format!("rbd trash mv {}", lab.spec(&id)));
    let _driver = start();
    lab.assert_pool_empties();
}

#[test]
fn an_attachment_that_ceph_csi_has_restricted_is_published_only_to_its_accounts() {
    let lab = Lab::new();
    let (driver, spot, raw) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter));
    let id = CephCsi::best(&lab).volume("v", MIB, &[], None).id;
    driver.stage(&id, &spot, &raw).unwrap();
    let publish = |account: &[&str]| {
        let key = "csi.storage.k8s.io/serviceAccount.name";
        driver.call(NodePublishVolumeRequest {
            volume_id: id.clone(),
            staging_target_path: text(&spot.staging),
            target_path: text(&spot.target),
            volume_capability: Some(raw.clone()),
            publish_context: strings(&[("serviceAccount", "backup,app")]),
            volume_context: strings(&account.iter().map(|name| (key, *name)).collect::<Vec<_>>()),
            ..Default::default()
        })
    };
    assert_refused(publish(&["other"]), Code::PermissionDenied, "other service accounts");
    assert_refused(publish(&[]), Code::PermissionDenied, "podInfoOnMount");
    publish(&["app"]).unwrap();
    driver.take_down(&id, &spot);
}

#[test]
fn a_restriction_to_service_accounts_holds_for_every_kind_of_volume() {
    let lab = Lab::new();
    let (driver, spot, raw, pool) = (lab.driver(), lab.spot("a"), block(Mode::SingleNodeWriter), &lab.pool);
    lab.sh(&format!("rbd create -s 1M {pool}/static; rbd create -s 1M {pool}/imported"));
    let imported = lab.ask(&["import", &format!("{pool}/imported")])["id"].as_str().unwrap().to_owned();
    let own = |id: String| Made { image: image_of(&id).to_owned(), id, context: Default::default() };
    for volume in [
        own(driver.new_volume(lab.request("v", MIB, &[]))),
        own(imported),
        CephCsi::best(&lab).volume("old", MIB, &[], None),
        Made::static_volume("static", "east", pool),
    ] {
        lab.sh(&format!("rbd image-meta set {pool}/{} .rbd.csi.ceph.com/serviceaccount 'backup, app'", volume.image));
        let stage = |publish_context| {
            driver.call(NodeStageVolumeRequest { publish_context, ..volume.stage_request(&spot, &raw) })
        };
        for outdated in [strings(&[]), strings(&[("serviceAccount", "app,other")])] {
            assert_refused(stage(outdated), Code::FailedPrecondition, "service accounts");
        }
        let attached = driver.call(ControllerPublishVolumeRequest {
            volume_id: volume.id.clone(),
            node_id: "a".to_owned(),
            volume_capability: Some(raw.clone()),
            volume_context: volume.context.clone(),
            ..Default::default()
        });
        let context = attached.unwrap().publish_context;
        assert_eq!(context, strings(&[("serviceAccount", "app,backup")]));
        stage(context).unwrap();
        driver.take_down(&volume.id, &spot);
    }
}
