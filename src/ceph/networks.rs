//! Whole networks in Ceph's blocklist.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use ipnet::IpNet;
use rustix::io::Errno;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::error::owned_string;
use super::{Cluster, ffi};
use crate::error::{Error, Result, ensure, error};

/// Five years, as with ceph-csi. Ceph has no entry without an end.
const FENCE_SECONDS: f64 = 157_784_760.0;

#[derive(Deserialize)]
struct Blocklist {
    #[serde(default)]
    blocklist: BTreeMap<String, IgnoredAny>,
    #[serde(default)]
    range_blocklist: BTreeMap<String, IgnoredAny>,
}

struct Entry {
    network: IpNet,
    /// With any host bits that it was added with, which is how it must be named to be removed.
    spelling: String,
    is_range: bool,
}

/// Host bits are dropped.
pub fn parse_network(text: &str) -> Result<IpNet> {
    let network: IpNet =
        text.trim().parse().map_err(|_| error!(Invalid, "{text:?} is no CIDR, such as 192.0.2.0/24"))?;
    Ok(network.trunc())
}

/// From `192.0.2.7:0/123`, which may start with a protocol. The number is a nonce or a prefix length.
fn split_address(text: &str) -> Option<(IpAddr, u32)> {
    let (socket, number) = text.rsplit_once('/')?;
    let socket =
        ["v1:", "v2:", "any:", "cidr:"].iter().find_map(|protocol| socket.strip_prefix(protocol)).unwrap_or(socket);
    Some((socket.parse::<SocketAddr>().ok()?.ip(), number.parse().ok()?))
}

impl Cluster {
    pub fn fence_networks(&self, networks: &[IpNet]) -> Result<()> {
        ensure!(
            networks.iter().all(|network| network.prefix_len() > 0),
            Invalid,
            "a /0 would fence every client there is"
        );
        for network in networks {
            self.change_blocklist("add", &network.to_string(), true)?;
            tracing::warn!("fenced {network} off cluster \"{}\"", self.id());
        }
        Ok(self.refresh_pools()?)
    }

    /// Also removes the entries for single machines in them, which ceph-csi makes on an old cluster.
    pub fn unfence_networks(&self, networks: &[IpNet]) -> Result<()> {
        for Entry { network, spelling, is_range } in self.blocklist_entries()? {
            if networks.iter().any(|given| if is_range { *given == network } else { given.contains(&network) }) {
                self.change_blocklist("rm", &spelling, is_range)?;
                tracing::info!("unfenced {network} in cluster \"{}\"", self.id());
            }
        }
        Ok(self.refresh_pools()?)
    }

    /// Leaves out the entries for single clients.
    pub fn fenced_networks(&self) -> Result<BTreeSet<IpNet>> {
        Ok(self.blocklist_entries()?.into_iter().map(|entry| entry.network).collect())
    }

    /// This machine's address, as the cluster sees it.
    pub fn own_address(&self) -> Result<IpNet> {
        let mut raw = ptr::null_mut();
        // SAFETY: the handle is connected, and `raw` outlives the call.
        self.check(unsafe { ffi::rados_getaddrs(self.raw(), &raw mut raw) }, "read this client's address")?;
        // SAFETY: librados has allocated the string with strdup. It is copied, and then freed once.
        let text = unsafe {
            let text = owned_string(raw);
            libc::free(raw.cast());
            text
        };
        let first = text.split(',').next().unwrap_or_default();
        let address = split_address(first).or_else(|| split_address(first.strip_prefix('[')?.trim_end_matches(']')));
        address.map(|(ip, _)| ip.into()).ok_or_else(|| error!(Internal, "librados gives its address as {text:?}"))
    }

    /// `osd blocklist ls` prints two JSON documents in a row, so this reads the OSD map.
    fn blocklist_entries(&self) -> Result<Vec<Entry>> {
        let list: Blocklist = self.monitor_command(&json!({"prefix": "osd dump", "format": "json"}))?;
        let machines = list.blocklist.into_keys().filter_map(|spelling| {
            let (ip, _) = split_address(&spelling).filter(|(_, nonce)| *nonce == 0)?;
            Some(Entry { network: ip.into(), spelling, is_range: false })
        });
        let ranges = list.range_blocklist.into_keys().filter_map(|spelling| {
            let (ip, length) = split_address(&spelling)?;
            let network = IpNet::new(ip, length.try_into().ok()?).ok()?;
            Some(Entry { network: network.trunc(), spelling: network.to_string(), is_range: true })
        });
        Ok(machines.chain(ranges).collect())
    }

    fn change_blocklist(&self, verb: &str, address: &str, is_range: bool) -> Result<()> {
        let mut command =
            json!({"prefix": "osd blocklist", "blocklistop": verb, "addr": address, "expire": FENCE_SECONDS});
        if is_range {
            command["range"] = "range".into();
        }
        self.run_command(&command).map(drop).map_err(|cause| match cause.errno {
            Errno::PERM | Errno::ACCESS => {
                error!(Denied, "{cause}; add `allow command \"osd blocklist\"` to the Ceph user's mon caps")
            }
            Errno::INVAL | Errno::OPNOTSUPP => {
                error!(Precondition, "{cause}; fencing a network needs Ceph 16.2.11 or later")
            }
            _ => Error::from(cause),
        })
    }
}
