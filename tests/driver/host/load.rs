//! Tests with many clusters, pools and trash entries, and with very large requests.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::csi::*;
use crate::support::*;

const OWN_THREADS: [&str; 3] = ["tokio", "background", "lease"];

fn listed(driver: &Driver) -> Vec<Vec<String>> {
    let (mut pages, mut starting_token) = (Vec::new(), String::new());
    loop {
        let page = driver.call(ListVolumesRequest { starting_token, max_entries: 0 }).unwrap();
        pages.push(page.entries.into_iter().map(|entry| entry.volume.unwrap().volume_id).collect());
        starting_token = page.next_token;
        if starting_token.is_empty() {
            return pages;
        }
    }
}

#[test]
fn dead_clusters_take_few_threads_and_do_not_delay_a_live_cluster() {
    let lab = Lab::new();
    let dead = Vec::from_iter((0..20).map(|number| format!("dead-{number}")));
    let entries = dead.iter().map(|id| json!({"clusterID": id, "monitors": ["127.0.0.1:1"]}));
    lab.write_config(&Value::from_iter(entries.chain([entry("east", &lab.cluster)])));
    dead.iter().for_each(|id| lab.write_credentials(id, &lab.cluster));
    let (driver, is_over) = (lab.driver_with(|command| _ = command.arg("--v=0")), AtomicBool::new(false));
    let call = |index: usize| {
        let request = lab.request(&index.to_string(), MIB, &[("clusterID", &dead[index % dead.len()])]);
        while !is_over.load(Ordering::Relaxed) {
            assert!(driver.call_within(Duration::from_secs(5), request.clone()).is_err());
            thread::sleep(Duration::from_millis(500));
        }
    };
    let (threads, id) = thread::scope(|scope| {
        scope.spawn(|| in_parallel(32 * dead.len(), call));
        eventually("the calls hang", || driver.threads_named(&OWN_THREADS) > 150);
        let id = driver.create(lab.request("v", MIB, &[]));
        let threads = driver.threads_named(&OWN_THREADS);
        is_over.store(true, Ordering::Relaxed);
        (threads, id.unwrap().volume_id)
    });
    assert!(threads < 300, "{threads} threads");
    assert_eq!(lab.record(&id)["state"], "live");
}

#[test]
fn background_jobs_use_a_bounded_number_of_threads_and_none_when_idle() {
    const POOLS: usize = 12;
    const CLUSTERS: usize = 12;
    let lab = Lab::alone(&[]);
    let first = lab.driver();
    let images = in_parallel(POOLS, |index| {
        let pool = lab.new_pool(&index.to_string());
        let id = first.new_volume(lab.request(&pool, MIB, &[("pool", &pool)]));
        (format!("{pool}/{}", image_of(&id)), pool)
    });
    drop(first);
    // Put a deleted volume in each pool's trash. A controller leaves this state if it is killed before the purge.
    in_parallel(POOLS, |index| {
        let key = format!("{} rbd-csi/volume", images[index].0);
        lab.sh(&format!(
            r#"rbd image-meta set {key} "$(rbd image-meta get {key} | jq -c '.state = "deleted"')"; rbd trash mv {}"#,
            images[index].0
        ));
    });
    let ids = Vec::from_iter((1..CLUSTERS).map(|number| format!("c{number}")).chain(["east".to_owned()]));
    lab.write_config(&Value::from_iter(ids.iter().map(|id| entry(id, &lab.cluster))));
    ids.iter().for_each(|id| lab.write_credentials(id, &lab.cluster));

    let (driver, start) = (lab.driver(), Instant::now());
    let (mut most, mut last_busy) = (0, start);
    while driver.times_at("purge.emptied") < POOLS || last_busy.elapsed() < Duration::from_secs(2) {
        let threads = driver.threads_named(&["background"]);
        if threads > 0 {
            (most, last_busy) = (most.max(threads), Instant::now());
        }
        let purged = driver.times_at("purge.emptied");
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "{purged} images are purged, and {threads} threads are left"
        );
        thread::sleep(Duration::from_millis(5));
    }
    assert!(images.iter().all(|(_, pool)| lab.sh(&format!("rbd trash ls {pool}")).is_empty()));
    // Each cluster has one thread for each of three kinds of work, and all clusters share 32 more.
    // A thread that has finished can still be seen for a moment, so one more is allowed for each cluster.
    assert!((1..=4 * CLUSTERS + 32).contains(&most), "{most} threads");
}

#[test]
fn foreign_images_in_the_trash_add_no_osd_operations_to_a_delete() {
    const FOREIGN: u64 = 60;
    let lab = Lab::alone(&[]);
    lab.sh(&format!("seq {FOREIGN} | xargs -P4 -I{{}} sh -c 'rbd create --size 1M x{{}} && rbd trash mv x{{}}'"));
    let driver = lab.driver();
    let ids = Vec::from_iter((0..6).map(|name| driver.new_volume(lab.request(&name.to_string(), MIB, &[]))));
    let delete = |id: &String| {
        let before = driver.times_at("purge.emptied");
        driver.delete(id).unwrap();
        eventually("it is purged", || driver.times_at("purge.emptied") > before);
    };
    delete(&ids[0]);
    let (operations, _) = lab.cluster.cost_of(|| ids[1..].iter().for_each(delete));
    assert!(operations < 5 * FOREIGN, "{operations} operations");
    assert_eq!(lab.sh("rbd trash ls | grep -c ' x'"), FOREIGN.to_string());
}

#[test]
fn a_page_of_list_volumes_is_bounded_in_bytes() {
    let lab = Lab::new();
    let driver = lab.driver();
    let long = "x".repeat(1_500_000);
    assert_refused(driver.create(lab.request("v", MIB, &[("mkfsOptions", &long)])), Code::InvalidArgument, "4096");

    // Write huge parameters directly into the records, as a release without the size limit could have stored them.
    let mut ids = Vec::from_iter(["a", "b", "c", "d"].map(|name| driver.new_volume(lab.request(name, MIB, &[]))));
    for id in &ids[..3] {
        let (mut record, file) = (lab.record(id), lab.path("record"));
        record["parameters"]["mkfsOptions"] = long.clone().into();
        std::fs::write(&file, record.to_string()).unwrap();
        let (pool, image) = (&lab.pool, &lab.image_info(id)["id"]);
        lab.sh(&format!("rados -p {pool} setomapval rbd_header.{image} metadata_rbd-csi/volume <{file:?}"));
    }
    let pages = listed(&driver);
    ids.sort_by_key(|id| image_of(id).to_owned());
    assert!(pages.len() > 1 && pages.concat() == ids, "{pages:?}");
}
