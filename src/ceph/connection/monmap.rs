//! Reads the cluster's own list of monitors. The kernel needs numeric addresses of one protocol, and the config often
//! lists the monitors in another form.

use std::net::SocketAddr;

use serde::Deserialize;
use serde_json::json;

use super::cluster::Cluster;
use crate::error::Result;

#[derive(Debug, Default)]
pub struct MonitorMap {
    pub msgr1: Vec<SocketAddr>,
    pub msgr2: Vec<SocketAddr>,
}

#[derive(Deserialize)]
struct Dump {
    mons: Vec<Monitor>,
}

#[derive(Deserialize)]
struct Monitor {
    public_addrs: Addresses,
}

impl Monitor {
    fn first_address(&self, protocol: &str) -> Option<SocketAddr> {
        let address = self.public_addrs.addrvec.iter().find(|address| address.protocol == protocol)?;
        address.addr.parse().ok()
    }
}

#[derive(Deserialize)]
struct Addresses {
    addrvec: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    #[serde(rename = "type")]
    protocol: String,
    /// The address is kept as text, because the address of a future protocol may have any form.
    addr: String,
}

impl Cluster {
    pub fn monitor_map(&self) -> Result<MonitorMap> {
        let dump: Dump = self.monitor_command(&json!({"prefix": "mon dump", "format": "json"}))?;
        let mut map = MonitorMap::default();
        for monitor in dump.mons {
            if let Some(address) = monitor.first_address("v1") {
                map.msgr1.push(address);
            }
            if let Some(address) = monitor.first_address("v2") {
                map.msgr2.push(address);
            }
        }
        Ok(map)
    }
}
