//! Keeps an image's metadata told which Ceph clients are this node's.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use super::Node;
use super::site::Handle;
use crate::ceph::{Image, Watcher};
use crate::config::Secrets;
use crate::error::{Result, error};
use crate::host::mapping::Mapping;
use crate::legacy::VolumeRef;
use crate::progress::{lock, poll, step};
use crate::volume::{Fencing, Stored, is_among};

/// Long enough for a resize or a snapshot to close the image again.
pub const PASSING_USER: Duration = Duration::from_secs(4);
/// Unstaging must not depend on Ceph.
const FAREWELL_PATIENCE: Duration = Duration::from_secs(2);

/// A daemon does not say which client it is. It is the one that is new since `before`.
pub fn new_daemon(stored: &Stored, image: &Image, before: &[Watcher]) -> Result<Watcher> {
    let found = poll(PASSING_USER, || {
        let mut new = stored.users(image)?;
        new.retain(|user| !user.watcher.is_kernel && user.node.is_none() && !is_among(user.watcher.client, before));
        Result::<_>::Ok(new.pop().filter(|_| new.is_empty()).map(|user| user.watcher))
    })?;
    found.ok_or_else(|| error!(Busy, "another program opened {stored} while it was being mapped; retry"))
}

/// The images that this process has staged, where the note is to be taken back: with fencing, and
/// on an image that is not the driver's.
#[derive(Default)]
pub struct Departures(Mutex<HashMap<String, Option<Stored>>>);

impl Departures {
    pub fn expect(&self, handle: &Handle, stored: &Stored, fencing: Fencing) {
        lock(&self.0)
            .insert(handle.to_string(), (fencing != Fencing::Off || stored.record.is_none()).then(|| stored.clone()));
    }
}

impl Node {
    /// After an unmap, takes back the note of the client. One that stays costs only an entry in
    /// Ceph's blocklist, so this may fail.
    pub(super) fn take_leave(&self, handle: &Handle) {
        let is_this_volume = |mapping: &Mapping| mapping.label.is_some_and(|label| label.volume == handle.tag());
        if Mapping::all().map_or(true, |mappings| mappings.iter().any(is_this_volume)) {
            return;
        }
        let known = match lock(&self.departures.0).remove(handle.as_str()) {
            Some(None) => return,
            known => known.flatten(),
        };
        step("taking this node off the image's metadata");
        let (backend, node, handle) = (self.backend.clone(), self.location.node.clone(), handle.clone());
        let forget = move || {
            let stored = match (known, VolumeRef::parse(handle.as_str())?) {
                (None, Some(volume)) => backend.volume_as_it_is(&volume, &Secrets::default())?,
                (known, _) => known,
            };
            let Some(stored) = stored else { return Ok(()) };
            // In this order: a client that is noted later has not been seen to leave.
            let (noted, watchers) = (stored.attendance()?.clients, stored.peek()?.watchers()?);
            stored
                .forget_clients(|id, client| client.node == node && noted.contains_key(&id) && !is_among(id, &watchers))
        };
        let (done, waiting) = mpsc::channel();
        let _ =
            thread::Builder::new().spawn(move || done.send(forget().inspect_err(|error| tracing::debug!("{error}"))));
        let _ = waiting.recv_timeout(FAREWELL_PATIENCE);
    }
}
