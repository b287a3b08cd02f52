//! Measures one driver with 50 clusterIDs of 100 pools each. Twenty of the clusters are dead, and each dead cluster has
//! 32 calls waiting.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use serde_json::{Value, json};

use crate::Result;
use crate::contender::{Contender, Features, Source, VOLUME_BYTES};
use crate::figures::Figure;
use crate::meter::Meter;
use crate::session::{Plan, Session};
use crate::timing::{Timing, call_each};
use crate::works::BURST_CALLERS;

const CLUSTERS: usize = 50;
const DEAD: usize = 20;
const POOLS: usize = 100;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub fn run(session: &Session<'_>) -> Result<Vec<Figure>> {
    let flags = session.flags;
    let Some((endpoint, config)) = flags.crowd_endpoint.as_ref().zip(flags.crowd_config.as_ref()) else {
        return Err("clusters needs a --crowd-endpoint".into());
    };
    let ceph_conf = flags.ceph_conf.display().to_string();
    let present = session.admin_command("ceph", &["osd", "pool", "ls"])?.lines().count();
    let names = Vec::from_iter((present..POOLS).map(|number| format!("crowd-{number}")));
    Timing::of(&names, 8, |name| {
        let arguments = ["--conf", &ceph_conf, "osd", "pool", "create", name, "1"];
        let output = std::process::Command::new("ceph").args(arguments).output()?;
        if output.status.success() { Ok(()) } else { Err(format!("cannot create pool {name}").into()) }
    })?;
    let map: Value = serde_json::from_str(&session.admin_command("ceph", &["mon", "dump", "--format=json"])?)?;
    let monitor = map["mons"][0]["public_addr"].as_str().ok_or("the monitor has no address")?;

    let driver = session.driver(endpoint, &endpoint.name, Features::Layering)?;
    let provisioner = &*driver.provisioner;
    let create_in = |id: &str| provisioner.create(Source::Shaped(VOLUME_BYTES, &[("clusterID", id)]));
    let creates = |meter: &Meter, driver: &Contender, calls| {
        meter.measure(driver.process, || Timing::of(&vec![(); calls], 1, |()| create_in("c0")))
    };
    write_config(config, monitor, 1)?;
    let mut figures = session.take_turns("create, one cluster", &[&driver], Plan::Rounds(40, 10), creates)?;

    write_config(config, monitor, CLUSTERS)?;
    let is_over = AtomicBool::new(false);
    let callers =
        Vec::from_iter((CLUSTERS - DEAD..CLUSTERS).flat_map(|number| vec![format!("c{number}"); BURST_CALLERS]));
    let keep_calling = |id: &String| {
        while !is_over.load(Ordering::Relaxed) {
            drop(create_in(id));
            sleep(RETRY_PAUSE);
        }
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(|| call_each(&callers, callers.len(), keep_calling));
        sleep(RETRY_PAUSE);
        let crowded = session.take_turns("create, 50 clusters", &[&driver], Plan::Rounds(40, 10), creates);
        is_over.store(true, Ordering::Relaxed);
        // Removing the dead clusters from the config ends the calls that are waiting for them.
        write_config(config, monitor, 1)?;
        figures.extend(crowded?);
        Ok(figures)
    })
}

fn write_config(path: &Path, monitor: &str, clusters: usize) -> Result<()> {
    let entry = |number| json!({"clusterID": format!("c{number}"), "monitors": [if number < CLUSTERS - DEAD { monitor } else { "127.0.0.1:1" }]});
    Ok(fs::write(path, Value::from_iter((0..clusters).map(entry)).to_string())?)
}
