//! Gives an image of ceph-csi's a record, in one step, and with it an ID of ours.
//!
//! ceph-csi keeps a snapshot as an image of its own with one RBD snapshot of the same name. That
//! is adopted as what it resembles: a deleted volume that is kept for its snapshot.

use super::encryption::encryption_of;
use super::handle::{Handle, Reference, SnapshotRef, Uuid, VolumeRef};
use super::journal::{self, Kind};
use super::locate::{Located, UNPROVEN, generation_of};
use crate::ceph::MetadataChanges;
use crate::config::Secrets;
use crate::error::{self, Result, ensure, error};
use crate::id::{ImageName, SnapshotId, SnapshotKey, VolumeId};
use crate::snapshot::SnapshotRecord;
use crate::volume::record::Record;
use crate::volume::{Backend, Contents, Limits, Session, State, Stored, Strings, id_for_existing};

/// Starts the metadata keys of the limits that ceph-csi sets on krbd volumes.
const LIMIT_PREFIX: &str = ".rbd.csi.ceph.com/cgroup_qos_max_";
const LIMITS: [(&str, &str); 4] = [
    ("read_iops", "maxReadIops"),
    ("write_iops", "maxWriteIops"),
    ("read_bps", "maxReadBps"),
    ("write_bps", "maxWriteBps"),
];

impl Backend {
    /// `None` if a volume of ceph-csi's is certainly gone. Ours is not looked for.
    pub fn volume_id(&self, reference: &VolumeRef, secrets: &Secrets) -> Result<Option<VolumeId>> {
        let handle = match reference {
            Reference::Own(id) => return Ok(Some(id.clone())),
            Reference::Legacy(handle) => handle,
        };
        let Some((located, stored)) = self.find(handle, Kind::Volume, None, secrets)? else { return Ok(None) };
        self.usable_id(&located, &self.adopt_volume(&located, stored, handle)?, secrets).map(Some)
    }

    pub fn existing_volume_id(&self, reference: &VolumeRef, secrets: &Secrets) -> Result<VolumeId> {
        self.volume_id(reference, secrets)?.ok_or_else(|| error!(NotFound, "volume {reference} does not exist"))
    }

    /// `named` is the image that the volume's attributes name, which is proof where the journal is lost.
    pub fn live_volume(
        &self,
        reference: &VolumeRef,
        named: Option<&str>,
        secrets: &Secrets,
    ) -> Result<(Session, Stored)> {
        let handle = match reference {
            Reference::Own(id) => {
                let session = self.connect(&id.cluster, secrets)?;
                return session.live_volume(id).map(|stored| (session, stored));
            }
            Reference::Legacy(handle) => handle,
        };
        let found = self.find(handle, Kind::Volume, named, secrets)?;
        let (located, stored) = found
            .filter(|(_, stored)| stored.state() != Some(State::Discarded))
            .ok_or_else(|| error!(NotFound, "volume {handle} does not exist"))?;
        let stored = match self.adopt_volume(&located, stored.clone(), handle) {
            // A user who may only read can still map it, as a static volume.
            Err(refusal) if refusal.kind == error::Kind::Denied && stored.record.is_none() => stored,
            adopted => adopted?,
        };
        stored.ensure_not_deleted()?;
        Ok((located.session, stored))
    }

    /// As [`Self::volume_id`].
    pub fn snapshot_id(&self, reference: &SnapshotRef, secrets: &Secrets) -> Result<Option<SnapshotId>> {
        match reference {
            Reference::Own(id) => Ok(Some(id.clone())),
            Reference::Legacy(handle) => self
                .find(handle, Kind::Snapshot, None, secrets)?
                .map_or(Ok(None), |(located, stored)| self.adopt_snapshot(&located, stored, handle)),
        }
    }

    pub fn existing_snapshot_id(&self, reference: &SnapshotRef, secrets: &Secrets) -> Result<SnapshotId> {
        self.snapshot_id(reference, secrets)?.ok_or_else(|| error!(NotFound, "snapshot {reference} does not exist"))
    }

    /// Adopts nothing, and so passes over what has no record.
    pub fn volume_as_it_is(&self, reference: &VolumeRef, secrets: &Secrets) -> Result<Option<Stored>> {
        match reference {
            Reference::Own(id) => self.connect(&id.cluster, secrets)?.volume(id),
            Reference::Legacy(handle) => match self.legacy_image(handle, None, secrets) {
                Err(unproven) if unproven.message.contains(UNPROVEN) => Ok(None),
                found => Ok(found?.filter(|stored| stored.record.is_some())),
            },
        }
    }

    /// The image or its tombstone. It adopts nothing.
    pub fn legacy_image(&self, handle: &Handle, named: Option<&str>, secrets: &Secrets) -> Result<Option<Stored>> {
        Ok(self.find(handle, Kind::Volume, named, secrets)?.map(|(_, stored)| stored))
    }

