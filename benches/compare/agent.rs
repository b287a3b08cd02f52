//! The agent, which runs in the guest beside the node plugins. It carries out the benchmark's orders and times them.

use std::collections::BTreeMap;
use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use crate::Result;
use crate::contender::{Volume, new_name};
use crate::csi::Connection;
use crate::flags::Endpoint;
use crate::guest::{Order, Outcome, Task, receive, send};
use crate::process::{Process, Watch};
use crate::timing::{Timing, call_each, timed};

/// A script that finishes the lazy initialisation of ext4 quickly. `init_itable=0` removes the pauses of the kernel's
/// thread, which still writes the same data.
const INITIALISE: &str = "mount -o remount,init_itable=0 .; while pgrep -x ext4lazyinit; do sleep 0.5; done; sync -f .";
const FIO: &str = "fio --name=job --size=32M --io_size=8M --rw=randrw --bs=4k --ioengine=libaio --iodepth=16 --direct=1 \
                   --output-format=json";

/// Serves one run of the benchmark, until the benchmark closes the connection.
pub fn serve(address: SocketAddr, endpoints: &[Endpoint]) -> Result<()> {
    let mut plugins = BTreeMap::new();
    for endpoint in endpoints {
        plugins.insert(&endpoint.name, (Connection::open(&endpoint.address)?, endpoint.pid.map(Process)));
    }
    let (stream, _) = TcpListener::bind(address)?.accept()?;
    while let Some(order) = receive::<Order>(&stream)? {
        let outcome = match plugins.get(&order.node.endpoint) {
            Some((plugin, process)) => carry_out(&order, plugin, *process).map_err(|error| error.to_string()),
            None => Err(format!("the agent has no endpoint {}", order.node.endpoint)),
        };
        send(&stream, &outcome)?;
    }
    Ok(())
}

fn carry_out(order: &Order, plugin: &Connection, process: Option<Process>) -> Result<Outcome> {
    let stagings: Vec<(&Volume, PathBuf)> =
        order.volumes.iter().map(|volume| (volume, std::env::temp_dir().join(new_name("staging")))).collect();
    stagings.iter().try_for_each(|(_, path)| fs::create_dir(path))?;
    let stage = |(volume, path): &(&Volume, PathBuf)| plugin.stage(volume, path, &order.node.secrets);
    let unstage = |(volume, path): &(&Volume, PathBuf)| plugin.unstage(volume, path);
    let first = stagings.first().ok_or("the order has no volume")?;

    let (watch, start, mut timing) = (process.map(Process::watch).transpose()?, Instant::now(), Timing::default());
    match order.task {
        Task::StageEach => timing = Timing::of(&stagings, 1, |staging| stage(staging).and_then(|()| unstage(staging)))?,
        Task::StageAll => {
            let staged = call_each(&stagings, stagings.len(), stage);
            let unstaged = call_each(&stagings, stagings.len(), unstage);
            for ((staged, stage_ms), (unstaged, unstage_ms)) in staged.into_iter().zip(unstaged) {
                timing.latencies_ms.push(stage_ms + unstage_ms);
                timing.failures.extend(staged.and(unstaged).err().map(|error| error.to_string()));
            }
            timing.seconds = start.elapsed().as_secs_f64();
        }
        Task::Mount => timing.add(timed(|| stage(first))).and_then(|()| unstage(first))?,
        Task::Initialise => {
            timing.add(timed(|| stage(first).and_then(|()| in_mount(&first.1, INITIALISE))))?;
            unstage(first)?;
        }
        Task::Fio(runs) => {
            stage(first)?;
            in_mount(&first.1, INITIALISE)?;
            for _ in 0..runs {
                let report: Value = serde_json::from_str(&in_mount(&first.1, FIO)?)?;
                timing.add((Ok(()), report["jobs"][0]["job_runtime"].as_f64().ok_or("fio tells no time")?))?;
            }
            unstage(first)?;
        }
    }
    Ok((timing, watch.map(Watch::usage).transpose()?))
}

/// Runs the script in the ext4 filesystem that is mounted at or below the staging path. Each driver chooses its own
/// mount point there.
fn in_mount(staging: &Path, script: &str) -> Result<String> {
    let table = fs::read_to_string("/proc/mounts")?;
    let mut filesystems =
        table.lines().filter(|line| line.contains(" ext4 ")).filter_map(|line| line.split(' ').nth(1));
    let mount = filesystems.find(|path| Path::new(path).starts_with(staging)).ok_or("nothing is mounted")?;
    let output = Command::new("sh").args(["-ec", script]).current_dir(mount).output()?;
    if !output.status.success() {
        return Err(format!("{script}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
