//! Tests of restores and clones into a StorageClass that has another clusterID than the source.

use serde_json::json;

use crate::support::csi::*;
use crate::support::*;

fn into(cluster: &str, mut request: CreateVolumeRequest) -> CreateVolumeRequest {
    request.parameters.insert("clusterID".to_owned(), cluster.to_owned());
    request
}

/// Creates a volume with data and a snapshot of it. Returns the IDs of the snapshot and of the volume, and the checksum
/// of the data.
fn sources(lab: &Lab, driver: &Driver) -> ([String; 2], String) {
    let volume = driver.new_volume(lab.request("source", 8 * MIB, &[]));
    lab.fill(&volume, 5 * MIB);
    let checksum = lab.checksum(&lab.spec(&volume));
    ([driver.snapshot("s", &volume).unwrap(), volume], checksum)
}

#[test]
fn restores_into_another_cluster_id_of_the_same_ceph_cluster_are_rbd_clones() {
    let lab = Lab::alone(&[]);
    let mut team = entry("team", &lab.cluster);
    team["rbd"] = json!({"radosNamespace": "team"});
    lab.write_config(&json!([entry("east", &lab.cluster), team]));
    lab.write_credentials("team", &lab.cluster);
    lab.sh("rbd namespace create rbd/team");
    let driver = lab.driver();
    let ([snapshot, volume], checksum) = sources(&lab, &driver);
    let clones =
        [&snapshot, &volume].map(|source| driver.new_volume(into("team", lab.copy_request(source, 0, source))));
    driver.delete(&volume).and(driver.delete_snapshot(&snapshot)).unwrap();
    for clone in &clones {
        let spec = format!("rbd/team/{}", image_of(clone));
        assert!(lab.sh(&format!("rbd info {spec}")).contains("parent: "));
        assert_eq!(lab.checksum(&spec), checksum);
        driver.delete(clone).unwrap();
    }
    eventually("both namespaces are empty", || lab.sh("rbd trash ls rbd; rbd trash ls rbd/team").is_empty());
}

#[test]
fn restores_into_another_ceph_cluster_are_full_copies_that_survive_a_kill_at_any_point() {
    let (lab, far) = (Lab::alone(&[]), Lab::alone(&[]));
    lab.write_config(&json!([entry("east", &lab.cluster), entry("far", &far.cluster)]));
    let driver = lab.driver();
    let (sources, checksum) = sources(&lab, &driver);
    // These credentials are valid only in the target cluster, and not in the cluster of the source.
    let secrets = strings(&[("userID", "csi"), ("userKey", &far.cluster.file("userKey"))]);
    let mut requests = Vec::new();
    for source in &sources {
        for point in 1.. {
            let request = into("far", lab.copy_request(&format!("{source} {point}"), 0, source));
            let request = CreateVolumeRequest { secrets: secrets.clone(), ..request };
            requests.push(request.clone());
            let has_finished = retry(|| {
                let victim = lab.driver_with(|command| _ = command.env("RBD_CSI_KILL_AT", point.to_string()));
                match victim.create(request.clone()) {
                    Ok(_) => Ok(true),
                    // A driver that was killed earlier may have died while it held the source's exclusive lock.
                    Err(status) if status.code() == Code::Aborted => Err(status),
                    Err(status) => {
                        assert!(victim.has_killed_itself(), "{status}");
                        Ok(false)
                    }
                }
            });
            if has_finished {
                break;
            }
        }
    }
    in_parallel(requests.len(), |index| {
        let volume_id = retry(|| driver.create(requests[index].clone())).volume_id;
        assert_eq!(far.checksum(&far.spec(&volume_id)), checksum);
        retry_also_on(&[Code::FailedPrecondition], || {
            driver.call(DeleteVolumeRequest { volume_id: volume_id.clone(), secrets: secrets.clone() })
        });
    });
    assert_eq!(lab.sh(&format!("rbd snap ls --all --format json {} | jq length", lab.spec(&sources[1]))), "1");

    let closed = lab.driver_with(|command| _ = command.arg("--credentials-for-requests=false"));
    assert_refused(closed.create(requests.remove(0)), Code::Unauthenticated, "must bring its own");
    retry(|| driver.delete_snapshot(&sources[0]));
    retry_also_on(&[Code::FailedPrecondition], || driver.delete(&sources[1]));
    [lab, far].iter().for_each(Lab::assert_pool_empties);
}
