//! Whole networks in Ceph's blocklist.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::json;

use crate::ceph::Cluster;
use crate::error::{Error, Result, bail, ensure, error};

/// Five years, as with ceph-csi. Ceph has no entry without an end.
const FENCE_SECONDS: f64 = 157_784_760.0;
/// A range that ends sooner was not added by a recent NetworkFence. ceph-csi's own fence around a node lasts three years.
const LASTING: Duration = Duration::from_secs(4 * 365 * 86_400);

#[derive(Deserialize)]
struct Blocklist {
    #[serde(default)]
    blocklist: BTreeMap<String, String>,
    #[serde(default)]
    range_blocklist: BTreeMap<String, String>,
}

/// Ceph's blocklist, as it was at one moment.
pub struct Blocklisted {
    /// Each client has the expiry of its entry, as Ceph prints it.
    clients: BTreeMap<(IpAddr, u32), String>,
    networks: BTreeSet<IpNet>,
}

impl Blocklisted {
    /// `address` is one client's, with its nonce.
    pub fn contains(&self, address: &str) -> bool {
        split_address(address).is_some_and(|client| {
            self.clients.contains_key(&client) || self.networks.iter().any(|network| network.contains(&client.0))
        })
    }

    /// How long the client's own entry will last. The time is zero if the monitors are about to drop the entry.
    pub(in crate::ceph) fn time_left(&self, address: &str) -> Result<Option<Duration>> {
        let client = split_address(address).ok_or_else(|| error!(Internal, "{address:?} is no client's address"))?;
        let Some(until) = self.clients.get(&client) else { return Ok(None) };
        let until = until.parse().map_err(|cause| error!(Internal, "the blocklist has the time {until:?}: {cause}"))?;
        Ok(Some(time_until(until)))
    }
}

fn time_until(end: Timestamp) -> Duration {
    end.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO)
}

struct Entry {
    network: IpNet,
    /// With any host bits that it was added with, which is how it must be named to be removed.
    spelling: String,
    is_range: bool,
    /// Only of a range.
    until: Option<Timestamp>,
}

impl Blocklist {
    fn networks(&self) -> impl Iterator<Item = Entry> {
        let machines = self.blocklist.keys().filter_map(|spelling| {
            let (ip, _) = split_address(spelling).filter(|(_, nonce)| *nonce == 0)?;
            Some(Entry { network: ip.into(), spelling: spelling.clone(), is_range: false, until: None })
        });
        let ranges = self.range_blocklist.iter().filter_map(|(spelling, until)| {
            let (ip, length) = split_address(spelling)?;
            let network = IpNet::new(ip, length.try_into().ok()?).ok()?;
            Some(Entry {
                network: network.trunc(),
                spelling: network.to_string(),
                is_range: true,
                until: until.parse().ok(),
            })
        });
        machines.chain(ranges)
    }
}

/// Host bits are dropped.
pub fn parse_network(text: &str) -> Result<IpNet> {
    let network: IpNet =
        text.trim().parse().map_err(|_| error!(Invalid, "{text:?} is no CIDR, such as 192.0.2.0/24"))?;
    Ok(network.trunc())
}

/// From `192.0.2.7:0/123`, which may start with a protocol. The number is a nonce or a prefix length.
pub(in crate::ceph) fn split_address(text: &str) -> Option<(IpAddr, u32)> {
    let (socket, number) = text.rsplit_once('/')?;
    let socket =
        ["v1:", "v2:", "any:", "cidr:"].iter().find_map(|protocol| socket.strip_prefix(protocol)).unwrap_or(socket);
    Some((socket.parse::<SocketAddr>().ok()?.ip(), number.parse().ok()?))
}

/// Refuses `new` fences that, with the `present` ones, have a whole address family or all of `core`.
fn ensure_some_are_left(new: &[IpNet], present: &BTreeSet<IpNet>, core: &[IpAddr]) -> Result<()> {
    let all = IpNet::aggregate(&new.iter().chain(present).copied().collect());
    let is_in = |networks: &[IpNet], address: &IpAddr| networks.iter().any(|network| network.contains(address));
    let fills_family = all.iter().any(|whole| whole.prefix_len() == 0 && new.iter().any(|one| whole.contains(one)));
    let fills_core = core.iter().all(|address| is_in(&all, address)) && core.iter().any(|address| is_in(new, address));
    ensure!(
        !fills_family && !fills_core,
        Invalid,
        "with the fences that exist, this would shut out everything, the driver and all monitors' machines too; \
         name only the networks of the lost nodes"
    );
    Ok(())
}

