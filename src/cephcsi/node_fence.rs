//! The fence that ceph-csi puts around a node that is out of service, and lifts when that node is back.

use std::sync::Arc;
use std::time::Duration;

use crate::ceph::Cluster;
use crate::error::{Result, ensure};

/// A NetworkFence lasts longer, and what an admin adds by hand far shorter.
const LENGTH: Duration = Duration::from_secs(94_670_856);
const OLDEST: Duration = Duration::from_secs(2 * 365 * 86_400);
/// The node's old clients need that long to learn that they are fenced.
const COOL_DOWN: Duration = Duration::from_secs(5 * 60);

pub fn lift_own_fence(cluster: &Arc<Cluster>) -> Result<()> {
    let address = cluster.own_address()?;
    let age = cluster.fence_left(address)?.and_then(|left| LENGTH.checked_sub(left));
    let Some(age) = age.filter(|age| *age < OLDEST) else { return Ok(()) };
    ensure!(age >= COOL_DOWN, Unavailable, "ceph-csi has just fenced {address}; that is lifted after five minutes");
    cluster.unfence_range(address)?;
    tracing::info!("lifted ceph-csi's fence around {address}");
    Ok(())
}
