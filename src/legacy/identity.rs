//! From an image that has not been adopted to what ceph-csi knows it as.

use super::handle::{Handle, Uuid};
use super::journal::{self, Kind};
use crate::error::Result;
use crate::id::InstanceId;
use crate::volume::{Session, Stored};

pub struct Identity {
    pub handle: Handle,
    pub request_name: String,
    /// Whether it is in the journal of the instance that was asked for.
    pub is_own: bool,
    pub is_snapshot: bool,
}

pub(super) fn entry_of(stored: &Stored) -> Result<Option<(Kind, journal::Entry)>> {
    let Some(uuid) = Uuid::at_end_of(stored.name.as_str()) else { return Ok(None) };
    for kind in [Kind::Volume, Kind::Snapshot] {
        let entry = journal::Entry::read(&stored.pool, kind, &uuid)?;
        if let Some(entry) = entry.filter(|entry| entry.image().is_ok_and(|image| image == stored.name)) {
            return Ok(Some((kind, entry)));
        }
    }
    Ok(None)
}

pub fn identify(session: &Session, stored: &Stored, instance: &InstanceId) -> Result<Option<Identity>> {
    let Some((kind, entry)) = entry_of(stored)? else { return Ok(None) };

    Ok(Some(Identity {
        handle: Handle::new(session.cluster.id(), stored.pool.number(), &entry.uuid),
        request_name: entry.request_name().unwrap_or(stored.name.as_str()).to_owned(),
        is_own: entry.reservation(session, instance)?.is_some(),
        is_snapshot: kind == Kind::Snapshot,
    }))
}