    fn find(
        &self,
        handle: &Handle,
        kind: Kind,
        named: Option<&str>,
        secrets: &Secrets,
    ) -> Result<Option<(Located, Stored)>> {
        let Some(located) = self.locate(handle, kind, named, secrets)? else { return Ok(None) };
        Ok(located.read()?.map(|stored| (located, stored)))
    }

    pub(super) fn adopt_volume(&self, located: &Located, stored: Stored, handle: &Handle) -> Result<Stored> {
        let mut stored = adopt(located, stored, handle, |stored| {
            let (record, limits) = (self.record_for(located, &located.name)?, limits_of(stored)?);
            Ok((Record { handle: Some(handle.clone()), limits, ..record }, MetadataChanges::new()))
        })?;
        let record = stored.own_record()?.clone();
        ensure!(
            record.handle.as_ref().is_some_and(|own| own.is_for_same_image(handle)),
            Precondition,
            "ceph-csi's journal leads from {handle} to {stored}, but that is the volume {}",
            record.reference()
        );
        // After a failover the ID is the other site's. One that snapshots were issued under must stay.
        if record.state == State::Live && !stored.is_where_its_id_leads() && stored.snapshot_records("")?.is_empty() {
            stored.ensure_not_secondary(&stored.peek()?)?;
            stored.commit(Record { id: self.record_for(located, &located.name)?.id, ..record })?;
        }
        Ok(stored)
    }

    /// The ID of an adopted image, provided that calls with it would reach that very image.
    pub(super) fn usable_id(&self, located: &Located, stored: &Stored, secrets: &Secrets) -> Result<VolumeId> {
        let id = &stored.own_record()?.id;
        if !stored.is_where_its_id_leads() {
            let session = self.connect(&id.cluster, secrets)?;
            let is_here = session.cluster.fsid()? == located.session.cluster.fsid()?
                && session.holder(id)?.is_some_and(|found| found.image_id == stored.image_id);
            ensure!(
                is_here,
                Precondition,
                "{stored} has snapshots from clusterID \"{}\"; give that config entry this cluster's monitors, \
                 and this pool the name that it had there",
                id.cluster
            );
        }
        Ok(id.clone())
    }

    pub(super) fn adopt_snapshot(
        &self,
        located: &Located,
        stored: Stored,
        handle: &Handle,
    ) -> Result<Option<SnapshotId>> {
        let stored = adopt(located, stored, handle, |_| {
            let record = Record { state: State::Discarded, ..self.record_for(located, &located.name)? };
            let key = SnapshotKey::new(&self.instance, &record.request_name, record.id.token.generation);
            let id = SnapshotId { volume: record.id.clone(), key };
            let source = located.journal.as_ref().and_then(journal::Entry::source).and_then(Uuid::at_end_of);
            let source = source.map(|uuid| Handle::new(&handle.cluster, located.pool.number(), &uuid));
            let snapshot = SnapshotRecord::adopted(id, &record.request_name, located.name.to_string(), handle, source);
            Ok((record, snapshot.as_change()?))
        })?;
        let is_meant =
            |record: &SnapshotRecord| record.handle.as_ref().is_some_and(|own| own.is_for_same_image(handle));
        Ok(stored.snapshot_records("")?.into_iter().find(is_meant).map(|record| record.id))
    }

    /// For `name`, which is the located image's or that of its temporary parent.
    pub(super) fn record_for(&self, located: &Located, name: &ImageName) -> Result<Record> {
        let id = id_for_existing(&located.pool, name, generation_of(name))?;
        let request_name = located.journal.as_ref().and_then(journal::Entry::request_name).unwrap_or(name.as_str());
        Ok(Record {
            contents: Contents::Unknown,
            ..Record::new(name, id, request_name, self.instance.as_str(), Strings::new())
        })
    }
}

fn adopt(
    located: &Located,
    mut stored: Stored,
    handle: &Handle,
    describe: impl FnOnce(&Stored) -> Result<(Record, MetadataChanges)>,
) -> Result<Stored> {
    if stored.record.is_some() {
        return Ok(stored);
    }
    let encryption = encryption_of(&stored, located.journal.as_ref(), &handle.to_string())?;
    stored.ensure_not_secondary(&stored.peek()?)?;
    let (record, changes) = describe(&stored)?;
    match stored.commit_with(Record { encryption, ..record }, changes) {
        Ok(()) => {
            tracing::info!("adopted {stored} from ceph-csi");
            Ok(stored)
        }
        // Another process may have been first.
        Err(race) if race.kind == error::Kind::Busy => stored.reread()?.filter(|now| now.record.is_some()).ok_or(race),
        Err(error) => Err(error),
    }
}

fn limits_of(stored: &Stored) -> Result<Limits> {
    let values = stored.pool.metadata_under(&stored.image_id, LIMIT_PREFIX)?;
    let given =
        |(key, name): (&str, &str)| Some((name.to_owned(), String::from_utf8_lossy(values.get(key)?).into_owned()));
    Limits::parse(&LIMITS.into_iter().filter_map(given).collect())
        .map_err(|fault| fault.with_kind(error::Kind::Precondition).about(stored))
}
