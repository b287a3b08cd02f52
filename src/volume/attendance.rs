//! Which nodes may have a volume, and which Ceph clients they have mapped it with.
//!
//! Both are one metadata key, changed by compare-and-set. A node notes its client before it uses
//! the device, and only while the volume is published to it. An unpublish takes the node off first,
//! then blocklists the clients that are noted for it. So it misses none, and hits no other node's.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Stored;
use super::record::encode;
use crate::ceph::{ClientId, Watcher};
use crate::error::{Error, Kind, Result, ensure, error};
use crate::progress::{poll, step};

pub(super) const KEY: &str = ".rbd-csi/nodes";
const RACE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fencing {
    #[default]
    Off,
    /// The mapping gets a Ceph client of its own, which can be blocklisted without harm to others.
    Possible,
    /// Besides, the controller says which nodes may have the volume.
    Tracked,
}

#[derive(Clone, Copy, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Tenure {
    Alone,
    Shared,
}

#[derive(Clone, Deserialize, Eq, PartialEq, Serialize)]
pub struct NodeClient {
    pub node: String,
    pub address: String,
    /// It writes, and shares the volume with nobody.
    pub alone: bool,
    /// It serves no other volume.
    pub fenceable: bool,
}

#[derive(Clone, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub struct Attendance {
    /// RBD's ID of the image. An export takes the key along, and must not fence the original's clients.
    image: String,
    pub published: BTreeMap<String, Tenure>,
    pub clients: BTreeMap<ClientId, NodeClient>,
}

impl Stored {
    pub fn attendance(&self) -> Result<Attendance> {
        self.decode_attendance(&self.metadata(KEY)?)
    }

    fn decode_attendance(&self, bytes: &[u8]) -> Result<Attendance> {
        let damaged = |cause| {
            error!(
                Precondition,
                "the metadata key {KEY} of {self} is damaged ({cause}); remove it once no node has the volume"
            )
        };
        let found: Attendance =
            serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes }).map_err(damaged)?;
        Ok(if found.image == self.image_id.as_str() {
            found
        } else {
            Attendance { image: self.image_id.to_string(), ..Attendance::default() }
        })
    }

    /// For a volume that has been deleted, which a node that is only cut off would go on writing to.
    pub(super) fn dismiss_nodes(&self) -> Result<()> {
        if self.header.metadata.contains_key(KEY) { self.release(None) } else { Ok(()) }
    }

    /// Returns the result. `change` may be asked again if another process was faster.
    pub fn change_attendance(&self, change: impl Fn(&mut Attendance) -> Result<()>) -> Result<Attendance> {
        let changed = poll(RACE_PATIENCE, || {
            let old = self.metadata(KEY)?;
            let before = self.decode_attendance(&old)?;
            let mut after = before.clone();
            change(&mut after)?;
            if after == before {
                return Ok(Some(after));
            }
            let new = (!after.published.is_empty() || !after.clients.is_empty()).then(|| encode(&after)).transpose()?;
            match self.swap_metadata((KEY, &old), &[(KEY.to_owned(), new)].into()) {
                Err(race) if race.kind == Kind::Busy => Ok(None),
                swapped => swapped.map(|()| Some(after)),
            }
        })?;
        changed.ok_or_else(|| error!(Busy, "other processes keep changing {self}; retry"))
    }

    /// `own` are the node's new clients, among all of the image's `watchers`.
    pub fn note_clients(
        &self,
        node: &str,
        own: &[Watcher],
        watchers: &[Watcher],
        (fencing, alone): (Fencing, bool),
    ) -> Result<()> {
        step(format_args!("noting this node on {self}"));
        let noted = self.change_attendance(|attendance| {
            self.ensure_published(attendance, node, fencing)?;
            attendance.clients.retain(|id, client| client.fenceable || is_among(*id, watchers));
            let (node, fenceable) = (node.to_owned(), fencing != Fencing::Off);
            let note = |watcher: &Watcher| {
                (watcher.client, NodeClient { node: node.clone(), address: watcher.address.clone(), alone, fenceable })
            };
            attendance.clients.extend(own.iter().map(note));
            Ok(())
        });
        noted.map(drop)
    }

    pub fn ensure_published(&self, attendance: &Attendance, node: &str, fencing: Fencing) -> Result<()> {
        ensure!(
            fencing != Fencing::Tracked || attendance.published.contains_key(node),
            Precondition,
            "{self} is not published to node {node}, or no longer; ControllerPublishVolume must come first"
        );
        Ok(())
    }

    /// Blocklists those of the chosen clients that can be, and then forgets them.
    pub fn fence(&self, attendance: &Attendance, is_chosen: impl Fn(ClientId, &NodeClient) -> bool) -> Result<()> {
        let mut fenced = Vec::new();
        for (id, client) in attendance.clients.iter().filter(|(id, client)| client.fenceable && is_chosen(**id, client))
        {
            step(format_args!("fencing node {} off {self}", client.node));
            self.pool
                .cluster()
                .blocklist(&client.address)
                .map_err(|cause| Error::from(cause).about(format_args!("node {} must be fenced", client.node)))?;
            tracing::warn!("fenced client.{} at {} (node {}) off {self}", id.0, client.address, client.node);
            fenced.push(*id);
        }
        if fenced.is_empty() { Ok(()) } else { self.forget_clients(|id, _| fenced.contains(&id)) }
    }

    pub fn forget_clients(&self, is_chosen: impl Fn(ClientId, &NodeClient) -> bool) -> Result<()> {
        let changed = self.change_attendance(|attendance| {
            attendance.clients.retain(|id, client| !is_chosen(*id, client));
            Ok(())
        });
        changed.map(drop)
    }
}

pub fn is_among(client: ClientId, watchers: &[Watcher]) -> bool {
    watchers.iter().any(|watcher| watcher.client == client)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_documented_form_is_read_and_written() {
        let json = r#"{"image":"10a2b3c4","published":{"n1":"alone"},"clients":{"4123":{"node":"n1","address":"192.0.2.7:0/1234567","alone":true,"fenceable":true}}}"#;
        assert!(include_str!("../../docs/formats.md").contains(json));
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Attendance>(json).unwrap()).unwrap(), json);
    }
}
