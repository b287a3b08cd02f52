//! What the rbd-nbd and rbd-fuse daemons have in common.

use std::time::Duration;

use secrecy::ExposeSecret;

use crate::config::Access;
use crate::error::{Result, ensure};
use crate::host::program::{Program, is_running_with};
use crate::progress::{poll, step};

/// The program, set up to reach the cluster with no key on its command line or on a disk.
pub fn for_cluster(program: Program, access: &Access) -> Result<Program> {
    // Not arguments: `rbd-nbd list-mapped` replays those, and would read its own input as the key.
    // The timeouts of ceph.conf are for calls. In a daemon they would fail the I/O that should wait.
    let settings = format!(
        "--mon-host={} --mon-host-override= --fsid=00000000-0000-0000-0000-000000000000 \
         --keyring=/dev/null --keyfile=/proc/self/fd/0 --rados-osd-op-timeout=0 --rados-mon-op-timeout=0",
        access.cluster.monitors
    );
    let program = program.arg(format!("--id={}", access.credentials.user)).env("CEPH_ARGS", &settings);
    program.secret_input(access.credentials.key_text().expose_secret().as_bytes())
}

/// Waits for the daemon with this argument to end. Only then has it closed the image.
pub fn await_exit(name: &str, argument: &str) -> Result<()> {
    step(format_args!("waiting for {name} to close the image"));
    let ended = poll(Duration::from_secs(60), || is_running_with(argument).map(|running| (!running).then_some(())))?;
    ensure!(ended.is_some(), Unavailable, "{name} has not closed the image yet; can it reach Ceph?");
    Ok(())
}