impl Cluster {
    pub fn fence_networks(self: &Arc<Self>, networks: &[IpNet]) -> Result<()> {
        // With one address that no fence may have, no number of them adds up to all, in any order.
        if let Some(network) = networks.iter().find(|network| network.network().is_unspecified()) {
            bail!(Invalid, "{network} is no network of machines, and helps to fence every client there is");
        }
        let (before, core) = (self.fenced_networks()?, self.core_addresses()?);
        let new: Vec<IpNet> = networks.iter().filter(|network| !before.contains(network)).copied().collect();
        ensure_some_are_left(&new, &before, &core)?;
        for network in networks {
            self.change_blocklist("add", &network.to_string(), true)?;
            if before.contains(network) && self.fence_left(*network)?.is_none_or(|left| left < LASTING) {
                self.add_second_entry(*network)?;
            }
            self.count_fence();
            tracing::warn!("fenced {network} off cluster \"{}\"", self.id());
        }
        // Another request may have passed the same check meanwhile.
        if let Err(refusal) = ensure_some_are_left(&new, &self.fenced_networks()?, &core) {
            new.iter().try_for_each(|network| self.change_blocklist("rm", &network.to_string(), true))?;
            return Err(refusal);
        }
        Ok(self.refresh_pools()?)
    }

    /// Ceph keeps the expiry of a range that it already has, but takes another spelling of the range as a new entry.
    fn add_second_entry(&self, network: IpNet) -> Result<()> {
        if network.prefix_len() == network.max_prefix_len() {
            // The nonce 0 stands for every client on the machine.
            return self.change_blocklist("add", &format!("{}/0", SocketAddr::new(network.addr(), 0)), false);
        }
        self.change_blocklist("add", &format!("{}/{}", network.broadcast(), network.prefix_len()), true)
    }

    /// This machine's and the monitors'. Fences around all of them leave no side to go on working.
    fn core_addresses(&self) -> Result<Vec<IpAddr>> {
        let map = self.monitor_map()?;
        Ok(map.msgr1.iter().chain(&map.msgr2).map(SocketAddr::ip).chain([self.own_address()?.addr()]).collect())
    }

    /// Also removes the entries for single machines in them, which ceph-csi makes on an old cluster.
    pub fn unfence_networks(self: &Arc<Self>, networks: &[IpNet]) -> Result<()> {
        for Entry { network, spelling, is_range, .. } in self.read_blocklist()?.networks() {
            if networks.iter().any(|given| if is_range { *given == network } else { given.contains(&network) }) {
                self.change_blocklist("rm", &spelling, is_range)?;
                tracing::info!("unfenced {network} in cluster \"{}\"", self.id());
            }
        }
        Ok(self.refresh_pools()?)
    }

    /// Leaves out the entries for single clients.
    pub fn fenced_networks(&self) -> Result<BTreeSet<IpNet>> {
        Ok(self.read_blocklist()?.networks().map(|entry| entry.network).collect())
    }

    pub fn blocklisted(&self) -> Result<Blocklisted> {
        let list = self.read_blocklist()?;
        let networks = list.networks().map(|entry| entry.network).collect();
        let mut clients = BTreeMap::new();
        for (spelling, until) in list.blocklist {
            if let Some(client) = split_address(&spelling) {
                clients.insert(client, until);
            }
        }
        Ok(Blocklisted { clients, networks })
    }

    /// How long the fence around just this network will last, if it has one.
    pub fn fence_left(&self, network: IpNet) -> Result<Option<Duration>> {
        let list = self.read_blocklist()?;
        let until = list.networks().filter(|entry| entry.network == network).filter_map(|entry| entry.until).max();
        Ok(until.map(time_until))
    }

    /// Leaves the entries for machines and clients in it.
    pub fn unfence_range(self: &Arc<Self>, network: IpNet) -> Result<()> {
        self.change_blocklist("rm", &network.to_string(), true)?;
        Ok(self.refresh_pools()?)
    }

    /// This machine's address, as the cluster sees it.
    pub fn own_address(&self) -> Result<IpNet> {
        let text = self.address();
        split_address(text)
            .map(|(ip, _)| ip.into())
            .ok_or_else(|| error!(Internal, "librados gives its address as {text:?}"))
    }

    /// Whether a client's address has the IP address of this connection.
    pub fn is_on_this_machine(&self, address: &str) -> bool {
        match (split_address(address), split_address(self.address())) {
            (Some((theirs, _)), Some((own, _))) => theirs == own,
            _ => false,
        }
    }

    /// `osd blocklist ls` prints two JSON documents in a row, so this reads the OSD map.
    fn read_blocklist(&self) -> Result<Blocklist> {
        self.monitor_command(&json!({"prefix": "osd dump", "format": "json"}))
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
