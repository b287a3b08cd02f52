//! The cluster's own list of monitors. The kernel needs numeric addresses of one protocol,
//! which the config's spelling often does not give.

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

#[derive(Deserialize)]
struct Addresses {
    addrvec: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    #[serde(rename = "type")]
    protocol: String,
    /// Of a protocol that is yet to come, it may have any form.
    addr: String,
}

impl Cluster {
    pub fn monitor_map(&self) -> Result<MonitorMap> {
        let dump: Dump = self.monitor_command(&json!({"prefix": "mon dump", "format": "json"}))?;
        let mut map = MonitorMap::default();
        for monitor in dump.mons {
            let first = |protocol| monitor.public_addrs.addrvec.iter().find(|address| address.protocol == protocol);
            map.msgr1.extend(first("v1").and_then(|address| address.addr.parse::<SocketAddr>().ok()));
            map.msgr2.extend(first("v2").and_then(|address| address.addr.parse::<SocketAddr>().ok()));
        }
        Ok(map)
    }
}
